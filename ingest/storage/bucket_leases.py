"""Leases in a bucket: objects that their holder renews, and that anyone may revoke once they have expired.

Claims count until their lease is revoked, so no machine's clock decides whether they do.
"""

from __future__ import annotations

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from ingest.cancellation import all_or_nothing, pause, shielded
from ingest.errors import Code, IngestError
from ingest.net.deadlines import cleaning_up
from ingest.storage.base import StoredObject
from ingest.storage.files import unique_name
from ingest.storage.folder_leases import FolderLeases
from ingest.storage.leases import LEASE, STAGING, Lease, Leases, lease_seconds
from ingest.storage.parallel import in_parallel

_POLL_SECONDS = 0.2
_TICK_SECONDS = 1  # of a store's times
_FENCES, _FOLDERS_PER_FENCE = "fences", 32


class Dated(NamedTuple):
    """An object, with its tag and its time."""

    content: bytes
    tag: object
    time: float
    """When it was written, by the store's clock."""


class _Objects(Protocol):
    def get(self, key: str) -> bytes | None: ...
    def get_dated(self, key: str) -> Dated | None: ...
    def walk(self, folder: str) -> Iterator[StoredObject]: ...
    def put(self, key: str, content: bytes) -> None: ...
    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool: ...
    def delete(self, key: str, guard: Callable[[], None] = ...) -> None: ...


class _LeaseObject(msgspec.Struct):
    seconds: float = 0
    """How long it lasts from when it was written. A revoked one has 0."""
    token: str = msgspec.field(default_factory=unique_name)

    @classmethod
    def of(cls, found: Dated | None) -> _LeaseObject:
        try:
            return msgspec.json.decode(found.content, type=cls) if found else cls()
        except ValueError:
            return cls()

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


class _Holding:
    """When a lease was last renewed, by the monotonic clock, which stops in suspend, and the wall clock."""

    def __init__(self) -> None:
        self.seconds = lease_seconds()
        self.ended = threading.Event()
        self.since = self.now()

    @staticmethod
    def now() -> tuple[float, float]:
        return time.monotonic(), time.time()

    def is_overdue(self) -> bool:
        return any(now - then > self.seconds for now, then in zip(self.now(), self.since, strict=True))


def _key(lease: str, name: str = LEASE) -> str:
    return f"{STAGING}/{lease}/{name}"


