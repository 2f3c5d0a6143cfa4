"""Stored tensors as `TensorData`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from mmap import mmap
from pathlib import Path

from blake3 import blake3

from ingest.errors import Code, IngestError, unreadable
from ingest.ir.data import Buffer, TensorData, decode_array
from ingest.ir.dtypes import Array, DType
from ingest.storage.mapping import map_file
from ingest.store.arrays import Store, damaged
from ingest.store.layout import INDEX_ENTRY, Layout

_WINDOW_BYTES = 4 << 20
_TRIES = 5


def checked(chunks: Iterable[Buffer], hasher: blake3, digest: str, mismatch: IngestError) -> Iterator[bytes]:
    """Copies of `chunks`, which nobody else can change. The last comes only if all have this digest."""
    held = None
    for chunk in chunks:
        for start in range(0, len(chunk), _WINDOW_BYTES):
            if held is not None:
                yield held
            hasher.update(held := bytes(chunk[start : start + _WINDOW_BYTES]))
    if hasher.hexdigest() != digest:
        raise mismatch
    if held is not None:
        yield held


def can_reuse(store: Store, digest: str, suspects: Container[str]) -> bool:
    """Whether a new version may rely on what the store has under this digest."""
    if not store.checks_reuse:
        return digest not in suspects and store.holds(digest)
    try:
        StoredData.open(store, digest).check()
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        return False
    return True


class StoredData(TensorData):
    """The array `address` of a store, seen with `shape`. Nothing is read until it is needed."""

    __slots__ = ("_is_local", "_layout", "_mapping", "_store", "address")

    def __init__(self, store: Store, address: str, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self._store = store
        self.address = address
        self._layout: Layout | None = None
        self._is_local = False
        self._mapping: weakref.ref[mmap] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return StoredData, (self._store, self.address, self.dtype, self.shape)

    @classmethod
    def open(cls, store: Store, digest: str) -> StoredData:
        """The array with the dtype and shape under which it was stored."""
        layout = store.layout(digest)
        if (dtype := DType.__members__.get(layout.dtype.upper())) is None:
            raise damaged(digest, "has invalid metadata")
        data = cls(store, digest, dtype, layout.shape)
        data._layout = layout
        return data

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = self._store.layout(self.address)
        return self._layout

    @property
    def path(self) -> Path:
        """The chunk file. Unless it is compressed, it starts with the tensor's bytes."""
        if not self._is_local:
            self._layout, self._is_local = self._store.local(self.address), True
        return self._store.folder(self.address) / self.layout.chunk_name

    @property
    def array(self) -> str:
        """The digest of the array that holds the bytes."""
        return self.address

    def mapped_at(self) -> tuple[Path, int] | None:
        """The file and the offset at which the bytes lie as they are, unless they are compressed."""
        path = self.path
        return None if self.layout.compressed_bytes else (path, 0)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.dtype is DType.STRING else super().nbytes

    @property
    def base(self) -> TensorData:
        return self if self.shape == self.layout.shape else self._as_stored()

    def _as_stored(self) -> StoredData:
        return self.open(self._store, self.address)

    @property
    def digest(self) -> str:
        return self.address if self.shape == self.layout.shape else super().digest

    def chunks(self) -> Iterator[Buffer]:
        """The bytes, checked against the digest before the last of them are given out."""
        mismatch = damaged(self.array, "does not match its digest")
        yield from checked(self.windows(0, self.layout.nbytes), self.base.hasher(), self.address, mismatch)

    def windows(self, offset: int, length: int) -> Iterator[bytes]:
        """A range of any length, unchecked."""
        with self._descriptor() as descriptor:
            layout, end = self.layout, offset + length
            step = layout.chunk_bytes if layout.compressed_bytes else _WINDOW_BYTES
            while offset < end:
                count = min(end - offset, step - offset % step)
                if layout.compressed_bytes:
                    yield self._decompressed(descriptor, layout, offset // step)[offset % step :][:count]
                else:
                    yield os.pread(descriptor, count, offset)
                offset += count

    def check(self) -> None:
        """Raise unless this reader and zarr both get the bytes that the digest stands for."""
        for _ in self.chunks():
            pass
        if not (layout := self.layout).compressed_bytes:
            index = self.read_encoded(layout.file_bytes - layout.index_bytes, layout.index_bytes)
            if index != layout.index():
                raise damaged(self.address, "has a wrong index, which only zarr needs")

    def read_encoded(self, offset: int, length: int) -> bytes:
        """A range of the chunk file."""
        with self._descriptor() as descriptor:
            return os.pread(descriptor, length, offset)

    def read(self, offset: int, length: int) -> bytes:
        """A range of the tensor's bytes, unchecked."""
        return b"".join(self.windows(offset, min(length, self.layout.nbytes - offset)))

    def numpy(self) -> Array:
        """Mapped, and so unchecked, unless the array is compressed."""
        return decode_array(self.buffer(), self.dtype, self.shape)

    def buffer(self) -> memoryview:
        if self.mapped_at() is None:
            whole = bytearray()
            for chunk in self.chunks():
                whole += chunk
            return memoryview(whole).toreadonly()
        if self._mapping is None or (mapping := self._mapping()) is None:
            with self._descriptor() as descriptor:
                mapping = map_file(descriptor, self.layout.nbytes)
            self._mapping = weakref.ref(mapping)
        return memoryview(mapping)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        """The file may have been cut, healed into another encoding or dropped from a cache meanwhile."""
        for _ in range(_TRIES):
            try:
                with open(self.path, "rb", buffering=0) as file:
                    if os.fstat(file.fileno()).st_size == self.layout.file_bytes:
                        yield file.fileno()
                        return
            except FileNotFoundError:
                pass
            except OSError as error:
                raise unreadable(self.path, error) from error
            self._is_local = False
        raise damaged(self.address, "is missing")

    def _decompressed(self, descriptor: int, layout: Layout, number: int) -> bytes:
        from ingest.store.compression import decompress

        start, size = 0, layout.file_bytes
        if layout.split:
            entry = layout.file_bytes - layout.index_bytes + number * INDEX_ENTRY.size
            start, size = INDEX_ENTRY.unpack(os.pread(descriptor, INDEX_ENTRY.size, entry))
        if start + size > layout.file_bytes:
            raise damaged(self.address, "has a wrong index")
        try:
            return decompress(os.pread(descriptor, size, start), layout.chunk_bytes)
        except ValueError:
            raise damaged(self.address, "cannot be decompressed") from None
