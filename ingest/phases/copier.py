"""Copies a graph into a builder, node by node. That checks it, and infers its types again.

Every edit ends in such a copy. The old types are never believed, since a program may have changed the graph
under them: lowering would fold old sizes, and a runtime trusts what an export declares.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ingest.errors import Code, IngestError, printable
from ingest.ir import OMITTED, Dim, DType, Expr, Graph, Node, TensorData, TensorType, Type, Value, dims
from ingest.ir.data import INLINE_BYTES
from ingest.ir.graph import MOST_ELEMENTS, Spelling
from ingest.ir.operator import Operator, attribute_fields, plain_attribute
from ingest.ir.text import node_label
from ingest.ops import catalog
from ingest.ops.base import Draft, InvalidNode, Op
from ingest.ops.bodies import Body, Call, Control, unranked, with_subgraphs
from ingest.phases.builder import Builder, stand_in
from ingest.phases.context import NEWEST_OPSETS
from ingest.phases.declared_types import contradicts
from ingest.phases.finalization import finalize
from ingest.phases.refinement import has_forms
from ingest.phases.rereading import can_read_again, own_spelling, read_again
from ingest.phases.steps import finish


class Scope(dict[Value, Value]):
    """The copies of one graph's values. That of a constant is made when it is first asked for."""

    def __init__(self, builder: Builder, depth: int = 0, *, is_inlined: bool = False) -> None:
        super().__init__({OMITTED: OMITTED})
        self.builder = builder
        self.depth = depth
        self.is_inlined = is_inlined
        """Whether the builder has other values too, so that a name may be taken."""
        self.node: Node | None = None
        """The node that is being copied."""

    def __missing__(self, value: Value) -> Value:
        if value.data is None:
            reader = f"{node_label(self.node)} reads" if self.node else "the graph has the output"
            raise invalid_graph(
                f"{reader} {value.name!r}, which is no input, constant or output of an earlier node"
            )
        copy = self[value] = unread_constant(self.name_for(value), value.data)
        return copy

    def name_for(self, value: Value) -> str:
        if value is OMITTED or (value.name and not self.is_inlined):
            return value.name
        return self.builder.names.claim(value.name or "value")


