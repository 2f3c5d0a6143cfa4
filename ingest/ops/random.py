"""Operators that draw random numbers."""

from ingest.ir import DType
from ingest.ops.base import Op, Tensor
from ingest.ops.rules import require, shaped

__all__ = [
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
]


class _Random(Op):
    pure = False

    seed: float | None = None


class _OfShape(_Random):
    shape: tuple[int, ...]
    dtype: DType = DType.FLOAT32

    def infer(self) -> Tensor:
        require(min(self.shape, default=0) >= 0, "shape must not be negative")
        return Tensor(self.dtype, self.shape)


class _Like(_Random):
    dtype: DType | None = None

    def infer(self, x: Tensor) -> Tensor:
        return x.with_dtype(self.dtype or x.dtype)


class RandomNormal(_OfShape):
    mean: float = 0.0
    scale: float = 1.0


class RandomNormalLike(_Like):
    mean: float = 0.0
    scale: float = 1.0


class RandomUniform(_OfShape):
    low: float = 0.0
    high: float = 1.0


class RandomUniformLike(_Like):
    low: float = 0.0
    high: float = 1.0


class Bernoulli(_Like): ...


class Multinomial(_Random):
    dtype: DType = DType.INT32
    sample_size: int = 1

    def infer(self, x: Tensor) -> Tensor:
        require(self.sample_size >= 0, "sample_size must not be negative")
        return Tensor(self.dtype, (shaped(x, "the input", 2)[0], self.sample_size))
