"""Expansions for codes that are packed into bytes or words.

ONNX's bodies of Pack and Unpack use ReduceSum, which onnxruntime lacks for uint64 and rounds for int64.
"""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, entries, reshaped
from ingest.ir import DType, Node
from ingest.ir.data import decode_array
from ingest.ir.dtypes import Array
from ingest.tracing.traced import Traced


def byte_table(dtype: DType) -> Array:
    """A row for each byte, with the elements of a narrow dtype that it holds."""
    return decode_array(bytes(range(256)), dtype, (256, 8 // dtype.bits))


def bit_fields(bits: int) -> Array:
    """A row for each byte, with its unsigned fields of that width from the lowest up."""
    return ((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % (1 << bits)).astype(np.uint8)


def looked_up(table: Array, packed: Any, count: Any) -> Any:
    """The first `count` entries of the table's rows for the bytes along the last axis of `packed`."""
    rows = ops.Gather()(table, ops.Cast(to=DType.INT32)(packed))
    *leading, length, _ = rows.shape
    return _first(reshaped(rows, [*leading, length * table.shape[1]]), count)


def narrow_constant(node: Node, x: Traced) -> Any:
    """Cast of a constant whose dtype of 2, 4 or 8 bits the target lacks. Its bytes index a table."""
    data, to = x.value.data, cast(ops.Cast, node.op).to
    if data is None or data.dtype.is_native or 8 % data.dtype.bits or not (to.is_float or to.is_integer):
        return None
    if not to.is_native or (data.dtype.is_float and to.is_integer):
        return None
    table = byte_table(data.dtype).astype(np.float32 if data.dtype.is_float else np.int8).astype(to.numpy)
    return reshaped(looked_up(table, data.viewed(DType.UINT8, (data.nbytes,)), data.size), data.shape)


def unpack(node: Node, x: Any, count: Traced) -> Any:
    """By a table if no code spans two bytes. Otherwise from words to bits, to groups, to codes."""
    op, (length,) = cast(ops.Unpack, node.op), entries(reshaped(count, [1]))
    (size, width), word, rows = op.group(), x.value.dtype, np.moveaxis(x, op.axis, -1)
    if word is DType.UINT8 and op.bits and 8 % op.bits == 0:
        codes = rows if op.bits == 8 else looked_up(bit_fields(op.bits), rows, length)
    else:
        groups = _numbers(_digits(converted(rows, DType.INT64), 2, word.bits), 2, width)
        codes = _first(_digits(groups, op.radix, size) if op.radix else groups, length)
    return np.moveaxis(converted(codes, DType.UINT8), -1, op.axis)


def pack(node: Node, x: Any) -> Any:
    """From codes to groups, to bits, to words."""
    op = cast(ops.Pack, node.op)
    (size, width), rows = op.group(), converted(np.moveaxis(x, op.axis, -1), DType.INT64)
    bits = _digits(_numbers(rows, op.radix, size) if op.radix else rows, 2, width)
    return np.moveaxis(converted(_numbers(bits, 2, op.output_type.bits), op.output_type), -1, op.axis)


def _first(x: Traced, count: Any) -> Any:
    return x if isinstance(count, int) and count == (x.value.shape or ())[-1] else x[..., :count]


def _digits(numbers: Traced, base: int, size: int) -> Any:
    """`size` digits of each number along the last axis, from the lowest digit up."""
    *leading, length = numbers.shape
    digits = ops.Mod()(ops.Div()(numbers[..., None], base ** np.arange(size)), base)
    return reshaped(digits, [*leading, length * size])


def _numbers(digits: Traced, base: int, size: int) -> Any:
    """The inverse of `_digits`. A last number may lack its high digits."""
    *leading, length = digits.shape
    count = (length + size - 1) // size
    whole = ops.Pad()(digits, [0] * (2 * len(leading) + 1) + [count * size - length])
    numbers = reshaped(whole, [math.prod(leading) * count, size]) @ base ** np.arange(size)[:, None]
    return reshaped(numbers, [*leading, count])


TABLE: Table = {ops.Cast: narrow_constant, ops.Pack: pack, ops.Unpack: unpack}
