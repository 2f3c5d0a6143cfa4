"""Operators that reduce, rank or accumulate along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ingest.ir import Dim, DType, Value, dims
from ingest.ir.dtypes import Array
from ingest.ops import emitting
from ingest.ops.base import Draft, Op, Param, SameDtype, Tensor
from ingest.ops.changes import BecameInput, NegativeAxes
from ingest.ops.elementwise import Unary
from ingest.ops.movement import as_size, known_ints
from ingest.ops.rules import normal_axes, normal_axis, replaced, require, require_kind, unknown_shape

__all__ = [
    "ArgMax",
    "ArgMin",
    "CumProd",
    "CumSum",
    "LogCumSumExp",
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSum",
    "ReduceSumSquare",
    "TopK",
]


class _Reduce(SameDtype):
    axis_names = ("axes",)
    opset_changes = (NegativeAxes(11, "axes"), BecameInput(18, "axes", 1))

    keepdims: bool = True
    noop_with_empty_axes: bool = False

    def infer(self, x: Tensor, axes: Param | None = None) -> Tensor:
        require_kind("i", axes)
        require_kind("biuf", x)
        if (given := () if axes is None else axes.ints()) is None:
            if self.keepdims:
                return x.with_shape(1 if size == 1 else dims.unknown() for size in x.shape)
            assert axes is not None
            count = len(axes.entries())
            return x.with_shape(unknown_shape(x.rank - count) if count <= x.rank else None)
        if not (given or self.keepdims or self.noop_with_empty_axes):
            return x.with_shape(())
        reduced = self._axes(given, x.rank)
        kept = [(axis, size) for axis, size in enumerate(x.shape) if self.keepdims or axis not in reduced]
        return x.with_shape(1 if axis in reduced else size for axis, size in kept)

    def implied_axes(self, x: Tensor, axes: Tensor | None = None) -> tuple[int, ...]:
        return self._axes((), x.rank)

    def _axes(self, given: Sequence[int], rank: int) -> tuple[int, ...]:
        if not given and not self.noop_with_empty_axes:
            return tuple(range(rank))
        return tuple(sorted(set(normal_axes(given, rank))))

    def _rows(self, x: Array, given: Sequence[int]) -> Array:
        """`x` in the shape of the output, with a last axis for the elements that make each result."""
        axes = self._axes(given, x.ndim)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if self.keepdims or a in others]
        return x.transpose(*others, *axes).reshape(*shape, math.prod(x.shape[axis] for axis in axes))

    def fold(self, x: Array, axes: Array | None = None) -> Any:
        rows = self._rows(x, () if axes is None else axes.ravel().tolist())
        return self.reduce(rows.astype(np.float64) if x.dtype.kind == "f" else rows)

    def reduce(self, rows: Array) -> Any:
        return None

    def lower(self, node: Draft) -> Sequence[Value] | None:
        super().lower(node)
        if node.opset >= self.opset_changes[-1].since or not node.attributes.pop(
            "noop_with_empty_axes", False
        ):
            return None
        if "axes" in node.attributes:
            return None
        # Each element is reduced alone, which still squares it or takes its logarithm.
        alone = emitting.emit(node, "Unsqueeze", node.inputs[0], [0])
        return [emitting.emit(node, self.op_type, alone, [0], keepdims=False)]


class _SymbolicReduce(_Reduce):
    def combine(self, row: list[Dim]) -> Dim:
        raise NotImplementedError

    def elements(self, x: Tensor, axes: Tensor | None = None) -> Any:
        if x.dtype.is_float or not x.elements:
            return None
        rows = self._rows(x.symbolic(), () if axes is None else known_ints(axes))
        listed = rows.reshape(-1, rows.shape[-1]).tolist()
        return [None if None in row else self.combine(row) for row in listed]


class ReduceSum(_SymbolicReduce):
    opset_changes = (NegativeAxes(11, "axes"), BecameInput(13, "axes", 1))

    def combine(self, row: list[Dim]) -> Dim:
        return dims.total(row)

    def reduce(self, rows: Array) -> Any:
        return rows.sum(-1)


class ReduceProd(_SymbolicReduce):
    def combine(self, row: list[Dim]) -> Dim:
        return dims.product(row)

    def reduce(self, rows: Array) -> Any:
        return rows.prod(-1)


def _is_ordered(x: Array) -> bool:
    """Whether there is something to compare, and no NaN, which runtimes rank differently."""
    return x.size > 0 and not np.isnan(x).any()


class ReduceMax(_SymbolicReduce):
    def combine(self, row: list[Dim]) -> Dim:
        return dims.maximum(*row)

    def reduce(self, rows: Array) -> Any:
        return rows.max(-1) if _is_ordered(rows) else None


class ReduceMin(_SymbolicReduce):
    def combine(self, row: list[Dim]) -> Dim:
        return dims.minimum(*row)

    def reduce(self, rows: Array) -> Any:
        return rows.min(-1) if _is_ordered(rows) else None


class ReduceMean(_Reduce):
    def reduce(self, rows: Array) -> Any:
        return rows.mean(-1) if rows.size and rows.dtype.kind == "f" else None


class ReduceL1(_Reduce):
    def reduce(self, rows: Array) -> Any:
        return np.abs(rows).sum(-1)


class ReduceL2(_Reduce):
    def reduce(self, rows: Array) -> Any:
        return np.sqrt(np.square(rows).sum(-1)) if rows.dtype.kind == "f" else None


class ReduceSumSquare(_Reduce):
    def reduce(self, rows: Array) -> Any:
        return np.square(rows).sum(-1)


class ReduceLogSum(_Reduce): ...


class ReduceLogSumExp(_Reduce): ...


class _ArgExtreme(Op):
    axis_names = ("axis",)

    axis: int = 0
    keepdims: bool = True
    select_last_index: bool = False

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(DType.INT64, replaced(x.shape, self.axis, *[1] * self.keepdims))

    def unranked(self, x: Tensor) -> Tensor:
        return Tensor(DType.INT64)

    def _search(self, find: Callable[..., Any], x: Array) -> Any:
        if not _is_ordered(x):
            return None
        if not self.select_last_index:
            return find(x, self.axis, keepdims=self.keepdims)
        return x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=self.keepdims)


class ArgMax(_ArgExtreme):
    def fold(self, x: Array) -> Any:
        return self._search(np.argmax, x)


class ArgMin(_ArgExtreme):
    def fold(self, x: Array) -> Any:
        return self._search(np.argmin, x)


class TopK(Op):
    axis_names = ("axis",)
    opset_changes = (BecameInput(10, "k", 1, "vector of one"),)

    axis: int = -1
    largest: bool = True
    sorted: bool = True

    def infer(self, x: Tensor, k: Param) -> tuple[Tensor, Tensor]:
        require_kind("iuf", x)
        require_kind("i", k)
        require(k.size in (None, 1), f"k must have one element, not {k.size}")
        count = as_size(k.elements[0] if k.elements else None, "k")
        length = x.shape[normal_axis(self.axis, x.rank)]
        require(not dims.at_most(length + 1, count), f"k is {count}, but the axis has only {length}")
        shape = replaced(x.shape, self.axis, count)
        return x.with_shape(shape), Tensor(DType.INT64, shape)

    def unranked(self, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return Tensor(x.dtype), Tensor(DType.INT64)

    def fold(self, x: Array, k: Array) -> tuple[Array, Array] | None:
        if not self.sorted or not _is_ordered(x):
            return None
        keys = x if not self.largest else -x if x.dtype.kind == "f" else ~x
        order = np.argsort(keys, self.axis, kind="stable").take(np.arange(k.item()), self.axis)
        return np.take_along_axis(x, order, self.axis), order


class _Cumulative(SameDtype):
    axis_names = ("axis",)

    function: ClassVar[np.ufunc]

    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Tensor, axis: Param) -> Tensor:
        require_kind("iuf", x)
        require_kind("i", axis)
        require(axis.size in (None, 1), f"axis must have one element, not {axis.size}")
        normal_axes(axis.ints() or (), x.rank)
        return x.with_shape(x.shape)

    def fold(self, x: Array, axis: Array) -> Array:
        direction = -1 if self.reverse else 1
        lines = np.moveaxis(x, axis.item(), 0)[::direction]
        if self.exclusive:
            lines = np.concatenate([np.full_like(lines[:1], self.function.identity), lines[:-1]])
        return np.moveaxis(self.function.accumulate(lines, 0, x.dtype)[::direction], 0, axis.item())

    def elements(self, x: Tensor, axis: Tensor) -> Array | None:
        if x.dtype.is_float or None in x.entries():
            return None
        return self.fold(x.symbolic(), np.array(known_ints(axis)))


class CumSum(_Cumulative):
    function = np.add


class CumProd(_Cumulative):
    function = np.multiply


class LogCumSumExp(Unary):
    axis_names = ("axis",)

    axis: int = 0

    def infer(self, x: Tensor) -> Tensor:
        normal_axis(self.axis, x.rank)
        return x.with_shape(x.shape)
