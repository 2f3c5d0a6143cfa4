"""Rewrites a graph into what a target has: an opset, or a back end's operators. The graph itself stays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import TypeAlias, cast

import msgspec

from ingest import ops
from ingest.expansions import expansions_of
from ingest.export.bodies import function_body
from ingest.ir import OMITTED, Expr, Graph, Node, Value
from ingest.ir.operator import Operator, values_by_name
from ingest.ir.summary import qualified_name
from ingest.ops.base import Inexpressible
from ingest.ops.bodies import with_subgraphs
from ingest.phases.annotations import own_notes
from ingest.phases.builder import Builder, stand_in
from ingest.phases.context import NEWEST_OPSETS
from ingest.tracing.blame import TraceError
from ingest.tracing.replacements import Rewrite, replacement
from ingest.tracing.tracer import Tracer

_DEEPEST = 24  # operators within operators


class Form(msgspec.Struct):
    """A node as the target takes it."""

    op: Operator
    inputs: list[Value]
    wanted: list[bool]


def named_outputs(node: Node) -> list[bool]:
    return [value is not OMITTED for value in node.outputs]


class Target(ABC):
    """What a graph is lowered to."""

    def writes_out(self, op: Operator) -> bool:
        """Whether a node of the given graph that it lacks is written out in others. A step always is."""
        return True

    def draft(self, node: Node, emit: Builder) -> ops.Draft:
        """The node in its canonical form, for its operator's rules to edit."""
        attributes = values_by_name(node.op.attributes())
        return ops.Draft(NEWEST_OPSETS[""], attributes, [*node.inputs], named_outputs(node), emit)

    @abstractmethod
    def express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form | Sequence[Value]:
        """The node's form, or the values that replace it. `Inexpressible` if the target lacks it."""


class Obstacle(msgspec.Struct):
    """A node of the given graph that has no exact form in the target."""

    node: Node
    lacking: dict[str, str]
    """Why the target refuses each operator of its expansion. Its own, if nothing else would do."""

    @property
    def operator(self) -> str:
        return qualified_name(self.node.op)


class _NoForm(Exception):
    """One way to write a node has failed."""

    def __init__(self, lacking: dict[str, str]) -> None:
        self.lacking = lacking
        """As in an `Obstacle`. Empty if the way does not cover the node."""


_Trail: TypeAlias = tuple[Node, ...]
"""The nodes that are being written out on the way to a step, from the given graph's own on."""

_Way: TypeAlias = Callable[[Node, Builder, bool], Form | Sequence[Value] | None]
"""One way to write a node, called as `Target.express` is. It gives None for a node that it does not cover."""


def lower(graph: Graph, target: Target, only: Node | None = None) -> tuple[Graph, list[Obstacle]]:
    """A copy of `graph` for `target`, which is complete only if there is no obstacle.

    With `only`, it just finds out whether that node is one, and the copy is of no use.
    """
    lowering = _Lowering(graph, target, only)
    return lowering.graph(graph), lowering.obstacles[::-1]


