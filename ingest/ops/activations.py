"""Activation functions."""

from typing import Any, Literal

import numpy as np

from ingest.ir import DType, dims
from ingest.ir.dtypes import Array
from ingest.ir.types import Element
from ingest.ops import emitting
from ingest.ops.arithmetic import Max, Min, broadcast_dims
from ingest.ops.base import Draft, Op, Param, SameDtype, Tensor
from ingest.ops.changes import BecameInput, NewDefault
from ingest.ops.elementwise import Pointwise, Unary
from ingest.ops.rules import common_dtype, require_kind, same_shape

__all__ = [
    "Celu",
    "Clip",
    "Elu",
    "GeGLU",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mish",
    "PRelu",
    "Relu",
    "Selu",
    "Shrink",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "SwiGLU",
    "Swish",
    "ThresholdedRelu",
]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


class Relu(Pointwise, Unary):
    def fold(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def entry(self, dtype: DType, x: Element) -> Element:
        return Max().entry(dtype, x, 0)


class Sigmoid(Unary): ...


class Softplus(Unary): ...


class Softsign(Unary): ...


class HardSwish(Unary): ...


class Mish(Unary): ...


class Celu(Unary):
    alpha: float = 1.0


class Elu(Unary):
    alpha: float = 1.0


class Swish(Unary):
    alpha: float = 1.0


class ThresholdedRelu(Unary):
    alpha: float = 1.0


class LeakyRelu(Unary):
    alpha: float = 0.01


class HardSigmoid(Unary):
    alpha: float = 0.2
    beta: float = 0.5


class Shrink(Unary):
    bias: float = 0.0
    lambd: float = 0.5


class Gelu(Unary):
    approximate: Literal["none", "tanh"] = "none"


class Selu(Unary):
    opset_changes = (
        NewDefault(6, "alpha", float(np.float32(1.6732)), _SELU_ALPHA),
        NewDefault(6, "gamma", float(np.float32(1.0507)), _SELU_GAMMA),
    )

    alpha: float = _SELU_ALPHA
    gamma: float = _SELU_GAMMA


class Clip(SameDtype):
    opset_changes = (BecameInput(11, "min", 1, "number", None), BecameInput(11, "max", 2, "number", None))

    def infer(self, x: Tensor, min: Param | None = None, max: Param | None = None) -> Tensor:
        require_kind("iuf", x, min, max)
        return x.with_dtype(common_dtype(x, min, max))

    def fold(self, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
        limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        least, most = (
            np.asarray(limits.min if low is None else low, x.dtype),
            np.asarray(limits.max if high is None else high, x.dtype),
        )
        if least.size != 1 or most.size != 1 or np.isnan(least).any() or np.isnan(most).any():
            return None
        return np.minimum(np.maximum(x, least.reshape(())), most.reshape(()))

    def elements(self, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Any:
        for op, limit in ((Max(), low), (Min(), high)):
            if limit is not None:
                if limit.size != 1:
                    return None
                x = Tensor(x.dtype, x.dims, tuple(op.elements(x, Tensor(x.dtype, (), limit.elements))))
        return list(x.entries())

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        # The old defaults were float32's limits, and the new ones are those of the dtype.
        if 6 <= node.opset < 11 and node.input(0).dtype is not DType.FLOAT32:
            node.attributes = {"min": -_FLOAT32_MAX, "max": _FLOAT32_MAX} | node.attributes
        super().upgrade(node)


class PRelu(SameDtype):
    def infer(self, x: Tensor, slope: Tensor) -> Tensor:
        # ONNX broadcasts only the slope, but onnxruntime lets it widen the input too.
        return Tensor(common_dtype(x, slope), broadcast_dims(x, slope) or x.dims)

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        """Before opset 7, a vector of slopes has one for each channel."""
        if node.opset >= 7 or len(node.inputs) != 2:
            return
        x, slope = node.inputs
        if slope.shape is not None:
            if len(slope.shape) != 1 or slope.shape == (1,):
                return
            if x.shape is not None and (len(x.shape) < 2 or dims.differ(x.shape[1], slope.shape[0])):
                return
        node.set_input(1, emitting.aligned_at(node, 1))


class _Gated(Op):
    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(common_dtype(a, b), same_shape(a.dims, b.dims, "the shapes of the gate and the value"))


class GeGLU(_Gated):
    approximate: Literal["none", "tanh"] = "none"


class SwiGLU(_Gated):
    alpha: float = 1.0