class Copier:
    """One copy of a graph with its subgraphs. A subclass edits on the way.

    A node is copied as it is, unless the copier `simplifies` with the passes of its builder.
    """

    def __init__(self, *, simplifies: bool = False, drops_dead: bool = True, trusts: bool = False) -> None:
        self.sizes: dict[Expr, Dim] = {}
        """What the dims of the old graph's inputs are in the copy, as far as that is known."""
        self.changed: set[Value] = set()
        """The copies that an edit has given another type, and all that follow from those."""
        self._simplifies = simplifies
        self._drops_dead = drops_dead
        self._trusts = trusts
        """Whether the user cannot have edited the graph, so that a new type is only a more exact one."""
        self._checked: dict[int, Op] = {}

    def replacement(self, node: Node, op: Op, inputs: list[Value], scope: Scope) -> Sequence[Value] | None:
        """The values that stand for the node's outputs in the copy, or None to keep it."""
        return None

    def mark_changed_inputs(self, graph: Graph, scope: Scope) -> None:
        """Add to `changed` the copies of the inputs that the user has added or given another type."""
        self.changed.update(scope[value] for value in graph.inputs if graph.has_new_input(value))

    def copy_nodes(self, graph: Graph, scope: Scope) -> None:
        scope.builder.limits.check("nodes", len(graph.nodes), "the number of nodes")
        for node in graph.nodes:
            scope.node = node
            try:
                self.copy_node(node, graph, scope)
            except InvalidNode as error:
                raise _invalid_node(node, error) from None
        scope.node = None

    def inline(
        self, graph: Graph, scope: Scope, inputs: Sequence[Value], outer: Sequence[Value]
    ) -> list[Value]:
        """Add the graph's nodes to the builder of `scope`, and give its outputs."""
        inner = Scope(scope.builder, scope.depth, is_inlined=True)
        inner.update(zip([*graph.inputs, *graph.captures], [*inputs, *outer], strict=True))
        self.mark_changed_inputs(graph, inner)
        self.copy_nodes(graph, inner)
        return [inner[value] for value in graph.outputs]

    def finish(self, graph: Graph, builder: Builder) -> None:
        if self._simplifies:
            finish(graph, builder)
        else:
            finalize(graph, drop_dead=self._drops_dead)

    def copy_node(self, node: Node, graph: Graph, scope: Scope) -> None:
        builder, op = scope.builder, self._checked.get(id(node.op)) or self._check(node.op)
        inputs = [*map(scope.__getitem__, node.inputs)]
        is_edited = graph.is_edited(node)
        is_reached = (is_edited and graph.former_types(node) is not None) or self._is_reached(node, scope)
        results, made = None, None
        if op.subgraphs():
            op, results = self._with_new_bodies(node, op, inputs, scope, is_reached)
        if results is None and (results := self.replacement(node, op, inputs, scope)) is None:
            first, builder.function = len(builder.nodes), node.function
            names = [*map(scope.name_for, node.outputs)]
            if is_reached or is_edited:
                results = read_again(node, scope, names, builder, folds=self._simplifies)
                if results is None and has_forms(type(op)) and not can_read_again(node):
                    _require_same_rank(graph.former_types(node), inputs)
            if results is None:
                results = builder.place(op, inputs, names, node.name, folds=self._simplifies)
                made = builder.nodes[-1] if len(builder.nodes) > first else None
        for value, copy in zip(node.outputs, results, strict=False):
            if value is OMITTED:
                continue
            if value in scope:
                raise invalid_graph(f"{node_label(node)} defines {value.name!r} a second time")
            scope[value] = copy
            self.keep_declared_type(value, copy, is_reached=is_reached)
            if made is not None and not copy.dtype:
                self._keep_type(value, copy, scope)
        if made is not None:
            made.notes = node.notes
            if (spelling := node.spelling if self._trusts else own_spelling(node)) is not None:
                made.spelling = self._spelling(spelling, made, scope)

    def _check(self, op: Operator) -> Op:
        """The operator with its attributes checked, which making one by hand does not do."""
        if not isinstance(op, Op):
            raise InvalidNode(f"{op!r:.60} is no instance of an operator class")
        checked = op if op.is_opaque else catalog.configure(type(op), _plain_attributes(op))
        self._checked[id(op)] = checked
        return checked

    def _is_reached(self, node: Node, scope: Scope) -> bool:
        """Whether something that the node reads has another type than it had."""
        for value in node.inputs:
            if value.data is not None and value.type != scope[value].type:
                return True
        read = map(scope.__getitem__, (*node.inputs, *node.captures))
        return bool(self.changed) and not self.changed.isdisjoint(read)

    def keep_declared_type(self, value: Value, copy: Value, *, is_reached: bool) -> None:
        """Give the copy what the source declared of `value`, unless a change has made that stale."""
        before = value.proven or value.type
        if is_reached or (before != copy.type and self._has_changed(before, copy.type)):
            self.changed.add(copy)
        elif copy.declared is None:
            copy.declared = value.declared

    def _has_changed(self, before: Type | None, now: Type | None) -> bool:
        if self._trusts or before is None or now is None:
            return False
        pairs = zip(map(self._translated, before.dims()), now.dims(), strict=False)
        # A pass may have left a dim in another form than inference finds, such as n for min(n, 10**9).
        differs = (old is not None and dims.usually_differ(old, new) for old, new in pairs)
        return contradicts(before, now) or any(differs)

    def _translated(self, dim: Dim) -> Dim | None:
        """A dim of the old graph in the terms of the copy. None for one that has no name there."""
        if isinstance(dim, int):
            return dim
        is_known = all(kind == "symbol" and dims.symbol(name) in self.sizes for kind, name in dim.leaves)
        with suppress(ValueError, ZeroDivisionError):  # the graph cannot run with these sizes
            return dims.substitute(dim, self.sizes) if is_known else None
        return None

    def _keep_type(self, value: Value, copy: Value, scope: Scope) -> None:
        """What inference cannot find, as after an opaque operator, holds as far as no change reaches it."""
        node, before = scope.node, value.proven or value.type
        if node is None or before is None or not isinstance(copy.type, TensorType | None):
            return
        if copy.type is None and scope.builder.fault and not node.op.is_opaque:
            return  # an export knows a node that cannot run by its untyped outputs
        if copy.type is not None:
            copy.type = TensorType(value.dtype, copy.shape) if _keeps_dtypes(node, scope) else copy.type
        elif copy not in self.changed:
            kind = before.map_dims(
                lambda dim: dims.unknown() if (new := self._translated(dim)) is None else new
            )
            copy.type = scope.builder.settle(kind)
        elif _keeps_dtypes(node, scope):
            copy.type = unranked(before)

    def _spelling(self, spelling: Spelling, made: Node, scope: Scope) -> Spelling | None:
        """How the source wrote the node, if the copy still computes that."""
        if self.changed and not self.changed.isdisjoint(made.outputs):
            return None  # the two are equal only for the old types, as with an old Softmax
        if (written := spelling.inputs) is None:
            return spelling
        if not all(e in scope or e.is_constant for e in written if isinstance(e, Value)):
            return None
        return replace(spelling, inputs=tuple(e if isinstance(e, int) else scope[e] for e in written))

    def _with_new_bodies(
        self, node: Node, op: Op, inputs: list[Value], scope: Scope, is_reached: bool
    ) -> tuple[Op, Sequence[Value] | None]:
        """The operator with copies of its subgraphs, or the results of a branch that was inlined."""
        if len(node.captures) != sum(len(graph.captures) for graph in op.subgraphs()):
            raise invalid_graph(f"{node_label(node)} and its subgraphs differ in their number of captures")
        bodies = {
            graph: _CopiedBody(self, graph, outer, scope, is_reached) for graph, outer in node.bindings()
        }
        if not isinstance(op, Control):
            calls = {graph: Call([unranked(value.type) for value in graph.inputs]) for graph in bodies}
            return with_subgraphs(op, {graph: bodies[graph].called(calls[graph]) for graph in bodies}), None
        given = {a.name: bodies[a.value] if a.kind == "graph" else a.value for a in op.attributes()}
        wanted = [value is not OMITTED for value in node.outputs]
        draft = Draft(NEWEST_OPSETS[""], given.copy(), [*inputs], wanted, scope.builder)
        if (results := op.upgrade(draft)) is not None:
            return op, results
        return op.replace(**{name: draft.attributes[name] for name in given}), None


