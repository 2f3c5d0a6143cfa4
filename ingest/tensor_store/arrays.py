"""Which arrays a storage holds, and how they enter it."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, Self

from ingest.errors import Code, IngestError
from ingest.storage.base import Chunks, ObjectReader, Storage, StoredObject
from ingest.tensor_store.layout import METADATA, Layout

VALUES, DELTAS, DAMAGED = "values", "deltas", "damaged"
DIGEST = re.compile("[0-9a-f]{64}")
DELTA_CHUNK = "c.0.0.0"
_FEW_ARRAYS = 2
_LISTINGS_AT_ONCE = 4  # single arrays are listed side by side, but the pages of a whole listing come in turn
_ARRAYS_A_PAGE = 500  # a bucket lists 1,000 objects with one request

ETags = dict[str, str]
"""The tags of one array's objects, by key. A tag, such as an ETag, changes when its object does."""
DeltaCheck = Callable[[ObjectReader, str], None]
"""Raises unless the object with this key is the sound chunk file of a delta."""


def damaged(digest: str, problem: str) -> IngestError:
    remedy = "run `restore --from BACKUP`, or add a source that has it. `verify` names the versions"
    return IngestError(Code.DAMAGED, f"the stored tensor {digest} {problem}: {remedy}")


def key_of(digest: str, root: str = VALUES) -> str:
    """The folder of an array, or under `DELTAS` that of its deltas."""
    if not DIGEST.fullmatch(digest):
        raise IngestError(Code.DAMAGED, f"{digest!r} is not the digest of a tensor")
    return f"{root}/{digest[:2]}/{digest}"


_parsed = lru_cache(256)(Layout.parse)  # a model has many arrays of few shapes


def parse_layout(digest: str, text: bytes | None) -> Layout:
    if text is None:
        raise damaged(digest, "is missing")
    try:
        return _parsed(text)
    except ValueError:
        raise damaged(digest, "has invalid metadata") from None


def stored_layout(storage: ObjectReader, digest: str) -> Layout:
    """The layout of a plain array as the storage has it. A copy in a cache may have another."""
    return parse_layout(digest, storage.get(f"{key_of(digest)}/{METADATA}"))


def listed_etags(storage: ObjectReader, digest: str) -> ETags:
    """The tags that a plain array's objects have now."""
    return {found.key: found.tag for found in storage.tagged(key_of(digest))}


def array_objects(
    storage: ObjectReader, root: str, digests: Collection[str] | None
) -> Iterator[StoredObject]:
    """The objects of these arrays, or of all, under `VALUES` or `DELTAS`. Others may come with them."""
    if digests is not None and storage.is_remote and len(digests) > _FEW_ARRAYS:
        # Digests spread evenly, so one of the 256 subfolders tells how long a listing of all would be.
        pages = 256 * len(storage.names(f"{root}/00")) // _ARRAYS_A_PAGE
        digests = None if pages * _LISTINGS_AT_ONCE < len(digests) else digests
    if digests is None:
        return storage.walk(root)
    return chain.from_iterable(storage.map(lambda digest: [*storage.walk(key_of(digest, root))], digests))


def array_sizes(storage: ObjectReader, root: str, digests: Collection[str] | None = None) -> Counter[str]:
    """The bytes of `array_objects`, by digest."""
    sizes: Counter[str] = Counter()
    for entry in array_objects(storage, root, digests):
        _, prefix, digest, *_ = *entry.key.split("/"), ""
        if DIGEST.fullmatch(digest) and digest[:2] == prefix:
            sizes[digest] += entry.size
    return sizes


class Written(NamedTuple):
    """An array on its way into a store."""

    layout: Layout
    folder: Path | None = None
    """Where it waits, unless it has entered already."""
    heals: bool = False
    etags: ETags | None = None


class Found(NamedTuple):
    """A plain array that a writer finds in the store. It relies only on a sound one, and writes any other."""

    layout: Layout
    state: Literal["sound", "damaged", "unproven"]
    """Only a download could tell whether an `unproven` one is sound."""
    etags: ETags | None = None


