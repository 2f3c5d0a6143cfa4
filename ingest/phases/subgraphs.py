"""A graph as an independent job: its section and the outer facts go in, and the finished graph comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Protocol, TypeAlias, TypeVar

import msgspec

from ingest.ir import DType, Graph, TensorData, Type, Value
from ingest.ir.decode import decode_graph
from ingest.ir.encode import encode_graph
from ingest.ir.summary import SealedGraph, Summary, summarize
from ingest.ops import catalog
from ingest.ops.bodies import Body
from ingest.phases.budget import Budget
from ingest.phases.builder import stand_in
from ingest.phases.context import Context
from ingest.phases.conversion import Conversion
from ingest.phases.initialization import (
    passed_names,
    read_constants,
)
from ingest.phases.ordering import SubgraphNames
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
    budget: Budget
    """Its share, which it spends in place."""


BuildGraph: TypeAlias = Callable[[GraphProto, Context, Nesting, Helpers | None], Graph]
"""Runs the phases on a section."""


class SectionBody(Body):
    """A graph attribute as the source has it, which its operator builds once it knows the inputs' types."""

    def __init__(
        self,
        build_graph: BuildGraph,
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
        self._build_graph = build_graph
        self._helpers = helpers
        self._outer = outer
        self._section = section
        self._names = names
        self._refund: tuple[Budget, Budget] | None = None
        self._path = outer.builder.child_path()
        outer.builder.limits.check("depth", depth, "the nesting of subgraphs")

    def _nesting(self, inputs: Sequence[Type | None], share: Budget) -> Nesting:
        captures = [stand_in(self._outer.scope[name], name) for name in self._names.free]
        return Nesting(self._path, self.depth, inputs, captures, copy(share))

    def _built(self, inputs: Sequence[Type | None], share: Budget) -> tuple[Graph, Budget]:
        """The graph, and what is left of its share."""
        nesting = self._nesting(inputs, share)
        return self._build_graph(self._section, self._outer.context, nesting, self._helpers), nesting.budget

    def _bind(self, share: Budget, graph: Graph, left: Budget) -> Graph:
        builder = self._outer.builder
        builder.bound[graph] = [self._outer.scope[value.name] for value in graph.captures]
        builder.budget.charge(share, left)
        self._refund = left, share
        return graph

    def build(self, inputs: Sequence[Type | None]) -> Graph:
        budget = self._outer.builder.budget
        if self._refund is not None:  # only the last build is kept
            budget.charge(*self._refund)
        share = budget.share()
        return self._bind(share, *self._built(inputs, share))

    def build_beside(self, sibling: Body) -> tuple[Graph, Graph]:
        assert isinstance(sibling, SectionBody)
        share = self._outer.builder.budget.share(2)
        wait = sibling._send_away(share)
        graph, left = self._built([], share)
        if wait is None:
            other = sibling._built([], share)
        else:
            own, whole = _sealed(graph), graph  # encoded now, while the other process is busy anyway
            graph = SealedGraph(own.outline, own.encoded, own.tensors, own.summary, lambda: whole)
            sealed, other_left = wait()
            other = _unsealed(sealed), other_left
        return self._bind(share, graph, left), sibling._bind(share, *other)

    def _send_away(self, share: Budget) -> Callable[[], tuple[_Sealed, Budget]] | None:
        def make_task() -> Callable[[], tuple[_Sealed, Budget]]:
            section, nesting = self._section.SerializeToString(), self._nesting([], share)
            return partial(_build_sealed, self._build_graph, section, self._outer.context, nesting)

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
        make_body = partial(SectionBody, self._build_graph, self._helpers, self.depth + 1)
        return Conversion(self._section, scope, outer.context, builder, make_body).run(inlined=True)


class _Sealed(msgspec.Struct):
    """A finished graph on its way between processes."""

    outline: Graph
    """Its inputs, outputs and captures, with no nodes."""
    encoded: bytes
    tensors: dict[str, TensorData]
    summary: Summary


def _build_sealed(
    build_graph: BuildGraph, section: bytes, context: Context, nesting: Nesting
) -> tuple[_Sealed, Budget]:
    return _sealed(build_graph(GraphProto.FromString(section), context, nesting, None)), nesting.budget


def _sealed(graph: Graph) -> _Sealed:
    document = encode_graph(graph)
    inputs, outputs, captures = (
        [stand_in(value, value.name) for value in values]
        for values in (graph.inputs, graph.outputs, graph.captures)
    )
    outline = Graph(graph.name, inputs, [], outputs, captures)
    outline.describe_as(graph)
    return _Sealed(outline, document.text, document.tensors, summarize(graph))


def _unsealed(sealed: _Sealed) -> Graph:
    def find_tensor(key: str, dtype: DType, shape: tuple[int, ...]) -> TensorData:
        return sealed.tensors[key].reshaped(shape)

    opener = partial(decode_graph, sealed.encoded, catalog.make_operator, find_tensor)
    return SealedGraph(sealed.outline, sealed.encoded, sealed.tensors, sealed.summary, opener)
