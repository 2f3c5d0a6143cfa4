"""Stating: once every rewrite is done, add to the types what the source only declared, and what follows.

That is the shapes after an operator with no class, a rank where inference finds none, and the meaning of
the inputs' dims. A value that gains by it keeps its former type as `proven`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from ingest.errors import Code
from ingest.ir import OMITTED, Dim, Expr, Graph, Node, TensorType, Type, Value, dims
from ingest.ir.operator import values_by_name
from ingest.ir.sealed import SealedGraph
from ingest.ir.types import Element
from ingest.ops.base import Draft, InvalidNode, Op
from ingest.ops.bodies import Body, unranked, unsized
from ingest.ops.control import If, Loop, Scan, SequenceMap
from ingest.ops.reshaping import Squeeze
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS
from ingest.phases.declared_types import contradicts
from ingest.phases.inference import Inferred, needs_name
from ingest.phases.input_dims import InputDims

_Meaning: TypeAlias = Callable[[str], Dim | None]
"""Gives the size that a declared dim's name stands for."""


def state_types(graph: Graph, input_dims: InputDims, builder: Builder) -> None:
    completion = _Completion(graph, input_dims, builder)
    completion.graph(graph, [None] * len(graph.inputs), input_dims.meaning)
    graph.note_inputs()


class _Completion:
    """One run of `state_types`, through the main graph and its subgraphs."""

    def __init__(self, main: Graph, input_dims: InputDims, builder: Builder) -> None:
        self._main = main
        self._meanings = input_dims.meanings
        self._builder = builder
        self._before: dict[Value, Inferred] = {}
        """What was proven of each value that has changed, since a loop's body is stated several times."""
        self._varies: dict[Value, bool] = {}

    def graph(self, graph: Graph, inputs: Sequence[Type | None], meaning: _Meaning) -> Graph:
        for value, kind in zip(graph.inputs, inputs, strict=False):
            self._state(value, kind)
        for node in graph.nodes:
            may_change = bool(node.op.subgraphs() or (self._before and _any_assumed(node.inputs)))
            for value in node.outputs:
                if value.proven is not None or (value.declared is not None and value.shape is None):
                    may_change = True
                if value.elements is not None and graph is not self._main:
                    _forget_floats(value)
            if may_change:
                self._node(graph, node, meaning)
        return graph

    def _node(self, graph: Graph, node: Node, meaning: _Meaning) -> None:
        op, found = node.op, [Inferred(None)] * len(node.outputs)
        assert isinstance(op, Op)
        opened = self._subgraphs(node, meaning)
        if _any_assumed([*node.inputs, *(value for inner in opened for value in inner.values())]):
            try:
                found = self._builder.infer(op, node.inputs, len(node.outputs), remember=not opened)
            except InvalidNode as error:
                if graph is self._main:  # a branch may be there for other shapes
                    name = next(value.name for value in node.outputs if value is not OMITTED)
                    problem = f"the declared shapes do not fit the {op.op_type} that gives {name!r}: {error}"
                    self._builder.warn(Code.STALE_TYPE, problem)
        for value, new in zip(node.outputs, found, strict=True):
            if value is OMITTED:
                continue
            self._state(value, new.type, new.elements)
            if not _is_open(value) or contradicts(value.declared, value.type):
                continue
            if op.is_opaque:
                value.declared = _with_fixed_sizes(value.declared, meaning)
                self._state(value, _bound(value.declared, meaning))
            elif isinstance(value.type, TensorType) and not self._rank_varies(value):
                self._state(value, unsized(value.declared))

    def _subgraphs(self, node: Node, meaning: _Meaning) -> list[Graph]:
        """State the node's subgraphs, and give those that had to be looked at."""
        opened = []
        for graph, outer in [*node.bindings()]:
            if graph.fault or (_has_nothing_open(graph) and not _any_assumed([*node.inputs, *outer])):
                continue
            _ = graph.nodes  # opens a sealed graph, which gives it new captures
            opened.append(graph)
            for inner, value in zip(graph.captures, outer, strict=True):
                inner.type, inner.elements, inner.proven = value.type, value.elements, value.proven
                self._varies[inner] = value.shape is None and self._rank_varies(value)
            if isinstance(node.op, Loop):
                for index, inner in enumerate(graph.inputs[2:]):
                    self._varies[inner] = inner.shape is None and _changes_rank(node, index)
        for graph in opened:
            if isinstance(node.op, If | Loop | Scan | SequenceMap):
                self._body(node, graph, meaning)
            else:
                # Such an operator passes what it likes: BeamSearch's batch is not the model's.
                own: dict[str, Dim | None] = defaultdict(self._new_size, {"?": None})
                inputs = [_bound(value.declared, own.__getitem__) for value in graph.inputs]
                self.graph(graph, inputs, own.__getitem__)
        return opened

    def _body(self, node: Node, graph: Graph, meaning: _Meaning) -> None:
        if not isinstance(node.op, If) and _any_assumed(node.inputs):
            assert isinstance(node.op, Op)
            attributes = values_by_name(node.op.attributes())
            attributes["body"] = _FinishedBody(graph, lambda inputs: self.graph(graph, inputs, meaning))
            wanted = [True] * len(node.outputs)
            with suppress(InvalidNode):
                node.op.upgrade(Draft(NEWEST_OPSETS[""], attributes, [*node.inputs], wanted, self._builder))
                return
        self.graph(graph, [None] * len(graph.inputs), meaning)

    def _new_size(self) -> Dim:
        return self._builder.named(dims.unknown(), {})

    def _state(self, value: Value, kind: Type | None, elements: tuple[Element, ...] | None = None) -> None:
        """Give `value` the best of what was proven and of these."""
        before = self._before.get(value) or Inferred(value.type, value.elements)
        known = before.type and before.type.map_dims(self._meant) if self._meanings else before.type
        value.type, value.elements = self._builder.settle(_better(known, kind)), elements or before.elements
        value.proven = None
        if (value.type, value.elements) != (before.type, before.elements):
            self._before[value] = before
            value.proven = _better(before.type, unranked(value.type))

    def _meant(self, dim: Dim) -> Dim:
        with suppress(ValueError, ZeroDivisionError):
            if isinstance(meant := dims.substitute(dim, self._meanings), Expr) or meant >= 0:
                return meant
        return dim

    def _rank_varies(self, value: Value) -> bool:
        """Whether `value` has no rank because a node before it gives several. An exporter saw only one."""
        known, pending = self._varies, [value]
        while pending:
            last = pending[-1]
            edges = (*node.inputs, *node.captures) if (node := last.producer) and last not in known else ()
            sources = [source for source in edges if source.shape is None]
            if unseen := [source for source in sources if source not in known]:
                pending += unseen
            else:
                known.setdefault(pending.pop(), self._picks_rank(last) or any(map(known.get, sources)))
        return known[value]

    def _picks_rank(self, value: Value) -> bool:
        if (node := value.producer) is None:
            return False
        if isinstance(node.op, Squeeze):
            return node.inputs[0].shape is not None and node.input(1).is_omitted
        if isinstance(node.op, Loop):
            return _changes_rank(node, node.outputs.index(value))
        if not isinstance(node.op, If):
            return False
        index = node.outputs.index(value)
        results = [branch.outputs[index] for branch in node.op.subgraphs() if not branch.fault]
        ranks = {result.rank for result in results} - {None}
        return len(ranks) > 1 or any(self._rank_varies(result) for result in results if result.shape is None)