class _CopiedBody(Body):
    """A subgraph, which is copied once its operator knows the types of its inputs."""

    def __init__(
        self, copier: Copier, graph: Graph, outer: Sequence[Value], around: Scope, is_reached: bool
    ) -> None:
        self.depth = around.depth + 1
        self.declared_inputs = [value.type for value in graph.inputs]
        around.builder.limits.check("depth", self.depth, "the nesting of subgraphs")
        _ = graph.nodes  # opens a sealed graph, which gives it new captures
        self._copier = copier
        self._graph = graph
        self._outer = [around[value] for value in outer]
        self._around = around
        self._is_reached = is_reached
        self._path = around.builder.child_path()
        self._builder = around.builder
        """That of the latest copy."""

    def build(self, inputs: Sequence[Type | None]) -> Graph:
        graph, copier, outer = self._graph, self._copier, self._around.builder
        if len(inputs) != len(graph.inputs):
            raise InvalidNode(f"its subgraph has {len(graph.inputs)} inputs, but is given {len(inputs)}")
        builder = self._builder = outer.for_subgraph(self._path, names_in(graph))
        scope = Scope(builder, self.depth)
        builder.on_fault = lambda error: self._fault(scope, error)
        for value, seen in zip(graph.captures, self._outer, strict=True):
            scope[value] = stand_in(seen, value.name)
            if seen in copier.changed:
                copier.changed.add(scope[value])
        for value, kind in zip(graph.inputs, inputs, strict=True):
            scope[value] = Value(scope.name_for(value), builder.settle(kind))
            copier.keep_declared_type(value, scope[value], is_reached=self._is_reached)
        formals, captures = ([scope[value] for value in ports] for ports in (graph.inputs, graph.captures))
        copier.copy_nodes(graph, scope)
        results, names = [scope[v] for v in graph.outputs], [scope.name_for(v) for v in graph.outputs]
        outputs = builder.as_outputs(results, names, {*formals, *captures})
        copy = builder.graph(graph.name, formals, outputs, captures)
        copy.annotate_as(graph)
        return copy

    def _fault(self, scope: Scope, error: InvalidNode) -> str:
        """A branch may be there for other shapes. If a node ran with these very types, it has been broken."""
        node = scope.node
        assert node is not None
        pairs = ((value, scope[value]) for value in (*node.inputs, *node.captures))
        if not self._graph.fault and all((a.type, a.elements) == (b.type, b.elements) for a, b in pairs):
            raise _invalid_node(node, error)
        return f"{node_label(node)}: {error}"

    def called(self, call: Call) -> Graph:
        copy = super().called(call)
        behind = dict(zip(copy.captures, self._outer, strict=True))
        self._copier.finish(copy, self._builder)
        self._around.builder.bound[copy] = [behind[value] for value in copy.captures]
        return copy

    def inline(self) -> Sequence[Value] | None:
        builder = self._around.builder
        if "known-branch" not in builder.passes:
            return None
        builder.counts["known-branch"] += 1
        return self._copier.inline(self._graph, self._around, [], self._outer)


