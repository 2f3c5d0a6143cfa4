"""Expansions of the matrix products and convolutions of quantised tensors. Their sums are exact integers."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions import convolution, recurrent
from ingest.expansions.quantization import along, as_codes, centred, floats, is_single, is_zero
from ingest.expansions.steps import Table, as_standard, converted, reshaped
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.emitting import known_dtype, known_rank
from ingest.tracing.traced import Traced

_EXACT_IN_FLOAT32 = 1 << 24


def matmul_integer(node: Node, a: Traced, b: Traced, a_zero: Traced | None, b_zero: Traced | None) -> Any:
    """As float32 products where they can be exact, since runtimes multiply int32 many times more slowly."""
    base = _exact_base(b.shape[-2:][0] if b.value.rank else None, _peak(b, b_zero))
    dtype = DType.FLOAT32 if base else DType.INT32
    left, right = centred(a, _by_row(a_zero), dtype), centred(b, _plain(b_zero), dtype)
    return _by_digits(ops.MatMul(), left, right, _peak(a, a_zero), base) if base else left @ right


def _plain(parameter: Any) -> Any:
    """A scale or a zero point, as a scalar if there is just one."""
    return reshaped(parameter, []) if parameter is not None and is_single(parameter) else parameter


def _by_row(parameter: Any) -> Any:
    """A scale or a zero point of a product's first operand, where a vector has an entry for each row."""
    parameter = _plain(parameter)
    return reshaped(parameter, [-1, 1]) if parameter is not None and parameter.value.rank == 1 else parameter


def conv_integer(node: Node, x: Traced, w: Traced, x_zero: Traced | None, w_zero: Traced | None) -> Any:
    """As float32 convolutions, since runtimes have no other, or failing that as a matrix product in int32."""
    base = _exact_base(math.prod(w.shape[1:]), _peak(w, w_zero))
    dtype = DType.FLOAT32 if base else DType.INT32
    image = centred(x, _plain(x_zero), dtype)
    weight = centred(w, None if w_zero is None else along(w_zero, 0, w), dtype)
    if not base:
        return convolution.conv(convolution.gathered_columns, node, image, weight, None)
    return _by_digits(as_standard(ops.Conv, node.op), image, weight, _peak(x, x_zero), base)


def _exact_base(terms: Any, weight_peak: int) -> int:
    """The largest input for which float32 holds every sum of `terms` products. 0 if it is of no use."""
    base = _EXACT_IN_FLOAT32 // max(1, terms * weight_peak) if isinstance(terms, int) else 0
    return base if base > 1 else 0


