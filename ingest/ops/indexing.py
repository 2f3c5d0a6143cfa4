"""Operators that read or write elements at given indices."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ingest.ir import Dim, DType, Expr, TensorType, Value, dims
from ingest.ir.dtypes import Array
from ingest.ops import catalog
from ingest.ops.base import Draft, NotKnown, Op, Param, SameDtype, Tensor
from ingest.ops.casting import Cast
from ingest.ops.changes import NegativeAxes, NewValues
from ingest.ops.generators import ConstantOfShape
from ingest.ops.movement import Movement
from ingest.ops.rules import (
    common_dtype,
    normal_axis,
    replaced,
    require,
    require_kind,
    require_rank,
    shaped,
    unknown_shape,
)

__all__ = [
    "Compress",
    "Gather",
    "GatherElements",
    "GatherND",
    "NonZero",
    "ReverseSequence",
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "TensorScatter",
    "Trilu",
    "Unique",
]

_MOST_COUNTED_BYTES = 64 << 10
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _in_range(index: Sequence[Array], shape: Sequence[int]) -> bool:
    return all(np.all((part >= -size) & (part < size)) for part, size in zip(index, shape, strict=False))


def _along_axis(indices: Array, axis: int) -> tuple[Array, ...]:
    """The full index of each element that `indices` names on one axis."""
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


class Gather(Movement):
    axis_names = ("axis",)
    opset_changes = (NegativeAxes(11, "axis"),)

    axis: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        require_kind("i", indices)
        return x.with_shape(replaced(x.shape, self.axis, *indices.shape))

    def fold(self, x: Array, indices: Array) -> Array | None:
        if not _in_range([indices], [x.shape[self.axis]]):
            return None
        return np.asarray(np.take(x, indices, self.axis), x.dtype)


class GatherElements(Movement):
    axis_names = ("axis",)
    counts_output_axes = True

    axis: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        require_kind("i", indices)
        rank = indices.rank if x.dims is None else x.rank
        normal_axis(self.axis, rank)
        return x.with_shape(shaped(indices, "the indices", rank))

    def fold(self, x: Array, indices: Array) -> Array | None:
        index = _along_axis(indices, self.axis)
        return x[index] if _in_range(index, x.shape) else None


class GatherND(Movement):
    batch_dims: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        require_kind("i", indices)
        batch = self.batch_dims
        require(0 <= batch < min(x.rank, indices.rank), f"`batch_dims` of {batch} does not fit the ranks")
        if not isinstance(depth := indices.shape[-1], int):
            raise NotKnown
        require(batch + depth <= x.rank, f"indices of length {depth} do not fit rank {x.rank}")
        return x.with_shape(indices.shape[:-1] + x.shape[batch + depth :])

    def fold(self, x: Array, indices: Array) -> Array | None:
        batch = self.batch_dims
        index: tuple[Any, ...] = (
            *np.indices(indices.shape[:-1], sparse=True)[:batch],
            *np.moveaxis(indices, -1, 0),
        )
        if not indices.shape[-1] or x.shape[:batch] != indices.shape[:batch] or not _in_range(index, x.shape):
            return None
        return np.asarray(x[index], x.dtype)


class _Scatter(Movement):
    data_inputs = (0, 2)
    opset_changes = (NewValues(18, "reduction", ("max", "min")), NewValues(29, "reduction", ("mean",)))

    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"

    def elements(self, *inputs: Tensor | None) -> Any:
        return super().elements(*inputs) if self.reduction == "none" else None

    def _scattered(self, x: Array, index: tuple[Array, ...], updates: Array) -> Array | None:
        if self.reduction == "mean" or not _in_range(index, x.shape):
            return None
        result = x.copy()
        if self.reduction != "none":
            _REDUCTIONS[self.reduction].at(result, index, updates)
            return result
        places = np.ravel_multi_index(index, x.shape[: len(index)], "wrap") if updates.size else np.empty(0)
        if np.unique(places).size < places.size:
            return None  # which update wins is undefined
        slices: tuple[Any, ...] = (*index, ...)  # with the ellipsis, a scalar update is unpacked too
        result[slices] = updates
        return result


class ScatterElements(_Scatter):
    axis_names = ("axis",)
    counts_output_axes = True

    axis: int = 0

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        require_kind("i", indices)
        dtype = common_dtype(x, updates)
        ranks = {tensor.rank for tensor in (x, indices, updates) if tensor.dims is not None}
        require(len(ranks) < 2, "the data, the indices and the updates differ in rank")
        if not ranks:
            return Tensor(dtype)
        normal_axis(self.axis, *ranks)
        return Tensor(dtype, shaped(x, "the data", *ranks))

    def fold(self, x: Array, indices: Array, updates: Array) -> Array | None:
        if indices.shape != updates.shape:
            return None
        return self._scattered(x, _along_axis(indices, self.axis), updates)

    def lower(self, node: Draft) -> None:
        super().lower(node)
        if node.opset < 11:
            node.op_type = "Scatter"


class Scatter(SameDtype):
    """Deprecated: it becomes ScatterElements."""

    axis: int = 0

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        return ScatterElements(axis=self.axis).infer(x, indices, updates)

    @classmethod
    def upgrade(cls, node: Draft) -> list[Value]:
        return [node.emit.add(catalog.configure(ScatterElements, node.attributes), *node.inputs)]


class ScatterND(_Scatter):
    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        require_kind("i", indices)
        require(indices.dims != (), "the indices must not be a scalar")
        return x.with_dtype(common_dtype(x, updates))

    def fold(self, x: Array, indices: Array, updates: Array) -> Array | None:
        depth = indices.shape[-1]
        if not 0 < depth <= x.ndim or updates.shape != indices.shape[:-1] + x.shape[depth:]:
            return None
        return self._scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates)


class TensorScatter(SameDtype):
    axis_names = ("axis",)
    counts_output_axes = True

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    def infer(self, past_cache: Tensor, update: Tensor, write_indices: Tensor | None = None) -> Tensor:
        rank = update.rank if past_cache.dims is None else past_cache.rank
        require_rank(update, "the update", rank)
        normal_axis(self.axis, rank)
        return Tensor(common_dtype(past_cache, update), shaped(past_cache, "the cache", rank))


class Trilu(Movement):
    upper: bool = True

    def infer(self, x: Tensor, k: Param | None = None) -> Tensor:
        require_kind("i", k)
        require(x.rank >= 2, f"the input must have rank 2 or more, not {x.rank}")
        return x.with_shape(x.shape)

    def fold(self, x: Array, k: Array | None = None) -> Array | None:
        if k is not None and k.size != 1:
            return None
        rows, columns = np.ogrid[: x.shape[-2], : x.shape[-1]]
        offset = 0 if k is None else k.item()
        kept = columns - rows >= offset if self.upper else columns - rows <= offset
        return np.where(kept, x, np.zeros((), x.dtype))


class ReverseSequence(SameDtype):
    batch_axis: int = 1
    time_axis: int = 0

    def infer(self, x: Tensor, sequence_lens: Tensor) -> Tensor:
        require({self.batch_axis, self.time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
        require(x.rank >= 2, f"the input must have rank 2 or more, not {x.rank}")
        return x.with_shape(x.shape)


def _count_nonzero(x: Tensor, length: Dim | None = None) -> Dim:
    """How many elements are not zero, among the first `length` if that is given."""
    if x.size == 0:
        return 0
    if x.elements is None or None in (flags := Cast(to=DType.BOOL).elements(x)):
        return dims.unknown()
    known = [(index, flag) for index, flag in enumerate(flags) if isinstance(flag, int | Expr)]
    return dims.total(flag if length is None else flag * dims.less(index, length) for index, flag in known)


class Compress(Movement):
    axis_names = ("axis",)

    axis: int | None = None

    def infer(self, x: Tensor, condition: Tensor) -> Tensor:
        require_kind("b", condition)
        length = dims.product(x.shape) if self.axis is None else x.shape[normal_axis(self.axis, x.rank)]
        count = _count_nonzero(condition, length)
        return x.with_shape((count,) if self.axis is None else replaced(x.shape, self.axis, count))

    def unranked(self, x: Tensor, condition: Tensor) -> Tensor:
        return x.with_shape(unknown_shape(1) if self.axis is None else None)

    def fold(self, x: Array, condition: Array) -> Array:
        return np.compress(
            condition.ravel()[: x.size if self.axis is None else x.shape[self.axis]], x, self.axis
        )


class NonZero(Op):
    def infer(self, x: Tensor) -> Tensor:
        # For a scalar, ONNX says 0 rows and onnxruntime gives 1.
        return Tensor(DType.INT64, (len(x.dims) if x.dims else dims.unknown(), _count_nonzero(x)))

    def fold(self, x: Array) -> Array:
        return np.array(np.nonzero(x))

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """`infer` sees few elements. PyTorch spells a range as the NonZero of any number of ones."""
        if node.attributes or len(node.inputs) != 1 or (count := _evident_count(node.inputs[0])) is None:
            return None
        indices = node.emit.add(cls(), node.inputs[0])
        indices.type = TensorType(DType.INT64, (len(node.inputs[0].shape or ()), count))
        return [indices]


def _evident_count(x: Value) -> Dim | None:
    """How many elements of a constant or a filled tensor are not zero."""
    if not x.shape or x.elements is not None or not x.dtype.is_native or x.dtype is DType.STRING:
        return None
    if x.data is not None:
        may_read = not x.is_unread and x.data.nbytes <= _MOST_COUNTED_BYTES
        return int(np.count_nonzero(x.numpy())) if may_read else None
    if x.producer is not None and isinstance(fill := x.producer.op, ConstantOfShape):
        return dims.product(x.shape) if fill.value is not None and fill.value.numpy().any() else 0
    return None


class Unique(Op):
    axis_names = ("axis",)

    axis: int | None = None
    sorted: bool = True

    def infer(self, x: Tensor) -> tuple[Tensor, ...]:
        count, length = unknown_shape(2)
        y = x.with_shape((count,) if self.axis is None else None)
        if x.dims is not None and self.axis is None:
            length = dims.product(x.dims)
        elif x.dims is not None and self.axis is not None:
            y, length = x.with_shape(replaced(x.dims, self.axis, count)), x.dims[self.axis]
        each = Tensor(DType.INT64, (count,))
        return y, each, Tensor(DType.INT64, (length,)), each
