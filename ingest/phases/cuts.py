"""Cuts a part out of a graph, between values that are given by name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import count

from ingest.ir import OMITTED, Dim, Expr, Graph, Node, TensorType, Type, Value, dims
from ingest.ir.names import identifier
from ingest.ir.text import node_label
from ingest.options import strings
from ingest.phases.copier import Copier, Scope, invalid_graph
from ingest.phases.edits import Edit


def cut(graph: Graph, inputs: Iterable[str] | None, outputs: Iterable[str] | None) -> Graph:
    """See `Graph.cut`."""
    cutter = _Cutter(graph)
    by_name = {value.name: value for value in (*graph.values(), *graph.inputs, *graph.outputs)}
    starts = [] if inputs is None else _find(inputs, by_name, graph)
    ends = graph.outputs if outputs is None else _find(outputs, by_name, graph)
    if not ends:
        raise invalid_graph("a cut needs an output")
    cutter.start_at(starts)
    copy = cutter.edit.copied(ends)
    given = [cutter.edit.scope[value] for value in starts]
    others = [value for value in copy.inputs if value.is_used and value not in given]
    if inputs is not None and (missing := [value.name for value in others if value.default is None]):
        raise invalid_graph(
            f"the outputs of the cut also depend on {', '.join(map(repr, missing))}: "
            "add that to its inputs, or the values that are computed from it"
        )
    copy.inputs = [*given, *others]
    cutter.edit.input_dims.keep_only(copy.inputs)
    copy = cutter.edit.completed(copy)
    copy.note_nodes()
    return copy


class _Cutter(Copier):
    """Copies a whole graph, but lets a new input stand for each value that it starts at.

    What comes before those is copied too, since a program may have made their old types stale.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.edit = Edit(graph, self)
        self._graph = graph
        self._starts: set[Value] = set()
        self._symbols: dict[Dim, Dim] = {}

    def start_at(self, starts: Sequence[Value]) -> None:
        self._starts = set(starts).difference(self._graph.inputs)
        if self._starts:
            self.sizes.clear()  # the dims after the cut get other names
        for value in starts:
            if value.is_constant:
                _require_unused_by_passes(value, self._graph)
                self._begin_at(value)

    def copy_node(self, node: Node, graph: Graph, scope: Scope) -> None:
        super().copy_node(node, graph, scope)
        for value in node.outputs:
            if value in self._starts:
                self._begin_at(value)

    def _begin_at(self, value: Value) -> None:
        edit = self.edit
        computed = edit.scope[value]
        kind = value.type if value.proven and computed not in self.changed else computed.type
        if kind is None or (isinstance(kind, TensorType) and not kind.dtype):
            raise invalid_graph(f"{value.name!r} cannot become an input, since its type is not known")
        start = edit.scope[value] = Value(value.name, self._with_own_dims(kind, value.name))
        computed.name = edit.builder.names.claim(value.name)  # its node may stay for another output
        edit.inputs.append(start)
        if computed in self.changed or value.is_constant:  # before opset 11, Resize rounds by its scales
            self.changed.add(start)

    def _with_own_dims(self, kind: Type, name: str) -> Type:
        """`kind` with a symbol for each dim that was computed. Dims that were equal stay so."""
        axes = count()

        def own(dim: Dim) -> Dim:
            axis = next(axes)
            if not isinstance(dim, Expr) or dim.kind == "symbol":
                return dim
            if not isinstance(kind, TensorType):  # the members of a sequence may differ in size
                return self.edit.builder.named(dims.unknown(), {})
            if dim not in self._symbols:
                self._symbols[dim] = dims.symbol(
                    self.edit.input_dims.names.claim(f"{identifier(name)}_dim{axis}")
                )
            return self._symbols[dim]

        return kind.map_dims(own)


def _require_unused_by_passes(constant: Value, graph: Graph) -> None:
    """A pass may have folded a constant into another, or let it stand for an equal one, such as axes."""
    harmless = {"identity", "dead-code", "unused-outputs"}
    if constant.dtype.is_float:  # so it holds no axes
        harmless.add("remap")
    if (constant.shape or ())[:-1] != (1,):  # Linear gets a copy of a bias of [1, N]
        harmless.add("linear")
    if ran := {name for name, count in graph.passes.items() if count} - harmless:
        raise invalid_graph(
            f"{constant.name!r} is a constant, on whose contents passes may have relied: leave it out of the "
            f"inputs, or parse the model with disable={tuple(sorted(ran))}"
        )


def _find(given: Iterable[str], by_name: dict[str, Value], graph: Graph) -> list[Value]:
    names = strings(given) if isinstance(given, Iterable) else [given]
    for name, times in Counter(names).items():
        if not isinstance(name, str):
            raise invalid_graph(f"a cut takes the names of values, not {name!r}")
        if name not in by_name:
            raise invalid_graph(f"the graph has no value {name!r}{_whereabouts(name, by_name, graph)}")
        if times > 1:
            raise invalid_graph(f"{name!r} is given twice")
    return [by_name[name] for name in names]


def _whereabouts(name: str, names: Iterable[str], graph: Graph) -> str:
    """Where a value of this name is or was, or else the names that are most like it."""
    for node in graph.nodes:
        if node.notes and any(absorbed.output == name for absorbed in node.notes.absorbed):
            return f": a pass has merged it into {node_label(node)}, which gives {node.outputs[0].name!r}"
        inner = (step for subgraph in node.op.subgraphs() for step in subgraph.walk())
        if any(value.name == name and value is not OMITTED for step in inner for value in step.outputs):
            return f" of its own: it is in a subgraph of {node_label(node)}, which a cut cannot enter"
    nearest = get_close_matches(name, [*names], n=3, cutoff=0.6) or get_close_matches(name, [*names], 3, 0)
    return f". The nearest names are {', '.join(map(repr, nearest))}"
