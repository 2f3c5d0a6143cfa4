"""Activations, normalisations and products that onnxruntime fuses."""

from typing import Any

from ingest.ir import Dim, DType, Shape
from ingest.ops.base import Tensor
from ingest.ops.linalg import RowProduct, product_shape, swapped
from ingest.ops.microsoft.base import Contrib
from ingest.ops.normalization import OverTrailingAxes, statistics
from ingest.ops.rules import shaped
from ingest.ops.windows import Convolution

__all__ = [
    "BiasGelu",
    "BiasSplitGelu",
    "CDist",
    "EmbedLayerNormalization",
    "FastGelu",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "Gelu",
    "GemmFastGelu",
    "QuickGelu",
    "SimplifiedLayerNormalization",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
]


class Gelu(Contrib):
    def infer(self, x: Tensor) -> Tensor:
        return x


class QuickGelu(Contrib):
    alpha: float = 1.702

    def infer(self, x: Tensor) -> Tensor:
        return x


class FastGelu(Contrib):
    def infer(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return x


class BiasGelu(Contrib):
    def infer(self, x: Tensor, bias: Tensor) -> Tensor:
        return x


class BiasSplitGelu(Contrib):
    def infer(self, x: Tensor, bias: Tensor) -> Tensor:
        batch, sequence, hidden = shaped(x, "X", 3)
        return x.with_shape((batch, sequence, hidden // 2))


class CDist(Contrib):
    metric: str = "sqeuclidean"

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        return a.with_shape((shaped(a, "A", 2)[0], shaped(b, "B", 2)[0]))

    def macs(self, a: Tensor, b: Tensor) -> Dim:
        return a.count * b.shape[0]


class GemmFastGelu(Contrib, RowProduct):
    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return x.with_shape(product_shape(x.dims, w.dims))


class SimplifiedLayerNormalization(OverTrailingAxes):
    """onnxruntime has this one in the default domain."""

    def infer(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return x.with_dtype(scale.dtype), statistics(x, self.axis, self.stash_type)


class _Normalization(Contrib):
    epsilon: float = 1e-12


def _skipped(x: Tensor) -> tuple[Tensor, ...]:
    reduced = statistics(x, -1, DType.FLOAT32)
    return x, reduced, reduced, x


class SkipLayerNormalization(_Normalization):
    def infer(
        self, x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        return _skipped(x)


class SkipSimplifiedLayerNormalization(_Normalization):
    def infer(self, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
        return _skipped(x)


class EmbedLayerNormalization(_Normalization):
    mask_index_type: int | None = None

    def infer(
        self,
        input_ids: Tensor,
        segment_ids: Tensor | None,
        word_embedding: Tensor,
        position_embedding: Tensor,
        segment_embedding: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        batch, sequence = shaped(input_ids, "input_ids", 2)
        output = word_embedding.with_shape((batch, sequence, shaped(word_embedding, "word_embedding", 2)[1]))
        return output, Tensor(DType.INT32, (batch,)), output


class FusedConv(Contrib, Convolution):
    activation: str | None = None
    activation_params: tuple[float, ...] | None = None

    def infer(self, x: Tensor, w: Tensor, b: Tensor | None = None, z: Tensor | None = None) -> Tensor:
        return x.with_shape(self.convolved(x, w))


class Product(Contrib):
    alpha: float = 1.0
    transA: bool = False
    transB: bool = False

    def matrices(self, a: Tensor, b: Tensor) -> Shape | None:
        return product_shape(swapped(shaped(a, "A", 2), self.transA), swapped(shaped(b, "B", 2), self.transB))

    def macs(self, a: Tensor, *rest: Any) -> Dim:
        result: Tensor = self.infer(a, *rest)
        return result.count * self.rows(a)[-1]

    def rows(self, a: Tensor) -> Shape:
        """The shape of A as it enters the product."""
        return swapped(a.shape, self.transA)


class FusedGemm(Product):
    beta: float = 1.0
    activation: str | None = None
    activation_alpha: float | None = None
    activation_beta: float | None = None
    activation_gamma: float | None = None

    def infer(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        return a.with_shape(self.matrices(a, b))


def _arranged(x: Tensor, batch_inside: bool, swap: bool) -> Shape | None:
    if x.dims is None:
        return None
    return swapped(x.dims[1:-1] + x.dims[:1] + x.dims[-1:] if batch_inside and x.rank > 2 else x.dims, swap)


class FusedMatMul(Product):
    transBatchA: bool = False
    transBatchB: bool = False

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        left, right = _arranged(a, self.transBatchA, self.transA), _arranged(b, self.transBatchB, self.transB)
        return a.with_shape(product_shape(left, right))

    def rows(self, a: Tensor) -> Shape:
        return _arranged(a, self.transBatchA, self.transA) or a.shape
