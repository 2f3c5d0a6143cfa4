"""Convolutions."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from ingest.ir import Dim, DType, Shape, dims
from ingest.ops.base import Op, SameDtype, Tensor
from ingest.ops.rules import common_dtype, require, same_dim, shaped
from ingest.ops.windows import Axis, Convolution, Ints, Spelled, checked_size, window_axes, with_defaults

__all__ = [
    "CausalConvWithState",
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvInteger",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DeformConv",
    "QLinearConv",
]


class Conv(Convolution):
    def infer(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        return Tensor(common_dtype(x, w, b), self.convolved(x, w))

    def kinds(self) -> Sequence[type[Op]]:
        return Conv1d, Conv2d, Conv3d


class Conv1d(Spelled, Conv):
    op_type, ir_only = "Conv", True


class Conv2d(Spelled, Conv):
    op_type, ir_only = "Conv", True


class Conv3d(Spelled, Conv):
    op_type, ir_only = "Conv", True


class ConvTranspose(Convolution):
    output_padding: Ints | None = None
    output_shape: Ints | None = None

    def infer(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        (batch, channels, *sizes), weight, axes = self.operands(x, w)
        same_dim(channels, weight[0], "the channels of the input and the weight")
        count = len(axes)
        extra = self.output_padding or (0,) * count
        require(len(extra) == count, f"output_padding must be {count} numbers")
        if self.output_shape:
            require(len(self.output_shape) in (count, count + 2), f"output_shape must be {count} numbers")
        spatial = self.output_shape[-count:] if self.output_shape else map(self._size, sizes, axes, extra)
        return Tensor(common_dtype(x, w, b), (batch, weight[1] * self.group, *map(checked_size, spatial)))

    def macs(self, x: Tensor, w: Tensor, *rest: Any) -> Dim:
        return x.count * dims.product(w.shape[1:])

    def _size(self, size: Dim, axis: Axis, extra: int) -> Dim:
        full = axis.source(size) + extra
        # Automatic padding only ever crops.
        return dims.minimum(full, size * axis.stride) if self.pads_to_same else full

    def kinds(self) -> Sequence[type[Op]]:
        return ConvTranspose1d, ConvTranspose2d, ConvTranspose3d

    def spelled_out(self, sizes: Shape, kernel: Shape) -> Self:
        """The pads crop the output. SAME and `output_shape` each imply some."""
        if not self.pads_to_same and not self.output_shape:
            return super().spelled_out(sizes, kernel)
        op = with_defaults(self, kernel).replace(auto_pad=self.auto_pad if self.pads_to_same else "NOTSET")
        axes = window_axes(kernel, self.strides, self.dilations, None)
        full = [
            axis.source(n) + more for n, axis, more in zip(sizes, axes, op.output_padding or (), strict=True)
        ]
        if not self.output_shape:
            crops = (whole - size * axis.stride for whole, size, axis in zip(full, sizes, axes, strict=True))
            return op.padded_by([dims.maximum(crop, 0) for crop in crops])
        wanted = self.output_shape[-len(sizes) :]
        # No pads make an output larger.
        op = op.padded_by([a - b if dims.at_most(b, a) else None for a, b in zip(full, wanted, strict=True)])
        return op.replace(output_shape=None if op.pads else wanted)


class ConvTranspose1d(Spelled, ConvTranspose):
    op_type, ir_only = "ConvTranspose", True


class ConvTranspose2d(Spelled, ConvTranspose):
    op_type, ir_only = "ConvTranspose", True


class ConvTranspose3d(Spelled, ConvTranspose):
    op_type, ir_only = "ConvTranspose", True


class ConvInteger(Convolution):
    def infer(
        self, x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None
    ) -> Tensor:
        return Tensor(DType.INT32, self.convolved(x, w))

    def unranked(self, *inputs: Tensor | None) -> Tensor:
        return Tensor(DType.INT32)


class QuantizedConvolution(Convolution):
    def infer(
        self,
        x: Tensor,
        x_scale: Tensor,
        x_zero_point: Tensor,
        w: Tensor,
        w_scale: Tensor,
        w_zero_point: Tensor,
        y_scale: Tensor,
        y_zero_point: Tensor,
        b: Tensor | None = None,
    ) -> Tensor:
        return y_zero_point.with_shape(self.convolved(x, w))

    def macs(self, *inputs: Any) -> Dim:
        return self.infer(*inputs).count * dims.product(inputs[3].shape[1:])

    def kernel(self, *inputs: Tensor) -> Shape | None:
        return super().kernel(inputs[0], inputs[3])

    def unranked(self, *inputs: Tensor) -> Tensor:
        return Tensor(inputs[7].dtype)


class QLinearConv(QuantizedConvolution): ...


class DeformConv(SameDtype):
    kernel_shape: Ints | None = None
    strides: Ints | None = None
    dilations: Ints | None = None
    pads: Ints | None = None
    group: int = 1
    offset_group: int = 1

    def infer(
        self, x: Tensor, w: Tensor, offset: Tensor, b: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self._plain().infer(x, w, b)

    def refine(self, x: Tensor, w: Tensor, *rest: Tensor | None) -> Op:
        kernel = self._plain().kernel(x, w)
        return self if kernel is None else with_defaults(self, kernel)

    def _plain(self) -> Conv:
        return Conv(
            kernel_shape=self.kernel_shape,
            strides=self.strides,
            dilations=self.dilations,
            pads=self.pads,
            group=self.group,
        )

    def macs(self, x: Tensor, w: Tensor, *rest: Any) -> Dim:
        return self.infer(x, w, *rest).count * dims.product(w.shape[1:])


class CausalConvWithState(SameDtype):
    activation: Literal["none", "silu", "swish"] = "none"
    dilation: int = 1

    def infer(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, past_state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        require(self.dilation > 0, "dilation must be positive")
        batch, channels, length = shaped(x, "the input", 3)
        filters, _, kernel = shaped(weight, "the weight", 3)
        channels = same_dim(channels, filters, "the channels of the input and the weight")
        history = checked_size((kernel - 1) * self.dilation)
        return x.with_shape((batch, channels, length)), x.with_shape((batch, channels, history))

    def macs(self, x: Tensor, weight: Tensor, *rest: Any) -> Dim:
        return x.count * weight.shape[-1]
