"""A graph as an independent job: its section and the outer facts go in, and the finished graph comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

import msgspec

from ingest.ir import DType, Graph, TensorData, Type, Value
from ingest.ir.decode import decode_graph
from ingest.ir.encode import encode_graph
from ingest.ir.summary import SealedGraph, Summary, summarize
from ingest.ops import catalog
from ingest.ops.bodies import Body
from ingest.phases.collector import paused_collector
from ingest.phases.context import Context
from ingest.phases.conversion import Conversion
from ingest.phases.finalization import finalize
from ingest.phases.inference import Builder, stand_in
from ingest.phases.initialization import (
    body_inputs,
    initial_scope,
    model_inputs,
    passed_names,
    read_constants,
)
from ingest.phases.ordering import SubgraphNames
from ingest.phases.post_processing import post_process
from ingest.wire.proto import GraphProto, text

_T = TypeVar("_T")

WORTH_A_PROCESS = 2000
"""Nodes in a subgraph from which another process repays sending it there."""


class Helpers(Protocol):
    """Other worker processes that a job may borrow."""

    def submit(self, make_task: Callable[[], Callable[[], _T]]) -> Callable[[], _T] | None:
        """If a worker is free, have it call what `make_task` returns. The result waits for the answer."""


class Nesting(msgspec.Struct):
    """What a subgraph is told by the graph around it."""

    path: str
    depth: int
    inputs: Sequence[Type | None]
    captures: list[Value]


def build_graph(
    section: GraphProto,
    context: Context,
    nesting: Nesting | None = None,
    helpers: Helpers | None = None,
    on_phase: Callable[[str], None] = lambda phase: None,
) -> Graph:
    """Run the phases on the main graph, or on a subgraph."""
    on_phase("initialization")
    builder = Builder(
        context.passes,
        context.options.limits,
        path=nesting.path if nesting else "",
        taken_symbols=context.symbols,
    )
    constants = read_constants(section, context, builder)
    if nesting is None:
        inputs, captures = model_inputs(section, constants, context, builder), []
        context = msgspec.structs.replace(context, symbols=_symbols(inputs))
        builder.taken_symbols = context.symbols
    else:
        inputs, captures = body_inputs(section, constants, nesting.inputs, builder), nesting.captures
    scope = initial_scope(captures, constants, inputs)

    on_phase("conversion")
    conversion = Conversion(
        section, scope, context, builder, partial(_SectionBody, helpers, nesting.depth + 1 if nesting else 1)
    )
    if nesting is not None:
        builder.on_fault = conversion.describe
    outputs = _named_outputs(section, conversion.run(), builder, {*inputs, *captures} if nesting else None)
    graph = builder.graph(text(section.name), inputs, outputs, captures)
    graph.doc = text(section.doc_string)

    on_phase("post-processing")
    post_process(graph, builder)

    on_phase("finalization")
    finalize(graph, drop_dead="dead-code" in context.passes)
    return graph


def _symbols(inputs: list[Value]) -> frozenset[str]:
    sizes = (dim for value in inputs if value.type for dim in value.type.dims())
    return frozenset(dim.args[0] for dim in sizes if not isinstance(dim, int))


def _named_outputs(
    section: GraphProto, values: list[Value], builder: Builder, passed: set[Value] | None
) -> list[Value]:
    """`passed` is what a subgraph gets from outside, and None for the main graph."""
    names = [text(entry.name) for entry in section.output]
    wanted = set(names)
    outputs: dict[str, Value] = {}
    found = []
    for name, value in zip(names, values, strict=True):
        if passed is not None and (name in outputs or (value in passed and value.name == name)):
            # Runtimes want each output of a subgraph to be made within it, and once.
            name = builder.names.claim(name)
        if name not in outputs:
            outputs[name] = builder.as_output(value, name, wanted)
        found.append(outputs[name])
    return found


class _SectionBody(Body):
    def __init__(
        self,
        helpers: Helpers | None,
        depth: int,
        outer: Conversion,
        section: GraphProto,
        names: SubgraphNames,
    ) -> None:
        self.depth = depth
        passed = set(passed_names(section))
        self.declared_inputs = [
            outer.context.values.type(entry.type) for entry in section.input if text(entry.name) in passed
        ]
        self._helpers = helpers
        self._outer = outer
        self._section = section
        self._names = names
        self._path = outer.builder.child_path()
        outer.builder.limits.check("depth", depth, "the nesting of subgraphs")

    def _nesting(self, inputs: Sequence[Type | None]) -> Nesting:
        captures = [stand_in(self._outer.scope[name], name) for name in self._names.free]
        return Nesting(self._path, self.depth, inputs, captures)

    def _bind(self, graph: Graph) -> Graph:
        self._outer.builder.bound[graph] = [self._outer.scope[value.name] for value in graph.captures]
        return graph

    def build(self, inputs: Sequence[Type | None]) -> Graph:
        return self._bind(
            build_graph(self._section, self._outer.context, self._nesting(inputs), self._helpers)
        )

    def build_beside(self, sibling: Body) -> tuple[Graph, Graph]:
        if not isinstance(sibling, _SectionBody) or (wait := sibling._send_away()) is None:
            return super().build_beside(sibling)
        graph = build_graph(self._section, self._outer.context, self._nesting([]), self._helpers)
        own = _sealed(graph)  # encoded now, while the other process is busy anyway
        return (
            self._bind(SealedGraph(own.outline, own.encoded, own.tensors, own.summary, lambda: graph)),
            sibling._bind(_unsealed(wait())),
        )

    def _send_away(self) -> Callable[[], _Sealed] | None:
        def make_task() -> Callable[[], _Sealed]:
            section = self._section.SerializeToString()
            return partial(_build_sealed, section, self._outer.context, self._nesting([]))

        if self._helpers is None or self._names.nodes < WORTH_A_PROCESS:
            return None
        return self._helpers.submit(make_task)

    def inline(self) -> Sequence[Value] | None:
        outer, builder = self._outer, self._outer.builder
        if "known-branch" not in builder.passes or self.declared_inputs:
            return None
        builder.counts["known-branch"] += 1
        constants = read_constants(self._section, outer.context, builder)
        scope = {name: Value.constant(builder.names.claim(name), data) for name, data in constants.items()}
        scope |= {name: outer.scope[name] for name in self._names.free}
        make_body = partial(_SectionBody, self._helpers, self.depth + 1)
        return Conversion(self._section, scope, outer.context, builder, make_body).run(inlined=True)


class _Sealed(msgspec.Struct):
    """A finished graph on its way between processes."""

    outline: Graph
    """Its inputs, outputs and captures, with no nodes."""
    encoded: bytes
    tensors: dict[str, TensorData]
    summary: Summary


def _build_sealed(section: bytes, context: Context, nesting: Nesting) -> _Sealed:
    with paused_collector():
        return _sealed(build_graph(GraphProto.FromString(section), context, nesting))


def _sealed(graph: Graph) -> _Sealed:
    document = encode_graph(graph)
    inputs, outputs, captures = (
        [stand_in(value, value.name) for value in values]
        for values in (graph.inputs, graph.outputs, graph.captures)
    )
    outline = Graph(graph.name, inputs, [], outputs, captures)
    outline.doc, outline.fault, outline.warnings, outline.passes = (
        graph.doc,
        graph.fault,
        graph.warnings,
        graph.passes,
    )
    return _Sealed(outline, document.text, document.tensors, summarize(graph))


def _unsealed(sealed: _Sealed) -> Graph:
    def find_tensor(key: str, dtype: DType, shape: tuple[int, ...]) -> TensorData:
        return sealed.tensors[key].reshaped(shape)

    opener = partial(decode_graph, sealed.encoded, catalog.make_operator, find_tensor)
    return SealedGraph(sealed.outline, sealed.encoded, sealed.tensors, sealed.summary, opener)
