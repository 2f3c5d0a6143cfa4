"""The IR as a ModelProto."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from ingest.export import schemas
from ingest.export.barriers import add_barriers
from ingest.export.opsets import in_dialect
from ingest.export.rope import Rope
from ingest.export.rounding import keep_rounding
from ingest.export.types import TypeWriter
from ingest.ir import OMITTED, Attribute, DType, Graph, Node, SparseData, TensorData, Value
from ingest.ir.data import INLINE_BYTES, decode_strings, to_bytes
from ingest.ir.graph import Notes
from ingest.ir.names import Names
from ingest.options import Dialect
from ingest.wire.proto import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)
from ingest.wire.values import ATTRIBUTE_FIELDS

Locator: TypeAlias = Callable[[TensorData], tuple[str, int] | None]
"""Gives the data file and offset of a large tensor, or None to embed it."""

_ATTRIBUTE_TYPES = {kind: (number, field) for number, (kind, field) in ATTRIBUTE_FIELDS.items()}
_IR_OF_PLAIN_INITIALIZERS = 4  # before it, each must be an input too
_LONGEST_PARAMETER = 8192  # onnxruntime cannot read sizes or axes from a data file


def model_rope(graph: Graph, locate: Locator, dialect: Dialect, *, inferred_types: bool = True) -> Rope:
    """The model as ONNX. Without `inferred_types`, it declares no more of a value than the source did."""
    lowered, opsets = in_dialect(graph, dialect)
    add_barriers(lowered, graph, opsets[""], dialect.operators)
    types = TypeWriter(lowered, respelled=keep_rounding(lowered, graph))
    writer, info = _Writer(types, locate, inferred_types), graph.info
    body = writer.graph(lowered)
    floor = writer.ir_version if opsets[""] <= schemas.newest("") else info.ir_version
    model = ModelProto(ir_version=schemas.lowest_ir_version(opsets, writer.types.dtypes, floor))
    described = {
        "producer_name": info.producer_name,
        "producer_version": info.producer_version,
        "domain": info.domain,
        "model_version": info.model_version,
    }
    for field, value in described.items():
        if value:
            setattr(model, field, value)
    for domain, version in opsets.items():
        model.opset_import.add(domain=domain, version=version)
    rope = Rope(_with_notes(model, Notes(info.doc, info.metadata)))
    rope.add_field(ModelProto.GRAPH_FIELD_NUMBER, body)
    return rope


def _with_notes(proto: ModelProto | GraphProto | NodeProto | ValueInfoProto, notes: Notes | None) -> bytes:
    if notes is not None:
        if notes.doc:
            proto.doc_string = notes.doc
        for key, text in notes.metadata:
            proto.metadata_props.add(key=key, value=text)
    return proto.SerializeToString()


class _Writer:
    """Writes a graph whose nodes are lowered already."""

    def __init__(self, types: TypeWriter, locate: Locator, inferred_types: bool) -> None:
        self._inferred_types = inferred_types
        self.types = types
        self.ir_version = 3
        self._locate = locate
        self._names: dict[Value, str] = {OMITTED: ""}
        self._value_names = Names([""])
        self._node_names = Names()

    def graph(self, graph: Graph) -> Rope:
        for value in (*graph.inputs, *graph.outputs, *graph.values()):  # outer and public names come first
            self._name(value)
        rope = Rope(_with_notes(GraphProto(name=graph.name or "graph"), Notes(graph.doc, graph.metadata)))
        for node in graph.nodes:
            self._node(rope, node)
        for value in (*graph.inputs, *graph.constants):
            if (data := value.data or value.default) is not None:
                rope.add_field(GraphProto.INITIALIZER_FIELD_NUMBER, self._tensor(data, self._name(value)))
                self.ir_version = _IR_OF_PLAIN_INITIALIZERS
        for number, values in (
            (GraphProto.INPUT_FIELD_NUMBER, graph.inputs),
            (GraphProto.OUTPUT_FIELD_NUMBER, graph.outputs),
        ):
            for value in values:
                rope.add_field(number, self._value_info(value, graph.port_notes.get(value.name)))
        return rope

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._value_names.claim(value.name)
        return self._names[value]

    def _value_info(self, value: Value, notes: Notes | None = None) -> bytes:
        return _with_notes(ValueInfoProto(name=self._name(value), type=self.types.declaration(value)), notes)

    def _node(self, rope: Rope, node: Node) -> None:
        domain, op_type = node.op.identity
        proto = NodeProto(
            input=[*map(self._name, node.inputs)],
            output=[*map(self._name, node.outputs)],
            op_type=op_type,
            domain=domain or None,
        )
        if node.name:
            proto.name = self._node_names.claim(node.name)
        for subgraph, outer in node.bindings():
            self._names.update(zip(subgraph.captures, map(self._name, outer), strict=True))
            if not schemas.is_standard(domain, op_type):  # BeamSearch finds its decoder's ports by name
                captured = {self._names[value] for value in outer}
                ports = (*subgraph.inputs, *subgraph.outputs)
                self._names.update((port, port.name) for port in ports if port.name not in captured)
                self._value_names.taken.update(port.name for port in ports)
        encoded = Rope(_with_notes(proto, node.notes))
        for attribute in node.op.attributes():
            encoded.add_field(NodeProto.ATTRIBUTE_FIELD_NUMBER, self._attribute(attribute))
        rope.add_field(GraphProto.NODE_FIELD_NUMBER, encoded)
        for value in node.outputs:
            kind = self.types.declaration(value) if self._inferred_types else self.types.as_declared(value)
            if kind is not None and not value.is_output:
                info = ValueInfoProto(name=self._name(value), type=kind)
                rope.add_field(GraphProto.VALUE_INFO_FIELD_NUMBER, info.SerializeToString())

    def _attribute(self, attribute: Attribute) -> Rope:
        number, field = _ATTRIBUTE_TYPES[attribute.kind]
        is_list, kind = attribute.kind.endswith("s"), attribute.kind.removesuffix("s")
        items = attribute.value if is_list else [attribute.value]
        settings: dict[str, Any] = {"name": attribute.name, "type": number}
        plain: dict[str, Callable[[Any], Any]] = {
            "int": int,
            "float": float,
            "string": to_bytes,
            "type": self.types.proto,
        }
        if kind in plain:
            values = [*map(plain[kind], items)]
            settings[field] = values if is_list else values[0]
            return Rope(AttributeProto(**settings).SerializeToString())
        nested: dict[str, Callable[[Any], Rope]] = {
            "tensor": self._tensor,
            "sparse_tensor": self._sparse,
            "graph": self.graph,
        }
        rope = Rope(AttributeProto(**settings).SerializeToString())
        for item in items:
            rope.add_field(AttributeProto.DESCRIPTOR.fields_by_name[field].number, nested[kind](item))
        return rope

    def _sparse(self, sparse: SparseData) -> Rope:
        rope = Rope(SparseTensorProto(dims=sparse.shape).SerializeToString())
        rope.add_field(SparseTensorProto.VALUES_FIELD_NUMBER, self._tensor(sparse.values))
        rope.add_field(SparseTensorProto.INDICES_FIELD_NUMBER, self._tensor(sparse.indices))
        return rope

    def _tensor(self, data: TensorData, name: str | None = None) -> Rope:
        self.types.dtypes.add(data.dtype)
        proto = TensorProto(name=name, dims=data.shape, data_type=data.dtype)
        if data.dtype is DType.STRING:
            proto.string_data.extend(decode_strings(data.tobytes()))
            return Rope(proto.SerializeToString())
        may_be_parameter = (
            data.dtype is DType.INT64 and len(data.shape) == 1 and data.size <= _LONGEST_PARAMETER
        )
        if data.nbytes > INLINE_BYTES and not may_be_parameter and (place := self._locate(data)):
            proto.data_location = TensorProto.EXTERNAL
            for key, value in zip(("location", "offset", "length"), (*place, data.nbytes), strict=True):
                proto.external_data.add(key=key, value=str(value))
            return Rope(proto.SerializeToString())
        rope = Rope(proto.SerializeToString())
        rope.add_field(
            TensorProto.RAW_DATA_FIELD_NUMBER, data if data.nbytes > INLINE_BYTES else data.tobytes()
        )
        return rope
