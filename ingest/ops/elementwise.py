"""Functions of one tensor that keep its shape."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ingest.ir import Dim, DType, Expr, dims
from ingest.ir.dtypes import Array
from ingest.ir.types import Element, Ratio
from ingest.ops import entries
from ingest.ops.base import NotKnown, Op, SameDtype, Tensor
from ingest.ops.rules import require_kind

__all__ = [
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "BitwiseNot",
    "Ceil",
    "Cos",
    "Cosh",
    "Erf",
    "Exp",
    "Expm1",
    "Floor",
    "IsInf",
    "IsNaN",
    "Log",
    "Log1p",
    "Neg",
    "Not",
    "Reciprocal",
    "Round",
    "Sign",
    "Sin",
    "Sinh",
    "Sqrt",
    "Tan",
    "Tanh",
]


class Pointwise(Op):
    """An operator whose every output element comes from one element of each broadcast input."""

    def entry(self, *entries: Any, **_: Any) -> Element:
        """One element of the output, given the first input's dtype and entries that are not all numbers."""
        return None

    def elements(self, *inputs: Tensor | None) -> list[Element]:
        given = [tensor for tensor in inputs if tensor is not None]
        if all(tensor.elements is None for tensor in given) or not all(t.dtype.is_native for t in given):
            raise NotKnown
        columns = iter(np.broadcast_arrays(*(tensor.symbolic() for tensor in given)))
        flat = [None if tensor is None else next(columns).ravel() for tensor in inputs]
        count = next(len(column) for column in flat if column is not None)
        return [self._element(inputs, [c if c is None else c[i] for c in flat]) for i in range(count)]

    def _element(self, inputs: tuple[Tensor | None, ...], row: list[Element]) -> Element:
        pairs = [(tensor, entry) for tensor, entry in zip(inputs, row, strict=True) if tensor is not None]
        if not all(isinstance(entry, int | float) for _, entry in pairs):
            return self.entry(pairs[0][0].dtype, *(entry for _, entry in pairs))
        with np.errstate(all="ignore"):
            result = self.fold(
                *(t and np.array(e, t.dtype.numpy) for t, e in zip(inputs, row, strict=True)),
            )
        if result is None:
            return None
        return float(result) if result.dtype.kind == "f" else int(result)


class Unary(SameDtype):
    """An operator whose output has the type of its first input."""

    def infer(self, x: Tensor) -> Tensor:
        return x.with_shape(x.dims)


class _Exact(Pointwise, Unary):
    """A function that NumPy computes without error."""

    function: ClassVar[np.ufunc]
    kinds: ClassVar[str] = "iuf"

    def infer(self, x: Tensor) -> Tensor:
        require_kind(self.kinds, x)
        return x.with_shape(x.dims)

    def fold(self, x: Array) -> Any:
        return self.function(x)

    def entry(self, dtype: DType, x: Expr | Ratio | None) -> Element:
        return None if x is None else self.symbolic(x)

    def symbolic(self, x: Expr | Ratio) -> Element:
        return None


class _Real(Pointwise, Unary):
    """A function of floats. It folds in float64, so that the result hardly depends on the processor."""

    function: ClassVar[np.ufunc]

    def fold(self, x: Array) -> Any:
        return self.function(x.astype(np.float64)).astype(x.dtype) if x.dtype.kind == "f" else None


class _Rounding(_Exact):
    divide: ClassVar[Callable[[Dim, Dim], Dim]]

    def symbolic(self, x: Expr | Ratio) -> Element:
        whole = entries.rounded(x, type(self).divide)
        return float(whole) if isinstance(whole, int) else whole


class Floor(_Rounding):
    function = np.floor
    divide = operator.floordiv


class Ceil(_Rounding):
    function = np.ceil
    divide = dims.ceil_divide


class Round(_Exact):
    function = np.rint

    def symbolic(self, x: Expr | Ratio) -> Element:
        return x if isinstance(x, Expr) else None


class Abs(_Exact):
    function = np.abs

    def symbolic(self, x: Expr | Ratio) -> Element:
        return dims.maximum(x, -x) if isinstance(x, Expr) else None


class Neg(_Exact):
    function = np.negative

    def symbolic(self, x: Expr | Ratio) -> Element:
        return entries.negated(x)


class Sign(_Exact):
    function = np.sign

    def symbolic(self, x: Expr | Ratio) -> Element:
        return dims.minimum(dims.maximum(x, -1), 1) if isinstance(x, Expr) else None


class Not(_Exact):
    function = np.logical_not
    kinds = "b"

    def symbolic(self, x: Expr | Ratio) -> Element:
        return 1 - x if isinstance(x, Expr) else None


class BitwiseNot(_Exact):
    function = np.invert
    kinds = "iu"


class Erf(Unary): ...


class Acos(_Real):
    function = np.arccos


class Acosh(_Real):
    function = np.arccosh


class Asin(_Real):
    function = np.arcsin


class Asinh(_Real):
    function = np.arcsinh


class Atan(_Real):
    function = np.arctan


class Atanh(_Real):
    function = np.arctanh


class Cos(_Real):
    function = np.cos


class Cosh(_Real):
    function = np.cosh


class Exp(_Real):
    function = np.exp


class Expm1(_Real):
    function = np.expm1


class Log(_Real):
    function = np.log


class Log1p(_Real):
    function = np.log1p


class Reciprocal(_Real):
    function = np.reciprocal


class Sin(_Real):
    function = np.sin


class Sinh(_Real):
    function = np.sinh


class Sqrt(_Real):
    function = np.sqrt


class Tan(_Real):
    function = np.tan


class Tanh(_Real):
    function = np.tanh


class _Test(Op):
    def infer(self, x: Tensor) -> Tensor:
        require_kind("f", x)
        return x.with_dtype(DType.BOOL)


class IsNaN(_Test):
    def fold(self, x: Array) -> Any:
        return np.isnan(x)


class IsInf(_Test):
    detect_negative: bool = True
    detect_positive: bool = True

    def fold(self, x: Array) -> Any:
        return (np.isneginf(x) & self.detect_negative) | (np.isposinf(x) & self.detect_positive)