class _Lowering:
    """One run of `lower`.

    It works from the last node to the first, so that a rule sees the producers of its inputs unchanged.
    Its lists of nodes are in that order too.
    """

    def __init__(self, main: Graph, target: Target, only: Node | None) -> None:
        sizes = (dim for value in main.inputs if value.type for dim in value.type.dims())
        symbols = frozenset(name for dim in sizes if isinstance(dim, Expr) for _, name in dim.leaves)
        self.obstacles: list[Obstacle] = []
        self._target = target
        self._only = only
        self._builder = Builder(frozenset({"fold", "fold-shapes"}), path="x", taken_symbols=symbols)
        self._refused: dict[Hashable, dict[str, str]] = {}
        """What each obstacle lacks, so that the search is not repeated for every layer of a model."""

    def graph(self, graph: Graph, trail: _Trail = ()) -> Graph:
        """A subgraph has a `trail` if it belongs to a step of an expansion."""
        copies = {OMITTED: OMITTED} | {value: stand_in(value, value.name) for value in graph.values()}
        inputs, outputs, captures = (
            [*map(copies.__getitem__, v)] for v in (graph.inputs, graph.outputs, graph.captures)
        )
        lowered = Graph(graph.name, inputs, [], outputs, captures)
        lowered.describe_as(graph)
        self._builder.names.taken.update(value.name for value in copies)
        nodes, is_faulty = [copied_node(node, copies) for node in graph.nodes], bool(graph.fault)
        if trail:
            self._steps(nodes, trail, is_faulty, lowered.nodes)
        else:
            for given, node in zip(reversed(graph.nodes), reversed(nodes), strict=True):
                lowered.nodes += self._given(given, node, is_faulty)
        lowered.nodes.reverse()
        for value, copy in copies.items():  # rules saw only what is proven
            copy.type, copy.elements, copy.proven = value.type, value.elements, value.proven
            copy.declared, copy.default = value.declared, value.default
        return lowered

    def _given(self, given: Node, copy: Node, is_faulty: bool) -> list[Node]:
        """The target's nodes for a node of the given graph, or nothing if it is an obstacle."""
        # What only a rewritten node needed goes, but what was dead already is the caller's choice.
        if not _is_used(copy) and _is_used(given):
            copy.detach()
            return []
        if self._only not in (None, given) and not given.op.subgraphs():
            return []
        if not (lacking := self._refused and self._refused.get(_facts(copy))):
            try:
                return self._node(copy, (), is_faulty)
            except _NoForm as failure:
                lacking = self._refused[_facts(copy)] = failure.lacking
        self.obstacles.append(Obstacle(given, lacking))
        return []

    def _node(self, node: Node, trail: _Trail, is_faulty: bool) -> list[Node]:
        """The target's nodes for one node: its own form, or else the shortest of its expansions."""
        try:
            return self._by(self._target.express, node, trail, is_faulty)
        except _NoForm as refusal:
            op, own = node.op, refusal.lacking
        may_expand = isinstance(op, ops.Op) and (trail or op.ir_only or self._target.writes_out(op))
        if not may_expand or len(trail) >= _DEEPEST or _form_of(node) in map(_form_of, trail):
            raise _NoForm(own)
        assert isinstance(op, ops.Op)
        functions = expansions_of(type(op)) if type(op).write_out is ops.Op.write_out else [self._write_out]
        found, lacking = self._shortest(functions, node, trail, is_faulty)
        # ONNX's bodies do not all hold at the extremes, so none stands in for an expansion that failed.
        if found is None and not lacking:
            found, lacking = self._shortest([self._function_body], node, trail, is_faulty)
        if found is None:
            raise _NoForm(lacking if lacking and _is_first_operator(node, trail) else own)
        node.detach()
        return _attach(found)

    def _shortest(
        self, functions: Sequence[Rewrite], node: Node, trail: _Trail, is_faulty: bool
    ) -> tuple[list[Node] | None, dict[str, str]]:
        """The fewest nodes that any of these expansions gives, detached, and what the first failure lacks."""
        found: list[list[Node]] = []
        lacking: dict[str, str] = {}
        for function in functions:
            try:
                found.append(self._by(partial(self._expanded, function), node, trail, is_faulty))
            except _NoForm as failure:
                lacking = lacking or failure.lacking
                continue
            _detach(found[-1])
            _attach([node])
            if len(found[-1]) <= 1:
                break
        return min(found, key=len, default=None), lacking

    def _by(self, way: _Way, node: Node, trail: _Trail, is_faulty: bool) -> list[Node]:
        """The target's nodes for one way to write a node. If that fails, the graph is left as it was."""
        builder = self._builder
        builder.hint, builder.function = next((v.name for v in node.outputs if v.name), ""), node.function
        steps = builder.nodes = []
        try:
            outcome = way(node, builder, is_faulty)
        except (Inexpressible, ops.InvalidNode) as error:
            _detach(steps)
            raise _NoForm({qualified_name(node.op): str(error)}) from None
        if outcome is None:
            _detach(steps)
            raise _NoForm({})
        node.detach()
        nodes: list[Node] = []
        try:
            if isinstance(outcome, Form):
                nodes.append(self._finished(node, outcome, trail))
            else:
                steps = _taking_over(node, outcome, steps)
            if steps:
                _label(steps, node, is_replaced=not isinstance(outcome, Form))
                self._steps(steps, (*trail, node), is_faulty, nodes)
        except _NoForm:
            _detach([*steps, *nodes])
            _attach([node])
            raise
        return nodes

    def _steps(self, steps: list[Node], trail: _Trail, is_faulty: bool, nodes: list[Node]) -> None:
        """Add the target's nodes for these steps to `nodes`."""
        lacking: dict[str, str] = {}
        for step in reversed(steps):
            if not _is_used(step):
                step.detach()
                continue
            try:
                nodes += self._node(step, trail, is_faulty)
            except _NoForm as failure:
                lacking |= failure.lacking
                if not _is_first_operator(trail[-1], trail):  # no message will name the others
                    break
        if lacking:
            raise _NoForm(lacking)

    def _expanded(self, function: Rewrite, node: Node, emit: Builder, _: bool) -> Sequence[Value] | None:
        tracer = Tracer(emit, prefix=emit.hint, resolve=lambda value: value, is_built_in=True)
        tracer.bodies = {graph: (graph, outer) for graph, outer in node.bindings()}
        try:
            return replacement(function, node, node.inputs, [v.type for v in node.outputs], tracer)
        except TraceError as error:
            raise Inexpressible(error.problem) from None

    def _write_out(self, node: Node, *_: object) -> Sequence[Value] | None:
        return cast(ops.Op, node.op).write_out(self._target.draft(node, self._builder))

    def _function_body(self, node: Node, *_: object) -> Sequence[Value] | None:
        return function_body(node, self._builder)

    def _finished(self, node: Node, form: Form, trail: _Trail) -> Node:
        op, captures = form.op, []
        if subgraphs := op.subgraphs():
            lowered = {}
            for subgraph in subgraphs:
                outer = next(values for inner, values in _bindings(node) if inner is subgraph)
                copy = lowered[subgraph] = self.graph(subgraph, trail)
                captures += [
                    value for inner, value in zip(copy.captures, outer, strict=True) if inner.is_used
                ]
                copy.captures = [inner for inner in copy.captures if inner.is_used]
            op = with_subgraphs(op, lowered)
        outputs = node.outputs + [OMITTED] * (len(form.wanted) - len(node.outputs))
        for index, is_wanted in enumerate(form.wanted):
            if is_wanted and outputs[index] is OMITTED:
                outputs[index] = Value(f"{outputs[0].name}/unused")
        finished = Node(op, form.inputs, outputs, captures, node.name, node.function)
        finished.notes = node.notes
        return finished


