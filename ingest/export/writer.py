"""The IR as a ModelProto."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ingest.export.lowering import Lowering, unwritten
from ingest.export.rope import Rope
from ingest.export.types import TypeWriter
from ingest.export.versions import LOWEST_OPSET, NodeForm, lowest_ir_version, lowest_opsets
from ingest.ir import OMITTED, Attribute, DType, Expr, Graph, Node, SparseData, TensorData, Value
from ingest.ir.data import INLINE_BYTES, decode_strings, to_bytes
from ingest.ir.names import Names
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
_LONGEST_PARAMETER = 8192  # onnxruntime cannot read sizes or axes from a data file


def model_rope(graph: Graph, locate: Locator) -> Rope:
    opsets = {**graph.info.opsets, "": max(LOWEST_OPSET, graph.info.opsets.get("", 0))}
    while True:  # how a node is lowered depends on the opset, and the opset on the lowered nodes
        writer = _Writer(graph, opsets, locate)
        body = writer.graph(graph)
        needed = lowest_opsets(writer.forms, opsets)
        if all(version == opsets.get(domain, 1) for domain, version in needed.items()):
            break
        opsets |= needed
    info = graph.info
    model = ModelProto(ir_version=lowest_ir_version(needed, writer.types.dtypes))
    described = {
        "producer_name": info.producer_name,
        "producer_version": info.producer_version,
        "domain": info.domain,
        "model_version": info.model_version,
        "doc_string": info.doc,
    }
    for field, value in described.items():
        if value:
            setattr(model, field, value)
    for domain, version in needed.items():
        model.opset_import.add(domain=domain, version=version)
    for key, text in info.metadata:
        model.metadata_props.add(key=key, value=text)
    rope = Rope(model.SerializeToString())
    rope.add_field(ModelProto.GRAPH_FIELD_NUMBER, body)
    return rope


class _Writer:
    def __init__(self, main: Graph, opsets: Mapping[str, int], locate: Locator) -> None:
        sizes = (dim for value in main.inputs if value.type for dim in value.type.dims())
        symbols = frozenset(name for dim in sizes if isinstance(dim, Expr) for _, name in dim.leaves)
        self.types = TypeWriter(main)
        self.forms: set[NodeForm] = set()
        self._locate = locate
        self._lowering = Lowering(opsets, symbols)
        self._names: dict[Value, str] = {OMITTED: ""}
        self._value_names = Names([""])
        self._node_names = Names()

    def graph(self, graph: Graph) -> Rope:
        for value in (*graph.inputs, *graph.outputs, *graph.values()):  # outer and public names come first
            self._name(value)
        rope = Rope(GraphProto(name=graph.name or "graph", doc_string=graph.doc or None).SerializeToString())
        needless = unwritten(graph)
        for node in graph.nodes:
            if not needless or not needless.issuperset(node.outputs):
                self._node(rope, node, bool(graph.fault))
        for value in (*graph.inputs, *(value for value in graph.constants if value not in needless)):
            self._initializer(rope, value)
        for number, values in (
            (GraphProto.INPUT_FIELD_NUMBER, graph.inputs),
            (GraphProto.OUTPUT_FIELD_NUMBER, graph.outputs),
        ):
            for value in values:
                rope.add_field(number, self._value_info(value))
        return rope

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._value_names.claim(value.name)
        return self._names[value]

    def _value_info(self, value: Value) -> bytes:
        return ValueInfoProto(name=self._name(value), type=self.types.declaration(value)).SerializeToString()

    def _initializer(self, rope: Rope, value: Value) -> None:
        if (data := value.data or value.default) is not None:
            rope.add_field(GraphProto.INITIALIZER_FIELD_NUMBER, self._tensor(data, self._name(value)))

    def _node(self, rope: Rope, node: Node, in_faulty_branch: bool = False) -> None:
        if (lowered := self._lowering.lower(node, in_faulty_branch)) is None:
            self._plain_node(rope, node, node.op.attributes(), node.inputs)
            return
        self._names.update((new, self._name(old)) for new, old in lowered.aliases.items())
        for value in lowered.constants:
            self._initializer(rope, value)
        for step in lowered.steps:
            self._node(rope, step)
        if lowered.remains is not None:
            self._plain_node(rope, node, *lowered.remains)

    def _plain_node(
        self, rope: Rope, node: Node, attributes: list[Attribute], inputs: Sequence[Value]
    ) -> None:
        domain, op_type = node.op.identity[0], node.op.op_type
        proto = NodeProto(
            input=[*map(self._name, inputs)],
            output=[*map(self._name, node.outputs)],
            op_type=op_type,
            domain=domain or None,
        )
        if node.name:
            proto.name = self._node_names.claim(node.name)
        for subgraph, outer in node.bindings():
            self._names.update(zip(subgraph.captures, map(self._name, outer), strict=True))
        encoded = Rope(proto.SerializeToString())
        for attribute in attributes:
            encoded.add_field(NodeProto.ATTRIBUTE_FIELD_NUMBER, self._attribute(attribute))
        rope.add_field(GraphProto.NODE_FIELD_NUMBER, encoded)
        for value in node.outputs:
            if not value.is_output and self.types.proto(value.type) is not None:
                rope.add_field(GraphProto.VALUE_INFO_FIELD_NUMBER, self._value_info(value))
        dtypes = [tuple(value.dtype for value in values) for values in (inputs, node.outputs)]
        self.forms.add(NodeForm(domain, op_type, frozenset(a.name for a in attributes), *dtypes))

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
