"""Arithmetic on two or more tensors that broadcast."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from ingest.ir import Dim, DType, Expr, Shape, dims
from ingest.ir.dtypes import Array
from ingest.ir.types import Element
from ingest.ops import emitting, entries
from ingest.ops.base import Draft, Inexpressible, Tensor
from ingest.ops.elementwise import Pointwise
from ingest.ops.rules import broadcast_shapes, common_dtype, require_kind

__all__ = ["Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum"]

_FLOAT64_INTEGERS = 1 << 53
_LARGEST_POWER = 4


def broadcast_dims(*tensors: Tensor) -> Shape | None:
    shapes = [tensor.dims for tensor in tensors if tensor.dims is not None]
    return broadcast_shapes(*shapes) if len(shapes) == len(tensors) else None


class Binary(Pointwise):
    """A function of two tensors of one dtype."""

    function: ClassVar[np.ufunc]
    kinds: ClassVar[str] = "iuf"

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        require_kind(self.kinds, a, b)
        return Tensor(common_dtype(a, b), broadcast_dims(a, b))

    def fold(self, a: Array, b: Array) -> Any:
        return self.function(a, b)

    def entry(self, dtype: DType, a: Element, b: Element) -> Element:
        if dtype.is_float:
            return self.on_floats(a, b)
        return self.on_integers(a, b) if isinstance(a, int | Expr) and isinstance(b, int | Expr) else None

    def on_integers(self, a: Dim, b: Dim) -> Dim | None:
        return None

    def on_floats(self, a: Element, b: Element) -> Element:
        return None

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        if node.opset < 7:
            broadcast, axis = node.attributes.pop("broadcast", 0), node.attributes.pop("axis", None)
            if broadcast and isinstance(axis, int) and len(node.inputs) == 2:
                node.set_input(1, emitting.aligned_at(node, axis))


class _Wrapping(Binary):
    def entry(self, dtype: DType, a: Element, b: Element) -> Element:
        result = super().entry(dtype, a, b)
        return (
            None
            if dtype.is_integer and isinstance(result, Expr) and entries.may_wrap(result, dtype)
            else result
        )


class Add(_Wrapping):
    function = np.add

    def on_integers(self, a: Dim, b: Dim) -> Dim | None:
        return a + b

    def on_floats(self, a: Element, b: Element) -> Element:
        return entries.aligned(operator.add, a, b)


class Sub(_Wrapping):
    function = np.subtract

    def on_integers(self, a: Dim, b: Dim) -> Dim | None:
        return a - b

    def on_floats(self, a: Element, b: Element) -> Element:
        return entries.aligned(operator.sub, a, b)


class Mul(_Wrapping):
    function = np.multiply

    def on_integers(self, a: Dim, b: Dim) -> Dim | None:
        return a * b

    def on_floats(self, a: Element, b: Element) -> Element:
        return entries.float_product(a, b)


def _divides(a: Array, b: Array) -> bool:
    """Whether every quotient is defined."""
    if a.dtype.kind == "i" and np.any((a == np.iinfo(a.dtype).min) & (b == -1)):
        return False
    return a.dtype.kind == "f" or bool(b.all())


class Div(Binary):
    def fold(self, a: Array, b: Array) -> Any:
        if not _divides(a, b):
            return None
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def on_integers(self, a: Dim, b: Dim) -> Dim | None:
        return None if b == 0 else dims.truncate_divide(a, b)

    def on_floats(self, a: Element, b: Element) -> Element:
        return entries.float_quotient(a, b)


class Mod(Binary):
    fmod: bool = False

    def fold(self, a: Array, b: Array) -> Any:
        if not _divides(a, b):
            return None
        return np.fmod(a, b) if self.fmod else np.mod(a, b)

    def on_integers(self, a: Dim, b: Dim) -> Dim | None:
        if b == 0:
            return None
        if not self.fmod or (dims.at_most(0, a) and dims.at_most(0, b)):
            return a % b
        quotient = dims.truncate_divide(a, b)
        return None if quotient is None else a - quotient * b

    def lower(self, node: Draft) -> None:
        if node.opset < 28 <= node.source_opset and not self.fmod and node.inputs[0].dtype.is_float:
            raise Inexpressible("floats need `fmod`")


class Pow(Binary):
    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        require_kind(self.kinds, a, b)
        return Tensor(a.dtype, broadcast_dims(a, b))

    def fold(self, a: Array, b: Array) -> Any:
        power = np.power(a.astype(np.float64), b.astype(np.float64))
        if a.dtype.kind != "f":
            most = min(np.iinfo(a.dtype).max, _FLOAT64_INTEGERS - 1)
            if not np.all((np.abs(power) <= most) & (power == np.trunc(power))):
                return None
        return power.astype(a.dtype)

    def entry(self, dtype: DType, a: Element, b: Element) -> Element:
        if dtype.is_integer and isinstance(a, Expr) and b in range(_LARGEST_POWER + 1):
            assert isinstance(b, int | float)
            return dims.product([a] * int(b))
        return None


class _Variadic(Pointwise):
    function: ClassVar[np.ufunc]
    combine: ClassVar[Callable[..., Dim]]

    def infer(self, *inputs: Tensor) -> Tensor:
        require_kind("iuf", *inputs)
        return Tensor(common_dtype(*inputs), broadcast_dims(*inputs))

    def fold(self, *inputs: Array) -> Any:
        return reduce(self.function, inputs)

    def entry(self, dtype: DType, *operands: Any) -> Element:
        combine = type(self).combine
        result: Element
        if dtype.is_float:
            result = reduce(lambda a, b: entries.aligned(combine, a, b), operands)
        else:
            result = None if None in operands else combine(*operands)
        return result


class Max(_Variadic):
    function = np.maximum
    combine = dims.maximum


class Min(_Variadic):
    function = np.minimum
    combine = dims.minimum


class Sum(_Variadic):
    function = np.add

    @staticmethod
    def combine(*parts: Dim) -> Dim:
        return dims.total(parts)


class Mean(_Variadic):
    def fold(self, *inputs: Array) -> Any:
        return reduce(np.add, inputs) / len(inputs)

    def entry(self, dtype: DType, *operands: Any) -> Element:
        return None
