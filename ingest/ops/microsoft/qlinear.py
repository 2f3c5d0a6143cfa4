"""Operators that take and give quantised tensors, each with a scale and a zero point."""

from ingest.ir import DType, Shape
from ingest.ops.arithmetic import broadcast_dims
from ingest.ops.base import SameDtype, Tensor
from ingest.ops.convolution import QuantizedConvolution
from ingest.ops.microsoft.base import Contrib, in_layout
from ingest.ops.microsoft.fused import Product
from ingest.ops.pooling import GlobalAveragePool
from ingest.ops.rules import normal_axes, require
from ingest.ops.slicing import Concat
from ingest.ops.windows import Pool

__all__ = [
    "QGemm",
    "QLinearAdd",
    "QLinearAveragePool",
    "QLinearConcat",
    "QLinearConv",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearMul",
    "QLinearReduceMean",
    "QLinearSigmoid",
    "QLinearSoftmax",
    "QLinearWhere",
]


class _Unary(Contrib, SameDtype):
    def infer(
        self,
        x: Tensor,
        x_scale: Tensor,
        x_zero_point: Tensor | None,
        y_scale: Tensor,
        y_zero_point: Tensor | None = None,
    ) -> Tensor:
        return x.with_shape(self.result(x))

    def result(self, x: Tensor) -> Shape:
        return x.shape


class QLinearSigmoid(_Unary): ...


class QLinearLeakyRelu(_Unary):
    alpha: float = 0.01


class QLinearSoftmax(_Unary):
    axis_names = ("axis",)

    opset: int
    axis: int = -1


class QLinearReduceMean(_Unary):
    axis_names = ("axes",)

    axes: tuple[int, ...]
    keepdims: bool

    def result(self, x: Tensor) -> Shape:
        axes = normal_axes(self.axes, x.rank) or range(x.rank)
        return tuple(
            1 if axis in axes else size
            for axis, size in enumerate(x.shape)
            if self.keepdims or axis not in axes
        )

    def implied_axes(self, x: Tensor, *rest: Tensor | None) -> range:
        return range(x.rank)


class QLinearGlobalAveragePool(_Unary):
    channels_last: bool = False

    def result(self, x: Tensor) -> Shape:
        return in_layout(x, self.channels_last, lambda x: GlobalAveragePool().infer(x).shape)


class QLinearAveragePool(_Unary, Pool):
    channels_last: bool = False
    count_include_pad: bool = False

    def result(self, x: Tensor) -> Shape:
        return in_layout(x, self.channels_last, lambda x: self.pooled(x, None))


class _Binary(Contrib):
    def infer(
        self,
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None,
        c_scale: Tensor,
        c_zero_point: Tensor | None = None,
    ) -> Tensor:
        return a.with_shape(broadcast_dims(a, b))


class QLinearAdd(_Binary): ...


class QLinearMul(_Binary): ...


class QLinearWhere(Contrib):
    def infer(
        self,
        condition: Tensor,
        x: Tensor,
        x_scale: Tensor,
        x_zero_point: Tensor,
        y: Tensor,
        y_scale: Tensor,
        y_zero_point: Tensor,
        z_scale: Tensor,
        z_zero_point: Tensor,
    ) -> Tensor:
        return x.with_shape(broadcast_dims(condition, x, y))


class QLinearConcat(Contrib):
    axis_names = ("axis",)
    counts_output_axes = True

    axis: int

    def infer(self, y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor) -> Tensor:
        require(inputs and len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
        return y_zero_point.with_shape(Concat(axis=self.axis).infer(*inputs[::3]).dims)

    def unranked(self, y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor) -> Tensor:
        return Tensor(y_zero_point.dtype)


class QLinearConv(Contrib, QuantizedConvolution):
    channels_last: bool = False

    def convolved(self, x: Tensor, w: Tensor) -> Shape:
        plain = super().convolved
        return in_layout(x, self.channels_last, lambda x: plain(x, w))


class QGemm(Product):
    def infer(
        self,
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor,
        c: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero_point: Tensor | None = None,
    ) -> Tensor:
        return Tensor(DType.FLOAT32 if y_zero_point is None else y_zero_point.dtype, self.matrices(a, b))
