"""Arrays of other storages on the local disk: checked, bounded, and shared by a user's processes.

The cache is a store in a folder, so that arrays enter whole, and claims keep them from being dropped.
"""

from __future__ import annotations

import os
import shutil
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from ingest.cancellation import holding
from ingest.errors import IngestError
from ingest.storage.files import writing
from ingest.storage.folder import Folder
from ingest.storage.folder_leases import FolderLeases
from ingest.storage.leases import Lease
from ingest.tensor_store.arrays import key_of
from ingest.tensor_store.folder_store import FolderStore
from ingest.tensor_store.layout import METADATA, Layout

Download = tuple[Layout, Iterable[bytes | memoryview]]
"""An array's layout, and the content of its chunk file."""


class _Arrivals(FolderStore):
    """Arrays that are checked before they enter the cache. They lie side by side, and leave no subfolder."""

    def location(self, digest: str) -> str:
        return f"{self.storage.url}/{os.path.basename(key_of(digest))}"


class _SharedLease:
    """One lease for all downloads that overlap, since deleting its folder may wait for the disk."""

    _lease: Lease

    def __init__(self, leases: FolderLeases) -> None:
        self._leases = leases
        self._lock = threading.Lock()
        self._holders = 0
        self._taken = ExitStack()

    @contextmanager
    def held(self) -> Iterator[Lease]:
        with self._lock:
            if not self._holders or self._leases.is_lost(self._lease.id):  # a user may delete the cache
                self._lease = self._taken.enter_context(self._leases.take_private())
            self._holders += 1
            lease = self._lease
        try:
            yield lease
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._taken.close()


class Cache:
    """A local folder of checked arrays. It holds over `limit` bytes only while so many are in use."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.store = FolderStore(Folder(folder))
        self.limit = limit
        self._lock = threading.Lock()
        self._array_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._unused = 0
        """How much may be added before the folder is measured again."""
        self._shared_leases: dict[int, _SharedLease] = {}
        """By process, since a fork must not write under a lease that its parent ends."""

    def __reduce__(self) -> tuple[object, ...]:
        return Cache, (self.store.storage.path, self.limit)

    def get(self, digest: str, download: Callable[[], Download]) -> Layout:
        """Have a sound copy of an array in `store`."""
        with self._lock:
            array_lock = self._array_locks.setdefault(digest, threading.Lock())
        with holding(array_lock):
            with suppress(IngestError, FileNotFoundError):
                layout = _check(self.store, digest)
                with suppress(OSError):
                    os.utime(self.store.folder(digest))
                return layout
            return self._add(digest, *download())

    def _add(self, digest: str, layout: Layout, chunks: Iterable[bytes | memoryview]) -> Layout:
        shared = self._shared_leases.setdefault(os.getpid(), _SharedLease(self.store.storage.leases))
        with writing(self.store.storage.path), shared.held() as lease:
            self._make_room(layout.file_bytes)
            arrivals = _Arrivals(Folder(lease.folder))
            (folder := arrivals.folder(digest)).mkdir()
            try:
                with open(folder / layout.chunk_name, "wb") as file:
                    file.writelines(chunks)
                    if layout.compressed_bytes:  # a racing writer's codec may have given another size
                        layout = msgspec.structs.replace(layout, compressed_bytes=file.tell())
                (folder / METADATA).write_bytes(msgspec.json.encode(layout.metadata()))
                _check(arrivals, digest)
                self.store.place(digest, folder, layout, heals=True, durable=False)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        return layout

    def _make_room(self, needed: int) -> None:
        """Drop the arrays that were used longest ago. Other processes add too, so it measures often."""
        with self._lock:
            if needed > self._unused:
                leases = self.store.storage.leases
                leases.sweep()
                sizes, step = self.store.sizes(), self.limit // 16
                excess, pinned, doomed = sizes.total() + needed + step - self.limit, leases.claimed(), []
                for digest in sorted(sizes.keys() - pinned, key=self._last_use) if excess > 0 else ():
                    if excess > 0:
                        doomed.append(digest)
                        excess -= sizes[digest]
                if doomed:
                    with leases.condemning(doomed) as collector:
                        collector.delete([*map(key_of, set(doomed) - leases.claimed())])
                self._unused = needed + step
            self._unused -= needed

    def _last_use(self, digest: str) -> int:
        try:
            return os.stat(self.store.folder(digest)).st_mtime_ns
        except OSError:
            return 0

    @contextmanager
    def pinning(self, digests: Collection[str]) -> Iterator[None]:
        """No process drops these arrays during the block. Afterwards, the bound holds again."""
        with self.store.storage.leases.take_private() as lease:
            self.store.storage.leases.claim(lease.id, digests)
            yield
        self._unused = -1
        self._make_room(0)

    @contextmanager
    def temporary(self) -> Iterator[Cache]:
        """An empty cache of its own."""
        with self.store.storage.leases.take_private() as lease:
            yield Cache(lease.folder / "cache", min(self.limit, 1 << 30))


def _check(store: FolderStore, digest: str) -> Layout:
    """Each process checks a copy for itself, since the cache is never synced."""
    from ingest.tensor_store.stored_data import StoredData

    (data := StoredData.open(store, digest)).check_once()
    return data.layout
