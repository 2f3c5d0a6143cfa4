"""Inlines a graph that is called within a trace, after holding the arguments against its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ingest import ops
from ingest.ir import OMITTED, Dim, Expr, Graph, OptionalType, SequenceType, TensorType, Type, Value, dims
from ingest.ops.rules import require
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS
from ingest.phases.copier import Copier, Scope
from ingest.phases.declared_types import contradicts


def arguments(graph: Graph, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """What each input of the graph gets: an argument, or else its default."""
    names = [value.name for value in graph.inputs]
    listed = ", ".join(map(repr, names)) or "none"
    require(len(inputs) <= len(names), f"it is given {len(inputs)} inputs, and has these: {listed}")
    given = dict(zip(names, inputs, strict=False))
    for name, argument in named.items():
        require(name in names, f"it has no input {name!r}, only {listed}")
        require(name not in given, f"its input {name!r} is given twice")
        given[name] = argument
    found = []
    for value in graph.inputs:
        if (argument := given.get(value.name)) is None and isinstance(value.type, OptionalType):
            argument = ops.Optional(type=value.type.element)()
        elif argument is None:
            require(value.default is not None, f"its input {value.name!r} is missing")
            argument = value.default and Value.constant(value.name, value.default)
        found.append(argument)
    return found


def inlined(graph: Graph, inputs: Sequence[Value], outer: Sequence[Value], builder: Builder) -> list[Value]:
    """Add the graph's nodes to `builder`, and give its outputs. `outer` is what it captures."""
    copier, checker = _Inliner(simplifies=True), _ArgumentChecker(builder)
    fitted = [checker.fitted(formal, value) for formal, value in zip(graph.inputs, inputs, strict=True)]
    copier.sizes.update(
        (dim, value.shape[axis]) for dim, (value, axis) in checker.firsts.items() if value.shape
    )
    return copier.inline(graph, Scope(builder), fitted, outer)


class _ArgumentChecker:
    """Checks the arguments of one call against the graph's input types, on which its passes have relied.

    A size or a rank that is not known yet gets a Split into one part, which fails at run time if it differs.
    """

    def __init__(self, builder: Builder) -> None:
        self.firsts: dict[Expr, tuple[Value, int]] = {}
        """For each dim of the inputs, the first argument and axis that have it."""
        self._builder = builder

    def fitted(self, formal: Value, value: Value) -> Value:
        wanted = formal.proven or formal.type
        problem = f"its input {formal.name!r} is {formal.type}, and is given {value.type}"
        require(not contradicts(wanted, value.type), problem)
        if not isinstance(wanted, TensorType):
            require(_has_static_sizes(value.type, wanted), problem)
            return value
        if wanted.shape is not None and value.shape is None:
            value = self._with_rank(value, len(wanted.shape))
        for axis, dim in enumerate(wanted.shape or ()):
            if isinstance(dim, Expr) and dim not in self.firsts:
                self.firsts[dim] = value, axis
            elif isinstance(dim, int | Expr):  # a program may also have written a name, or None
                value = self._with_size(value, axis, dim, problem)
        return value

    def _with_rank(self, value: Value, rank: int) -> Value:
        add, constant = self._builder.add, self._builder.constant
        shape = add(ops.Shape(), value)
        # A Reshape alone would flatten any tensor to a vector. So a new axis of length 1 is split by a
        # length that is 1 only for the right rank.
        length = add(ops.Sub(), add(ops.Shape(), shape), constant([rank - 1]))
        checked = add(ops.Split(axis=-1), add(ops.Unsqueeze(), value, constant([-1])), length)
        return add(ops.Reshape(), checked, add(ops.Reshape(allowzero=True), shape, constant([rank])))

    def _with_size(self, value: Value, axis: int, dim: Dim, problem: str) -> Value:
        first, place = self.firsts[dim] if isinstance(dim, Expr) else (OMITTED, 0)
        wanted, size = first.shape[place] if first.shape else dim, (value.shape or ())[axis]
        if size == wanted:
            return value
        require(not dims.differ(wanted, size), f"{problem}, where {size} cannot be {wanted}")
        # The new graph's inputs would promise sizes that it cannot take.
        is_free = [isinstance(one, int) or one.kind == "symbol" for one in (wanted, size)]
        require(
            not all(is_free), f"{problem}: make {size} and {wanted} one size, as the graph takes no other"
        )
        if isinstance(wanted, int):
            sizes = self._builder.constant([wanted])
        else:
            sizes = self._builder.add(ops.Shape(start=place, end=place + 1), first)
        return self._builder.add(ops.Split(axis=axis), value, sizes)


def _has_static_sizes(given: Type | None, wanted: Type | None) -> bool:
    if isinstance(given, SequenceType) and isinstance(wanted, SequenceType):
        if isinstance(wanted.length, int) and given.length != wanted.length:
            return False
        return given.length == 0 or _has_static_sizes(given.element, wanted.element)
    pairs = zip_longest(given.dims() if given else (), wanted.dims() if wanted else ())
    return all(size == dim for size, dim in pairs if isinstance(dim, int))


class _Inliner(Copier):
    """Copies a graph into another, whose inputs give their own meaning to the names of dims."""

    def keep_declared_type(self, value: Value, copy: Value, *, is_reached: bool) -> None:
        is_new = copy.declared is None
        super().keep_declared_type(value, copy, is_reached=is_reached)
        if is_new and copy.declared is not None:
            copy.declared = copy.declared.map_dims(self._renamed)

    def _renamed(self, dim: Dim) -> Dim:
        size = self.sizes.get(dim, dims.UNNAMED) if isinstance(dim, Expr) else dim
        if isinstance(size, int):
            return size
        return dims.symbol(str(size)) if dims.is_resolved(size) else dims.UNNAMED


def merge_opsets(opsets: dict[str, int], graph: Graph) -> None:
    """Add the opsets that the graph's nodes are written for."""
    for domain, version in graph.info.opsets.items():
        other = opsets.setdefault(domain, version)
        require(
            other == version or domain in NEWEST_OPSETS,
            f"it has opset {version} of {domain!r}, and a graph beside it has opset {other}",
        )
        opsets[domain] = max(other, version)
