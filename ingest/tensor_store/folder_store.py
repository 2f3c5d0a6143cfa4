"""The store of a local folder."""

import os
import shutil
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ingest.errors import Code, tolerating, unreadable
from ingest.storage.base import Chunks
from ingest.storage.files import read_file, rename_if_absent, sync, unique_name, writing
from ingest.storage.folder import Folder
from ingest.storage.parallel import on_all_cores
from ingest.tensor_store.arrays import (
    DELTA_CHUNK,
    VALUES,
    DeltaCheck,
    Found,
    WritableStore,
    Written,
    damaged,
    parse_layout,
)
from ingest.tensor_store.layout import METADATA, Layout


class FolderStore(WritableStore):
    """Its arrays are read and mapped where they lie."""

    storage: Folder
    reads_in_place = True

    def __init__(self, storage: Folder, *, checks_on_use: bool = True) -> None:
        self.storage = storage
        self.checks_on_use = checks_on_use
        self.path = storage.path / VALUES

    def layout(self, digest: str) -> Layout:
        folder = self.location(digest)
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
