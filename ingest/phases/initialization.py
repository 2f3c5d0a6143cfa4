"""Initialization: the values that a graph starts with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count

from ingest.errors import Code, IngestError
from ingest.ir import (
    Dim,
    DType,
    MapType,
    MemoryData,
    OptionalType,
    SequenceType,
    TensorData,
    TensorType,
    Type,
    Value,
    dims,
)
from ingest.ir.expr import Expr
from ingest.phases.builder import Builder
from ingest.phases.context import Context
from ingest.phases.input_dims import InputDims
from ingest.phases.ordering import passed_names, subgraphs_of
from ingest.wire.proto import GraphProto, TensorProto, text

_FIRST_IR_WITH_DEFAULTS = 4


def read_constants(section: GraphProto, context: Context, builder: Builder) -> dict[str, TensorData]:
    reader = context.values
    named = [
        (text(tensor.name), _contents(tensor, section, context, builder)) for tensor in section.initializer
    ]
    for sparse in section.sparse_initializer:
        name = text(sparse.values.name)
        named.append((name, dense := reader.dense(name, reader.sparse(sparse))))
        builder.budget.hold(dense)
    constants: dict[str, TensorData] = {}
    for name, data in named:
        if name in constants:
            builder.warn(Code.SHADOWED_NAME, f"there are several initializers {name!r}: the last one counts")
        constants[name] = data
    constants.pop("", None)
    return constants


def _contents(tensor: TensorProto, section: GraphProto, context: Context, builder: Builder) -> TensorData:
    """An initializer's contents. An invalid one that nothing reads counts as empty, as runtimes skip it."""
    try:
        return context.values.tensor(tensor)
    except IngestError as error:
        defaults = section.input if context.ir_version >= _FIRST_IR_WITH_DEFAULTS else ()
        is_needed = any(entry.name == tensor.name for entry in defaults) or _reads(section, tensor.name)
        if error.code is not Code.INVALID_TENSOR or is_needed:
            raise
        builder.warn(Code.UNUSED_TENSOR, f"{error.message}. Nothing reads it, so it was left out")
        return MemoryData(DType.FLOAT32, (0,), b"")


def _reads(graph: GraphProto, name: str) -> bool:
    """Whether the graph or one within it has this name as a node's input or as its own output."""
    return any(entry.name == name for entry in graph.output) or any(
        name in node.input or any(_reads(inner, name) for inner in subgraphs_of(node)) for node in graph.node
    )


def model_inputs(
    section: GraphProto, constants: dict[str, TensorData], context: Context, builder: Builder
) -> tuple[list[Value], InputDims]:
    """The inputs of the main graph, whose types are the contract. Their defaults leave `constants`."""
    frozen = context.ir_version < _FIRST_IR_WITH_DEFAULTS or "freeze-inputs" in context.passes
    entries = [entry for entry in section.input if not (frozen and text(entry.name) in constants)]
    if context.ir_version >= _FIRST_IR_WITH_DEFAULTS and len(entries) < len(section.input):
        builder.counts["freeze-inputs"] += len(section.input) - len(entries)
    written = [(text(entry.name), context.values.type(entry.type, _as_given)) for entry in entries]
    inputs, named = typed_inputs(written, context.options.dims, builder)
    for value in inputs:
        value.default = constants.pop(value.name, None)
        if value.type is None and value.default is not None:
            value.type = TensorType(value.default.dtype)
    return inputs, named


def _as_given(given: int | str) -> Dim:
    """Unlike a hint's, a negative size is kept, to be warned of."""
    return dims.symbol(given or "?") if isinstance(given, str) else given


def typed_inputs(
    written: Sequence[tuple[str, Type | None]], sizes: Mapping[str, int], builder: Builder
) -> tuple[list[Value], InputDims]:
    """Inputs of these names and types, whose dims are sizes or names. `sizes` fixes some of the latter."""
    named = InputDims((kind for _, kind in written), sizes)
    builder.taken_symbols = named.written
    inputs = [Value(name, kind and _input_type(name, kind, named, builder)) for name, kind in written]
    if unused := sorted(sizes.keys() - named.names.taken):
        known = ", ".join(sorted(named.names.taken - {"?"})) or "none"
        builder.warn(
            Code.UNUSED_DIM, f"no input has a dim named {', '.join(unused)}; the inputs' dims are: {known}"
        )
    return inputs, named


def _input_type(name: str, written: Type, named: InputDims, builder: Builder) -> Type:
    axes = count()

    def read_dim(given: Dim) -> Dim:
        axis = next(axes)
        if isinstance(given, Expr):
            return named.read(name, axis, given.args[0])
        if given >= 0:
            return given
        builder.warn(Code.NEGATIVE_DIM, f"input {name!r} has a dim of {given}, taken as unknown")
        return named.read(name, axis, "")

    def per_member(dim: Dim) -> Dim:
        """Members may differ in size. Only a name from the source says that they do not."""
        if not isinstance(dim, Expr):
            return dim
        size = builder.named(dims.unknown(), {})
        if isinstance(size, Expr) and dim.args[0] in named.written:
            named.meanings[size] = named.meanings.get(dim, dim)
        return size

    kind = written.map_dims(read_dim)
    held = kind.element if isinstance(kind, OptionalType) else kind
    return kind.map_dims(per_member) if isinstance(held, SequenceType | MapType) else kind


def body_inputs(
    section: GraphProto,
    constants: dict[str, TensorData],
    types: Sequence[Type | None],
    context: Context,
    builder: Builder,
) -> list[Value]:
    """The inputs of a subgraph, with the types that its node passes."""
    names = [text(entry.name) for entry in section.input]
    if len(names) != len(types):
        names = passed_names(names, [text(tensor.name) for tensor in section.initializer])
    if len(names) != len(types):
        problem = f"its subgraph {text(section.name)!r} has {len(names)} inputs, but is given {len(types)}"
        raise IngestError(Code.INVALID_NODE, problem)
    for name in names:
        constants.pop(name, None)
    inputs = [Value(name, builder.settle(kind)) for name, kind in zip(names, types, strict=True)]
    entries = {text(entry.name): entry for entry in section.input}
    for value in inputs:
        if value.shape is None:
            value.declared = context.values.type(entries[value.name].type)
    return inputs


def initial_scope(
    captures: list[Value], constants: dict[str, TensorData], inputs: list[Value]
) -> dict[str, Value]:
    seen = {""}
    for value in inputs:
        if value.name in seen:
            raise IngestError(Code.INVALID_GRAPH, f"the input name {value.name!r} is empty or is used twice")
        seen.add(value.name)
    scope = {name: Value.constant(name, data) for name, data in constants.items()}
    return scope | {value.name: value for value in (*captures, *inputs)}
