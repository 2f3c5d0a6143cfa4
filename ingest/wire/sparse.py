"""Sparse constants, made dense a window at a time."""

from collections.abc import Iterator

import numpy as np

from ingest.buffers import Buffer
from ingest.ir import DType, MemoryData, SparseData, TensorData
from ingest.ir.data import INLINE_BYTES, encode_array, encode_count
from ingest.ir.dtypes import Array
from ingest.options import Limits
from ingest.wire.tensors import invalid

_WINDOW_ELEMENTS = 1 << 20


def densify(name: str, sparse: SparseData, limits: Limits) -> TensorData:
    dense = DenseData(name, sparse)
    size = dense.least_bytes
    limits.check("sparse_bytes", size, f"the dense size of the sparse tensor {name!r}")
    dense.positions()
    return MemoryData(dense.dtype, dense.shape, dense.tobytes()) if size <= INLINE_BYTES else dense


class DenseData(TensorData):
    """A sparse constant, whose dense bytes exist only while they are read."""

    __slots__ = ("_name", "_sparse")

    def __init__(self, name: str, sparse: SparseData) -> None:
        super().__init__(sparse.values.dtype, sparse.shape)
        self._name = name
        self._sparse = sparse

    @property
    def least_bytes(self) -> int:
        """`nbytes`, but without the text of strings, which would have to be read."""
        return self.size * (self.dtype.bits or 32) // 8

    def positions(self) -> Array:
        """The row-major position of each value."""
        values, indices = self._sparse.values, self._sparse.indices
        layouts = [(values.size,), (values.size, len(self.shape))]
        if not indices.dtype.is_integer or indices.shape not in layouts:
            raise invalid(self._name, f"has {values.size} sparse values, but indices of {indices!r}")
        given = indices.numpy().astype(np.int64)
        sizes = np.array(self.shape if given.ndim == 2 else self.size, np.int64)
        if ((given < 0) | (given >= sizes)).any():
            raise invalid(self._name, f"has a sparse index outside its dims {list(self.shape)}")
        if given.ndim == 1:
            return given
        strides = [int(np.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
        return given @ np.array(strides, np.int64)

    def chunks(self) -> Iterator[Buffer]:
        positions = self.positions()
        order = np.argsort(positions, kind="stable")
        positions, values = positions[order], self._sparse.values.numpy().ravel()[order]
        prefix = encode_count(self.size) if self.dtype is DType.STRING else b""
        yield prefix
        for start in range(0, self.size, _WINDOW_ELEMENTS):
            size = min(_WINDOW_ELEMENTS, self.size - start)
            window = np.full(size, "", object) if prefix else np.zeros(size, values.dtype)
            first, last = np.searchsorted(positions, [start, start + size])
            window[positions[first:last] - start] = values[first:last]
            yield encode_array(window, self.dtype)[len(prefix) :]
