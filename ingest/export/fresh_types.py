"""Checks a graph that a program may have edited, and infers its types again.

An export must not go by stale types: lowering would fold old sizes, and a runtime trusts what is declared.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ingest import ops
from ingest.errors import Code, IngestError, printable
from ingest.export.lowering import copied_node, named_outputs, with_subgraphs
from ingest.ir import OMITTED, Dim, Expr, Graph, Node, TensorType, Type, Value, dims
from ingest.ir.operator import values_by_name
from ingest.ops.bodies import Control, unranked
from ingest.options import Limits
from ingest.phases.builder import Builder, stand_in
from ingest.phases.context import NEWEST_OPSETS
from ingest.phases.declared_types import contradicts
from ingest.phases.inference import Inferred, WrongArity
from ingest.phases.type_completion import FinishedBody


def with_fresh_types(graph: Graph, limits: Limits) -> Graph:
    """A copy of `graph` whose types follow from its inputs and constants as they are now."""
    _check_ports(graph)
    inference = _Inference(graph, limits)
    copy = inference.graph(graph, [], [*map(_input_type, graph.inputs)])
    for value, stated in inference.stated.items():
        value.proven, value.type = value.type, stated
    return copy


class _Inference:
    """One run of `with_fresh_types`. Until it ends, the copies have only the types that are proven."""

    def __init__(self, main: Graph, limits: Limits) -> None:
        names = (name for value in main.inputs for name in _symbols(value.type))
        self._builder = Builder(limits=limits, path="r", taken_symbols=frozenset(names))
        self._main = main
        self._changed: set[Value] = set()
        """The copies whose type has changed, and all that follow from those."""
        self.stated: dict[Value, Type | None] = {}
        """The types that rest on the source's declarations, for the copies that no change has reached."""

    def graph(self, graph: Graph, outer: Sequence[Value], inputs: Sequence[Type | None]) -> Graph:
        """A copy of the main graph or a subgraph, which captures `outer` and gets inputs of these types."""
        copies = {OMITTED: OMITTED}
        for value, seen in zip(graph.captures, outer, strict=True):
            copies[value] = stand_in(seen, value.name)
            if seen in self._changed:
                self._changed.add(copies[value])
        for value, kind in zip(graph.inputs, [*inputs, *[None] * len(graph.inputs)], strict=False):
            is_edited = graph is self._main and not any(graph.had_input(value, k) for k in (kind, value.type))
            copies[value] = self._copy(value, Inferred(self._builder.settle(kind)), follows_change=is_edited)
        for value in graph.constants:
            if value not in copies and value.data is not None:
                constant = copies[value] = Value.constant(value.name, value.data)
                if constant.type != value.type:
                    self._changed.add(constant)
        nodes, faults = [], list[str]()
        for node in graph.nodes:
            nodes.append(self._node(node, copies, None if graph is self._main else faults.append))
        _check_defined(graph.outputs, copies, "the graph has the output")
        ports = (
            [copies[value] for value in values] for values in (graph.inputs, graph.outputs, graph.captures)
        )
        copy = Graph(graph.name, next(ports), nodes, *ports)
        copy.describe_as(graph)
        copy.fault = next(iter(faults), "")
        return copy

    def _node(self, node: Node, copies: dict[Value, Value], on_fault: Callable[[str], None] | None) -> Node:
        """A node that cannot run is an error, unless it is in a subgraph, which may never be entered."""
        label = f"the {node.op.op_type} node {node.name!r}" if node.name else f"a {node.op.op_type} node"
        _check_defined([*node.inputs, *node.captures], copies, f"{label} reads")
        if twice := next((value for value in node.outputs if value in copies and value is not OMITTED), None):
            raise _invalid(f"{label} defines {twice.name!r} a second time")
        op, inputs = node.op, [copies[value] for value in node.inputs]
        assert isinstance(op, ops.Op)
        try:
            op = self._with_new_subgraphs(node, op, inputs, copies) if op.subgraphs() else op
            found = self._builder.infer(op, inputs, len(node.outputs), remember=not op.subgraphs())
        except ops.InvalidNode as error:
            if on_fault is None or isinstance(error, WrongArity):
                raise IngestError(Code.INVALID_NODE, printable(f"{label}: {error}")) from None
            on_fault(f"{label}: {error}")
            found = [Inferred(None)] * len(node.outputs)
        read = [
            *inputs,
            *map(copies.__getitem__, node.captures),
            *(v for g in op.subgraphs() for v in g.outputs),
        ]
        follows_change, named = not self._changed.isdisjoint(read), dict[Dim, Dim]()
        for value, new in zip(node.outputs, found, strict=True):
            if value is not OMITTED:
                settled = Inferred(self._builder.settle(new.type, named), new.elements)
                copies[value] = self._copy(value, settled, follows_change=follows_change)
        copy = copied_node(node, copies)
        spelling, copy.op = copy.spelling, op
        # The source's spelling equals the node only for the types that it had, as with an old Softmax.
        copy.spelling = spelling if self._changed.isdisjoint(copy.outputs) else None
        return copy

    def _copy(self, value: Value, found: Inferred, *, follows_change: bool) -> Value:
        copy, before = Value(value.name, found.type), value.proven or value.type
        copy.elements, copy.default = found.elements, value.default
        if follows_change or _has_changed(before, found.type):
            self._changed.add(copy)
            return copy
        # What inference cannot find, as after an opaque operator, holds as long as no change reaches it.
        if found.type is None or (isinstance(found.type, TensorType) and not found.type.dtype):
            copy.type = before
        copy.declared = value.declared
        if value.proven is not None and (value.producer or found.type == value.proven):
            self.stated[copy] = value.type
        return copy

    def _with_new_subgraphs(
        self, node: Node, op: ops.Op, inputs: list[Value], copies: dict[Value, Value]
    ) -> ops.Op:
        """The operator with copies of its subgraphs. A control operator finds the types of their inputs."""
        builders = {
            body: partial(self.graph, body, [copies[value] for value in outer])
            for body, outer in node.bindings()
        }
        if not isinstance(op, Control):
            return with_subgraphs(op, {body: build([]) for body, build in builders.items()})
        bodies = {each.name: each.value for each in op.attributes() if each.kind == "graph"}
        attributes = values_by_name(op.attributes())
        attributes |= {name: FinishedBody(body, builders[body]) for name, body in bodies.items()}
        op.upgrade(
            draft := ops.Draft(NEWEST_OPSETS[""], attributes, [*inputs], named_outputs(node), self._builder)
        )
        return op.replace(**{name: draft.attributes[name] for name in bodies})


