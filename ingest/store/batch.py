"""The tensors of one ingestion, on their way into the store."""

import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from ingest.ir.data import Buffer, TensorData
from ingest.storage.files import sync, unique_name
from ingest.store.arrays import Store
from ingest.store.layout import METADATA, Layout
from ingest.store.writing import write_array

_THREADS = 4  # each maps one window at a time
_WORTH_A_THREAD = 1 << 18


class Batch:
    """Hashes tensors in the background, and stages in `folder` those that the store lacks.

    Nothing enters the store before `commit`, so the caller can first check that its source held still.
    `on_read` is told of every read from a tensor, on any thread. Each is read twice, or counts as if it were.
    """

    def __init__(
        self,
        store: Store,
        folder: Path,
        *,
        compress: bool = False,
        on_read: Callable[[int], None] = lambda count: None,
    ) -> None:
        self._store = store
        self._folder = folder
        self._compress = compress
        self._on_read = on_read
        self._pool = ThreadPoolExecutor(_THREADS, "store")
        self._abandoned = False
        self._digests: dict[Hashable, Future[str] | str] = {}
        self._tensors: dict[str, tuple[TensorData, Layout]] = {}
        self._staged: dict[str, tuple[Path, Layout]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._abandoned = True
        self._pool.shutdown(cancel_futures=True)

    def add(self, key: Hashable, data: TensorData) -> None:
        """Take a tensor, unless one with this key was taken before."""
        if key not in self._digests:
            is_quick = data.size < _WORTH_A_THREAD and len(self._digests) < _THREADS
            self._digests[key] = self._take(data) if is_quick else self._pool.submit(self._take, data)

    def digest(self, key: Hashable) -> str:
        """Waits until that tensor is staged or found in the store."""
        digest = self._digests[key]
        return digest if isinstance(digest, str) else digest.result()

    def digests(self) -> list[str]:
        return sorted({self.digest(key) for key in self._digests})

    def restage_missing(self) -> None:
        """Stage the tensors that were in the store when they were hashed, but have left it since."""
        for digest in self.digests():
            if digest not in self._staged and not self._store.holds(digest):
                self._stage(digest)

    def commit(self) -> int:
        """Make every tensor a durable part of the store. Returns the number of bytes that this added."""
        digests = self.digests()
        sync(self._staged_paths())
        added = 0
        for digest, (folder, layout) in self._staged.items():
            if self._store.enter(digest, folder):
                added += layout.file_bytes
            else:  # the job's folder may last long after the job
                shutil.rmtree(folder, ignore_errors=True)
        self._store.sync(digests)
        return added

    def _staged_paths(self) -> Iterable[Path]:
        for folder, layout in self._staged.values():
            yield from (folder / layout.chunk_name, folder / METADATA, folder)

    def _take(self, data: TensorData) -> str:
        hasher, nbytes = data.hasher(), 0
        for chunk in self._read(data):
            hasher.update(chunk)
            nbytes += len(chunk)
        digest = hasher.hexdigest()
        mine = data, Layout.plan(str(data.dtype), data.shape, nbytes)
        # Of equal tensors on several threads, `setdefault` picks one.
        if self._tensors.setdefault(digest, mine) is mine and not self._store.holds(digest):
            self._stage(digest)
        else:
            self._on_read(nbytes)
        return digest

    def _stage(self, digest: str) -> None:
        data, layout = self._tensors[digest]
        folder = self._folder / unique_name()
        layout = write_array(folder, layout, lambda: self._read(data), compress=self._compress)
        self._staged[digest] = folder, layout

    def _read(self, data: TensorData) -> Iterator[Buffer]:
        for chunk in data.chunks():
            if self._abandoned:
                raise CancelledError
            yield chunk
            self._on_read(len(chunk))
