"""Expansions of the reductions."""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import (
    Table,
    around_axis,
    converted,
    entries,
    like,
    padded_axis,
    reshaped,
    size_of,
    widened,
)
from ingest.ir import DType, Node
from ingest.ir.operator import values_by_name
from ingest.ops.axes import from_front
from ingest.ops.emitting import known_dtype, known_numbers
from ingest.ops.rules import INT64_MAX, normal_axes
from ingest.tracing.numpy_api.arguments import is_at_least
from ingest.tracing.traced import Traced


def _sibling(node: Node, cls: type[ops.Op]) -> Any:
    """Another operator of the node's family, with the node's attributes."""
    return cls(**values_by_name(node.op.attributes()))


def _precise(x: Traced) -> Any:
    """`x` in a float dtype in which its sums and squares do not overflow."""
    return widened(x) if known_dtype(x.value).is_float else converted(x, DType.FLOAT64)


def _reduced_axes(node: Node, x: Traced, axes: Traced | None) -> list[int] | None:
    """The axes in order, counted from the front. None if only run time can tell."""
    is_empty = axes is None or axes.value.shape == (0,)
    if x.value.rank is None or (axes is not None and not is_empty and not axes.value.is_constant):
        return None
    if axes is not None and not is_empty:
        return sorted({*normal_axes(known_numbers(axes.value, "axes"), x.ndim)})
    return [] if cast(ops.ReduceSum, node.op).noop_with_empty_axes else [*range(x.ndim)]


def _count(node: Node, x: Traced, axes: Traced | None, result: Traced) -> Any:
    """How many elements make each one of `result`, in its dtype. For none it is 1, so their mean is 0."""
    if (reduced := _reduced_axes(node, x, axes)) is None:
        count = ops.Div()(ops.Size()(x), ops.Max()(ops.Size()(result), 1))
    else:
        count = ops.ReduceProd(keepdims=False)(size_of(x, reduced)) if reduced[1:] else size_of(x, reduced[0])
    return ops.Max()(converted(count, result.value.dtype), 1)


def mean(node: Node, x: Traced, axes: Traced | None) -> Any:
    if _reduced_axes(node, x, axes) == []:
        return x
    total = _sibling(node, ops.ReduceSum)(_precise(x), axes)
    return converted(total / _count(node, x, axes, total), x.value.dtype)


def _as_rows(x: Traced, reduced: list[int]) -> tuple[Any, list[Any], Any]:
    """`x` with the `reduced` axes last, the sizes of the others, and how many elements are reduced."""
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count = math.prod(x.shape[axis] for axis in reduced)
    return x.transpose([*kept, *reduced]), [x.shape[axis] for axis in kept], count


def _as_result(node: Node, y: Traced, x: Traced, reduced: list[int]) -> Any:
    keeps = cast(ops.ReduceSum, node.op).keepdims
    return reshaped(y, [1 if a in reduced else n for a, n in enumerate(x.shape) if keeps or a not in reduced])


def mean_by_pool(node: Node, x: Traced, axes: Traced | None) -> Any:
    """As a GlobalAveragePool, of which onnxruntime lets only the first axis be empty."""
    reduced = _reduced_axes(node, x, axes)
    if not reduced or x.value.dtype not in (DType.FLOAT32, DType.FLOAT16):
        return None
    if not all(isinstance(x.shape[axis], int) and x.shape[axis] for axis in reduced):
        return None
    if reduced == [*range(2, x.ndim)] and isinstance(x.shape[1], int) and x.shape[1] and x.ndim <= 5:
        return _as_result(node, ops.GlobalAveragePool()(x), x, reduced)
    rows, _, count = _as_rows(x, reduced)
    return _as_result(node, ops.GlobalAveragePool()(reshaped(rows, [-1, 1, count, 1])), x, reduced)


def sum_by_mean(node: Node, x: Traced, axes: Traced | None) -> Any:
    if _reduced_axes(node, x, axes) == []:
        return x
    if not x.value.dtype.is_float:
        return None
    average = _sibling(node, ops.ReduceMean)(_precise(x), axes)
    return converted(average * _count(node, x, axes, average), x.value.dtype)


def sum_by_product(node: Node, x: Traced, axes: Traced | None) -> Any:
    """As a matrix product with a column of ones."""
    if not (reduced := _reduced_axes(node, x, axes)):
        return None
    rows, kept, count = _as_rows(x, reduced)
    ones = ops.Expand()(like(x, 1), [count, 1])
    return _as_result(node, ops.MatMul()(reshaped(rows, [*(kept or [1]), count]), ones), x, reduced)


def axis_by_axis(node: Node, x: Traced, axes: Traced | None) -> Any:
    """For axes that only run time knows: each in turn is the middle one of three."""
    count = None if axes is None or axes.value.is_constant else (axes.value.shape or [None])[0]
    if axes is None or not isinstance(count, int) or not 0 < count <= (x.value.rank or 0):
        return None
    op, y = cast(ops.ReduceSum, node.op), x
    step = op.replace(keepdims=not op.keepdims)  # either would do, but the node's own form looks like a cycle
    for axis in entries(axes):
        rows, before, after = around_axis(y, axis)
        shape = ops.Reshape()(ops.Concat(axis=0)(before, [1], after), [x.ndim])
        y = ops.Reshape(allowzero=True)(step(rows, [1]), shape)
    return y if op.keepdims else ops.Squeeze()(y, axes)


