"""Expansions of quantisation in the form of opset 13: between float32 and bytes, per tensor or per axis."""

from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, like
from ingest.ir import DType, Node
from ingest.ops.emitting import known_rank
from ingest.tracing.traced import Traced


def quantize(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    op, code = cast(ops.QuantizeLinear, node.op), node.outputs[0].dtype
    if not _is_per_axis(op, scale, x.value.dtype, code) or op.precision not in (
        DType.UNDEFINED,
        DType.FLOAT32,
    ):
        return None
    steps = ops.Round()(ops.Div()(x, _along(op.axis, x, scale)))
    shifted = steps if zero is None else ops.Add()(steps, _along(op.axis, x, zero))
    limits = np.iinfo(code.numpy)
    return converted(ops.Clip()(shifted, like(x, limits.min), like(x, limits.max)), code)


def dequantize(node: Node, x: Traced, scale: Traced, zero: Traced | None) -> Any:
    op = cast(ops.DequantizeLinear, node.op)
    code = DType.INT8 if x.value.dtype is DType.INT32 else x.value.dtype  # a bias, whose zero point is 0
    if not _is_per_axis(op, scale, op.output_dtype or DType.FLOAT32, code):
        return None
    real = converted(x, DType.FLOAT32)
    steps = real if zero is None else ops.Sub()(real, _along(op.axis, x, zero))
    return ops.Mul()(steps, _along(op.axis, x, scale))


def _is_per_axis(
    op: ops.QuantizeLinear | ops.DequantizeLinear, scale: Traced, real: DType, code: DType
) -> bool:
    has_bytes = real is scale.value.dtype is DType.FLOAT32 and code in (DType.INT8, DType.UINT8)
    return has_bytes and not op.block_size and scale.value.rank in (0, 1)


def _along(axis: int, x: Traced, parameter: Traced) -> Any:
    """A scale or a zero point as floats that broadcast along an axis of `x`."""
    rank = known_rank(x.value)
    shape = [-1] + [1] * (rank - 1 - axis % rank) if rank else []
    return ops.Reshape()(converted(parameter, DType.FLOAT32), shape)


TABLE: Table = {ops.QuantizeLinear: quantize, ops.DequantizeLinear: dequantize}