class Store(ABC):
    """Reads the arrays of a registry. Making one touches nothing."""

    storage: ObjectReader
    path: Path
    """The local folder in which arrays are read."""
    reads_in_place: bool
    """Whether arrays are read where they lie, and not through the cache. Checking one is then cheap."""
    checks_on_use = True
    """Whether an array is checked on its first use. That costs nothing for one that the cache has checked."""
    threads = 4
    """How many arrays a writer streams from their sources at once. Each takes several windows of memory."""
    transfers = 4
    """How many arrays a reader downloads at once, or a writer stores from bytes that it has in memory."""

    def location(self, digest: str) -> str:
        """The local folder of an array. It is text, since making a `Path` costs as much as a small read."""
        return f"{os.path.dirname(self.path)}/{key_of(digest)}"

    def folder(self, digest: str) -> Path:
        return Path(self.location(digest))

    @abstractmethod
    def layout(self, digest: str) -> Layout:
        """An array's layout, which costs no read of its bytes."""

    def local(self, digest: str) -> Layout:
        """Have an array's files in `folder(digest)`, in full."""
        return self.layout(digest)

    @abstractmethod
    def holds(self, digest: str) -> bool:
        """Whether the storage has the plain array's files, at their full size."""

    @contextmanager
    def fetching(self, digests: Iterable[str], *, pinned: bool = False) -> Iterator[None]:
        """The block reads these arrays, about in this order. With `pinned`, all are in `path` meanwhile."""
        yield

    @contextmanager
    def uncached(self) -> Iterator[Self]:
        """A store that reads what the storage has now."""
        yield self

    def sizes(self) -> Counter[str]:
        """The bytes that each array takes, deltas included."""
        sizes = array_sizes(self.storage, VALUES)
        sizes.update(array_sizes(self.storage, DELTAS))  # unlike `+`, this keeps an array of no bytes
        return sizes

    def note_damage(self, digest: str) -> None:  # noqa: B027  (a service's client cannot)
        """Record that a reader has found an array damaged, if that is possible."""

    def suspects(self) -> set[str]:
        """The arrays that were found damaged, and that nothing has healed since."""
        return {name for name in self.storage.names(DAMAGED) if DIGEST.fullmatch(name)}


class WritableStore(Store):
    """A store that can also be written to."""

    storage: Storage
    small_bytes = 1 << 16
    """A tensor of fewer bytes may be packed."""

    @abstractmethod
    def examine(self, digest: str, suspects: Container[str]) -> Found | None:
        """None if there is no plain array: a new version never relies on a delta."""

    def can_reuse(self, digest: str, suspects: Container[str]) -> bool:
        return (found := self.examine(digest, suspects)) is not None and found.state == "sound"

    @abstractmethod
    def write(self, digest: str, layout: Layout, chunks: Chunks, scratch: Path, *, compress: bool) -> Written:
        """Write an array that the store lacks, or has damaged. `chunks` raises if they are not its bytes."""

    @abstractmethod
    def enter(self, written: Mapping[str, Written], reused: Iterable[str]) -> int:
        """Make all these arrays a durable part of the store. Returns the number of bytes that this added."""

    def epoch(self) -> object:
        """Equal to an earlier one only if no array has been collected in between."""
        return object()

    def begin_epoch(self) -> None:
        """Change `epoch`, as `gc` does before it deletes. In a folder, writers check each array again."""

    @abstractmethod
    def write_delta(self, key: str, folder: Path, metadata: bytes, check: DeltaCheck) -> None:
        """Take the chunk file in the local `folder` as the delta `key`, if `check` passes where it lies."""

    @abstractmethod
    def enter_deltas(self, folders: Mapping[str, Path]) -> None:
        """Make these written deltas a durable part of the store. `folders` has each one's by its key."""

    def note_damage(self, digest: str) -> None:
        with suppress(IngestError):  # the registry may be read-only
            if self.holds(digest):  # a writer sees for itself what is missing
                self.suspect(digest)

    def suspect(self, digest: str) -> None:
        self.storage.put(f"{DAMAGED}/{digest}", b"", durable=False)

    def clear_suspicion(self, digest: str) -> None:
        self.storage.delete(f"{DAMAGED}/{digest}")
