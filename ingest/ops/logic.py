"""Comparisons, boolean and bitwise operators, and Where."""

from typing import Any, Literal

import numpy as np

from ingest.ir import Dim, DType, Expr, dims
from ingest.ir.dtypes import Array
from ingest.ir.types import Element
from ingest.ops import entries
from ingest.ops.arithmetic import Binary, broadcast_dims
from ingest.ops.base import Tensor
from ingest.ops.elementwise import Pointwise
from ingest.ops.rules import common_dtype, require_kind

__all__ = [
    "And",
    "BitShift",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Or",
    "Where",
    "Xor",
]


class _Predicate(Binary):
    kinds = "b"

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        return super().infer(a, b).with_dtype(DType.BOOL)


class _Comparison(_Predicate):
    kinds = "iuf"

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        raise NotImplementedError

    def on_floats(self, a: Element, b: Element) -> Element:
        return entries.compared(self.on_integers, a, b)


class Equal(_Comparison):
    function = np.equal
    kinds = "biufO"

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        return dims.equal(a, b)


class Less(_Comparison):
    function = np.less

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        return dims.less(a, b)


class Greater(_Comparison):
    function = np.greater

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        return dims.less(b, a)


class LessOrEqual(_Comparison):
    function = np.less_equal

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        return 1 - dims.less(b, a)


class GreaterOrEqual(_Comparison):
    function = np.greater_equal

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        return 1 - dims.less(a, b)


class And(_Predicate):
    function = np.logical_and

    def entry(self, dtype: DType, a: Element, b: Element) -> Element:
        if isinstance(a, int | Expr) and isinstance(b, int | Expr):
            return dims.minimum(a, b)
        return 0 if 0 in (a, b) else None


class Or(_Predicate):
    function = np.logical_or

    def entry(self, dtype: DType, a: Element, b: Element) -> Element:
        if isinstance(a, int | Expr) and isinstance(b, int | Expr):
            return dims.maximum(a, b)
        return 1 if 1 in (a, b) else None


class Xor(_Predicate):
    function = np.logical_xor

    def on_integers(self, a: Dim, b: Dim) -> Dim:
        return 1 - dims.equal(a, b)


class _Bitwise(Binary):
    kinds = "iu"


class BitwiseAnd(_Bitwise):
    function = np.bitwise_and


class BitwiseOr(_Bitwise):
    function = np.bitwise_or


class BitwiseXor(_Bitwise):
    function = np.bitwise_xor


class BitShift(_Bitwise):
    direction: Literal["LEFT", "RIGHT"]

    def fold(self, a: Array, b: Array) -> Any:
        if np.any((b < 0) | (b >= a.itemsize * 8)):
            return None  # undefined before opset 28
        return a << b if self.direction == "LEFT" else a >> b


class Where(Pointwise):
    def infer(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        require_kind("b", condition)
        return Tensor(common_dtype(x, y), broadcast_dims(condition, x, y))

    def fold(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def entry(self, dtype: DType, condition: Element, x: Element, y: Element) -> Element:
        return entries.chosen(condition, x, y)