def _by_digits(product: ops.Op, x: Traced, weight: Traced, peak: int, base: int) -> Any:
    """The int32 `product(x, weight)` of whole floats. An `x` that may exceed `base` is split into digits."""
    if peak <= base:
        return converted(product(x, weight), DType.INT32)
    high = ops.Floor()(x / base)
    low = _by_digits(product, x - high * base, weight, base, base)
    return _by_digits(product, high, weight, -(-peak // base), base) * base + low


def _peak(codes: Traced, zero: Traced | None) -> int:
    """The largest possible distance of a byte from its zero point."""
    return 128 if codes.value.dtype is DType.INT8 and is_zero(zero) else 255


def _requantized(sums: Traced, factor: Traced, zero: Traced) -> Any:
    """The codes of `sums * factor`, rounded once."""
    steps, code = floats(sums) * factor, known_dtype(zero.value)
    if is_single(zero):
        return ops.QuantizeLinear()(steps, np.float32(1), _plain(zero))
    return converted(as_codes(steps, zero, code), code)


def qlinear_matmul(node: Node, *inputs: Traced) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    factor = _by_row(floats(a_scale)) * _plain(floats(b_scale)) / _by_row(floats(y_scale))
    return _requantized(ops.MatMulInteger()(a, b, a_zero, b_zero), factor, _by_row(y_zero))


def qlinear_conv(node: Node, *inputs: Traced) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    convolve = as_standard(ops.ConvInteger, node.op)
    if is_single(w_zero) or is_zero(w_zero):
        sums = convolve(x, w, x_zero, None if is_zero(w_zero) else w_zero)
    else:  # onnxruntime's ConvInteger takes one zero point for all filters
        sums = conv_integer(node, x, w, x_zero, w_zero)
    spatial = 1 - known_rank(w.value)
    if bias and bias[0] is not None:
        sums = sums + along(bias[0], spatial, sums)
    factor = _plain(x_scale) * along(w_scale, spatial, sums) / _plain(y_scale)
    return _requantized(sums, factor, y_zero)


def onnx_qlinear_conv(node: Node, x: Any, *others: Traced) -> Any:
    """onnxruntime's QLinearConv as ONNX's, which has the channels first."""
    convolve = as_standard(ops.QLinearConv, node.op)
    if not cast(microsoft.QLinearConv, node.op).channels_last:
        return convolve(x, *others)
    return np.moveaxis(convolve(np.moveaxis(x, -1, 1), *others), 1, -1)


def matmul_to_float(
    node: Node,
    a: Traced,
    b: Traced,
    a_scale: Traced,
    b_scale: Traced,
    a_zero: Traced | None,
    b_zero: Traced | None,
    bias: Traced | None,
) -> Any:
    """In the steps of onnxruntime's dynamic quantiser, which it fuses again."""
    sums = floats(ops.MatMulInteger()(a, b, a_zero, b_zero))
    product = converted(sums * (_plain(floats(a_scale)) * _plain(floats(b_scale))), a_scale.value.dtype)
    return product if bias is None else product + bias


def dynamic_matmul(
    node: Node, a: Traced, b: Traced, b_scale: Traced, b_zero: Traced | None, bias: Traced | None
) -> Any:
    codes, scale, zero = ops.DynamicQuantizeLinear()(a)
    return matmul_to_float(node, codes, b, scale, b_scale, zero, b_zero, bias)


@dataclass
class _DynamicProduct:
    """As the right operand of `@`, it quantises the left one and multiplies in integers."""

    node: Node
    codes: Traced
    scale: Traced
    zero: Traced

    __array_ufunc__ = None  # a traced value then leaves `@` to this class

    def __rmatmul__(self, x: Traced) -> Any:
        return dynamic_matmul(self.node, x, self.codes, self.scale, self.zero, None)


def dynamic_lstm(node: Node, x: Traced, w: Traced, r: Traced, *others: Any) -> Any:
    """The input is quantised once, and the hidden state at each step. W and R are stored transposed."""
    op = as_standard(ops.LSTM, node.op)
    *optional, w_scale, w_zero, r_scale, r_zero = others
    matrices = [
        [
            SimpleNamespace(T=_DynamicProduct(node, codes[index], scale[index], zero[index]))
            for codes, scale, zero in ((w, w_scale, w_zero), (r, r_scale, r_zero))
        ]
        for index in range(1 + (op.direction == "bidirectional"))
    ]
    return recurrent.stepped(node, op, x, r.shape[1], matrices, optional)


def qgemm(
    node: Node,
    a: Traced,
    a_scale: Traced,
    a_zero: Traced,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced,
    c: Traced | None,
    y_scale: Traced | None,
    y_zero: Traced | None,
) -> Any:
    """C has the scale of the sums, `alpha` included. Without a zero point of its own, the result is real."""
    op = cast(microsoft.QGemm, node.op)
    sums = ops.MatMulInteger()(a.T if op.transA else a, b.T if op.transB else b, a_zero, b_zero)
    sums = sums if c is None else sums + c
    factor = (a_scale if op.alpha == 1 else a_scale * op.alpha) * b_scale
    factor = factor if y_scale is None else factor / y_scale
    return floats(sums) * factor if y_zero is None else _requantized(sums, factor, y_zero)


TABLE: Table = {
    ops.MatMulInteger: matmul_integer,
    ops.ConvInteger: conv_integer,
    ops.QLinearMatMul: qlinear_matmul,
    ops.QLinearConv: qlinear_conv,
    microsoft.QLinearConv: onnx_qlinear_conv,
    microsoft.MatMulIntegerToFloat: matmul_to_float,
    microsoft.DynamicQuantizeMatMul: dynamic_matmul,
    microsoft.DynamicQuantizeLSTM: dynamic_lstm,
    microsoft.QGemm: qgemm,
}
