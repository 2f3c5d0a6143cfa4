"""Subgraphs that wait for the types of their inputs, and the algebra of types that may vary."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from ingest.ir import (
    Attribute,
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
from ingest.ir.operator import Operator
from ingest.ops.base import Draft, Fact, InvalidNode, Op, Tensor

# Each pass over a body repeats the passes over the bodies inside it, so deep ones start out wider.
_EXACT_DEPTH, _RANKED_DEPTH = 3, 6
_EXACT_PASSES = 6


class Call(msgspec.Struct, frozen=True):
    """What an operator passes to a body: `before`, `carried` and `after`, in this order.

    Each trip gives the next one's `carried` values, after `skip` other outputs.
    """

    before: Sequence[Type | None] = ()
    carried: Sequence[Type | None] = ()
    after: Sequence[Type | None] = ()
    skip: int = 0


class Body(ABC):
    """A graph attribute as `Op.upgrade` receives it."""

    depth = 1
    declared_inputs: Sequence[Type | None] = ()

    @abstractmethod
    def build(self, inputs: Sequence[Type | None]) -> Graph:
        """The finished graph for inputs of these types. It may be built again for others."""

    def called(self, call: Call) -> Graph:
        """The graph, with types that hold in every trip."""
        return fixed_point(self.build, call, self.depth)

    def inline(self) -> Sequence[Value] | None:
        """Add the nodes of a branch to the outer graph instead, if the options allow it."""
        return None


class Control(Op):
    """An operator that tells what it passes to its bodies, so that several can be built at once."""

    @classmethod
    def calls(cls, node: Draft) -> dict[str, Call]:
        """By attribute, the calls that `upgrade` is sure to make. This changes nothing."""
        raise NotImplementedError

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        for name, call in cls.calls(node).items():
            node.attributes[name] = body_of(node, name).called(call)
        return None


def body_of(node: Draft, name: str) -> Body:
    body = node.attributes.get(name)
    if not isinstance(body, Body):
        raise InvalidNode(f"it needs a graph as its attribute `{name}`")
    return body


def with_subgraphs(op: Operator, copies: Mapping[Graph, Graph]) -> Op:
    """The operator with these graphs in the place of its own."""

    def swapped(attribute: Attribute) -> Any:
        if attribute.kind == "graphs":
            return tuple(copies[graph] for graph in attribute.value)
        return copies[attribute.value] if attribute.kind == "graph" else attribute.value

    assert isinstance(op, Op)
    if op.is_opaque:
        return op.replace(values=tuple(Attribute(a.name, a.kind, swapped(a)) for a in op.attributes()))
    return op.replace(**{a.name: swapped(a) for a in op.attributes() if a.kind == "graph"})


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


def fixed_point(build: Callable[[Sequence[Type | None]], Graph], call: Call, depth: int) -> Graph:
    """Build a body again and again, with wider types of the carried values, until they hold in every trip."""
    before, carried, after, skip = call.before, call.carried, call.after, call.skip
    if depth > _EXACT_DEPTH:
        carried = [*map(unranked if depth > _RANKED_DEPTH else unsized, carried)]
    for passes in range(1, 2 * _EXACT_PASSES):
        graph = build([*before, *carried, *after])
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
    return build([*before, *(None for _ in carried), *after])


def widened_like(kind: Type | None, start: Type | None, end: Type | None) -> Type | None:
    """`kind` without what an earlier fixed point had to give up of `start` to reach `end`."""
    if kind == start:
        return end
    if isinstance(kind, TensorType) and isinstance(start, TensorType) and isinstance(end, TensorType):
        if start.shape is not None and end.shape is None:
            return unranked(kind)
        if kind.shape and start.shape and end.shape and kind.rank == start.rank:
            triples = zip(kind.shape, start.shape, end.shape, strict=True)
            return TensorType(kind.dtype, tuple(dim if old == new else new for dim, old, new in triples))
    return kind


def _of_any_trip(start: Type, result: Type | None) -> Type | None:
    """An empty sequence takes on the type of what a trip adds, but not that one trip's unknown sizes."""
    if result is not None and isinstance(start, SequenceType) and start.length == 0:
        return result.map_dims(lambda dim: dim if dims.is_resolved(dim) else dims.unknown())
    return result


def as_tensor(kind: Type | None, what: str) -> TensorType:
    if kind is not None and not isinstance(kind, TensorType):
        raise InvalidNode(f"{what} must be a tensor, not {kind}")
    return kind or TensorType(DType.UNDEFINED)
