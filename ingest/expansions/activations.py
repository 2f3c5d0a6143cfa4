"""Expansions of activation functions, onnxruntime's own among them.

GeGLU, HardSwish, Mish and Softsign have none, since ONNX's function bodies serve.
"""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, in_float32, known_array, known_number, like
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _single(number: float) -> float:
    """A number as ONNX stores an attribute, in float32. A class's default is not rounded yet."""
    return float(np.float32(number))


def relu(node: Node, x: Traced) -> Any:
    return np.maximum(x, like(x, 0))


def leaky_relu(node: Node, x: Traced) -> Any:
    return ops.PRelu()(x, like(x, _single(cast(ops.LeakyRelu, node.op).alpha)))


def prelu_by_leaky_relu(node: Node, x: Traced, slope: Traced) -> Any:
    alpha = known_number(slope, beside=x)
    fits = alpha is not None and x.value.dtype.is_float and _single(alpha) == alpha
    return ops.LeakyRelu(alpha=alpha)(x) if fits else None


def prelu_by_choice(node: Node, x: Traced, slope: Traced) -> Any:
    return np.where(x < 0, x * slope, x)


def prelu_by_max(node: Node, x: Traced, slope: Traced) -> Any:
    """`max(x, slope * x)`, if every slope is known to be above 0 and at most 1."""
    known = known_array(slope)
    return np.maximum(x, x * slope) if known is not None and np.all((known > 0) & (known <= 1)) else None


def prelu_by_relu(node: Node, x: Traced, slope: Traced) -> Any:
    """`relu(x) - slope * relu(-x)`, if every slope is known to be finite."""
    known = known_array(slope)
    if known is None or not x.value.dtype.is_float or not np.isfinite(known).all():
        return None
    return ops.Relu()(x) + ops.Relu()(-x) * -known


@in_float32
def elu(node: Node, x: Traced) -> Any:
    return ops.Relu()(x) + _scaled(np.expm1(np.minimum(x, 0)), cast(ops.Elu, node.op).alpha)


@in_float32
def celu(node: Node, x: Traced) -> Any:
    if (alpha := cast(ops.Celu, node.op).alpha) == 1:
        return ops.Elu()(x)
    return ops.Relu()(x) + np.minimum(np.expm1(x / alpha) * alpha, 0)


@in_float32
def selu(node: Node, x: Traced) -> Any:
    op = cast(ops.Selu, node.op)
    return _scaled(ops.Elu(alpha=op.alpha)(x), op.gamma)


@in_float32
def thresholded_relu(node: Node, x: Traced) -> Any:
    return ops.Where()(x > cast(ops.ThresholdedRelu, node.op).alpha, x, like(x, 0))


@in_float32
def shrink(node: Node, x: Traced) -> Any:
    """Integers are compared as floats. With a whole bias, they are still added exactly."""
    op, dtype = cast(ops.Shrink, node.op), known_dtype(x.value)
    real = x if dtype.is_float else converted(x, DType.FLOAT64)
    base: Any = converted(x, DType.INT64) if dtype.is_integer and float(op.bias).is_integer() else real
    bias = like(base, op.bias)
    result = np.where(real < -op.lambd, base + bias, np.where(real > op.lambd, base - bias, 0))
    return converted(cast(Traced, result), dtype)


@in_float32
def sigmoid(node: Node, x: Traced) -> Any:
    """Where the power overflows, the result is below the least normal float."""
    return ops.Reciprocal()(ops.Exp()(-x) + 1)


@in_float32
def hard_sigmoid(node: Node, x: Traced) -> Any:
    op = cast(ops.HardSigmoid, node.op)
    return ops.Clip()(x * _single(op.alpha) + op.beta, 0, 1)


@in_float32
def softplus(node: Node, x: Traced) -> Any:
    """`max(x, 0) + log1p(exp(-|x|))`, since the `exp(x)` of ONNX's body overflows."""
    return ops.Relu()(x) + np.log1p(ops.Exp()(-abs(x)))


def swish(node: Node, x: Traced) -> Any:
    return x * ops.Sigmoid()(_scaled(x, cast(ops.Swish | microsoft.QuickGelu, node.op).alpha))


def swiglu(node: Node, gate: Traced, value: Traced) -> Any:
    return ops.Swish(alpha=cast(ops.SwiGLU, node.op).alpha)(gate) * value


def gelu(node: Node, x: Traced) -> Any:
    """In the steps that PyTorch writes, and that runtimes therefore fuse."""
    if cast(ops.Gelu, node.op).approximate == "tanh":
        curve = ops.Tanh()(_gelu_argument(x, x**3))
    else:
        curve = ops.Erf()(x / math.sqrt(2))
    return x * 0.5 * (curve + 1)


def gelu_by_sigmoid(node: Node, x: Traced) -> Any:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`."""
    is_tanh = cast(ops.Gelu, node.op).approximate == "tanh"
    return x * ops.Sigmoid()(_gelu_argument(x, x * x * x) * 2) if is_tanh else None


def _gelu_argument(x: Traced, cube: Any) -> Any:
    return (x + cube * 0.044715) * math.sqrt(2 / math.pi)


def biased_gelu(node: Node, x: Traced, bias: Traced | None = None) -> Any:
    """onnxruntime's Gelu, BiasGelu and FastGelu."""
    op = ops.Gelu(approximate="tanh" if isinstance(node.op, microsoft.FastGelu) else "none")
    return op(x if bias is None else x + bias)


def bias_split_gelu(node: Node, x: Traced, bias: Traced) -> Any:
    """The first half of the last axis is the value, and the second half the gate."""
    biased, half = x + bias, x.shape[-1] // 2
    return biased[..., :half] * ops.Gelu()(biased[..., half:])


def dropout(node: Node, x: Traced, ratio: Traced | None, trains: Traced | None) -> Any:
    """It keeps every element unless it trains with a ratio above 0."""
    if trains is not None and known_number(trains) != 0 and (ratio is None or known_number(ratio) != 0):
        raise Inexpressible("it may train, and then draws random numbers")
    return (x, ops.Expand()(True, ops.Shape()(x))) if node.outputs[1:] else x


TABLE: Table = {
    ops.Relu: relu,
    ops.LeakyRelu: leaky_relu,
    ops.PRelu: (prelu_by_leaky_relu, prelu_by_max, prelu_by_choice, prelu_by_relu),
    ops.Elu: elu,
    ops.Celu: celu,
    ops.Selu: selu,
    ops.ThresholdedRelu: thresholded_relu,
    ops.Shrink: shrink,
    ops.Sigmoid: sigmoid,
    ops.HardSigmoid: hard_sigmoid,
    ops.Softplus: softplus,
    **dict.fromkeys((ops.Swish, microsoft.QuickGelu), swish),
    ops.SwiGLU: swiglu,
    ops.Gelu: (gelu, gelu_by_sigmoid),
    **dict.fromkeys((microsoft.Gelu, microsoft.BiasGelu, microsoft.FastGelu), biased_gelu),
    microsoft.BiasSplitGelu: bias_split_gelu,
    ops.Dropout: dropout,
}
