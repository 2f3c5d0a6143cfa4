"""Rewrites a graph into what a target has: an opset, or a back end's operators. The graph itself stays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeAlias, cast

import msgspec

from ingest import ops
from ingest.errors import Code
from ingest.expansions import expansions_of
from ingest.export.bodies import function_body
from ingest.export.evaluation import evaluated
from ingest.export.splicing import (
    attach_all,
    copied_node,
    detach_all,
    is_used,
    label_steps,
    nested_bindings,
    taking_over,
    without_folded,
    without_repeats,
)
from ingest.export.target import Form, Target
from ingest.ir import OMITTED, DType, Expr, Graph, Node, TensorData, Value
from ingest.ir.operator import Operator, compares_exactly
from ingest.ir.placeholders import reveal_wanted
from ingest.ir.summary import qualified_name
from ingest.ops.base import Inexpressible
from ingest.ops.bodies import with_subgraphs
from ingest.phases.builder import Builder, stand_in
from ingest.tracing.blame import TraceError
from ingest.tracing.replacements import Rewrite, replacement
from ingest.tracing.tracer import Tracer

_DEEPEST = 24  # operators within operators
_NOT_STATIC = "a rank, a size or a parameter that its expansion needs is known only at run time"
_EXACT = (DType.INT64, DType.INT32, DType.BOOL)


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
        self._for_steps = target.for_steps()
        self._only = only
        self._builder = Builder(frozenset({"fold", "fold-shapes"}), path="x", taken_symbols=symbols)
        self._refused: dict[Hashable, dict[str, str]] = {}
        """What each obstacle lacks, so that the search is not repeated for every layer of a model."""
        self._chosen: dict[Hashable, Rewrite] = {}
        """The shortest expansion of each node, for the same reason."""
        self._folds = False
        """Whether a node of constants that the target lacks is computed."""
        self._folded: dict[Node, list[TensorData]] = {}
        """The nodes that hold the place of such results until the graph is finished."""
        self._exact_steps: dict[Node, Operator] = {}
        """The steps that give sizes, indices or masks. Merging those of floats would hinder fusions."""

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
        nodes = without_folded(lowered.nodes[::-1], self._folded)
        lowered.nodes = without_repeats(nodes, self._exact_steps, set(copies.values()))
        for value, copy in copies.items():  # rules saw only what is proven
            copy.type, copy.elements, copy.proven = value.type, value.elements, value.proven
            copy.declared, copy.default = value.declared, value.default
        return lowered

    def _given(self, given: Node, copy: Node, is_faulty: bool) -> list[Node]:
        """The target's nodes for a node of the given graph, or nothing if it is an obstacle."""
        # What only a rewritten node needed goes, but what was dead already is the caller's choice.
        if not is_used(copy) and is_used(given):
            copy.detach()
            return []
        if self._only not in (None, given) and not given.op.subgraphs():
            return []
        for folds in (False, True):  # a last resort, so that weights stay as they are stored
            self._folds = folds
            if not self._refused or (folds, _facts(copy)) not in self._refused:
                try:
                    return self._node(copy, (), is_faulty)
                except _NoForm as failure:
                    self._refused[folds, _facts(copy)] = failure.lacking
        if reveal_wanted(value.data for value in copy.inputs if value.data):  # its values may allow a form
            for folds in (False, True):
                del self._refused[folds, _facts(copy)]
            return self._given(given, copy, is_faulty)
        self.obstacles.append(Obstacle(given, self._refused[True, _facts(copy)]))
        return []

    def _node(self, node: Node, trail: _Trail, is_faulty: bool) -> list[Node]:
        """The target's nodes for one node: its own form, or else the shortest of its expansions."""
        is_step = trail and not all(isinstance(one.op, ops.Linear | ops.CoalescedAttention) for one in trail)
        try:
            return self._by((self._for_steps if is_step else self._target).express, node, trail, is_faulty)
        except _NoForm as refusal:
            op, own = node.op, refusal.lacking
        may_expand = isinstance(op, ops.Op) and (trail or op.ir_only or self._target.writes_out(node))
        if may_expand and self._folds and (results := evaluated(node)):
            node.detach()
            self._folded[holder := Node(op, [], node.outputs)] = results
            return [holder]
        if not may_expand or len(trail) >= _DEEPEST or _form_of(node) in map(_form_of, trail):
            raise _NoForm(own)
        assert isinstance(op, ops.Op)
        functions = expansions_of(type(op)) if type(op).write_out is ops.Op.write_out else [self._write_out]
        found, lacking = self._shortest(self._target.preferred_expansions(node), node, trail, is_faulty)
        if found is None:
            found, lacking = self._shortest(functions, node, trail, is_faulty)
        # ONNX's bodies do not all hold at the extremes, so none stands in for an expansion that failed.
        if found is None and not lacking:
            found, lacking = self._shortest([self._function_body], node, trail, is_faulty)
        if found is None:
            raise _NoForm(lacking if lacking and _is_first_operator(node, trail) else own)
        node.detach()
        return attach_all(found)

    def _shortest(
        self, functions: Sequence[Rewrite], node: Node, trail: _Trail, is_faulty: bool
    ) -> tuple[list[Node] | None, dict[str, str]]:
        """The fewest nodes that any of these expansions gives, detached, and what the first failure lacks."""
        found: dict[Rewrite, list[Node]] = {}
        lacking: dict[str, str] = {}
        key = (self._folds, _facts(node), *map(_form_of, trail)) if functions[1:] else None
        known = self._chosen.get(key)
        for function in sorted(functions, key=lambda function: function is not known):
            try:
                nodes = found[function] = self._by(partial(self._expanded, function), node, trail, is_faulty)
            except _NoForm as failure:
                lacking = lacking or failure.lacking
                continue
            detach_all(nodes)
            attach_all([node])
            if len(nodes) <= 1 or function is known:
                break
        if not found:
            return None, lacking
        best = min(found, key=lambda function: len(found[function]))
        if key:
            self._chosen[key] = best
        return found[best], lacking

    def _by(self, way: _Way, node: Node, trail: _Trail, is_faulty: bool) -> list[Node]:
        """The target's nodes for one way to write a node. If that fails, the graph is left as it was."""
        builder = self._builder
        builder.hint, builder.function = next((v.name for v in node.outputs if v.name), ""), node.function
        steps = builder.nodes = []
        try:
            outcome = way(node, builder, is_faulty)
        except (Inexpressible, ops.InvalidNode) as error:
            detach_all(steps)
            raise _NoForm({qualified_name(node.op): str(error)}) from None
        if outcome is None:
            detach_all(steps)
            raise _NoForm({})
        node.detach()
        nodes: list[Node] = []
        try:
            if isinstance(outcome, Form):
                nodes.append(self._finished(node, outcome, trail))
            else:
                steps = taking_over(node, outcome, steps)
            if steps:
                label_steps(steps, node, is_replaced=not isinstance(outcome, Form))
                self._steps(steps, (*trail, node), is_faulty, nodes)
        except _NoForm:
            detach_all([*steps, *nodes])
            attach_all([node])
            raise
        return nodes

    def _steps(self, steps: list[Node], trail: _Trail, is_faulty: bool, nodes: list[Node]) -> None:
        """Add the target's nodes for these steps to `nodes`."""
        lacking: dict[str, str] = {}
        for step in reversed(steps):
            if not is_used(step):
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
            is_unknown = error.code is Code.RUN_TIME_VALUE  # its advice is for the author of a trace
            raise Inexpressible(_NOT_STATIC if is_unknown else error.problem) from None

    def _write_out(self, node: Node, *_: object) -> Sequence[Value] | None:
        return cast(ops.Op, node.op).write_out(self._target.draft(node, self._builder))

    def _function_body(self, node: Node, *_: object) -> Sequence[Value] | None:
        return function_body(node, self._builder)

    def _finished(self, node: Node, form: Form, trail: _Trail) -> Node:
        op, captures = form.op, []
        if subgraphs := op.subgraphs():
            lowered = {}
            for subgraph in subgraphs:
                outer = next(values for inner, values in nested_bindings(node) if inner is subgraph)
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
        is_plain = trail and node.op.pure and compares_exactly(type(node.op))
        if is_plain and all(value.dtype in _EXACT for value in outputs):
            self._exact_steps[finished] = node.op
        return finished


def _is_first_operator(node: Node, trail: _Trail) -> bool:
    """Whether the node still has the operator of the given graph's node, in another form at most."""
    return all(earlier.op.identity == node.op.identity for earlier in trail)


def _form_of(node: Node) -> Hashable:
    """What recurs if two operators are written out as each other."""
    return node.op, tuple([(value.dtype, value.rank) for value in node.inputs])


def _facts(node: Node) -> Hashable:
    """What two layers of a model have in common, so that one search serves both."""
    inputs = tuple([(value.type, value.elements, value.is_constant) for value in node.inputs])
    return node.op, inputs, tuple([value.is_used for value in node.outputs])