class BucketLeases(Leases):
    """The leases of a bucket. Each has an object that a thread renews, and a local folder."""

    def __init__(self, bucket: _Objects, scratch: Path) -> None:
        self._bucket = bucket
        self._local = FolderLeases(scratch)
        self._held: dict[str, _Holding] = {}

    def folder(self, lease: str) -> Path:
        return self._local.folder(lease)

    @contextmanager
    def take(self, prefix: str = "") -> Iterator[Lease]:
        with self._local.take_private(prefix) as lease:
            holding = self._held[lease.id] = _Holding()
            renewing = threading.Thread(
                target=copy_context().run, args=(self._keep, lease.id, holding), daemon=True
            )
            try:
                with all_or_nothing():
                    self._bucket.put(_key(lease.id), _LeaseObject(holding.seconds).encode())
                renewing.start()
                yield lease
            finally:
                self._held.pop(lease.id).ended.set()
                if renewing.is_alive():
                    renewing.join()
                    with cleaning_up():  # else it will expire
                        self._drop(lease.id)

    def _keep(self, lease: str, holding: _Holding) -> None:
        while not holding.ended.wait(holding.seconds / 4):
            with suppress(IngestError), shielded():
                began, found = holding.now(), self._bucket.get_dated(_key(lease))
                renewed = _LeaseObject(holding.seconds).encode()
                if not (found and _LeaseObject.of(found).seconds):
                    return
                is_renewed = self._bucket.put_if_unchanged(_key(lease), renewed, found.tag)
                if not is_renewed or holding.is_overdue():
                    # It may have been revoked and deleted meanwhile, and some stores would then make it anew.
                    self._bucket.put(_key(lease), _LeaseObject().encode())
                    return
                holding.since = began

    def _drop(self, lease: str) -> None:
        """The lease's own object goes last, so that claims without one are known to be a dead holder's."""
        for entry in self._bucket.walk(f"{STAGING}/{lease}"):
            if entry.key != _key(lease):
                self._bucket.delete(entry.key)
        self._bucket.delete(_key(lease))

    def is_lost(self, lease: str) -> bool:
        is_revoked = not _LeaseObject.of(self._bucket.get_dated(_key(lease))).seconds
        return is_revoked or (lease in self._held and self._held[lease].is_overdue())

    def _now(self) -> float:
        """The store's time, from an object that is written for it."""
        with all_or_nothing():
            self._bucket.put(key := f".{unique_name()}", b"")
            found = self._bucket.get_dated(key)
            self._bucket.delete(key)
        return found.time if found else 0

    def _has_ended(self, lease: str, now: float, *, dry_run: bool = False) -> bool:
        """Whether a lease is gone. One that has expired is revoked, unless its holder is quicker."""
        if not (
            (found := self._bucket.get_dated(_key(lease))) and (seconds := _LeaseObject.of(found).seconds)
        ):
            return True
        if now - found.time <= seconds + _TICK_SECONDS:
            return False
        return dry_run or self._bucket.put_if_unchanged(_key(lease), _LeaseObject().encode(), found.tag)

    def sweep(self, *, dry_run: bool = False) -> list[int]:
        sizes: dict[str, int] = defaultdict(int)
        for entry in self._bucket.walk(STAGING):
            sizes[entry.key.split("/")[1]] += entry.size
        now = time.time() if dry_run or not sizes else self._now()
        dead = [lease for lease in sizes if self._has_ended(lease, now, dry_run=dry_run)]
        if not dry_run:
            self._local.sweep()
            for lease in dead:
                self._drop(lease)
        return [sizes[lease] for lease in dead]

    def _post(self, lease: str, kind: str, text: bytes) -> None:
        self._bucket.put(_key(lease, kind + unique_name()), text)

    def _posted(self, kind: str) -> Iterator[tuple[str, bytes]]:
        for entry in self._bucket.walk(STAGING):
            _, lease, *name = entry.key.split("/")
            if name and name[0].startswith(kind) and (text := self._bucket.get(entry.key)):
                yield lease, text

    def _wait_for_end(self, lease: str) -> None:
        offset = self._now() - time.monotonic()
        while not self._has_ended(lease, time.monotonic() + offset):
            pause(_POLL_SECONDS)

    def _delete(self, lease: str, folders: list[str]) -> None:
        for start in range(0, len(folders), _FOLDERS_PER_FENCE):
            with all_or_nothing():  # or the fence would stay
                self._delete_behind_fence(lease, folders[start : start + _FOLDERS_PER_FENCE])

    def _delete_behind_fence(self, lease: str, folders: list[str]) -> None:
        """A delete takes no condition, and may arrive however late. So a fence goes up before it is sent.

        The fence comes down only if every delete was answered at its first try, while the lease held.
        """

        def delete(folder: str) -> None:
            # In reverse, `zarr.json` goes first: without it, nobody takes what is left for an array.
            for key in sorted((entry.key for entry in self._bucket.walk(folder)), reverse=True):
                unanswered.add(key)
                try:
                    self._bucket.delete(key, partial(tries.append, key))
                except IngestError as error:
                    if error.code is not Code.UNAVAILABLE:
                        unanswered.remove(key)
                    raise
                unanswered.remove(key)

        fence, tries, unanswered = f"{_FENCES}/{unique_name()}", list[str](), set[str]()
        self._bucket.put(fence, "\n".join(folders).encode())
        try:
            self.check(lease)  # after the put, so that whoever revokes the lease later finds the fence
            list(in_parallel(delete, folders))
        finally:
            is_lost = self.is_lost(lease)
            if not unanswered and (not tries or (len(tries) == len(set(tries)) and not is_lost)):
                self._bucket.delete(fence)
        if is_lost:
            raise self.lost()

    def fenced(self, root: str) -> set[str]:
        fences = self._bucket.walk(_FENCES)
        text = b"\n".join(in_parallel(lambda fence: self._bucket.get(fence.key) or b"", fences))
        return set(re.findall(rf"^{root}/\w\w/(\w+)", text.decode(errors="replace"), re.MULTILINE))
