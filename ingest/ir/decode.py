"""From the JSON form to the IR."""

from __future__ import annotations

import base64
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from ingest.cancellation import with_checkpoints
from ingest.errors import Code, IngestError
from ingest.ir import records
from ingest.ir.data import MemoryData, Origin, SparseData, TensorData, to_text
from ingest.ir.dims import symbol
from ingest.ir.dtypes import DType
from ingest.ir.expr import intern
from ingest.ir.graph import OMITTED, Graph, Node, Spelling, Value
from ingest.ir.operator import Attribute, Operator
from ingest.ir.types import (
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    Type,
)

OperatorMaker: TypeAlias = Callable[[str, str, list[Attribute], bool], Operator]
"""Makes an operator from its domain, name and attributes, and whether it was opaque."""
TensorFinder: TypeAlias = Callable[[str, DType, tuple[int, ...]], TensorData]
"""Gives a lazy handle on the stored tensor with this digest, seen with this dtype and shape."""


class _Header(msgspec.Struct):
    format: int


def decode(text: bytes, make_operator: OperatorMaker, find_tensor: TensorFinder) -> Graph:
    """The model that `encode` wrote."""
    try:
        if (version := msgspec.json.decode(text, type=_Header).format) > records.FORMAT:
            message = f"the IR has format {version}, and this release reads up to {records.FORMAT}: upgrade"
            raise IngestError(Code.NEWER_FORMAT, message)
        model = msgspec.json.decode(text, type=records.ModelRecord)
        graph = decode_graph(model.graph, make_operator, find_tensor)
    except (ValueError, LookupError) as error:
        raise IngestError(Code.DAMAGED, f"the IR's JSON is damaged: {error}") from error
    graph.info, graph.warnings, graph.passes = model.info, model.warnings, model.passes
    graph.note_nodes()
    return graph


def decode_graph(text: bytes | msgspec.Raw, make_operator: OperatorMaker, find_tensor: TensorFinder) -> Graph:
    return _Decoder(make_operator, find_tensor).graph(msgspec.json.decode(text, type=records.GraphRecord))


def decode_dim(encoded: Any) -> Any:
    if isinstance(encoded, list):
        kind, *args = encoded
        return intern(kind, tuple(args if kind == "unknown" else map(decode_dim, args)))
    return symbol(encoded) if isinstance(encoded, str) else encoded


def decode_type(record: records.TypeRecord) -> Type:
    element = None if record.element is None else decode_type(record.element)
    dtype = DType[(record.dtype or "undefined").upper()]
    match record.kind:
        case "tensor":
            return TensorType(dtype, None if record.shape is None else tuple(map(decode_dim, record.shape)))
        case "sparse" if isinstance(element, TensorType):
            return SparseTensorType(element)
        case "sequence":
            return SequenceType(element, decode_dim(record.length))
        case "optional":
            return OptionalType(element)
        case "map":
            return MapType(element, dtype)
        case "opaque" if record.name:
            return OpaqueType(*record.name)
    raise ValueError(f"unknown kind of type {record.kind!r}")


def _pass_constants_down(node: Node) -> None:
    """Captured constants are recorded once, in the graph that owns them."""
    for graph, outer in node.bindings():
        users: dict[Node, int] = {}
        for inner, value in zip(graph.captures, outer, strict=True):
            if value.data is not None:
                inner.data, inner.elements = value.data, value.elements
                users |= inner.users
        for user in users:
            if user.captures:
                _pass_constants_down(user)