def _is_first_operator(node: Node, trail: _Trail) -> bool:
    """Whether the node still has the operator of the given graph's node, in another form at most."""
    return all(earlier.op.identity == node.op.identity for earlier in trail)


def _form_of(node: Node) -> Hashable:
    """What recurs if two operators are written out as each other."""
    return node.op, tuple([(value.dtype, value.rank) for value in node.inputs])


def _facts(node: Node) -> Hashable:
    """What decides whether a node has a form."""
    inputs = tuple([(value.type, value.elements, value.is_constant) for value in node.inputs])
    return node.op, inputs, tuple([value.is_used for value in node.outputs])


def _detach(nodes: list[Node]) -> None:
    for node in nodes:
        node.detach()


def _attach(nodes: list[Node]) -> list[Node]:
    for node in nodes:
        node.attach()
        for value in node.outputs:
            if value is not OMITTED:
                value.producer = node
    return nodes


def _is_used(node: Node) -> bool:
    return any(value.users or value.is_output for value in node.outputs)


def copied_node(node: Node, copies: dict[Value, Value]) -> Node:
    inputs, outputs, captures = (
        [copies[v] for v in values] for values in (node.inputs, node.outputs, node.captures)
    )
    copy = Node(node.op, inputs, outputs, captures, node.name, node.function)
    copy.notes, copy.spelling = node.notes, node.spelling
    if node.spelling and node.spelling.inputs:
        given = node.spelling.inputs
        if all(isinstance(entry, int) or entry in copies or entry.is_constant for entry in given):
            copies |= {e: stand_in(e, e.name) for e in given if not isinstance(e, int) and e not in copies}
            earlier = tuple(e if isinstance(e, int) else copies[e] for e in given)
            copy.spelling = msgspec.structs.replace(node.spelling, inputs=earlier)
        else:  # a pass has removed one
            copy.spelling = None
    return copy


def _bindings(node: Node) -> Iterator[tuple[Graph, Sequence[Value]]]:
    """The node's subgraphs and then those within, each with the outer values that it captures."""
    yield from node.bindings()
    for graph, outer in node.bindings():
        own = dict(zip(graph.captures, outer, strict=True))
        for nested, values in (binding for inner in graph.nodes for binding in _bindings(inner)):
            if all(value in own for value in values):
                yield nested, [own[value] for value in values]


def _taking_over(node: Node, results: Sequence[Value], steps: list[Node]) -> list[Node]:
    """The steps, with the node's own outputs in place of `results`."""
    made = {value for step in steps for value in step.outputs}
    renamed: dict[Value, Value] = {}
    for result, output in zip(results, node.outputs, strict=False):
        if OMITTED in (output, result):
            continue
        if result in made and result not in renamed:
            renamed[result] = output
        else:
            steps.append(Node(ops.Identity(), [result], [output]))
    rebuilt = []
    for step in steps:
        step.detach()
        inputs, outputs, captures = (
            [renamed.get(value, value) for value in values]
            for values in (step.inputs, step.outputs, step.captures)
        )
        rebuilt.append(Node(step.op, inputs, outputs, captures, function=node.function))
    return rebuilt


def _label(steps: list[Node], node: Node, is_replaced: bool) -> None:
    """Give the steps the names and the notes of the source's nodes that they stand for."""
    own, absorbed = own_notes(node), list(node.notes.absorbed if node.notes else ())
    last = next(
        (s for s in reversed(steps) if is_replaced and not {*s.outputs}.isdisjoint(node.outputs)), None
    )
    for step in steps:
        step.notes = own
        if step is last:
            step.name = node.name
        elif source := next((one for one in absorbed if one.op_type == step.op.op_type), None):
            absorbed.remove(source)
            step.name, step.notes, step.outputs[0].name = source.name, source.notes, source.output
