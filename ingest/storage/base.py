"""What the registry needs of the place where its bytes live."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ingest.errors import Code, IngestError
from ingest.storage.leases import Leases

_T = TypeVar("_T")
_R = TypeVar("_R")

Chunks = Callable[[], Iterable[bytes | memoryview]]
"""Gives some bytes from their start, each time that it is called."""


class StoredObject(NamedTuple):
    """An object that a listing found."""

    key: str
    size: int


class Commit(NamedTuple):
    """An object to be put under a free key, for as long as the lease of `job` holds."""

    key: str
    content: bytes
    job: str


class Storage(ABC):
    """Objects under keys such as `a/b/c`. A write is whole and durable once it returns. Every call blocks.

    A storage pickles, and making one touches nothing.
    """

    url: str
    path: Path | None = None
    """Its folder, if it is one."""

    @abstractmethod
    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """An object, or as much of a range as it has. None if there is no such object."""

    def stream(self, key: str) -> Iterator[bytes | memoryview] | None:
        """An object of any size."""
        return None if (content := self.get(key)) is None else iter([content])

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The objects and folders right under `folder`, in any order. The root is the empty string."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[StoredObject]:
        """Every object under `folder`, in any order."""

    @abstractmethod
    def get_tagged(self, key: str) -> tuple[bytes, object] | None:
        """An object, and the tag by which `put_if_unchanged` knows it."""

    @abstractmethod
    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        """What is not `durable` may be lost or emptied if the power fails."""

    def put_stream(self, key: str, chunks: Chunks, size: int) -> None:
        """Put an object of `size` bytes. If `chunks` raises, nothing is put."""
        self.put(key, b"".join(chunks()))

    @abstractmethod
    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        """Replace the object with this tag, or with None make one. False if another writer came first."""

    def put_if_absent(self, key: str, content: bytes) -> bool:
        return self.put_if_unchanged(key, content, None)

    @abstractmethod
    def commit(self, commits: Sequence[Commit]) -> list[bool | IngestError]:
        """`put_if_absent` for each, at a fraction of the cost."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object, if there is one."""

    @property
    @abstractmethod
    def leases(self) -> Leases: ...

    def check_conditions(self) -> None:  # noqa: B027  (a folder has nothing to prove)
        """Raise unless the conditional puts really are conditional."""

    def settle(self, key: str) -> None:  # noqa: B027  (only a folder shows what is not durable yet)
        """Make an object durable whose writer may have died before it could."""

    def stamp(self, folder: str) -> Hashable | None:
        """Changes whenever `names(folder)` may have. None if that cannot be told."""
        return None

    def map(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
        """Lazily and in order. A storage whose requests take long has several under way."""
        return map(function, items)


class ReadOnlyStorage(Storage):
    """A storage that refuses every write."""

    def _refusal(self) -> IngestError:
        return IngestError(Code.UNSUPPORTED, f"this cannot be done through {self.url}: run it on the server")

    def get_tagged(self, key: str) -> tuple[bytes, object] | None:
        raise self._refusal()

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        raise self._refusal()

    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        raise self._refusal()

    def commit(self, commits: Sequence[Commit]) -> list[bool | IngestError]:
        raise self._refusal()

    def delete(self, key: str) -> None:
        raise self._refusal()
