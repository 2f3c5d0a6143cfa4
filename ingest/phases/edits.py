"""The start and the end of every edit of a graph: its inputs, its outputs, and what it says of itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ingest.ir import Dim, DType, Expr, Graph, TensorType, Type, Value, dims
from ingest.options import Limits
from ingest.phases.builder import Builder
from ingest.phases.copier import Copier, Scope, invalid_graph, names_in, unread_constant
from ingest.phases.declared_types import contradicts
from ingest.phases.initialization import typed_inputs
from ingest.phases.input_changes import check_input_changes
from ingest.phases.type_completion import state_types


class Edit:
    """Makes a new graph of a given one, which stays as it is. Making an `Edit` copies only the inputs."""

    def __init__(
        self,
        graph: Graph,
        copier: Copier,
        passes: frozenset[str] = frozenset(),
        limits: Limits | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        check_ports(graph)
        self._graph = graph
        self._copier = copier
        self.builder = Builder(passes, limits)
        self.builder.names.take_over(names_in(graph))
        self.scope = Scope(self.builder)
        inputs = graph.inputs
        if "freeze-inputs" in passes:
            inputs = [value for value in inputs if not self._freeze(value)]
        written = [(value.name, _as_written(value, graph)) for value in inputs]
        self.inputs, self.input_dims = typed_inputs(written, sizes or {}, self.builder)
        for value, (_, kind), copy in zip(inputs, written, self.inputs, strict=True):
            self.scope[value], copy.default = copy, value.default
            if kind and copy.type and not graph.has_new_input(value):
                pairs = zip(kind.dims(), copy.type.dims(), strict=True)
                copier.sizes.update((old, new) for old, new in pairs if isinstance(old, Expr))
        copier.mark_changed_inputs(graph, self.scope)

    def _freeze(self, value: Value) -> bool:
        """Make a constant of an input, if it has a default."""
        if value.default is not None:
            self.scope[value] = unread_constant(value.name, value.default)
            self.builder.counts["freeze-inputs"] += 1
        return value.default is not None

    def run(self) -> Graph:
        """The new graph, with the inputs and outputs of the old."""
        return self.completed(self.copied(self._graph.outputs))

    def copied(self, outputs: Sequence[Value]) -> Graph:
        """The new graph with the copies of these values as its outputs. It has only proven types."""
        self._copier.copy_nodes(self._graph, self.scope)
        results = self.builder.as_outputs([self.scope[v] for v in outputs], [v.name for v in outputs])
        copy = self.builder.graph(self._graph.name, self.inputs, results)
        self._copier.finish(copy, self.builder)
        return copy

    def completed(self, copy: Graph) -> Graph:
        """`copy` with the types that the source declared, and with all that the old graph says of itself."""
        graph = self._graph
        state_types(copy, self.input_dims, self.builder)
        copy.annotate_as(graph)
        copy.warnings = [*dict.fromkeys([*graph.warnings, *copy.warnings])]
        copy.passes = dict(Counter(graph.passes) + Counter(copy.passes))
        return copy


def checked(graph: Graph, limits: Limits | None = None) -> Graph:
    """A copy of `graph` with the same nodes, whose types follow from its inputs and constants as they are."""
    return Edit(graph, Copier(drops_dead=False), limits=limits).run()


def is_edited(graph: Graph) -> bool:
    """Whether a program has changed the graph so that types or attributes may be stale."""
    names_in(graph)  # refuses one that is malformed
    if any(map(graph.is_edited, graph.nodes)):
        return True
    return any(is_edited(inner) for node in graph.nodes for inner in node.op.subgraphs())


def _as_written(value: Value, graph: Graph) -> Type | None:
    """The type of an input as a file would have it: each dim is a size or a name."""

    def written(dim: object) -> Dim:
        if dim is None or (isinstance(dim, Expr) and not dims.is_resolved(dim)):
            return dims.UNNAMED
        if isinstance(dim, str | Expr):
            return dims.symbol(str(dim) or "?")
        if not hasattr(dim, "__index__") or (size := int(dim.__index__())) < 0:
            raise invalid_graph(f"a dim of the input {value.name!r} is {dim!r}: give a size or a name")
        return size

    has_own_names = isinstance(value.proven, TensorType) and not graph.has_new_input(value)
    kind = value.proven if has_own_names else value.type
    return kind and kind.map_dims(written)


def check_ports(graph: Graph) -> None:
    """An export would rename one of two ports with one name, and no runtime takes a default that misfits."""
    if not isinstance(graph, Graph):
        raise TypeError(f"a graph is needed, such as ingest.parse gives, not {type(graph).__name__}")
    if not all(isinstance(value, Value) for value in (*graph.inputs, *graph.outputs)):
        raise invalid_graph("the inputs and outputs of a graph must be values of ingest.ir")
    if graph.captures:
        raise invalid_graph(f"{graph.name!r} is a subgraph that captures values: edit the graph around it")
    inputs = set(graph.inputs)
    ports = [*graph.inputs, *(value for value in set(graph.outputs) if value not in inputs)]
    for name, count in Counter(value.name for value in ports).items():
        if not name:
            raise invalid_graph("an input or an output has no name")
        if count > 1:
            raise invalid_graph(f"two inputs or outputs have the name {name!r}")
    for value in graph.inputs:
        if not isinstance(value.type, Type | None):
            raise invalid_graph(f"the type of the input {value.name!r} must be one of ingest.ir's")
        if isinstance(value.type, TensorType) and not isinstance(value.type.dtype, DType):
            raise invalid_graph(f"the dtype of the input {value.name!r} must be a DType, as DType.FLOAT32 is")
        if value.default and contradicts(value.type, TensorType(value.default.dtype, value.default.shape)):
            raise invalid_graph(
                f"the input {value.name!r} is {value.type}, which its default {value.default} is not"
            )
    check_input_changes(graph)
