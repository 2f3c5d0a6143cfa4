"""Leases in a bucket: objects that their holder renews, and that anyone may revoke once they have expired.

Claims count until their lease is revoked, so no machine's clock decides whether they do.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from ingest.errors import IngestError
from ingest.storage.base import StoredObject
from ingest.storage.files import unique_name, writing
from ingest.storage.folder_leases import FolderLeases
from ingest.storage.leases import CLAIMS, LEASE, STAGING, Leases, Staging, lease_seconds

_POLL_SECONDS = 0.2
_TICK_SECONDS = 1  # of a store's times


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


class _Lease(msgspec.Struct):
    seconds: float = 0
    """How long it lasts from when it was written. A revoked one has 0."""
    token: str = msgspec.field(default_factory=unique_name)

    @classmethod
    def of(cls, found: Dated | None) -> _Lease:
        try:
            return msgspec.json.decode(found.content, type=cls) if found else cls()
        except ValueError:
            return cls()


class _Holding:
    """When a holder last renewed its lease, by two clocks: one stops in sleep, and one can be set."""

    def __init__(self) -> None:
        self.seconds = lease_seconds()
        self.ended = threading.Event()
        self.since = self.now()

    @staticmethod
    def now() -> tuple[float, float]:
        return time.monotonic(), time.time()

    def is_overdue(self, share: float = 1) -> bool:
        return any(
            now - then > share * self.seconds for now, then in zip(self.now(), self.since, strict=True)
        )


def _key(job: str, name: str = LEASE) -> str:
    return f"{STAGING}/{job}/{name}"


class BucketLeases(Leases):
    """The leases of a bucket. Each job has an object that a thread renews, and a local folder."""

    def __init__(self, bucket: _Objects, scratch: Path) -> None:
        self._bucket = bucket
        self._root = scratch
        self._local = FolderLeases(scratch)
        self._held: dict[str, _Holding] = {}

    def scratch(self, job: str) -> Path:
        return self._local.scratch(job)

    @contextmanager
    def take(self, prefix: str = "") -> Iterator[Staging]:
        with writing(self._root):
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        with self._local.take(prefix) as staging:
            holding = self._held[staging.job] = _Holding()
            renewing = threading.Thread(target=self._keep, args=(staging.job, holding), daemon=True)
            try:
                self._bucket.put(_key(staging.job), msgspec.json.encode(_Lease(holding.seconds)))
                renewing.start()
                yield staging
            finally:
                self._held.pop(staging.job).ended.set()
                if renewing.is_alive():
                    renewing.join()
                    with suppress(IngestError):  # it will expire
                        self._drop(staging.job)

    def _keep(self, job: str, holding: _Holding) -> None:
        while not holding.ended.wait(holding.seconds / 4):
            with suppress(IngestError):
                began, found = holding.now(), self._bucket.get_dated(_key(job))
                renewed = msgspec.json.encode(_Lease(holding.seconds))
                if not (found and _Lease.of(found).seconds):
                    return
                is_renewed = self._bucket.put_if_unchanged(_key(job), renewed, found.tag)
                if not is_renewed or holding.is_overdue():
                    # It may have been revoked and deleted meanwhile, and some stores would then make it anew.
                    self._bucket.put(_key(job), msgspec.json.encode(_Lease()))
                    return
                holding.since = began

    def _drop(self, job: str) -> None:
        """The lease goes last, so that notes without one are a dead job's."""
        for entry in self._bucket.walk(f"{STAGING}/{job}"):
            if entry.key != _key(job):
                self._bucket.delete(entry.key)
        self._bucket.delete(_key(job))

    def clear(self, job: str) -> None:
        self._local.clear(job)
        for entry in self._bucket.walk(f"{STAGING}/{job}"):
            if entry.key.startswith(_key(job, CLAIMS)):
                self._bucket.delete(entry.key)

    def is_lost(self, job: str) -> bool:
        is_revoked = not _Lease.of(self._bucket.get_dated(_key(job))).seconds
        return is_revoked or (job in self._held and self._held[job].is_overdue())

    def _now(self) -> float:
        """The store's time, from an object that is written for it."""
        self._bucket.put(key := f".{unique_name()}", b"")
        found = self._bucket.get_dated(key)
        self._bucket.delete(key)
        return found.time if found else 0

    def _has_ended(self, job: str, now: float, *, dry_run: bool = False) -> bool:
        """Whether a job's lease is gone. One that has expired is revoked, unless its holder is quicker."""
        if not ((found := self._bucket.get_dated(_key(job))) and (seconds := _Lease.of(found).seconds)):
            return True
        if now - found.time <= seconds + _TICK_SECONDS:
            return False
        return dry_run or self._bucket.put_if_unchanged(_key(job), msgspec.json.encode(_Lease()), found.tag)

    def sweep(self, *, dry_run: bool = False) -> list[int]:
        jobs: dict[str, int] = defaultdict(int)
        for entry in self._bucket.walk(STAGING):
            jobs[entry.key.split("/")[1]] += entry.size
        now = time.time() if dry_run or not jobs else self._now()
        dead = [job for job in jobs if self._has_ended(job, now, dry_run=dry_run)]
        if not dry_run:
            self._local.sweep()
            for job in dead:
                self._drop(job)
        return [jobs[job] for job in dead]

    def _post(self, job: str, kind: str, text: bytes) -> None:
        self._bucket.put(_key(job, kind + unique_name()), text)

    def _posted(self, kind: str) -> Iterator[tuple[str, bytes]]:
        for entry in self._bucket.walk(STAGING):
            _, job, *name = entry.key.split("/")
            if name and name[0].startswith(kind) and (text := self._bucket.get(entry.key)):
                yield job, text

    def _outlast(self, job: str) -> None:
        offset = self._now() - time.monotonic()
        while not self._has_ended(job, time.monotonic() + offset):
            time.sleep(_POLL_SECONDS)

    def _delete(self, job: str, folder: str) -> None:
        def guard() -> None:
            """A delete takes no condition, so it is sent only while half of the lease is left."""
            if self._held[job].is_overdue(0.5):
                raise self.lost()

        # In reverse, `zarr.json` goes first: without it, nobody takes what is left for an array.
        for key in sorted((entry.key for entry in self._bucket.walk(folder)), reverse=True):
            self._bucket.delete(key, guard)
