"""Expansions of onnxruntime's QLinear operators into DequantizeLinear, a float operator and QuantizeLinear.

Data is moved only while it is quantised. From opset 21 on, onnxruntime refuses an int8 conversion that it
has moved across a Transpose or a Reshape.
"""

from collections.abc import Callable
from typing import Any, cast

import msgspec
import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, as_standard, like
from ingest.ir import Node
from ingest.ops import microsoft
from ingest.tracing.replacements import Rewrite
from ingest.tracing.traced import Traced

_SOFTMAX_OF_ONE_AXIS = 13  # before this opset, it takes all axes from `axis` on as one


def _real(*inputs: Any) -> list[Any]:
    """The floats of each three inputs: codes, a scale and a zero point."""
    return [ops.DequantizeLinear()(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]


def _quantized(real: Traced, codes: Traced, scale: Traced, zero: Traced | None = None) -> Any:
    """`real` in the dtype of `codes`."""
    return ops.QuantizeLinear()(real, scale, like(codes, 0) if zero is None else zero)


def _unary(compute: Callable[[Any, Traced], Any]) -> Rewrite:
    """The expansion of an operator that stands for `compute(op, x)`."""

    def expansion(node: Node, x: Any, x_scale: Traced, x_zero: Traced | None, *output: Traced) -> Any:
        channels_last = getattr(node.op, "channels_last", False)
        x = np.moveaxis(x, -1, 1) if channels_last else x
        y = _quantized(compute(node.op, *_real(x, x_scale, x_zero)), x, *output)
        return np.moveaxis(y, 1, -1) if channels_last else y

    return expansion


def _average_pool(op: microsoft.QLinearAveragePool, x: Traced) -> Any:
    """Unlike AveragePool, `count_include_pad` also counts what `ceil_mode` adds, so that becomes padding."""
    pool, rank = as_standard(ops.AveragePool, op), len(op.kernel_shape)
    if op.ceil_mode and op.count_include_pad and not op.auto_pad.startswith("SAME"):
        pads, strides = op.pads or (0,) * 2 * rank, op.strides or (1,) * rank
        axes = zip(pads[rank:], strides, op.kernel_shape, strict=True)
        ends = (min(pad + stride, size) - 1 for pad, stride, size in axes)  # no window is all padding
        pool = msgspec.structs.replace(pool, auto_pad="NOTSET", ceil_mode=False, pads=(*pads[:rank], *ends))
    return pool(x)


def softmax(node: Node, x: Traced, *parameters: Traced) -> Any:
    op = cast(microsoft.QLinearSoftmax, node.op)
    if op.opset >= _SOFTMAX_OF_ONE_AXIS or op.axis in (-1, (x.value.rank or 0) - 1):
        return _unary(lambda op, x: ops.Softmax(axis=op.axis)(x))(node, x, *parameters)
    rows = _unary(lambda _, x: ops.Softmax()(x))(node, ops.Flatten(axis=op.axis)(x), *parameters)
    return ops.Reshape()(rows, ops.Shape()(x))


def binary(node: Node, *inputs: Traced) -> Any:
    op = ops.Add() if isinstance(node.op, microsoft.QLinearAdd) else ops.Mul()
    return _quantized(op(*_real(*inputs[:6])), inputs[0], *inputs[6:])


def where(node: Node, condition: Traced, *inputs: Traced) -> Any:
    return ops.QuantizeLinear()(ops.Where()(condition, *_real(*inputs[:6])), *inputs[6:])


def concat(node: Node, scale: Traced, zero: Traced, *inputs: Traced) -> Any:
    joined = ops.Concat(axis=cast(microsoft.QLinearConcat, node.op).axis)(*_real(*inputs))
    return ops.QuantizeLinear()(joined, scale, zero)


TABLE: Table = {
    microsoft.QLinearSigmoid: _unary(lambda _, x: ops.Sigmoid()(x)),
    microsoft.QLinearLeakyRelu: _unary(lambda op, x: ops.LeakyRelu(alpha=op.alpha)(x)),
    microsoft.QLinearReduceMean: _unary(lambda op, x: ops.ReduceMean(keepdims=op.keepdims)(x, [*op.axes])),
    microsoft.QLinearGlobalAveragePool: _unary(lambda _, x: ops.GlobalAveragePool()(x)),
    microsoft.QLinearAveragePool: _unary(_average_pool),
    microsoft.QLinearSoftmax: softmax,
    microsoft.QLinearAdd: binary,
    microsoft.QLinearMul: binary,
    microsoft.QLinearWhere: where,
    microsoft.QLinearConcat: concat,
}
