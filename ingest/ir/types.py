"""The types of values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import msgspec

from ingest.ir.dtypes import DType
from ingest.ir.expr import Dim, Expr

Shape: TypeAlias = tuple[Dim, ...]


class Ratio(msgspec.Struct, frozen=True):
    """The float nearest to a symbolic integer over a positive one, as in `floor(height * 0.5)`.

    It is exact only if the denominator is a power of two.
    """

    numerator: Expr
    denominator: int


Element: TypeAlias = int | float | Expr | Ratio | None
"""What is known of one element of a small tensor: None if nothing. Booleans are 0 and 1."""


class Type(msgspec.Struct, frozen=True, cache_hash=True):
    """The base of all types. A value whose type is not known has None."""

    def dims(self) -> Iterator[Dim]:
        """Every dim within the type."""
        return iter(())

    def map_dims(self, change: Callable[[Dim], Dim]) -> Type:
        return self


class TensorType(Type, frozen=True):
    """A tensor. `shape` is None when even the rank is unknown, and () for a scalar."""

    dtype: DType
    shape: Shape | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every dim is a plain int."""
        if self.shape is None:
            return None
        sizes = tuple([dim for dim in self.shape if isinstance(dim, int)])
        return sizes if len(sizes) == len(self.shape) else None

    def dims(self) -> Iterator[Dim]:
        return iter(self.shape or ())

    def map_dims(self, change: Callable[[Dim], Dim]) -> TensorType:
        return self if self.shape is None else type(self)(self.dtype, tuple(map(change, self.shape)))

    def __str__(self) -> str:
        return f"{self.dtype}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"


class SparseTensorType(Type, frozen=True):
    """A sparse tensor, which stands for one of the type `dense`."""

    dense: TensorType

    def dims(self) -> Iterator[Dim]:
        return self.dense.dims()

    def map_dims(self, change: Callable[[Dim], Dim]) -> SparseTensorType:
        return SparseTensorType(self.dense.map_dims(change))

    def __str__(self) -> str:
        return f"sparse<{self.dense}>"


class _Container(Type, frozen=True):
    element: Type | None

    def dims(self) -> Iterator[Dim]:
        return self.element.dims() if self.element else iter(())

    def map_dims(self, change: Callable[[Dim], Dim]) -> Type:
        return msgspec.structs.replace(self, element=self.element and self.element.map_dims(change))


class SequenceType(_Container, frozen=True):
    """A sequence. A dim of `element` that is not resolved may differ from one element to the next."""

    length: Dim | None = None

    def dims(self) -> Iterator[Dim]:
        yield from super().dims()
        if self.length is not None:
            yield self.length

    def map_dims(self, change: Callable[[Dim], Dim]) -> SequenceType:
        element = self.element and self.element.map_dims(change)
        return SequenceType(element, None if self.length is None else change(self.length))

    def __str__(self) -> str:
        return f"sequence<{self.element or '?'}>"


class OptionalType(_Container, frozen=True):
    """A value of the type `element`, or none."""

    def __str__(self) -> str:
        return f"optional<{self.element or '?'}>"


class MapType(_Container, frozen=True):
    """A map from keys of the dtype `key` to values of the type `element`."""

    key: DType

    def __str__(self) -> str:
        return f"map<{self.key}, {self.element or '?'}>"


class OpaqueType(Type, frozen=True):
    """A type that only its domain's operators understand."""

    domain: str
    name: str

    def __str__(self) -> str:
        return f"opaque<{self.domain}.{self.name}>"
