"""How writers and collectors keep out of each other's way, with no lock. docs/formats.md specifies it.

A writer posts its claims, and then reads what collectors have condemned. A collector posts what it condemns,
and then reads the claims. So of two that want one array, at least one sees the other.
"""

import os
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ingest.cancellation import pause
from ingest.errors import Code, IngestError

STAGING, LEASE, COLLECTOR = "staging", "lease", "gc-"
CLAIMS, CONDEMNED = "claims.", "condemned."
_DELETABLE = re.compile(r"(values|deltas)(/\w+)+")
_SECONDS_VARIABLE = "ONNX_INGEST_LEASE_SECONDS"


def lease_seconds() -> float:
    """A lease that is not renewed for this long may be revoked."""
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(_SECONDS_VARIABLE) or 60)) <= 86400:
            return seconds
    raise IngestError(Code.INVALID_OPTION, f"{_SECONDS_VARIABLE} must be a number of seconds, up to a day's")


class Lease(NamedTuple):
    """A writer's or a collector's right to act on a storage, which ends if its holder dies."""

    id: str
    folder: Path
    """A local folder for the holder's files, which is deleted when the lease ends."""


class Collector(NamedTuple):
    """What the holder of a collector's lease can do."""

    show_progress: Callable[[], None]
    delete_unchecked: Callable[[list[str]], None]

    def delete(self, folders: list[str]) -> None:
        """Delete these folders of arrays or deltas. Any other key is a bug, and must delete nothing."""
        if not all(map(_DELETABLE.fullmatch, folders)):
            raise ValueError(f"not all of these are folders of the store: {folders!r}")
        self.delete_unchecked(folders)


class Leases(ABC):
    """The leases on one storage. Any process can act under a lease, by its id, while its holder keeps it."""

    @abstractmethod
    @contextmanager
    def take(self, prefix: str = "") -> Iterator[Lease]: ...

    @abstractmethod
    def folder(self, lease: str) -> Path:
        """The local folder of the lease with this id."""

    @abstractmethod
    def is_lost(self, lease: str) -> bool:
        """Whether the lease has ended, so that collectors may have ignored its claims."""

    @abstractmethod
    def sweep(self, *, dry_run: bool = False) -> list[int]:
        """Delete what the holders of ended leases left, and return the bytes of each."""

    @abstractmethod
    def _post(self, lease: str, kind: str, text: bytes) -> None:
        """Write a list of claims or of condemned arrays, which counts for as long as the lease holds."""

    @abstractmethod
    def _posted(self, kind: str) -> Iterator[tuple[str, bytes]]:
        """Each list of this kind, with its lease."""

    @abstractmethod
    def _wait_for_end(self, lease: str) -> None:
        """Wait until the lease has ended, and revoke it if it expires first."""

    @abstractmethod
    def _delete(self, lease: str, folders: list[str]) -> None:
        """Delete these folders of arrays or deltas, or raise if the lease is lost."""

    def fenced(self, root: str) -> set[str]:
        """The digests whose folders under `root` a delete may yet hit, though its lease has ended.

        Nothing new may rely on them. Read this after claiming. In a folder, a lost lease stops every delete.
        """
        return set()

    def lost(self) -> IngestError:
        problem = "this job lost its lease on the registry, as when it is stopped for long: run it again"
        return IngestError(Code.UNWRITABLE, problem)

    def check(self, lease: str) -> None:
        if self.is_lost(lease):
            raise self.lost()

    def renew(self, lease: str) -> None:  # noqa: B027  (most leases renew themselves)
        """Show that a collector is making progress."""

    def claim(self, lease: str, digests: Collection[str]) -> None:
        """Protect these arrays from `gc`. Any that exists when this returns stays until the lease ends."""
        if digests:
            self._post(lease, CLAIMS, "\n".join(digests).encode())
            for collector, text in list(self._posted(CONDEMNED)):
                if not _digests(text).isdisjoint(digests):
                    self._wait_for_end(collector)

    def claimed(self) -> set[str]:
        return {digest for _, text in self._posted(CLAIMS) for digest in _digests(text)}

    @contextmanager
    def condemning(self, digests: Collection[str]) -> Iterator[Collector]:
        """Holds off new claims to these arrays."""
        with self.take(COLLECTOR) as lease:
            self._post(lease.id, CONDEMNED, "\n".join(digests).encode())
            yield Collector(partial(self.renew, lease.id), partial(self._delete, lease.id))

    @contextmanager
    def turn(self, task: str, *, wait_seconds: float = 0) -> Iterator[Lease | None]:
        """The exclusive right to do `task`, for as long as the lease holds. None if another process keeps it.

        Each contender claims the turn, and then reads all claims. Two that see each other both try again.
        """

        def contenders() -> set[str]:
            return {claim for claim in self.claimed() if claim.startswith(f"{task}.")}

        deadline = time.monotonic() + wait_seconds
        while True:
            self.sweep()
            if not contenders():
                with self.take() as lease:
                    self.claim(lease.id, [own := f"{task}.{lease.id}"])
                    if contenders() == {own}:
                        yield lease
                        return
            elif time.monotonic() >= deadline:
                yield None
                return
            pause(random.uniform(0.05, 0.5))


def _digests(text: bytes) -> set[str]:
    return set(text.decode(errors="replace").split())
