"""Expansions of the conversions between real numbers and quantised codes."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, like, reshaped
from ingest.ir import DType, Node, dims
from ingest.ir.placeholders import may_inspect
from ingest.ops import microsoft
from ingest.ops.emitting import known_dtype, known_rank
from ingest.tracing.traced import Traced


def quantize(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    saturate = cast(ops.QuantizeLinear, node.op).saturate
    return ops.Cast(to=known_dtype(node.outputs[0]), saturate=saturate)(_float_codes(node, x, scale, zero))


def _float_codes(node: Node, x: Traced, scale: Traced, zero: Traced | None = None) -> Any:
    """QuantizeLinear up to its Cast. With no `precision` it divides in float32, as onnxruntime does."""
    op = cast(ops.QuantizeLinear, node.op)
    precision, code = op.precision or DType.FLOAT32, known_dtype(node.outputs[0])

    def encoded(x: Traced, scale: Traced, zero: Traced | None) -> Any:
        steps = converted(converted(x, precision) / converted(scale, precision), DType.FLOAT32)
        return as_codes(steps, zero, code)

    zero = None if is_zero(zero) else floats(zero)
    return by_group(encoded, op.axis, op.block_size, floats(x), floats(scale), zero)


def as_codes(steps: Traced, zero: Traced | None, code: DType) -> Any:
    """Multiples of a scale as the floats that a Cast turns into the nearest codes."""
    if code.is_float:
        return steps if zero is None else steps + floats(zero)
    whole = ops.Round()(steps)
    low = 0 if code.name.startswith("U") else -(1 << code.bits - 1)
    limits = like(steps, low), like(steps, low + (1 << code.bits) - 1)
    return ops.Clip()(whole if zero is None else whole + floats(zero), *limits)


def dequantize(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    op = cast(ops.DequantizeLinear, node.op)
    return converted(dequantized(op.axis, op.block_size, x, scale, zero), known_dtype(node.outputs[0]))


def narrow_pair(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    """Straight after QuantizeLinear, integers of 2 or 4 bits can stay floats, if the target lacks them."""
    source, code = x.value.producer, x.value.dtype
    if source is None or not isinstance(source.op, ops.QuantizeLinear) or code.is_native or code.is_float:
        return None
    inputs = (Traced(value, x.scope) for value in source.inputs if not value.is_omitted)
    return dequantize(node, _float_codes(source, *inputs), scale, zero)


def dequantize_at_run_time(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    """DequantizeLinear in steps that onnxruntime cannot fold into a constant.

    It does not fold a DequantizeLinear, so the scale is multiplied by one that gives 1.
    """
    scale = floats(scale) * ops.DequantizeLinear()(np.uint8(1), np.float32(1))
    paired = narrow_pair(node, x, scale, zero)
    return dequantize(node, x, scale, zero) if paired is None else paired


def dequantized(axis: int, block: int, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    """DequantizeLinear as float32 arithmetic. The zero points may be floats."""
    return by_group(scaled, axis, block, floats(x), floats(scale), None if is_zero(zero) else floats(zero))


def scaled(x: Traced, scale: Traced, zero: Traced | None) -> Any:
    """The float32 that codes stand for, by a scale and a zero point that broadcast to them."""
    return centred(x, zero, DType.FLOAT32) * floats(scale)


def centred(x: Traced, zero: Any, dtype: DType) -> Any:
    """Codes less their zero point, in a dtype that holds the differences."""
    return converted(x, dtype) if is_zero(zero) else converted(x, dtype) - converted(zero, dtype)


def is_zero(zero: Traced | None) -> bool:
    """Whether a zero point is absent, or a constant of zeros."""
    if zero is None or (data := zero.value.data) is None or not may_inspect(data):
        return zero is None
    return not any(np.frombuffer(part, np.uint8).any() for part in data.chunks())


def floats(x: Any) -> Any:
    return converted(x, DType.FLOAT32)


def by_group(function: Callable[..., Any], axis: int, block: int, x: Traced, *parameters: Any) -> Any:
    """`function(x, *parameters)`, with parameters per tensor, per index of an axis or per block."""

    def applied(x: Traced, spread: Callable[[Traced], Any]) -> Any:
        return function(x, *(None if each is None else spread(each) for each in parameters))

    if not block or is_single(parameters[0]):
        return applied(x, partial(along, axis=axis, x=x))
    axis %= known_rank(x.value)
    shape, length = x.shape, x.shape[axis]
    if not isinstance(length, int):
        owners = ops.Div()(ops.Range()(0, length, 1), block)
        return applied(x, lambda each: ops.Gather(axis=axis)(each, owners))
    before, after, count = shape[:axis], shape[axis + 1 :], -(-length // block)
    if missing := count * block - length:
        x = ops.Pad()(x, [0] * (len(shape) + axis) + [missing] + [0] * len(after))
    blocks = reshaped(x, [*before, count, block, *after])
    whole = reshaped(applied(blocks, lambda each: ops.Unsqueeze()(each, [axis + 1])), x.shape)
    return ops.Slice()(whole, [0], [length], [axis]) if missing else whole


def is_single(parameter: Traced) -> bool:
    return parameter.value.shape is not None and dims.product(parameter.value.shape) == 1


def along(parameter: Traced, axis: int, x: Traced) -> Any:
    """A scalar, or a vector that broadcasts along an axis of `x`."""
    if is_single(parameter) or x.value.rank == 0:
        return reshaped(parameter, [])
    following = -1 - axis if axis < 0 else known_rank(x.value) - 1 - axis
    return reshaped(parameter, [-1] + [1] * following)


def dynamic_quantize(node: Node, x: Traced) -> Any:
    """A tensor of zeros gets a scale of 1, where ONNX's body divides 0 by 0."""
    low = ops.Min()(ops.ReduceMin(keepdims=False)(x), like(x, 0))
    high = ops.Max()(ops.ReduceMax(keepdims=False)(x), like(x, 0))
    scale = ops.Where()(ops.Equal()(low, high), like(x, 1), (high - low) / 255)
    zero = ops.QuantizeLinear()(-low, scale)
    return ops.QuantizeLinear()(x, scale, zero), scale, zero


def onnx_conversion(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    """onnxruntime's own QuantizeLinear or DequantizeLinear as ONNX's."""
    op = cast(microsoft.QuantizeLinear | microsoft.DequantizeLinear, node.op)
    own = ops.QuantizeLinear if isinstance(op, microsoft.QuantizeLinear) else ops.DequantizeLinear
    return own(axis=1 if op.axis is None else op.axis)(x, scale, zero)


TABLE: Table = {
    ops.QuantizeLinear: quantize,
    ops.DequantizeLinear: (dequantize, narrow_pair),
    ops.DynamicQuantizeLinear: dynamic_quantize,
    **dict.fromkeys((microsoft.QuantizeLinear, microsoft.DequantizeLinear), onnx_conversion),
}