def _has_changed(before: Type | None, now: Type | None) -> bool:
    """Whether inference now finds another type. Sizes that depend on data only have new names."""
    if before is None or now is None:
        return False
    if contradicts(before, now):
        return True
    pairs = zip(before.dims(), now.dims(), strict=False)
    return any(dims.is_resolved(old) and old != new for old, new in pairs)


def _input_type(value: Value) -> Type | None:
    """The proven type of a graph's input, unless its type has been replaced since that was noted."""
    kind, proven = value.type, value.proven
    if kind is None or proven is None or unranked(kind) != unranked(proven):
        return kind
    sizes, names = [*kind.dims()], [*proven.dims()]
    pairs = zip(sizes, names, strict=False)
    is_current = all(
        size == name or (isinstance(size, Expr) and size.kind != "symbol") for size, name in pairs
    )
    return proven if is_current and len(sizes) == len(names) else kind


def _symbols(kind: Type | None) -> set[str]:
    return {name for dim in (kind.dims() if kind else ()) if isinstance(dim, Expr) for _, name in dim.leaves}


def _check_ports(graph: Graph) -> None:
    """An export would rename one of two ports with one name, and no runtime takes a default that misfits."""
    for name, count in Counter(value.name for value in {*graph.inputs, *graph.outputs}).items():
        if count > 1:
            raise _invalid(f"two inputs or outputs have the name {name!r}")
    for value in graph.inputs:
        if value.default and contradicts(value.type, TensorType(value.default.dtype, value.default.shape)):
            raise _invalid(
                f"the input {value.name!r} is {value.type}, which its default {value.default} is not"
            )


def _check_defined(values: Sequence[Value], copies: dict[Value, Value], reader: str) -> None:
    for value in values:
        if value not in copies:
            raise _invalid(
                f"{reader} {value.name!r}, which is no input, constant or output of an earlier node"
            )


def _invalid(problem: str) -> IngestError:
    return IngestError(Code.INVALID_GRAPH, printable(problem))
