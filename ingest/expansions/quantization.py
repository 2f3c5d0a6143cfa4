"""Expansions of the conversions between real numbers and quantised codes."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, like, reshaped
from ingest.ir import DType, Node, dims
from ingest.ir.data import decode_array
from ingest.ir.dtypes import Array
from ingest.ops import microsoft
from ingest.ops.emitting import known_dtype, known_rank
from ingest.tracing.traced import Traced

_BYTES = bytes(range(256))


def quantize(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    """Unless it has a `precision`, it divides in float32, as onnxruntime does even for float16."""
    op = cast(ops.QuantizeLinear, node.op)
    precision, code = op.precision or DType.FLOAT32, known_dtype(node.outputs[0])

    def encoded(x: Traced, scale: Traced, zero: Traced | None) -> Any:
        steps = converted(converted(x, precision) / converted(scale, precision), DType.FLOAT32)
        return as_codes(steps, zero, code)

    x, scale = floats(x), floats(scale)
    codes = by_group(encoded, op.axis, op.block_size, x, scale, None if is_zero(zero) else floats(zero))
    return ops.Cast(to=code, saturate=op.saturate)(codes)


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
    data = None if zero is None else zero.value.data
    is_constant = data is not None and not any(np.frombuffer(part, np.uint8).any() for part in data.chunks())
    return zero is None or is_constant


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


def byte_table(dtype: DType) -> Array:
    """A row for each byte, with the elements of a narrow dtype that it holds."""
    return decode_array(_BYTES, dtype, (len(_BYTES), 8 // dtype.bits))


def looked_up(table: Array, packed: Any, count: int) -> Any:
    """The first `count` entries of the table's rows for the bytes along the last axis of `packed`."""
    rows = ops.Gather()(table, ops.Cast(to=DType.INT32)(packed))
    *leading, length, _ = rows.shape
    entries = reshaped(rows, [*leading, length * table.shape[1]])
    return entries if entries.value.shape[-1] == count else entries[..., :count]


def narrow_constant(node: Node, x: Traced) -> Any:
    """Cast of a constant whose dtype of 2, 4 or 8 bits the target lacks. Its bytes index a table."""
    data, to = x.value.data, cast(ops.Cast, node.op).to
    if data is None or data.dtype.is_native or 8 % data.dtype.bits or not (to.is_float or to.is_integer):
        return None
    if not to.is_native or (data.dtype.is_float and to.is_integer):
        return None
    table = byte_table(data.dtype).astype(np.float32 if data.dtype.is_float else np.int8).astype(to.numpy)
    return reshaped(looked_up(table, data.viewed(DType.UINT8, (data.nbytes,)), data.size), data.shape)


def unpack(node: Node, x: Traced, count: Traced) -> Any:
    """By a table, if no code spans two bytes. ONNX's body takes several times the nodes and the memory."""
    op = cast(ops.Unpack, node.op)
    if x.value.dtype is not DType.UINT8 or op.bits not in (1, 2, 4, 8) or x.value.rank is None:
        return None
    if op.bits == 8:
        return x
    if op.axis % x.ndim != x.ndim - 1 or not count.value.is_constant:
        return None
    table = np.frombuffer(_BYTES, np.uint8)[:, None] >> np.arange(0, 8, op.bits, dtype=np.uint8)
    return looked_up(table % (1 << op.bits), x, count.value.numpy().item())


TABLE: Table = {
    ops.QuantizeLinear: quantize,
    ops.DequantizeLinear: dequantize,
    ops.DynamicQuantizeLinear: dynamic_quantize,
    **dict.fromkeys((microsoft.QuantizeLinear, microsoft.DequantizeLinear), onnx_conversion),
    ops.Cast: narrow_constant,
    ops.Unpack: unpack,
}
