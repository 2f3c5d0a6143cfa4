"""Expansions of the normalisations and of Softmax.

ONNX's bodies subtract the squared mean from the mean square, which cancels. Runtimes fuse the forms here.
"""

import math
from typing import Any, cast

from ingest import ops
from ingest.expansions.steps import HALF_FLOATS, Table, converted, like, reshaped
from ingest.ir import DType, Node
from ingest.ops.axes import from_front
from ingest.ops.emitting import known_dtype, known_rank
from ingest.ops.normalization import OverTrailingAxes
from ingest.ops.rules import INT64_MAX
from ingest.tracing.traced import Traced


def _widened(x: Traced) -> Any:
    return converted(x, DType.FLOAT32) if x.value.dtype in HALF_FLOATS else x


def _axes(x: Traced, *axes: int) -> list[int]:
    """The axes from the front if the rank is known: onnxruntime ignores negative ones of an empty tensor."""
    return [from_front(axis, x.value.rank or 0) for axis in axes]


def _standardized(
    x: Traced, axes: list[int], epsilon: float, stash: DType = DType.FLOAT32, *, centred: bool = True
) -> tuple[Traced, list[Traced], Traced]:
    """`(x - mean) / deviation`, the mean if it is `centred`, and the deviation."""
    wide = x if x.value.dtype is DType.FLOAT64 else converted(x, stash)
    means = [ops.ReduceMean()(wide, axes)] if centred else []
    if centred:
        wide = ops.Sub()(wide, *means)
    variance = ops.ReduceMean()(ops.Pow()(wide, like(wide, 2)), axes)
    deviation = ops.Sqrt()(ops.Add()(variance, like(wide, epsilon)))
    return ops.Div()(wide, deviation), means, deviation


def _per_channel(vector: Traced, x: Traced) -> Any:
    """The vector in a shape that broadcasts along axis 1 of `x`."""
    return ops.Reshape()(vector, [0] + [1] * (x.ndim - 2)) if x.ndim > 2 else vector


def _in_rank_3(node: Node, x: Traced, *parameters: Traced) -> Any:
    """The node on an input of any rank, whose dims after the channels are joined."""
    rows = ops.Reshape()(x, ops.Concat(axis=0)([0, 0], ops.ReduceProd()(ops.Shape(start=2)(x))))
    y, *others = cast(ops.Op, node.op)(rows, *parameters, outputs=len(node.outputs))
    return [ops.Reshape(allowzero=True)(y, ops.Shape()(x)), *others]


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
        return _in_rank_3(node, x, scale, bias)
    batch, channels, *others = x.shape
    rows = reshaped(x, [batch, op.num_groups, math.prod(others, start=channels // op.num_groups)])
    standard, _, _ = _standardized(rows, [2], op.epsilon, op.stash_type)
    y = reshaped(converted(standard, known_dtype(x.value)), x.shape)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


def per_instance(node: Node, x: Traced, scale: Traced, bias: Traced) -> Any:
    if (x.value.rank or 0) < 3:
        return _in_rank_3(node, x, scale, bias)
    standard, _, _ = _standardized(x, [*range(2, x.ndim)], cast(ops.InstanceNormalization, node.op).epsilon)
    return converted(standard, known_dtype(x.value)) * _per_channel(scale, x) + _per_channel(bias, x)


def per_batch(node: Node, x: Traced, *parameters: Traced) -> Any:
    """With constant parameters, all but a Sub, a Mul and an Add is folded."""
    op, dtype = cast(ops.BatchNormalization, node.op), known_dtype(x.value)
    if x.value.rank is None:
        return _in_rank_3(node, x, *parameters)
    wide = _widened(x)
    scale, bias, *running = (converted(one, wide.value.dtype) for one in parameters)
    average, axes = ops.ReduceMean(keepdims=False), [0, *range(2, x.ndim)]
    mean = average(wide, axes) if op.training_mode else running[0]
    centred = wide - _per_channel(mean, x)
    variance = average(centred * centred, axes) if op.training_mode else running[1]
    y = centred * _per_channel(scale / ops.Sqrt()(variance + op.epsilon), x) + _per_channel(bias, x)
    updated = (
        converted(old * op.momentum + new * (1 - op.momentum), parameters[-1].value.dtype)
        for old, new, _ in zip(running, (mean, variance), node.outputs[1:], strict=False)
    )
    return [converted(y, dtype), *updated]


def mean_variance(node: Node, x: Traced) -> Any:
    op, wide = cast(ops.MeanVarianceNormalization, node.op), _widened(x)
    axes = _axes(x, *op.axes)
    centred = wide - ops.ReduceMean()(wide, axes)
    deviation = ops.Sqrt()(ops.ReduceMean()(centred * centred, axes))
    return converted(centred / (deviation + op.epsilon), x.value.dtype)


def unit_norm(node: Node, x: Traced) -> Any:
    """LpNormalization, which gives zeros where the norm is 0."""
    op, wide = cast(ops.LpNormalization, node.op), _widened(x)
    if op.p not in (1, 2):
        return None
    norm = (ops.ReduceL1() if op.p == 1 else ops.ReduceL2())(wide, _axes(x, op.axis))
    return converted(wide / (norm + converted(norm == 0, norm.value.dtype)), x.value.dtype)


def local_response(node: Node, x: Traced) -> Any:
    """Each channel's neighbours are slices of the padded squares."""
    op, wide = cast(ops.LRN, node.op), _widened(x)
    squares = ops.Pad()(wide * wide, [(op.size - 1) // 2, op.size // 2], None, [1])
    shifted = (ops.Slice()(squares, [at], [at + 1 - op.size or INT64_MAX], [1]) for at in range(op.size))
    energy = ops.Sum()(*shifted) * (op.alpha / op.size) + op.bias
    return converted(wide * ops.Pow()(energy, -op.beta), x.value.dtype)


def softmax(node: Node, x: Traced) -> Any:
    """Softmax or its logarithm, with each row's largest element taken off, so that no power overflows."""
    axes, wide = _axes(x, cast(ops.Softmax, node.op).axis), _widened(x)
    shifted = ops.Sub()(wide, ops.ReduceMax()(wide, axes))
    powers = ops.Exp()(shifted)
    total = ops.ReduceSum()(powers, axes)
    y = ops.Div()(powers, total) if isinstance(node.op, ops.Softmax) else shifted - ops.Log()(total)
    return converted(y, x.value.dtype)


TABLE: Table = {
    OverTrailingAxes: layer,
    ops.GroupNormalization: in_groups,
    ops.InstanceNormalization: per_instance,
    ops.BatchNormalization: per_batch,
    ops.MeanVarianceNormalization: mean_variance,
    ops.LpNormalization: unit_norm,
    ops.LRN: local_response,
    ops.Softmax: softmax,
    ops.LogSoftmax: softmax,
}
