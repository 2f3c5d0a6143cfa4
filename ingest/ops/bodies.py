"""Subgraphs that wait for the types of their inputs, and the algebra of types that may vary."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ingest.ir import (
    Dim,
    DType,
    Expr,
    Graph,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    Value,
    dims,
)
from ingest.ops.base import Fact, InvalidNode, Tensor

# Each pass over a body repeats the passes over the bodies inside it, so deep ones start out wider.
_EXACT_DEPTH, _RANKED_DEPTH = 3, 6
_EXACT_PASSES = 6


class Body(ABC):
    """A graph attribute as `Op.upgrade` receives it."""

    depth = 1
    declared_inputs: Sequence[Type | None] = ()

    @abstractmethod
    def build(self, inputs: Sequence[Type | None]) -> Graph:
        """The finished graph for inputs of these types. It may be built again for others."""

    def build_beside(self, sibling: Body) -> tuple[Graph, Graph]:
        """This branch and another, in two processes if that is worth it."""
        return self.build([]), sibling.build([])

    def inline(self) -> Sequence[Value] | None:
        """Add the nodes of a branch to the outer graph instead, if the options allow it."""
        return None


def join(a: Type | None, b: Type | None) -> Type | None:
    """A type that holds for a value of either type. A size that varies becomes an unknown."""
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        return OptionalType(join(*(t.element if isinstance(t, OptionalType) else t for t in (a, b))))
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.dtype and b.dtype and a.dtype != b.dtype:
            raise InvalidNode(f"one value is both {a.dtype} and {b.dtype}")
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return TensorType(a.dtype or b.dtype)
        return TensorType(a.dtype or b.dtype, tuple(map(_join_dims, a.shape, b.shape)))
    if isinstance(a, SequenceType) and isinstance(b, SequenceType):
        element = b.element if a.length == 0 else a.element if b.length == 0 else join(a.element, b.element)
        return SequenceType(element, a.length if a.length == b.length else None)
    if isinstance(a, MapType) and isinstance(b, MapType):
        return MapType(join(a.element, b.element), a.key)
    if a is None or b is None:  # ONNX fixes the kind and the dtype, so only the shape is in doubt
        return unranked(a or b)
    return a if a == b else unranked(a)


def _join_dims(a: Dim, b: Dim) -> Dim:
    return a if a == b or (isinstance(a, Expr) and dims.is_provisional(a)) else dims.unknown()


def unranked(kind: Type | None) -> Type | None:
    if isinstance(kind, SequenceType):
        return SequenceType(unranked(kind.element))
    if isinstance(kind, OptionalType | MapType):
        return msgspec.structs.replace(kind, element=unranked(kind.element))
    return TensorType(kind.dtype) if isinstance(kind, TensorType) else kind


def unsized(kind: Type | None) -> Type | None:
    """`kind` with its ranks, but none of its sizes."""
    if isinstance(kind, SequenceType):
        return SequenceType(unsized(kind.element))
    return kind and kind.map_dims(lambda _: dims.unknown())


def without_locals(body: Graph, inputs: Iterable[Fact]) -> Callable[[Type | None], Type | None]:
    """Hides the sizes that belong to one run of `body`, and so mean nothing outside it."""
    outer: list[object] = []
    for fact in inputs:
        outer += (
            [*(fact.dims or ()), *(fact.elements or ())]
            if isinstance(fact, Tensor)
            else fact.dims()
            if fact
            else ()
        )
    for value in body.captures:
        outer += [*(value.type.dims() if value.type else ()), *(value.elements or ())]
    known = frozenset().union(*(dim.leaves for dim in outer if isinstance(dim, Expr)))

    def hide(dim: Dim) -> Dim:
        is_local = isinstance(dim, Expr) and any(kind == "unknown" for kind, _ in dim.leaves - known)
        return dims.unknown() if is_local else dim

    return lambda kind: kind and kind.map_dims(hide)


def fixed_point(
    body: Body,
    before: Sequence[Type | None],
    carried: Sequence[Type | None],
    after: Sequence[Type | None],
    skip: int,
) -> Graph:
    """Build a loop's body for types of the carried values that hold in every trip.

    The body's inputs are `before`, `carried` and `after`; its first `skip` outputs are not carried.
    """
    if body.depth > _EXACT_DEPTH:
        carried = [*map(unranked if body.depth > _RANKED_DEPTH else unsized, carried)]
    for passes in range(1, 2 * _EXACT_PASSES):
        graph = body.build([*before, *carried, *after])
        results = graph.outputs[skip : skip + len(carried)]
        if len(results) < len(carried):
            raise InvalidNode(f"its body has {len(graph.outputs)} outputs for {len(carried)} carried values")
        joined = [
            kind and join(kind, _of_any_trip(kind, result.type))
            for kind, result in zip(carried, results, strict=True)
        ]
        if joined == [*carried]:
            return graph
        carried = joined if passes < _EXACT_PASSES else [*map(unranked, joined)]
    return body.build([*before, *(None for _ in carried), *after])


def _of_any_trip(start: Type, result: Type | None) -> Type | None:
    """An empty sequence takes on the type of what a trip adds, but not that one trip's unknown sizes."""
    if result is not None and isinstance(start, SequenceType) and start.length == 0:
        return result.map_dims(lambda dim: dim if dims.is_resolved(dim) else dims.unknown())
    return result


def as_tensor(kind: Type | None, what: str) -> TensorType:
    if kind is not None and not isinstance(kind, TensorType):
        raise InvalidNode(f"{what} must be a tensor, not {kind}")
    return kind or TensorType(DType.UNDEFINED)
