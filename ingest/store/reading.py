"""Stored tensors as `TensorData`."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ingest.errors import unreadable
from ingest.ir.data import WINDOW_BYTES, Buffer, TensorData, decode_array
from ingest.ir.dtypes import Array, DType
from ingest.store.arrays import Store, damaged
from ingest.store.layout import CHUNK_BYTES, INDEX_ENTRY, Layout

# Each mapping holds a file descriptor, so past this many, small tensors are copied instead.
_MOST_MAPPINGS = 128
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class StoredData(TensorData):
    """The array `address` of a store, seen with `shape`. Nothing is read until it is needed."""

    __slots__ = ("_layout", "_store", "address")

    def __init__(self, store: Store, address: str, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self._store = store
        self.address = address
        self._layout: Layout | None = None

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
        return self._store.folder(self.address) / self.layout.chunk_name

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.dtype is DType.STRING else super().nbytes

    @property
    def base(self) -> TensorData:
        return self if self.shape == self.layout.shape else self.open(self._store, self.address)

    @property
    def digest(self) -> str:
        return self.address if self.shape == self.layout.shape else super().digest

    def chunks(self) -> Iterator[Buffer]:
        """The bytes, checked against the digest before the last of them are given out."""
        hasher, layout = self.base.hasher(), self.layout
        step = layout.chunk_bytes if layout.compressed_bytes else WINDOW_BYTES
        for start in range(0, layout.nbytes or 1, step):
            chunk = self.read(start, min(step, layout.nbytes - start))
            hasher.update(chunk)
            if start + step >= layout.nbytes and hasher.hexdigest() != self.address:
                raise damaged(self.address, "does not match its digest")
            yield chunk

    def check(self) -> None:
        """Raise unless this reader and zarr both get the bytes that the digest stands for."""
        for _ in self.chunks():
            pass
        if not (layout := self.layout).compressed_bytes:
            with self._descriptor() as descriptor:
                index = os.pread(descriptor, layout.index_bytes, layout.file_bytes - layout.index_bytes)
            if index != layout.index():
                raise damaged(self.address, "has a wrong index")

    def read(self, offset: int, length: int) -> bytes:
        """A range of the tensor's bytes, unchecked."""
        with self._descriptor() as descriptor:
            if not self.layout.compressed_bytes:
                return os.pread(descriptor, length, offset)
            step = self.layout.chunk_bytes
            numbers = range(offset // step, -(-(offset + length) // step))
            content = b"".join([self._decompressed(descriptor, number) for number in numbers])
        return content[offset % step :][:length]

    def numpy(self) -> Array:
        """Mapped, and so unchecked, unless the array is compressed."""
        layout = self.layout
        content: Buffer
        if layout.compressed_bytes or (layout.nbytes <= CHUNK_BYTES and len(_mappings) >= _MOST_MAPPINGS):
            whole = bytearray()
            for chunk in self.chunks():
                whole += chunk
            content = memoryview(whole).toreadonly()
        else:
            with self._descriptor() as descriptor:
                mapping = mmap.mmap(descriptor, layout.nbytes, access=mmap.ACCESS_READ)
            _mappings.add(mapping)
            content = memoryview(mapping)
        return decode_array(content, self.dtype, self.shape)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                # It may have been cut, or healed into another encoding, since its layout was read.
                if os.fstat(file.fileno()).st_size != self.layout.file_bytes:
                    self._layout = self._store.layout(self.address)
                yield file.fileno()
        except FileNotFoundError:
            raise damaged(self.address, "is missing") from None
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _decompressed(self, descriptor: int, number: int) -> bytes:
        from ingest.store.compression import decompress

        layout = self.layout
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