def l2(node: Node, x: Traced, axes: Traced | None) -> Any:
    """ONNX's body squares in the input's dtype, and takes the root in float32."""
    return converted(ops.Sqrt()(_sibling(node, ops.ReduceSumSquare)(_precise(x), axes)), x.value.dtype)


def log_sum(node: Node, x: Traced, axes: Traced | None) -> Any:
    return converted(ops.Log()(_sibling(node, ops.ReduceSum)(_precise(x), axes)), x.value.dtype)


def log_sum_exp(node: Node, x: Traced, axes: Traced | None) -> Any:
    """With each row's largest element taken off first, since the `exp(x)` of ONNX's body overflows."""
    op, wide = cast(ops.ReduceLogSumExp, node.op), _precise(x)
    total = ops.ReduceSum(noop_with_empty_axes=op.noop_with_empty_axes)
    largest = ops.ReduceMax(noop_with_empty_axes=op.noop_with_empty_axes)(wide, axes)
    limit = np.finfo(wide.dtype).max
    shift = ops.Clip()(largest, -limit, limit)  # an infinity less itself is NaN
    y = ops.Log()(total(ops.Exp()(wide - shift), axes)) + shift
    # Sums of one element drop the axes.
    return converted(y if op.keepdims else total.replace(keepdims=False)(y, axes), x.value.dtype)


def boolean_extreme(node: Node, x: Traced, axes: Traced | None) -> Any:
    """ReduceMax or ReduceMin in int32. An empty maximum is negative there, so a cast would make it true."""
    if x.value.dtype is not DType.BOOL:
        return None
    return ops.Greater()(cast(ops.Op, node.op)(converted(x, DType.INT32), axes), 0)


def _mirrored(x: Traced) -> Any:
    """Maps the dtype of `x` onto itself in the opposite order. Negation would overflow an integer."""
    if known_dtype(x.value).is_float:
        return -x
    if x.value.dtype is DType.BOOL:
        return ~x
    return like(x, -1 if x.dtype.kind == "i" else np.iinfo(x.dtype).max) - x


def opposite_extreme(node: Node, x: Traced, axes: Traced | None) -> Any:
    """`min(x) = -max(-x)`, and the other way round."""
    opposite = ops.ReduceMax if isinstance(node.op, ops.ReduceMin) else ops.ReduceMin
    return _mirrored(_sibling(node, opposite)(_mirrored(x), axes))


def opposite_index(node: Node, x: Traced) -> Any:
    """`argmin(x) = argmax(-x)`, and the other way round."""
    return _sibling(node, ops.ArgMax if isinstance(node.op, ops.ArgMin) else ops.ArgMin)(_mirrored(x))


def last_index(node: Node, x: Traced) -> Any:
    """ArgMax or ArgMin that takes the last of equal elements."""
    op = cast(ops.ArgMax | ops.ArgMin, node.op)
    if not op.select_last_index:
        return None
    first = op.replace(select_last_index=False)(ops.Slice()(x, [-1], [-INT64_MAX], [op.axis], [-1]))
    return size_of(x, op.axis) - 1 - first


def index_by_top_k(node: Node, x: Traced) -> Any:
    """TopK too takes the first of equal elements."""
    op = cast(ops.ArgMax | ops.ArgMin, node.op)
    if op.select_last_index:
        return None
    _, places = ops.TopK(axis=op.axis, largest=isinstance(op, ops.ArgMax))(x, [1])
    return places if op.keepdims else ops.Squeeze()(places, [op.axis])


def hardmax(node: Node, x: Traced) -> Any:
    axis = from_front(cast(ops.Hardmax, node.op).axis, x.ndim)
    places = ops.Reshape()(ops.Range()(0, x.shape[axis], 1), [0] + [1] * (x.ndim - 1 - axis))
    if not is_at_least(x.shape[axis], 1):  # ArgMax needs an element, and never takes this last one
        x = padded_axis(x, axis, 0, 1, like(x, -np.inf))
    return converted(places == ops.ArgMax(axis=axis)(x), known_dtype(x.value))


TABLE: Table = {
    ops.ReduceMean: (mean, mean_by_pool),
    ops.ReduceSum: (sum_by_mean, sum_by_product, axis_by_axis),
    ops.ReduceProd: axis_by_axis,
    ops.ReduceL2: l2,
    ops.ReduceLogSum: log_sum,
    ops.ReduceLogSumExp: log_sum_exp,
    **dict.fromkeys((ops.ReduceMax, ops.ReduceMin), (boolean_extreme, axis_by_axis, opposite_extreme)),
    **dict.fromkeys((ops.ArgMax, ops.ArgMin), (last_index, opposite_index, index_by_top_k)),
    ops.Hardmax: hardmax,
}
