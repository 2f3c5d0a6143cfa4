"""Operators on strings."""

from typing import Literal

from ingest.ir import DType, dims
from ingest.ops.base import Op, SameDtype, Tensor
from ingest.ops.rules import broadcast_shapes, require, require_rank

__all__ = ["RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"]


class StringConcat(SameDtype):
    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        return Tensor(DType.STRING, broadcast_shapes(x.shape, y.shape))


class RegexFullMatch(Op):
    pattern: str | None = None

    def infer(self, x: Tensor) -> Tensor:
        return x.with_dtype(DType.BOOL)


class StringSplit(Op):
    delimiter: str | None = None
    maxsplit: int | None = None

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        parts = None if x.dims is None else (*x.dims, dims.unknown())
        return Tensor(DType.STRING, parts), x.with_dtype(DType.INT64)


class StringNormalizer(SameDtype):
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE"
    is_case_sensitive: bool = False
    locale: str | None = None
    stopwords: tuple[str, ...] | None = None

    def infer(self, x: Tensor) -> Tensor:
        require_rank(x, "the input", 1, 2)
        # Where no word is left, the output holds one empty string.
        count = dims.unknown() if self.stopwords else dims.maximum(x.shape[-1], 1)
        return x.with_shape((*x.shape[:-1], count))


class TfIdfVectorizer(Op):
    mode: Literal["TF", "IDF", "TFIDF"]
    min_gram_length: int
    max_gram_length: int
    max_skip_count: int
    ngram_counts: tuple[int, ...]
    ngram_indexes: tuple[int, ...]
    pool_int64s: tuple[int, ...] | None = None
    pool_strings: tuple[str, ...] | None = None
    weights: tuple[float, ...] | None = None

    def infer(self, x: Tensor) -> Tensor:
        require(
            min(self.ngram_indexes, default=-1) >= 0, "ngram_indexes must hold positions, and at least one"
        )
        require_rank(x, "the input", 0, 1, 2)
        return Tensor(DType.FLOAT32, None if x.dims is None else (*x.dims[:-1], max(self.ngram_indexes) + 1))
