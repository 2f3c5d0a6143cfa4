"""Which arrays a storage holds, and how they enter it."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, Self

from ingest.errors import Code, IngestError, tolerating, unreadable
from ingest.storage.base import Chunks, ObjectReader, Storage
from ingest.storage.files import read_file, rename_if_absent, sync, unique_name, writing
from ingest.storage.folder import Folder
from ingest.storage.parallel import on_all_cores
from ingest.tensor_store.layout import METADATA, Layout

VALUES, DELTAS, DAMAGED = "values", "deltas", "damaged"
DIGEST = re.compile("[0-9a-f]{64}")
DELTA_CHUNK = "c.0.0.0"

DeltaCheck = Callable[[ObjectReader, str], None]
"""Raises unless the object with this key is the sound chunk file of a delta."""


def damaged(digest: str, problem: str) -> IngestError:
    remedy = "`verify` names the versions, and adding a source that has it heals them"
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


class Written(NamedTuple):
    """An array on its way into a store."""

    layout: Layout
    folder: Path | None = None
    """Where it waits, unless it has entered already."""
    heals: bool = False


class Found(NamedTuple):
    """A plain array that a writer finds in the store. It relies only on a sound one, and writes any other."""

    layout: Layout
    state: Literal["sound", "damaged", "unproven"]
    """Only a download could tell whether an `unproven` one is sound."""


class Store(ABC):
    """Reads the arrays of a registry. Making one touches nothing."""

    storage: ObjectReader
    path: Path
    """The local folder in which arrays are read."""
    reads_in_place: bool
    """Whether arrays are read where they lie, and not through the cache. Checking one is then cheap."""
    checks_on_use = False
    """Whether an array is checked on its first use. The cache has checked what is read through it."""
    threads = 4
    """How many arrays to read or write at once."""

    def folder(self, digest: str) -> Path:
        return self.path.parent / key_of(digest)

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

    def sizes(self, digests: Collection[str] | None = None) -> Counter[str]:
        """The bytes that each of these arrays takes, or each that there is, deltas included."""
        sizes: Counter[str] = Counter()
        roots = [VALUES, DELTAS] if self.storage.names(DELTAS) else [VALUES]
        folders = roots if digests is None else [key_of(digest, root) for digest in digests for root in roots]
        for entries in self.storage.map(lambda folder: [*self.storage.walk(folder)], folders):
            for entry in entries:
                _, prefix, digest, *_ = *entry.key.split("/"), ""
                if DIGEST.fullmatch(digest) and digest[:2] == prefix:
                    sizes[digest] += entry.size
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


class FolderStore(WritableStore):
    """The store of a local folder, whose arrays are read and mapped where they lie."""

    storage: Folder
    reads_in_place = True

    def __init__(self, storage: Folder, *, checks_on_use: bool = True) -> None:
        self.storage = storage
        self.checks_on_use = checks_on_use
        self.path = storage.path / VALUES

    def layout(self, digest: str) -> Layout:
        folder = f"{self.storage.url}/{key_of(digest)}"
        layout = parse_layout(digest, read_file(f"{folder}/{METADATA}"))
        try:
            size = os.stat(f"{folder}/{layout.chunk_name}").st_size
        except FileNotFoundError:
            raise damaged(digest, "has lost its data") from None
        except OSError as error:
            raise unreadable(folder, error) from error
        if size != layout.file_bytes:
            raise damaged(digest, f"has {size} bytes instead of {layout.file_bytes}")
        return layout

    def holds(self, digest: str) -> bool:
        with tolerating(Code.DAMAGED):
            self.layout(digest)
            return True
        return False

    def examine(self, digest: str, suspects: Container[str]) -> Found | None:
        from ingest.tensor_store.stored_data import StoredData  # which loads NumPy

        found = None
        with tolerating(Code.DAMAGED):
            found = Found(self.layout(digest), "damaged")
            StoredData.open(self, digest).check()
            return Found(found.layout, "sound")
        return found

    def write(self, digest: str, layout: Layout, chunks: Chunks, scratch: Path, *, compress: bool) -> Written:
        from ingest.tensor_store.array_writer import write_array

        folder, heals = scratch / unique_name(), self.folder(digest).exists()
        with writing(self.storage.path):
            layout = write_array(folder, layout, chunks, compress=compress)
            self.storage.owner.adopt(folder, folder / layout.chunk_name, folder / METADATA)
        return Written(layout, folder, heals)

    def enter(self, written: Mapping[str, Written], reused: Iterable[str]) -> int:
        """The folders of reused arrays are synced too, since their writer may have died before it could."""
        waiting = {digest: (folder, each) for digest, each in written.items() if (folder := each.folder)}
        added = 0
        with writing(self.storage.path):
            sync(
                path
                for folder, each in waiting.values()
                for path in (folder / each.layout.chunk_name, folder / METADATA, folder)
            )
            for digest, (folder, each) in waiting.items():
                added += each.layout.file_bytes * self.place(digest, folder, each.layout, heals=each.heals)
            if prefixes := {digest[:2] for digest in (*written, *reused)}:
                sync([*(self.path / prefix for prefix in prefixes), self.path, self.storage.path])
        return added

    def write_delta(self, key: str, folder: Path, metadata: bytes, check: DeltaCheck) -> None:
        check(Folder(folder), DELTA_CHUNK)
        with writing(self.storage.path):
            self.storage.owner.write(folder / METADATA, [metadata])
            self.storage.owner.adopt(folder, folder / DELTA_CHUNK)

    def enter_deltas(self, folders: Mapping[str, Path]) -> None:
        """All at once, since a disk serves many syncs in the time of one."""

        def sync_unless_collected(parent: Path) -> None:
            with suppress(FileNotFoundError):
                sync([root / parent])

        with writing(root := self.storage.path):
            sync(folder / name for folder in folders.values() for name in (DELTA_CHUNK, METADATA, ""))
            for key, folder in folders.items():
                self.storage.owner.make_folder((root / key).parent)
                folder.rename(root / key)
            list(on_all_cores(sync_unless_collected, {each for key in folders for each in Path(key).parents}))

    def place(self, digest: str, folder: Path, layout: Layout, *, heals: bool, durable: bool = True) -> bool:
        """Move an array in, over a damaged one if need be. False if another writer came first."""
        target = self.folder(digest)
        self.storage.owner.make_folder(target.parent)
        if rename_if_absent(folder, target):
            return True
        if is_needed := heals or not self.holds(digest):
            for name in (layout.chunk_name, METADATA):  # file by file, so that no reader finds it gone
                os.replace(folder / name, target / name)
            if durable:
                sync([target])
            for name in set(os.listdir(target)) - {layout.chunk_name, METADATA}:
                with suppress(OSError):
                    os.unlink(target / name)
        shutil.rmtree(folder, ignore_errors=True)  # the lease may last much longer
        return is_needed
