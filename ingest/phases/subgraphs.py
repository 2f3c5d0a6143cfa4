"""A subgraph as a job: its section and the outer facts go in, and the finished graph comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from ingest.errors import IngestError
from ingest.ir import DType, Graph, TensorData, Type, Value
from ingest.ir.decode import decode_graph
from ingest.ir.encode import encode_graph
from ingest.ir.records import Document, with_keys
from ingest.ir.sealed import SealedGraph
from ingest.ir.summary import summarize
from ingest.ops import catalog
from ingest.ops.base import InvalidNode
from ingest.ops.bodies import Body, Call, fixed_point, widened_like
from ingest.phases import scheduling
from ingest.phases.budget import Budget
from ingest.phases.builder import stand_in
from ingest.phases.context import Context, Section
from ingest.phases.conversion import Conversion
from ingest.phases.initialization import read_constants
from ingest.phases.ordering import SubgraphNames
from ingest.wire.proto import GraphProto, text

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Helpers(Protocol):
    """Other worker processes that may take over a part of the work."""

    def map(self, function: Callable[[_Item, Helpers], _Result], items: Sequence[_Item]) -> list[_Result]:
        """What `function` gives for each item, here or in a worker that is free. All three must pickle."""


class Nesting(msgspec.Struct):
    """What a subgraph is told by the graph around it."""

    path: str
    inputs: Sequence[Type | None]
    captures: list[Value]
    budget: Budget


class Typed(NamedTuple):
    """A subgraph after conversion and inference, and the call that takes it through the other phases."""

    graph: Graph
    finish: Callable[[], None]


class _Widening(NamedTuple):
    """The carried types with which a body's last fixed point began, and those with which it ended."""

    section: GraphProto
    start: Sequence[Type | None]
    end: Sequence[Type | None]


class _Order(msgspec.Struct):
    """All that it takes to build one body."""

    section: Section
    call: Call
    path: str
    captures: list[Value]
    budget: Budget


_Outcome: TypeAlias = tuple[Graph, Budget] | IngestError | InvalidNode
"""A finished graph with what is left of its share, or why there is none."""


class Subgraphs(msgspec.Struct, frozen=True):
    """Builds the subgraphs of one graph."""

    type_subgraph: Callable[[Section, Context, Nesting, Subgraphs], Typed]
    helpers: Helpers | None = None
    depth: int = 1
    widenings: dict[int, _Widening] | None = None
    """Set within a loop that is still looking for its fixed point, by the identity of each inner body."""

    def body(self, outer: Conversion, section: Section, names: SubgraphNames) -> Body:
        outer.builder.limits.check("depth", self.depth, "the nesting of subgraphs")
        return _SectionBody(self, outer, section, names)

    def for_trial(self) -> Subgraphs:
        """For a conversion whose result is dropped: it uses no helpers, and leaves no widenings behind."""
        return Subgraphs(self.type_subgraph, depth=self.depth)

    def build_together(self, outer: Conversion, calls: Sequence[tuple[Body, Call]]) -> None:
        """Build the large ones among these bodies now, so that `called` has only to hand them out."""
        large = [
            (body, call)
            for body, call in calls
            if isinstance(body, _SectionBody) and body.size >= scheduling.WORTH_A_PROCESS
        ]
        if len(large) < 2:
            return
        large.sort(key=lambda pair: -pair[0].size)
        share = outer.builder.budget.share(len(large))
        orders = [body.order(call, copy(share)) for body, call in large]
        build = partial(_build_apart, Subgraphs(self.type_subgraph, depth=self.depth), outer.context)
        outcomes = self.helpers.map(build, orders) if self.helpers else [build(one, None) for one in orders]
        for (body, _), outcome in zip(large, outcomes, strict=True):
            body.ready = outcome, share

    def typed(self, order: _Order, context: Context) -> Typed:
        """The body with types that hold in every trip. Only conversion and inference are repeated."""
        call, widenings, unspent = order.call, self.widenings, copy(order.budget)
        if call.carried and widenings is None:
            widenings = {}
        inner = replace(self, depth=self.depth + 1, widenings=widenings)
        latest: list[tuple[Sequence[Type | None], Typed]] = []

        def build(inputs: Sequence[Type | None]) -> Graph:
            order.budget.restore(unspent)
            captures = [stand_in(value, value.name) for value in order.captures]
            nesting = Nesting(order.path, inputs, captures, order.budget)
            latest[:] = [(inputs, self.type_subgraph(order.section, context, nesting, inner))]
            return latest[0][1].graph

        # The outer loop's types only get wider, so this one need not find its own widening again.
        proto, start = order.section.proto, call.carried
        if widenings and (known := widenings.get(id(proto))):
            call = replace(call, carried=[*map(widened_like, start, known.start, known.end)])
        fixed_point(build, call, self.depth)
        [(inputs, typed)] = latest
        if widenings is not None:
            widenings[id(proto)] = _Widening(proto, start, inputs[len(call.before) :][: len(start)])
        return typed


