"""Expansions of the normalisations and of Softmax.

ONNX's bodies subtract the squared mean from the mean square, which loses the variance beside a large mean.
The steps here are in the order that runtimes know, so that one with a fused kernel can use it again.
"""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, in_float32, like, padded_axis, reshaped, widened
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype, known_rank
from ingest.ops.normalization import OverTrailingAxes
from ingest.ops.rules import INT64_MAX
from ingest.tracing.traced import Traced

_WIDEST_LRN = 1024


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
    # A Cast in front of the Mul would make onnxruntime fuse half floats into a node of mixed dtypes.
    factor = widened(scale)
    y = ops.Mul()(converted(standard, known_dtype(factor.value)), factor)
    y = y if bias is None else ops.Add()(y, widened(bias))
    statistics = (converted(one, op.stash_type) for one in (*means, ops.Reciprocal()(deviation)))
    return [converted(y, known_dtype(scale.value)), *statistics][: len(node.outputs)]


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
    wide = widened(x)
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


def in_groups_fused(node: Node, x: Traced, gamma: Traced, beta: Traced, *added: Traced | None) -> Any:
    """onnxruntime's GroupNorm, and its SkipGroupNorm, which also gives the sum that it normalises."""
    op = cast(microsoft.GroupNorm, node.op)
    total = widened(x)
    for term in (widened(term) for term in added if term is not None):
        if term.ndim < x.ndim:  # a bias of [C], or a skip of [N, C]
            between = range(term.ndim - 1, term.ndim + x.ndim - 3)
            term = np.expand_dims(term, [axis + (not op.channels_last) for axis in between])
        total = total + term
    planes = np.moveaxis(total, -1, 1) if op.channels_last else total
    scale, bias = (converted(one, total.value.dtype) for one in (gamma, beta))
    y = ops.GroupNormalization(num_groups=op.groups, epsilon=op.epsilon)(planes, scale, bias)
    y = np.moveaxis(y, 1, -1) if op.channels_last else y
    results = y * ops.Sigmoid()(y) if op.activation else y, total
    return [converted(result, x.value.dtype) for result in results[: len(node.outputs)]]


@in_float32
def mean_variance(node: Node, x: Traced) -> Any:
    op = cast(ops.MeanVarianceNormalization, node.op)
    centred = x - ops.ReduceMean()(x, [*op.axes])
    return centred / (ops.Sqrt()(ops.ReduceMean()(centred * centred, [*op.axes])) + op.epsilon)


@in_float32
def unit_norm(node: Node, x: Traced) -> Any:
    """LpNormalization, which divides by 1 where the norm is 0."""
    op = cast(ops.LpNormalization, node.op)
    if op.p not in (1, 2):
        return None
    norm = (ops.ReduceL1() if op.p == 1 else ops.ReduceL2())(x, [op.axis])
    return x / (norm + converted(norm == 0, x.value.dtype))


@in_float32
def local_response(node: Node, x: Traced) -> Any:
    """Each channel's neighbours are slices of the padded squares."""
    op = cast(ops.LRN, node.op)
    if op.size > _WIDEST_LRN:
        raise Inexpressible(f"a size above {_WIDEST_LRN} would take too many nodes")
    squares = padded_axis(x * x, 1, (op.size - 1) // 2, op.size // 2)
    shifted = (ops.Slice()(squares, [at], [at + 1 - op.size or INT64_MAX], [1]) for at in range(op.size))
    return x * ops.Pow()(ops.Sum()(*shifted) * (op.alpha / op.size) + op.bias, -op.beta)


@in_float32
def softmax(node: Node, x: Traced) -> Any:
    """Softmax or its logarithm, with each row's largest element taken off, so that no power overflows."""
    axes = [cast(ops.Softmax, node.op).axis]
    shifted = x - ops.ReduceMax()(x, axes)
    powers = ops.Exp()(shifted)
    total = ops.ReduceSum()(powers, axes)
    return ops.Div()(powers, total) if isinstance(node.op, ops.Softmax) else shifted - ops.Log()(total)


TABLE: Table = {
    OverTrailingAxes: layer,
    ops.GroupNormalization: in_groups,
    **dict.fromkeys((microsoft.GroupNorm, microsoft.SkipGroupNorm), in_groups_fused),
    ops.InstanceNormalization: per_instance,
    ops.BatchNormalization: per_batch,
    ops.MeanVarianceNormalization: mean_variance,
    ops.LpNormalization: unit_norm,
    ops.LRN: local_response,
    ops.Softmax: softmax,
    ops.LogSoftmax: softmax,
}
