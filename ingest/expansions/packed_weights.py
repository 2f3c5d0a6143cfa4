"""Expansions of onnxruntime's operators for weights that are quantised in blocks. No weight is read."""

import math
from functools import partial
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.packing import byte_table, looked_up
from ingest.expansions.quantization import dequantized, floats, scaled
from ingest.expansions.steps import Table, converted, like, reshaped
from ingest.ir import DType, Node, TensorData
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype, known_rank
from ingest.phases.builder import Builder
from ingest.tracing.traced import Traced

_NARROW = {2: DType.UINT2, 4: DType.UINT4}
_ROUNDS_ACTIVATIONS = 4  # the `accuracy_level` of a product in int8

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_BNB_LEVELS = {0: (*_FP4, *-_FP4), 1: _NF4}
"""What the 16 codes of bitsandbytes stand for, by `quant_type`."""


def matmul_nbits(
    node: Node,
    a: Traced,
    b: Traced,
    scales: Traced,
    zero: Traced | None,
    groups: Traced | None,
    bias: Traced | None,
    *,
    as_view: bool,
) -> Any:
    """DequantizeLinear and MatMul. The codes are a view of the bytes in a narrow dtype, or are unpacked."""
    op = cast(microsoft.MatMulNBits, node.op)
    if op.weight_prepacked or op.bits not in (2, 4, 8) or op.block_size < 1 or op.block_size * op.bits % 8:
        raise Inexpressible("the layout of its weight is not known")
    if 0 in _static_shape(b):  # a projection that is left out
        return ops.Expand()(like(a, 0) if bias is None else bias, [*a.shape[:-1], op.N])
    blocks = -(-op.K // op.block_size)
    length = blocks * op.block_size
    if not as_view:
        codes = _unpacked(b, op.bits, op.N, length)
    elif op.bits in _NARROW and (data := _unshared(b)):
        codes = _constant(data.viewed(_NARROW[op.bits], (op.N, length)), a)
    else:
        return None
    scales = reshaped(scales, [op.N, blocks])
    if zero is None:
        zero = ops.Expand()(np.uint8(1 << op.bits - 1), [op.N, blocks])
    elif zero.value.dtype is DType.UINT8:
        zero = _unpacked(zero, op.bits, op.N, blocks)
    else:
        zero = reshaped(zero, [op.N, blocks])
    if op.accuracy_level == _ROUNDS_ACTIVATIONS:  # in a subgraph, the fusion gives zeros for float16
        a, scales = floats(a), floats(scales)
    if groups is not None:
        scales, zero = (ops.Gather(axis=1)(each, groups[: op.K]) for each in (scales, zero))
        weight = scaled(floats(codes)[:, : op.K], scales, zero).T
    else:
        weight = _weight(op, codes, scales, zero)
        if length > op.K:  # a Slice of the weight would keep runtimes from fusing it
            a = ops.Pad()(a, [0] * (2 * known_rank(a.value) - 1) + [length - op.K])
    product = converted(ops.MatMul()(a, converted(weight, known_dtype(a.value))), node.outputs[0].dtype)
    return product if bias is None else product + bias


def _weight(op: microsoft.MatMulNBits, codes: Traced, scales: Traced, zero: Any) -> Any:
    """The weight with a row for each input feature, from operands that have a column for each.

    If the operands are transposed first, onnxruntime makes a MatMulNBits of it again. That one rounds the
    activations to int8, so the form is used only where the original does so too.
    """
    if zero.value.dtype.is_float:
        return dequantized(1, op.block_size, codes, scales, zero).T
    zero = converted(zero, codes.value.dtype)
    if op.accuracy_level != _ROUNDS_ACTIVATIONS:
        return ops.DequantizeLinear(axis=1, block_size=op.block_size)(codes, scales, zero).T
    return ops.DequantizeLinear(axis=0, block_size=op.block_size)(codes.T, scales.T, zero.T)


def _unpacked(packed: Traced, bits: int, rows: int, count: int) -> Any:
    return ops.Unpack(bits=bits)(reshaped(packed, [rows, -(-count * bits // 8)]), count)


def _unshared(weight: Traced) -> TensorData | None:
    """The data of a constant that no other node needs. A file would hold a view of a tied one twice."""
    return weight.value.data if len(weight.value.users) == 1 and not weight.value.is_output else None


def _constant(data: TensorData, beside: Traced) -> Traced:
    return Traced(cast(Builder, beside.scope).constant(data), beside.scope)


def _static_shape(weight: Traced) -> tuple[int, ...]:
    shape = weight.value.shape
    if shape is None or not all(isinstance(size, int) for size in shape):
        raise Inexpressible("the shape of its weight must be static")
    return shape


def gather_blocks(node: Node, data: Traced, indices: Traced, scales: Traced, zero: Traced | None) -> Any:
    """It gathers first, so that only those entries are dequantised. An index out of range gives zeros."""
    op, shape, dtype = cast(microsoft.GatherBlockQuantized, node.op), _static_shape(data), data.value.dtype
    axis, blocked = op.gather_axis % len(shape), op.quantize_axis % len(shape)
    size, block, sizes = shape[axis], op.block_size or shape[blocked], _static_shape(scales)
    given = converted(indices, DType.INT64)
    inside = ops.Clip()(given, -size, size - 1)
    # A block of the gathered axis has one scale, and so has an axis along which the scales broadcast.
    step = block if axis == blocked else size if sizes[axis] == 1 else 1
    owners = inside if step == 1 else ops.Div()(ops.Mod()(inside, size), step)
    codes, scales = _gathered(data, inside, axis), _gathered(scales, owners, axis)
    zero = None if zero is None else _gathered(zero, owners, axis)
    if dtype is DType.UINT8:
        unpack = ops.Unpack(bits=op.bits)
        codes = unpack(codes, shape[-1] * 8 // op.bits)
        if zero is None:
            codes = floats(codes) - (1 << op.bits - 1)
        else:
            zero = unpack(zero, sizes[-1])
    if axis == blocked:
        real = scaled(codes, scales, zero)
    else:
        place = blocked - len(shape) if blocked > axis else blocked
        real = dequantized(place, block, codes, scales, zero)
    is_inside = ops.Equal()(inside, given)
    if following := len(shape) - 1 - axis:
        is_inside = ops.Unsqueeze()(is_inside, [*range(-following, 0)])
    return converted(ops.Where()(is_inside, real, like(real, 0)), node.outputs[0].dtype)


def _gathered(table: Traced, indices: Traced, axis: int) -> Any:
    """Gather, which takes no narrow dtype: of whole bytes if it can, or else of a wider copy."""
    dtype, data = table.value.dtype, _unshared(table)
    if dtype.is_native or dtype.bits > 8:
        return ops.Gather(axis=axis)(table, indices)
    wide = DType.FLOAT32 if dtype.is_float else DType.INT8
    if data is None or axis == len(data.shape) - 1 or data.shape[-1] * dtype.bits % 8:
        return ops.Gather(axis=axis)(converted(table, wide), indices)
    *leading, count = data.shape
    rows = ops.Gather(axis=axis)(data.viewed(DType.UINT8, (*leading, count * dtype.bits // 8)), indices)
    return looked_up(byte_table(dtype).astype(wide.numpy), rows, count)


def matmul_bnb4(node: Node, a: Traced, b: Traced, peaks: Traced) -> Any:
    """The blocks run through the flattened weight, and a byte has its first code in the high bits."""
    op = cast(microsoft.MatMulBnb4, node.op)
    if op.quant_type not in _BNB_LEVELS or op.block_size < 1:
        raise Inexpressible("the layout of its weight is not known")
    table = np.array(_BNB_LEVELS[op.quant_type], np.float32)[np.stack(np.divmod(range(256), 16), axis=1)]
    levels = looked_up(table, reshaped(b, [math.prod(_static_shape(b))]), op.N * op.K)
    weight = reshaped(dequantized(0, op.block_size, levels, peaks, None), [op.N, op.K])
    return ops.MatMul()(a, converted(weight.T if op.transB else weight, known_dtype(a.value)))


TABLE: Table = {
    microsoft.MatMulNBits: (partial(matmul_nbits, as_view=True), partial(matmul_nbits, as_view=False)),
    microsoft.GatherBlockQuantized: gather_blocks,
    microsoft.MatMulBnb4: matmul_bnb4,
}
