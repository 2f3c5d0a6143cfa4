"""What the registry needs of the place where its bytes live. Each kind of place declares what it can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ingest.cancellation import with_checkpoints
from ingest.errors import IngestError
from ingest.storage.leases import Leases
from ingest.storage.parallel import Threads

_T = TypeVar("_T")
_R = TypeVar("_R")

Chunks = Callable[[], Iterable[bytes | memoryview]]
"""Gives some bytes from their start, each time that it is called."""


class StoredObject(NamedTuple):
    """An object that a listing found."""

    key: str
    size: int


class TaggedObject(NamedTuple):
    """An object that a listing found, with a tag that any write of other bytes changes."""

    key: str
    size: int
    tag: str
    is_settled: bool = True
    """False for a file that is so new that another write could leave its tag as it is."""


class Put(NamedTuple):
    """An object to be put under a free key, for as long as the `lease` holds."""

    key: str
    content: bytes
    lease: str


class ObjectReader(ABC):
    """Reads objects under keys such as `a/b/c`. Every call blocks.

    A reader can be pickled, and making one touches nothing.
    """

    url: str
    is_remote = True
    """Whether each call is a request to another machine, so that calls are worth saving."""

    @property
    def identity(self) -> str:
        """Equal for two readers of the same objects, as far as that can be told."""
        return self.url

    @abstractmethod
    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """An object, or as much of a range as it has. None if there is no such object."""

    @abstractmethod
    def stream(self, key: str) -> Iterator[bytes | memoryview] | None:
        """An object of any size. None if there is no such object."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The objects and folders right under `folder`, in any order. The root is the empty string."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[StoredObject]:
        """Every object under `folder`, in any order."""

    @abstractmethod
    def tagged(self, folder: str) -> list[TaggedObject]:
        """Every object under `folder`, in any order. An empty folder or a broken link is one with no tag."""

    def is_folder(self, key: str) -> bool:
        """Whether there is such a folder. Only a file system has empty ones."""
        return bool(self.names(key))

    def is_unused(self) -> bool:
        """Whether nothing is there at all, so that a registry may be made in this place."""
        return not self.names("")

    def map(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
        """Lazily and in order. A reader whose requests take long has several under way."""
        return map(function, with_checkpoints(items))

    def both(self, first: Callable[[], _T], second: Callable[[], _R]) -> tuple[_T, _R]:
        """The results of two calls whose order does not matter. A remote reader makes them side by side."""
        if not self.is_remote:
            return first(), second()
        with Threads(1, "request") as thread:
            later = thread.submit(second)
            return first(), later.result()


class Storage(ObjectReader):
    """Reads and writes objects. A write is whole and durable once it returns."""

    @abstractmethod
    def get_tagged(self, key: str) -> tuple[bytes, object] | None:
        """An object, and the tag by which `put_if_unchanged` knows it."""

    @abstractmethod
    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        """What is not `durable` may be lost or emptied if the power fails."""

    @abstractmethod
    def put_stream(self, key: str, chunks: Chunks, size: int) -> str:
        """Put an object of `size` bytes, and return its tag. If `chunks` raises, nothing is put."""

    @abstractmethod
    def put_if_unchanged(self, key: str, content: bytes, tag: object) -> bool:
        """Replace the object with this tag, or with None make one. False if another writer came first."""

    def put_if_absent(self, key: str, content: bytes) -> bool:
        return self.put_if_unchanged(key, content, None)

    @abstractmethod
    def put_all_if_absent(self, puts: Sequence[Put]) -> list[bool | IngestError]:
        """`put_if_absent` for each, at a fraction of the cost."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object, if there is one."""

    @property
    @abstractmethod
    def leases(self) -> Leases: ...

    def check_conditions(self) -> None:
        """Raise unless the conditional puts really are conditional. A folder has nothing to prove."""

    def make_durable(self, key: str) -> None:
        """Sync an existing object, whose writer may have died before it could. A bucket needs nothing."""
