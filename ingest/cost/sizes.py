"""A copy of a graph for given sizes of its inputs' dims.

Its types are inferred again, since numbers decide more than symbols did, such as a branch on a shape.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import cast

from ingest.errors import Code, IngestError
from ingest.ir import OMITTED, Dim, Expr, Graph, Node, TensorType, Type, Value, dims
from ingest.ir.operator import attribute_fields
from ingest.ops import InvalidNode, Op
from ingest.options import Limits
from ingest.phases.inference import Inferred, infer_outputs


def dim_names(graph: Graph) -> list[str]:
    shapes = (dim for value in graph.inputs if value.type for dim in value.type.dims())
    leaves = (leaf for dim in shapes if isinstance(dim, Expr) for leaf in sorted(dim.leaves))
    return list(dict.fromkeys(name for kind, name in leaves if kind == "symbol"))


def at_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    names = dim_names(graph)
    for name, size in sizes.items():
        if name not in names:
            known = ", ".join(names) or "none"
            raise IngestError(Code.INVALID_OPTION, f"there is no dim {name!r}; the inputs' dims are: {known}")
        if not isinstance(size, Integral) or size < 0:
            raise IngestError(
                Code.INVALID_OPTION, f"the dim {name!r} needs a size of 0 or more, not {size!r}"
            )
    sized = _Copier(sizes).graph(graph, []) if sizes else graph
    if sized.fault:
        raise IngestError(Code.INVALID_OPTION, f"the model cannot run at these sizes: {sized.fault}")
    return sized


class _Copier:
    """Copies a graph, and infers its types for the given sizes."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes: dict[Expr, Dim] = {dims.symbol(name): int(size) for name, size in sizes.items()}
        self._copies = {OMITTED: OMITTED}
        self._limits = Limits()

    def graph(self, old: Graph, outer: list[Value]) -> Graph:
        for stand_in, value in zip(old.captures, outer, strict=True):
            self._copy(stand_in, value.type).elements = value.elements
        for value in (*old.inputs, *old.constants):
            self._copy(value, self._sized(value.type)).elements = value.elements if value.data else None
        nodes, fault = [], old.fault
        for node in old.nodes:
            op, inputs = self._op(node), [self._copies[value] for value in node.inputs]
            try:
                found = infer_outputs(op, inputs, len(node.outputs), self._limits)
            except InvalidNode as error:
                if all(value.proven is None for value in node.inputs):  # a declared type may be stale
                    fault = fault or f"{op.op_type} {node.name or node.outputs[0].name!r}: {error}"
                found = [Inferred(None)] * len(node.outputs)
            outputs = [*map(self._output, node.outputs, found)]
            nodes.append(Node(op, inputs, outputs, [self._copies[value] for value in node.captures]))
        ports = (
            [self._copies[value] for value in values] for values in (old.inputs, old.outputs, old.captures)
        )
        new = Graph(old.name, next(ports), nodes, next(ports), next(ports))
        new.fault = fault
        return new

    def _op(self, node: Node) -> Op:
        op = cast(Op, node.op)
        if op.is_opaque or not op.subgraphs():
            return op
        copies = {body: self.graph(body, [self._copies[v] for v in outer]) for body, outer in node.bindings()}
        names = (name for name, kind, _ in attribute_fields(type(op)) if kind == "graph")
        return op.replace(**{name: copies.get(getattr(op, name)) for name in names})

    def _copy(self, old: Value, kind: Type | None) -> Value:
        new = self._copies[old] = Value(old.name, kind)
        new.data, new.default = old.data, old.default
        return new

    def _output(self, old: Value, found: Inferred) -> Value:
        if old is OMITTED:
            return old
        kind, stated = found.type, self._sized(old.type)
        if not isinstance(kind, TensorType) or not isinstance(stated, TensorType):
            kind = kind or stated
        elif kind.shape is None or kind.rank != stated.rank or stated.shape is None:
            kind = TensorType(kind.dtype or stated.dtype, stated.shape if kind.shape is None else kind.shape)
        else:  # a declaration may tell what inference cannot
            pairs = zip(kind.shape, stated.shape, strict=True)
            kind = TensorType(
                kind.dtype or stated.dtype, tuple(a if dims.is_resolved(a) else b for a, b in pairs)
            )
        new = self._copy(old, kind)
        new.elements = found.elements
        return new

    def _sized(self, kind: Type | None) -> Type | None:
        def size(dim: Dim) -> Dim:
            try:
                dim = dims.substitute(dim, self._sizes)
            except (ZeroDivisionError, ValueError):  # as in a branch that these sizes never take
                return dims.unknown()
            return max(dim, 0) if isinstance(dim, int) else dim

        return kind and kind.map_dims(size)
