"""Fourier transforms and their windows."""

from ingest.ir import DType
from ingest.ops.base import Op, Param, SameDtype, Tensor
from ingest.ops.changes import BecameInput, NewDefault
from ingest.ops.operands import given_size
from ingest.ops.rules import normal_axis, replaced, require, require_rank, same_dim, shaped, unknown_shape
from ingest.ops.windows import checked_size

__all__ = ["DFT", "STFT", "BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"]


_OLD_ALPHA, _OLD_BETA = 0.54347825, 0.45652175  # 25/46 and 21/46, which were fixed before opset 29


class _Taper(Op):
    periodic: bool = True
    output_datatype: DType = DType.FLOAT32

    def infer(self, size: Param) -> Tensor:
        return Tensor(self.output_datatype, (given_size(size, "size"),))


class BlackmanWindow(_Taper): ...


class HannWindow(_Taper): ...


class HammingWindow(_Taper):
    opset_changes = (NewDefault(29, "alpha", _OLD_ALPHA, 0.54), NewDefault(29, "beta", _OLD_BETA, 0.46))

    alpha: float = 0.54
    beta: float = 0.46


class MelWeightMatrix(Op):
    output_datatype: DType = DType.FLOAT32

    def infer(
        self,
        num_mel_bins: Param,
        dft_length: Param,
        sample_rate: Param,
        lower_edge_hertz: Param,
        upper_edge_hertz: Param,
    ) -> Tensor:
        bins = given_size(dft_length, "dft_length") // 2 + 1
        return Tensor(self.output_datatype, (bins, given_size(num_mel_bins, "num_mel_bins")))


class DFT(SameDtype):
    axis_names = ("axis",)
    opset_changes = (NewDefault(20, "axis", 1, -2), BecameInput(20, "axis", 2, "number"))

    inverse: bool = False
    onesided: bool = False

    def infer(self, x: Tensor, dft_length: Param | None = None, axis: Param | None = None) -> Tensor:
        require(x.rank >= 2, f"the input needs rank 2 or more, not {x.rank}")
        to_real = self.inverse and self.onesided
        signal, parts = x.shape[:-1], 1 if to_real else 2
        axes = (-2,) if axis is None else axis.ints()
        if axes is None:
            unchanged = dft_length is None and not self.onesided
            return x.with_shape((*(signal if unchanged else unknown_shape(len(signal))), parts))
        require(len(axes) == 1, "axis must be a scalar")
        along = normal_axis(axes[0], x.rank)
        require(along < len(signal), "the last axis holds the real and imaginary parts")
        if dft_length is not None:
            length = given_size(dft_length, "dft_length")
        else:
            length = checked_size(2 * (signal[along] - 1)) if to_real else signal[along]
        if self.onesided and not self.inverse:
            length = length // 2 + 1
        return x.with_shape((*replaced(signal, along, length), parts))

    def implied_axes(self, *inputs: Tensor | None) -> int:
        return -2


class STFT(SameDtype):
    onesided: bool = True

    def infer(
        self,
        signal: Tensor,
        frame_step: Param,
        window: Tensor | None = None,
        frame_length: Param | None = None,
    ) -> Tensor:
        require_rank(signal, "the signal", 2, 3)  # onnxruntime takes a real signal without its last axis
        batch, length, *_ = signal.dims or unknown_shape(2)
        frame = length if window is None else shaped(window, "the window", 1)[0]
        if frame_length is not None:
            given = given_size(frame_length, "frame_length")
            frame = given if window is None else same_dim(frame, given, "the window's size and frame_length")
        step = given_size(frame_step, "frame_step")
        require(step != 0, "frame_step must be positive")
        frames = checked_size((length - frame) // step + 1)
        return signal.with_shape((batch, frames, frame // 2 + 1 if self.onesided else frame, 2))