def unread_constant(name: str, data: TensorData) -> Value:
    """A constant that no pass reads, unless it is small."""
    value = Value.constant(name, data)
    is_text = data.dtype is DType.STRING  # whose bytes can be counted only by reading them
    value.is_unread = data.size > MOST_ELEMENTS if is_text else data.nbytes > INLINE_BYTES
    return value


def names_in(graph: Graph) -> set[str]:
    """The names of the graph's own values."""
    values = {*graph.inputs, *graph.captures, *graph.outputs}
    try:
        for node in graph.nodes:
            values.update(node.inputs, node.outputs, node.captures)
        return {value.name for value in values}
    except (AttributeError, TypeError):
        problem = "its `nodes` must be nodes, and all their inputs and outputs values of ingest.ir"
        raise invalid_graph(f"the graph {graph.name!r} is malformed: {problem}") from None


def _plain_attributes(op: Op) -> dict[str, Any]:
    given = ((name, getattr(op, name), default) for name, _, default in attribute_fields(type(op)))
    return {name: plain_attribute(value) for name, value, default in given if value is not default}


def _require_same_rank(former: Sequence[Type | None] | None, inputs: Sequence[Value]) -> None:
    """Refuse another rank for a node without a spelling: its axis of 1 may once have been -1."""
    if former and inputs and isinstance(before := former[0], TensorType):
        now = inputs[0]
        if before.rank not in (None, now.rank):
            raise InvalidNode(
                f"its attributes are for an input of {before}, not {now.type}: give it a new `op`"
            )


def _keeps_dtypes(node: Node, scope: Scope) -> bool:
    return all(scope[value].dtype is value.dtype for value in node.inputs)


def invalid_graph(problem: str) -> IngestError:
    return IngestError(Code.INVALID_GRAPH, printable(problem))


def _invalid_node(node: Node, problem: object) -> IngestError:
    return IngestError(Code.INVALID_NODE, printable(f"{node_label(node)}: {problem}"))
