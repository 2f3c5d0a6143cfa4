"""Operators with quantised weights that take and give floats, and the conversions."""

from ingest.ir import DType
from ingest.ops.base import Tensor
from ingest.ops.linalg import RowProduct, product_shape, swapped
from ingest.ops.microsoft.base import Contrib
from ingest.ops.recurrent import Recurrent
from ingest.ops.rules import replaced, require, shaped

__all__ = [
    "DequantizeLinear",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "GatherBlockQuantized",
    "MatMulBnb4",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QEmbedLayerNormalization",
    "QuantizeLinear",
]


class QuantizeLinear(Contrib):
    axis_names = ("axis",)

    axis: int | None = None

    def infer(self, x: Tensor, y_scale: Tensor, y_zero_point: Tensor | None = None) -> Tensor:
        return x.with_dtype(DType.UINT8 if y_zero_point is None else y_zero_point.dtype)


class DequantizeLinear(Contrib):
    axis_names = ("axis",)

    axis: int | None = None

    def infer(self, x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None = None) -> Tensor:
        return x.with_dtype(x_scale.dtype)

    def parameter_count(self, index: int, constant: Tensor) -> int:
        return 0 if index else constant.size or 0


class _PackedProduct(Contrib, RowProduct):
    K: int
    N: int
    block_size: int

    def parameter_count(self, index: int, constant: Tensor) -> int:
        return self.K * self.N if index == 1 else super().parameter_count(index, constant)


class MatMulNBits(_PackedProduct):
    bits: int = 4
    accuracy_level: int = 0
    weight_prepacked: int = 0

    def infer(
        self,
        a: Tensor,
        b: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        require(min(self.K, self.N) >= 0, "K and N must not be negative")
        return a.with_shape(product_shape(a.dims, (self.K, self.N)))


class MatMulBnb4(_PackedProduct):
    quant_type: int
    transB: bool = True
    training_mode: bool = False

    def infer(self, a: Tensor, b: Tensor, absmax: Tensor) -> Tensor:
        require(min(self.K, self.N) >= 0, "K and N must not be negative")
        return a.with_shape(product_shape(a.dims, swapped((self.N, self.K), self.transB)))


class QEmbedLayerNormalization(Contrib):
    epsilon: float = 1e-12

    def infer(
        self,
        input_ids: Tensor,
        segment_ids: Tensor | None,
        word_embedding: Tensor,
        position_embedding: Tensor,
        segment_embedding: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        mask: Tensor | None,
        *scales_and_zero_points: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        batch, sequence = shaped(input_ids, "input_ids", 2)
        hidden = shaped(word_embedding, "word_embedding", 2)[1]
        return Tensor(DType.FLOAT32, (batch, sequence, hidden)), Tensor(DType.INT32, (batch,))


class GatherBlockQuantized(Contrib):
    axis_names = ("gather_axis", "quantize_axis")

    bits: int = 4
    block_size: int = 128
    gather_axis: int = 0
    quantize_axis: int = 1

    def infer(
        self, data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None
    ) -> Tensor:
        if data.dims is None or indices.dims is None or not data.dtype:
            return Tensor(scales.dtype)
        shape = data.dims
        if data.dtype is DType.UINT8 and shape:
            require(self.bits in (2, 4, 8), "bits must be 2, 4 or 8")
            shape = (*shape[:-1], shape[-1] * (8 // self.bits))
        return scales.with_shape(replaced(shape, self.gather_axis, *indices.dims))

    def parameter_count(self, index: int, constant: Tensor) -> int:
        return 0 if index else (constant.size or 0) * (8 // self.bits if constant.dtype is DType.UINT8 else 1)


class DynamicQuantizeMatMul(Contrib, RowProduct):
    def infer(
        self,
        a: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        return a.with_shape(product_shape(a.dims, b.dims))


class MatMulIntegerToFloat(Contrib, RowProduct):
    def infer(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        a_zero_point: Tensor | None = None,
        b_zero_point: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        return a_scale.with_shape(product_shape(a.dims, b.dims))


class DynamicQuantizeLSTM(Contrib, Recurrent):
    input_forget: bool = False

    def infer(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None,
        sequence_lens: Tensor | None,
        initial_h: Tensor | None,
        initial_c: Tensor | None,
        p: Tensor | None,
        w_scale: Tensor,
        w_zero_point: Tensor,
        r_scale: Tensor,
        r_zero_point: Tensor,
    ) -> tuple[Tensor, ...]:
        sequence, state = self.outputs(x, shaped(r, "R", 3)[1], initial_h, batch_first=False)
        return sequence, state, state
