"""Expansions of the normalisations.

ONNX's bodies subtract the squared mean from the mean square, which cancels. Runtimes fuse the forms here.
"""

from typing import Any, cast

from ingest import ops
from ingest.expansions.steps import HALF_FLOATS, Table, computed_as, converted, like
from ingest.ir import DType, Node
from ingest.ops.emitting import known_dtype, known_rank
from ingest.ops.normalization import OverTrailingAxes
from ingest.tracing.traced import Traced


def layer(node: Node, x: Traced, scale: Traced, bias: Traced | None = None) -> Any:
    """LayerNormalization or its RMS kin: the output, any mean, and the inverse deviation."""
    op = cast(OverTrailingAxes, node.op)
    axes = [*range(op.axis if op.axis < 0 else op.axis - known_rank(x.value), 0)]
    is_centred = isinstance(op, ops.LayerNormalization)
    standard, means, deviation = _standardized(x, axes, op.epsilon, op.stash_type, centred=is_centred)
    y = ops.Mul()(converted(standard, known_dtype(scale.value)), scale)
    statistics = (converted(one, op.stash_type) for one in (*means, ops.Reciprocal()(deviation)))
    return [y if bias is None else ops.Add()(y, bias), *statistics][: len(node.outputs)]


def in_groups(node: Node, x: Traced, scale: Traced, bias: Traced) -> Any:
    op = cast(ops.GroupNormalization, node.op)
    if x.value.rank is None:
        return None
    rows = ops.Reshape()(x, [0, op.num_groups, -1])
    standard, _, _ = _standardized(rows, [2], op.epsilon, op.stash_type, centred=True)
    y = ops.Reshape()(converted(standard, known_dtype(x.value)), ops.Shape()(x))
    scale, bias = (ops.Reshape()(one, [-1] + [1] * (x.ndim - 2)) for one in (scale, bias))
    return ops.Add()(ops.Mul()(y, scale), bias)


def _standardized(
    x: Traced, axes: list[int], epsilon: float, stash: DType, *, centred: bool
) -> tuple[Traced, list[Traced], Traced]:
    """`(x - mean) / deviation`, the mean if it is `centred`, and the deviation."""
    wide = x if x.value.dtype is DType.FLOAT64 else converted(x, stash)
    means = [ops.ReduceMean()(wide, axes)] if centred else []
    if centred:
        wide = ops.Sub()(wide, *means)
    variance = ops.ReduceMean()(ops.Pow()(wide, like(wide, 2)), axes)
    deviation = ops.Sqrt()(ops.Add()(variance, like(wide, epsilon)))
    return ops.Div()(wide, deviation), means, deviation


def half_mean_variance(node: Node, x: Traced) -> Any:
    """ONNX's body takes only float32."""
    return computed_as(DType.FLOAT32, node.op, x) if x.value.dtype in HALF_FLOATS else None


TABLE: Table = {
    OverTrailingAxes: layer,
    ops.GroupNormalization: in_groups,
    ops.MeanVarianceNormalization: half_mean_variance,
}
