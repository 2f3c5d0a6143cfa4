"""Inlines a graph that is called within a trace, after holding the arguments against its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ingest import ops
from ingest.ir import Dim, DType, Expr, Graph, TensorType, Value, dims
from ingest.ops.rules import require
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS
from ingest.phases.copier import Copier, Scope
from ingest.phases.declared_types import contradicts

_UNNAMED = dims.symbol("?")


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
        if (argument := given.get(value.name)) is None:
            require(value.default is not None, f"its input {value.name!r} is missing")
            argument = value.default and Value.constant(value.name, value.default)
        found.append(argument)
    return found


def inlined(graph: Graph, inputs: Sequence[Value], outer: Sequence[Value], builder: Builder) -> list[Value]:
    """Add the graph's nodes to `builder`, and give its outputs. `outer` is what it captures."""
    copier = _Inliner(simplifies=True)
    fitted = []
    for formal, value in zip(graph.inputs, inputs, strict=True):
        fitted.append(value := _fitted(formal, value, copier.sizes, builder))
        if graph.has_new_input(formal):
            copier.changed.add(value)
    return copier.inline(graph, Scope(builder), fitted, outer)


def _fitted(formal: Value, value: Value, sizes: dict[Expr, Dim], builder: Builder) -> Value:
    """`value` with all that the input `formal` promises, since the graph's passes have relied on that.

    This adds to `sizes` what the input's dims stand for.
    """
    wanted, given = formal.proven or formal.type, value.type
    problem = f"its input {formal.name!r} is {formal.type}, and is given {given}"
    require(not contradicts(wanted, given), problem)
    if not isinstance(wanted, TensorType) or wanted.shape is None:
        return value
    shape = value.shape or ()
    for dim, size in zip(wanted.shape, shape, strict=False):
        if isinstance(dim, int):
            is_free = isinstance(size, Expr) and size.kind == "symbol"
            require(not is_free, f"{problem}: make that dim {dim}, since the graph takes no other size")
        elif isinstance(dim, Expr):
            dim = sizes.setdefault(dim, size)
        else:  # a program has written a name, or None
            continue
        require(not dims.differ(dim, size), f"{problem}, where {size} cannot be {dim}")
    pairs = zip(wanted.shape, shape, strict=False)
    if value.shape is not None and all(dim == size for dim, size in pairs if isinstance(dim, int)):
        return value
    # The sizes show only at run time, where this fails for a tensor that does not have them.
    target = builder.constant([dim if isinstance(dim, int) else 0 for dim in wanted.shape], DType.INT64)
    return builder.add(ops.Reshape(), value, target)


class _Inliner(Copier):
    """Copies a graph into another, whose inputs give their own meaning to the names of dims."""

    def hand_over(self, value: Value, copy: Value, *, is_reached: bool) -> None:
        is_new = copy.declared is None
        super().hand_over(value, copy, is_reached=is_reached)
        if is_new and copy.declared is not None:
            copy.declared = copy.declared.map_dims(self._renamed)

    def _renamed(self, dim: Dim) -> Dim:
        size = self.sizes.get(dim, _UNNAMED) if isinstance(dim, Expr) else dim
        return (
            size if isinstance(size, int) else dims.symbol(str(size)) if dims.is_resolved(size) else _UNNAMED
        )


def merge_opsets(opsets: dict[str, int], graph: Graph) -> None:
    """Add the opsets that the graph's nodes are written for."""
    for domain, version in graph.info.opsets.items():
        other = opsets.setdefault(domain, version)
        require(
            other == version or domain in NEWEST_OPSETS,
            f"it has opset {version} of {domain!r}, and a graph beside it has opset {other}",
        )
        opsets[domain] = max(other, version)
