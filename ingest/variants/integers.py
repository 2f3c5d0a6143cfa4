"""The traced functions that compute with quantised weights."""

from __future__ import annotations

from typing import Any, NamedTuple

from ingest import ops
from ingest.expansions import quantization
from ingest.expansions.steps import converted, like
from ingest.ir import DType, Node
from ingest.tracing.traced import Traced
from ingest.variants.encodings import Quantized

_SMALLEST_PEAK = 1e-30  # a row of zeros is divided by it


class QuantizedWeight(NamedTuple):
    encoding: Quantized
    codes: Traced
    scale: Traced
    zero: Traced


class QuantizedRows(NamedTuple):
    """An activation as bytes. It is `(codes - zero) * scale * peak`, with a peak for each row."""

    codes: Traced
    scale: Traced
    zero: Traced
    peak: Traced


def dequantized(weight: QuantizedWeight) -> Any:
    op = ops.DequantizeLinear(axis=weight.encoding.axis, block_size=weight.encoding.block)
    return op(weight.codes, weight.scale, weight.zero)


def dequantized_by_arithmetic(weight: QuantizedWeight) -> Any:
    """The form for a subgraph, where onnxruntime's fusion of DequantizeLinear and MatMul goes wrong.

    It refuses a weight of the outer graph there, and gives zeros for float16 scales.
    """
    encoding, *operands = weight
    return converted(quantization.dequantized(encoding.axis, encoding.block, *operands), encoding.scale_dtype)


def can_look_up(encoding: Quantized, rank: int) -> bool:
    """Whether each row of a table has scales of its own."""
    return encoding.axis == (rank - 1 if encoding.block else 0)


def looked_up(table: QuantizedWeight, indices: Traced) -> Any:
    """Rows of a table, which are gathered first, so that the others are never dequantised."""
    codes, scale, zero = (ops.Gather(axis=0)(tensor, indices) for tensor in table[1:])
    if table.encoding.block:
        return ops.DequantizeLinear(axis=-1, block_size=table.encoding.block)(codes, scale, zero)
    scale, zero = (ops.Unsqueeze()(each, [*range(1 - table.codes.ndim, 0)]) for each in (scale, zero))
    return converted(quantization.scaled(codes, scale, zero), table.encoding.scale_dtype)


def quantized_rows(x: Traced) -> QuantizedRows:
    """DynamicQuantizeLinear has one scale, so each row is brought to one size first.

    Otherwise a single token with huge values would leave all the others only a few codes.
    """
    x = converted(x, DType.FLOAT32)
    peak = ops.Max()(ops.ReduceMax()(ops.Abs()(x), [-1]), like(x, _SMALLEST_PEAK))
    codes, scale, zero = ops.DynamicQuantizeLinear()(ops.Div()(x, peak))
    return QuantizedRows(codes, scale, zero, peak)


def dequantized_rows(x: QuantizedRows) -> Any:
    return ops.Mul()(ops.DequantizeLinear()(x.codes, x.scale, x.zero), x.peak)


def integer_product(node: Node, x: QuantizedRows, weight: QuantizedWeight, bias: Traced | None) -> Any:
    """A dense layer in integers. Up to the peaks, it has the form that runtimes fuse into one kernel."""
    codes = ops.Transpose(perm=(1, 0))(weight.codes) if weight.encoding.axis == 0 else weight.codes
    sums = converted(ops.MatMulInteger()(x.codes, codes, x.zero), DType.FLOAT32)
    product = ops.Mul()(ops.Mul()(sums, ops.Mul()(x.scale, weight.scale)), x.peak)
    product = converted(product, node.inputs[0].dtype)
    alpha, beta = (node.op.alpha, node.op.beta) if isinstance(node.op, ops.Gemm) else (1.0, 1.0)
    product = _times(product, alpha)
    return product if bias is None else ops.Add()(product, _times(bias, beta))


def _times(x: Traced, factor: float) -> Any:
    return x if factor == 1 else ops.Mul()(x, like(x, factor))
