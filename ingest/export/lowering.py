"""Rewrites a graph into what a target has: an opset, or a back end's operators. The graph itself stays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import cast

import msgspec

from ingest import ops
from ingest.expansions import EXPANSIONS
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

_DEEPEST = 8  # operators within operators, which also ends two that are written out as each other


class Form(msgspec.Struct):
    """A node as the target takes it."""

    op: Operator
    inputs: list[Value]
    wanted: list[bool]


def named_outputs(node: Node) -> list[bool]:
    return [value is not OMITTED for value in node.outputs]


class Target(ABC):
    """What a graph is lowered to."""

    writes_out = True
    """Whether an operator that it lacks is written out in others. One that only the IR has always is."""

    def draft(self, node: Node, emit: Builder) -> ops.Draft:
        """The node in its canonical form, for its operator's rules to edit."""
        attributes = values_by_name(node.op.attributes())
        return ops.Draft(NEWEST_OPSETS[""], attributes, [*node.inputs], named_outputs(node), emit)

    @abstractmethod
    def express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form | Sequence[Value]:
        """The node's form, or the values that replace it. `Inexpressible` if the target lacks it."""


class Obstacle(msgspec.Struct):
    """A node of the given graph that has no exact form in the target."""

    operator: str
    node: str
    reason: str
    lacking: set[str]
    """The operators of its expansion that the target lacks. Its own, if nothing else would do."""


class _Pending(msgspec.Struct):
    """A node that waits to be lowered."""

    node: Node
    root: Node
    """The node of the given graph that this one is, or is a step of."""
    depth: int = 0
    expanded: str = ""
    """The first operator, other than the root's, that was written out on the way to this node."""

    @property
    def lacking(self) -> str:
        """The operator to ask for if the node has no form: the nearest to the root that would do."""
        own = qualified_name(self.node.op)
        return own if self.node.op.identity == self.root.op.identity else self.expanded or own

    def step(self, node: Node, *, is_replaced: bool) -> _Pending:
        is_other = is_replaced and self.node.op.identity != self.root.op.identity
        return _Pending(node, self.root, self.depth + 1, self.lacking if is_other else self.expanded)


def lower(graph: Graph, target: Target) -> tuple[Graph, list[Obstacle]]:
    """A copy of `graph` for `target`, which is complete only if there is no obstacle."""
    lowering = _Lowering(graph, target)
    return lowering.graph(graph), list(lowering.obstacles.values())[::-1]


class _Lowering:
    """One run of `lower`.

    It works from the last node to the first, so that a rule sees the producers of its inputs unchanged.
    """

    def __init__(self, main: Graph, target: Target) -> None:
        sizes = (dim for value in main.inputs if value.type for dim in value.type.dims())
        symbols = frozenset(name for dim in sizes if isinstance(dim, Expr) for _, name in dim.leaves)
        self.obstacles: dict[Node, Obstacle] = {}
        self._target = target
        self._builder = Builder(frozenset({"fold", "fold-shapes"}), path="x", taken_symbols=symbols)

    def graph(self, graph: Graph, holder: _Pending | None = None) -> Graph:
        """`holder` is the step of an expansion that has this subgraph, if the given graph does not."""
        copies = {OMITTED: OMITTED} | {value: stand_in(value, value.name) for value in graph.values()}
        inputs, outputs, captures = (
            [*map(copies.__getitem__, v)] for v in (graph.inputs, graph.outputs, graph.captures)
        )
        lowered = Graph(graph.name, inputs, [], outputs, captures)
        lowered.describe_as(graph)
        self._builder.names.taken.update(value.name for value in copies)
        pending = [_Pending(copied_node(node, copies), node) for node in graph.nodes]
        if holder is not None:
            pending = [holder.step(entry.node, is_replaced=False) for entry in pending]
        while pending:
            entry = pending.pop()
            # What only a rewritten node needed goes, but what was dead already is the caller's choice.
            if _is_used(entry.node) or not (entry.depth or _is_used(entry.root)):
                pending += self._node(entry, lowered)
            else:
                entry.node.detach()
        lowered.nodes.reverse()
        for value, copy in copies.items():  # rules saw only what is proven
            copy.type, copy.elements, copy.proven = value.type, value.elements, value.proven
            copy.declared, copy.default = value.declared, value.default
        return lowered

    def _node(self, entry: _Pending, graph: Graph) -> list[_Pending]:
        """Add the node's form to `graph`, and give the steps that come before it or in its place."""
        node, builder = entry.node, self._builder
        builder.hint, builder.function = next((v.name for v in node.outputs if v.name), ""), node.function
        builder.nodes = []
        try:
            outcome = self._outcome(entry, bool(graph.fault))
        except (Inexpressible, ops.InvalidNode) as error:
            self._discard()
            self._note(entry, str(error))
            return []
        node.detach()
        if isinstance(outcome, Form):
            steps = builder.nodes
            graph.nodes.append(self._finished(entry, outcome))
        else:
            steps = _taking_over(node, outcome, builder.nodes)
        _label(steps, node, is_replaced := not isinstance(outcome, Form))
        return [entry.step(step, is_replaced=is_replaced) for step in steps]

    def _outcome(self, entry: _Pending, in_faulty_branch: bool) -> Form | Sequence[Value]:
        node, builder = entry.node, self._builder
        try:
            return self._target.express(node, builder, in_faulty_branch)
        except Inexpressible:
            op = node.op
            if not isinstance(op, ops.Op) or entry.depth >= _DEEPEST:
                raise
            if self._target.writes_out or op.ir_only:
                own = None if type(op).write_out is ops.Op.write_out else self._write_out
                for function in filter(None, (own, EXPANSIONS.find(op), self._function_body)):
                    if (values := self._expanded(node, function)) is not None:
                        return values
            raise

    def _expanded(self, node: Node, function: Rewrite) -> list[Value] | None:
        self._discard()
        tracer = Tracer(self._builder, prefix=self._builder.hint, resolve=lambda v: v, is_built_in=True)
        try:
            return replacement(function, node, node.inputs, [value.type for value in node.outputs], tracer)
        except TraceError as error:
            raise Inexpressible(error.problem) from None

    def _write_out(self, node: Node, *_: object) -> Sequence[Value] | None:
        return cast(ops.Op, node.op).write_out(self._target.draft(node, self._builder))

    def _function_body(self, node: Node, *_: object) -> Sequence[Value] | None:
        return function_body(node, self._builder)

    def _discard(self) -> None:
        for step in self._builder.nodes:
            step.detach()
        self._builder.nodes = []

    def _note(self, entry: _Pending, reason: str) -> None:
        root = entry.root
        if entry.node.op.op_type != root.op.op_type:
            reason = f"written out, it has {qualified_name(entry.node.op)}, and {reason}"
        name = root.name or next((value.name for value in root.outputs if value.name), "")
        obstacle = self.obstacles.setdefault(root, Obstacle(qualified_name(root.op), name, reason, set()))
        obstacle.reason = reason  # that of the earliest step
        obstacle.lacking.add(entry.lacking)

    def _finished(self, entry: _Pending, form: Form) -> Node:
        node, op, captures = entry.node, form.op, []
        if subgraphs := op.subgraphs():
            lowered = {}
            for subgraph in subgraphs:
                outer = next(values for inner, values in _bindings(node) if inner is subgraph)
                copy = lowered[subgraph] = self.graph(subgraph, entry if entry.depth else None)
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