class _SectionBody(Body):
    """A graph attribute as the source has it, which its operator builds once it knows the inputs' types."""

    def __init__(
        self, subgraphs: Subgraphs, outer: Conversion, section: Section, names: SubgraphNames
    ) -> None:
        self.depth = subgraphs.depth
        self.size = names.nodes
        self.ready: tuple[_Outcome, Budget] | None = None
        """What came of building it beside others, and the share of the budget that it had."""
        passed, read_type = set(names.passed), outer.context.values.type
        self.declared_inputs = [read_type(e.type) for e in section.proto.input if text(e.name) in passed]
        self._subgraphs = subgraphs
        self._outer = outer
        self._section = section
        self._free = names.free
        self._path = outer.builder.child_path()

    def order(self, call: Call, budget: Budget) -> _Order:
        captures = [stand_in(self._outer.scope[name], name) for name in self._free]
        return _Order(self._section, call, self._path, captures, budget)

    def build(self, inputs: Sequence[Type | None]) -> Graph:
        return self.called(Call(inputs))

    def called(self, call: Call) -> Graph:
        outer, builder = self._outer, self._outer.builder
        if self.ready is None:
            graph, finish = self._subgraphs.typed(self.order(call, builder.budget), outer.context)
            if self._subgraphs.widenings is None:
                finish()
            else:
                builder.unfinished[graph] = finish
        else:
            (outcome, share), self.ready = self.ready, None
            if isinstance(outcome, Exception):
                raise outcome
            graph, left = outcome
            builder.budget.charge(share, left)
        builder.bound[graph] = [outer.scope[value.name] for value in graph.captures]
        return graph

    def inline(self) -> Sequence[Value] | None:
        outer, builder = self._outer, self._outer.builder
        if "known-branch" not in builder.passes or self.declared_inputs:
            return None
        builder.counts["known-branch"] += 1
        constants = read_constants(self._section.proto, outer.context, builder)
        scope = {name: Value.constant(builder.names.claim(name), data) for name, data in constants.items()}
        scope |= {name: outer.scope[name] for name in self._free}
        inner = replace(self._subgraphs, depth=self.depth + 1)
        return Conversion(self._section, scope, outer.context, builder, inner).run(inlined=True)


def _build_apart(subgraphs: Subgraphs, context: Context, order: _Order, helpers: Helpers | None) -> _Outcome:
    """An error waits for its node's turn, so that a model fails alike with any number of workers."""
    try:
        graph, finish = replace(subgraphs, helpers=helpers).typed(order, context)
        finish()
    except (IngestError, InvalidNode) as error:
        return error
    if helpers is not None:  # even one that stays here is encoded now, while the others are busy anyway
        graph = SealedGraph(graph, encode_graph(graph), summarize(graph), _decoded)
    return graph, order.budget


def _decoded(document: Document) -> Graph:
    def find_tensor(key: str, dtype: DType, shape: tuple[int, ...]) -> TensorData:
        return document.tensors[key].reshaped(shape)

    return decode_graph(with_keys(document.content), catalog.make_operator, find_tensor)
