"""How writers and collectors keep out of each other's way, with no lock. docs/formats.md specifies it.

A writer posts its claims, and then reads what collectors have condemned. A collector posts what it condemns,
and then reads the claims. So of two that want one array, at least one sees the other.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ingest.errors import Code, IngestError

STAGING, LEASE, COLLECTOR = "staging", "lease", "gc-"
CLAIMS, CONDEMNED = "claims.", "condemned."
_SECONDS_VARIABLE = "ONNX_INGEST_LEASE_SECONDS"


def lease_seconds() -> float:
    """A lease that is not renewed for this long may be revoked."""
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(_SECONDS_VARIABLE) or 60)) <= 86400:
            return seconds
    raise IngestError(Code.INVALID_OPTION, f"{_SECONDS_VARIABLE} must be a number of seconds, up to a day's")


class Staging(NamedTuple):
    """A job whose lease is held."""

    job: str
    path: Path
    """A local folder for its files, which goes when the lease does."""


class Leases(ABC):
    """The running jobs of one storage. Any process can act for a job while its holder keeps the lease."""

    @abstractmethod
    @contextmanager
    def take(self, prefix: str = "") -> Iterator[Staging]: ...

    @abstractmethod
    def scratch(self, job: str) -> Path:
        """The `path` of a job's staging."""

    @abstractmethod
    def clear(self, job: str) -> None:
        """Drop the claims and files of a lease that is used again."""

    @abstractmethod
    def is_lost(self, job: str) -> bool:
        """Whether collectors may have passed over the job's claims."""

    @abstractmethod
    def sweep(self, *, dry_run: bool = False) -> list[int]:
        """Delete what dead jobs left, and return the bytes of each."""

    @abstractmethod
    def _post(self, job: str, kind: str, text: bytes) -> None: ...

    @abstractmethod
    def _posted(self, kind: str) -> Iterator[tuple[str, bytes]]:
        """Each note of this kind, with its job."""

    @abstractmethod
    def _outlast(self, job: str) -> None:
        """Wait until the job has ended, and revoke its lease if that expires first."""

    @abstractmethod
    def _delete(self, job: str, folder: str) -> None:
        """Delete a folder of objects, or raise if the job's lease is lost."""

    def lost(self) -> IngestError:
        problem = "this job lost its lease on the registry, as when it is stopped for long: run it again"
        return IngestError(Code.UNWRITABLE, problem)

    def renew(self, job: str) -> None:  # noqa: B027  (most leases renew themselves)
        """Show that a collector is making progress."""

    def claim(self, job: str, digests: Collection[str]) -> None:
        """Keep collectors from these arrays. Each that is there on return stays while the lease holds."""
        if digests:
            self._post(job, CLAIMS, "\n".join(digests).encode())
            for collector, text in list(self._posted(CONDEMNED)):
                if not _digests(text).isdisjoint(digests):
                    self._outlast(collector)

    def claimed(self) -> set[str]:
        return {digest for _, text in self._posted(CLAIMS) for digest in _digests(text)}

    @contextmanager
    def condemning(
        self, digests: Collection[str]
    ) -> Iterator[tuple[Callable[[], None], Callable[[str], None]]]:
        """Holds off new claims to these arrays. Gives a way to show progress, and one to delete a folder."""
        with self.take(COLLECTOR) as staging:
            self._post(staging.job, CONDEMNED, "\n".join(digests).encode())
            yield lambda: self.renew(staging.job), lambda folder: self._delete(staging.job, folder)


def _digests(text: bytes) -> set[str]:
    return set(text.decode(errors="replace").split())