class _Decoder:
    """Makes graphs of their records."""

    def __init__(self, make_operator: OperatorMaker, find_tensor: TensorFinder) -> None:
        self._make_operator = make_operator
        self._find_tensor = find_tensor

    def graph(self, record: records.GraphRecord) -> Graph:
        types = [decode_type(kind) for kind in record.types]
        values = [self._value(value, types) for value in record.values]
        shared = {n: self._operator(op) for n, op in enumerate(record.operators) if not _has_graphs(op)}
        constants: dict[bytes, Value] = {}
        spellings = [self._spelling(spelling, values, constants) for spelling in record.spellings]
        nodes = []
        for entry in with_checkpoints(record.nodes):
            node = Node(
                shared.get(entry.op) or self._operator(record.operators[entry.op]),
                [OMITTED if number is None else values[number] for number in entry.inputs],
                [OMITTED if number is None else values[number] for number in entry.outputs],
                [values[number] for number in entry.captures],
                entry.name,
                entry.function,
            )
            node.notes = entry.notes
            if entry.spelling is not None:
                node.spelling = spellings[entry.spelling]
            if node.captures:
                _pass_constants_down(node)
            nodes.append(node)
        inputs, outputs, captures = (
            [values[number] for number in numbers]
            for numbers in (record.inputs, record.outputs, record.captures)
        )
        graph = Graph(record.name, inputs, nodes, outputs, captures)
        graph.doc, graph.fault = record.doc, record.fault
        graph.metadata, graph.port_notes = record.metadata, record.port_notes
        return graph

    def _value(self, record: records.ValueRecord, types: list[Type]) -> Value:
        if record.data is not None:
            value = Value.constant(record.name, self._tensor(record.data))
        else:
            value = Value(record.name, None if record.type is None else types[record.type])
        if record.declared is not None:
            value.declared = types[record.declared]
        if record.proven is not None:
            value.proven = types[record.proven]
        if record.default is not None:
            value.default = self._tensor(record.default)
        if record.elements is not None:
            value.elements = tuple(map(decode_dim, record.elements))
        return value

    def _tensor(self, record: records.TensorRecord) -> TensorData:
        dtype = DType[record.dtype.upper()]
        if record.stored is not None:
            data = self._find_tensor(record.stored, dtype, record.shape)
        else:
            data = MemoryData(dtype, record.shape, record.inline or b"")
        if record.origins is not None:
            data.origins = tuple(map(Origin._make, record.origins))
        return data

    def _operator(self, record: records.OperatorRecord) -> Operator:
        attributes = self._attributes(record.attributes)
        return self._make_operator(record.domain, record.type, attributes, record.opaque)

    def _spelling(
        self, record: records.SpellingRecord, values: list[Value], constants: dict[bytes, Value]
    ) -> Spelling:
        """`constants` holds those that only spellings read, so that an export writes each of them once."""

        def earlier(entry: int | records.EarlierRecord) -> int | Value:
            if isinstance(entry, int):
                return entry
            if entry.data is not None:
                constant = Value.constant(entry.name, self._tensor(entry.data))
                return constants.setdefault(msgspec.json.encode(entry), constant)
            return OMITTED if entry.value is None else values[entry.value]

        inputs = None if record.inputs is None else tuple(map(earlier, record.inputs))
        attributes = tuple(self._attributes(record.attributes))
        return Spelling(record.opset, record.type, attributes, record.shared, inputs)

    def _attributes(self, given: list[records.AttributeRecord]) -> list[Attribute]:
        return [
            Attribute(
                a.name,
                a.kind,
                self._attribute(a.kind, msgspec.json.decode(a.value, type=_SHAPES.get(a.kind, Any))),
            )
            for a in given
        ]

    def _attribute(self, kind: str, value: Any) -> Any:
        if kind in _PLAIN_ITEMS and set(map(type, value)) == {_PLAIN_ITEMS[kind]}:
            return tuple(value)  # a tree ensemble has millions of items
        if kind.endswith("s"):
            return tuple(self._attribute(kind[:-1], item) for item in value)
        match value:
            case records.GraphRecord():
                return self.graph(value)
            case records.TensorRecord():
                return self._tensor(value)
            case records.TypeRecord():
                return decode_type(value)
            case _SparseRecord():
                return SparseData(self._tensor(value.values), self._tensor(value.indices), value.shape)
            case str() if kind == "float":
                return struct.unpack(">d", bytes.fromhex(value[2:]))[0]
            case dict():
                return to_text(base64.b64decode(value["base64"]))
        return value


class _SparseRecord(msgspec.Struct):
    values: records.TensorRecord
    indices: records.TensorRecord
    shape: tuple[int, ...]


def _has_graphs(record: records.OperatorRecord) -> bool:
    return any(attribute.kind.startswith("graph") for attribute in record.attributes)


_PLAIN_ITEMS = {"ints": int, "floats": float, "strings": str}
_SHAPES: dict[str, Any] = {
    "graph": records.GraphRecord,
    "graphs": list[records.GraphRecord],
    "tensor": records.TensorRecord,
    "tensors": list[records.TensorRecord],
    "type": records.TypeRecord,
    "types": list[records.TypeRecord],
    "sparse_tensor": _SparseRecord,
    "sparse_tensors": list[_SparseRecord],
}
