"""Expansions of the reductions."""

from typing import Any, cast

from ingest import ops
from ingest.expansions.steps import Table, converted, like, size_of
from ingest.ir import DType, Node
from ingest.ops.rules import INT64_MAX
from ingest.tracing.traced import Traced


def boolean_extreme(node: Node, x: Traced, axes: Traced | None) -> Any:
    """ReduceMax or ReduceMin in int32. With nothing to reduce that is an extreme, so no cast leads back."""
    if x.value.dtype is not DType.BOOL:
        return None
    return ops.Greater()(cast(ops.Op, node.op)(converted(x, DType.INT32), axes), 0)


def double_l2(node: Node, x: Traced, axes: Traced | None) -> Any:
    """ONNX's body takes the root in float32."""
    op = cast(ops.ReduceL2, node.op)
    if x.value.dtype is not DType.FLOAT64:
        return None
    squares = ops.ReduceSumSquare(keepdims=op.keepdims, noop_with_empty_axes=op.noop_with_empty_axes)
    return ops.Sqrt()(squares(x, axes))


def log_sum_exp(node: Node, x: Traced, axes: Traced | None) -> Any:
    """With each row's largest element taken off first, since the `exp(x)` of ONNX's body overflows."""
    op = cast(ops.ReduceLogSumExp, node.op)
    if not x.value.dtype.is_float:
        return None
    total = ops.ReduceSum(noop_with_empty_axes=op.noop_with_empty_axes)
    largest = ops.ReduceMax(noop_with_empty_axes=op.noop_with_empty_axes)(x, axes)
    is_finite = ops.Equal()(ops.Sub()(largest, largest), like(x, 0))
    shift = ops.Where()(is_finite, largest, like(x, 0))
    kept = ops.Add()(ops.Log()(total(ops.Exp()(ops.Sub()(x, shift)), axes)), shift)
    return total.replace(keepdims=op.keepdims)(kept, axes)  # sums of one element, which drop the axes


def last_extreme(node: Node, x: Traced) -> Any:
    """ArgMax or ArgMin that takes the last of equal elements."""
    op = cast(ops.ArgMax | ops.ArgMin, node.op)
    if not op.select_last_index:
        return None
    first = op.replace(select_last_index=False)(ops.Slice()(x, [-1], [-INT64_MAX], [op.axis], [-1]))
    return ops.Sub()(ops.Sub()(size_of(x, op.axis), 1), first)


TABLE: Table = {
    ops.ReduceMax: boolean_extreme,
    ops.ReduceMin: boolean_extreme,
    ops.ReduceL2: double_l2,
    ops.ReduceLogSumExp: log_sum_exp,
    ops.ArgMax: last_extreme,
    ops.ArgMin: last_extreme,
}