class _FinishedBody(Body):
    """A finished body, for its operator to find the types that hold in every trip once more."""

    def __init__(self, graph: Graph, state: Callable[[Sequence[Type | None]], Graph]) -> None:
        self.declared_inputs = [value.type for value in graph.inputs]
        self.depth = _height(graph)
        self._state = state

    def build(self, inputs: Sequence[Type | None]) -> Graph:
        return self._state(inputs)


def _height(graph: Graph) -> int:
    return 1 + max((_height(inner) for node in graph.nodes for inner in node.op.subgraphs()), default=0)


def _any_assumed(values: Iterable[Value]) -> bool:
    return any(value.proven is not None for value in values)


def _is_open(value: Value) -> bool:
    return value.declared is not None and value.shape is None


def _has_nothing_open(graph: Graph) -> bool:
    """Whether this is a subgraph from another process that need not be decoded."""
    if not isinstance(graph, SealedGraph) or graph.is_open:
        return False
    is_ranked = graph.summary.ranked == graph.summary.values and not any(map(_is_open, graph.inputs))
    return is_ranked and not graph.summary.opaque


def _forget_floats(value: Value) -> None:
    """A graph from another process has no such elements, and results must not depend on that."""
    if value.proven is None and value.dtype.is_float:
        value.elements = None


def _with_fixed_sizes(declared: Type | None, meaning: _Meaning) -> Type | None:
    """The names of the sizes that the caller has fixed are gone from the inputs, so an edit needs these."""

    def fixed(dim: Dim) -> Dim:
        return size if isinstance(dim, Expr) and isinstance(size := meaning(dim.args[0]), int) else dim

    return declared and declared.map_dims(fixed)


def _bound(declared: Type | None, meaning: _Meaning) -> Type | None:
    def bind(dim: Dim) -> Dim:
        size = meaning(dim.args[0]) if isinstance(dim, Expr) else dim
        return dims.unknown() if size is None else size

    return declared and declared.map_dims(bind)


def _better(old: Type | None, new: Type | None) -> Type | None:
    """One type with what is best known of two."""
    if old is None or new is None or contradicts(old, new):
        return old or new
    if not isinstance(old, TensorType) or not isinstance(new, TensorType):
        return new if len([*new.dims()]) >= max(len([*old.dims()]), 1) else old
    if old.shape is None or new.shape is None:
        return TensorType(old.dtype or new.dtype, new.shape if old.shape is None else old.shape)
    return TensorType(old.dtype or new.dtype, tuple(map(_better_dim, old.shape, new.shape)))


def _better_dim(old: Dim, new: Dim) -> Dim:
    if isinstance(old, int) or needs_name(new):
        return old
    if isinstance(new, int) or not dims.is_resolved(old):
        return new
    return new if dims.is_resolved(new) and new.size < old.size else old


def _changes_rank(loop: Node, index: int) -> bool:
    """Whether the trips change the rank of a carried value, for which inference found none."""
    body = loop.op.subgraphs()[0]
    if loop.input(index + 2).shape is None:
        return False
    return body.outputs[index + 1].shape is not None or not any(node.op.is_opaque for node in body.walk())
