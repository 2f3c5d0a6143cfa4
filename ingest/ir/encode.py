"""From the IR to its JSON form."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, cast

import msgspec

from ingest.ir import records
from ingest.ir.data import INLINE_BYTES, SparseData, TensorData, to_bytes
from ingest.ir.expr import Expr
from ingest.ir.graph import OMITTED, Graph, Spelling, Value
from ingest.ir.operator import Attribute, Operator, compares_exactly
from ingest.ir.records import Document
from ingest.ir.sealed import SealedGraph
from ingest.ir.types import (
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    Type,
)
from ingest.ir.watching import WatchedData

__all__ = ["Document", "encode", "encode_dim", "encode_graph", "encode_type"]


def encode(graph: Graph) -> Document:
    """The JSON form of a whole model."""
    body = encode_graph(graph, is_main=True)
    passes = dict(sorted(graph.passes.items()))
    model = records.ModelRecord(records.FORMAT, graph.info, graph.warnings, passes, body.content)
    return Document(model, body.tensors)


def encode_graph(graph: Graph, *, is_main: bool = False) -> Document:
    if isinstance(graph, SealedGraph) and not graph.is_open:
        return graph.document
    encoder = _Encoder(is_main)
    record = encoder.graph(graph)
    return Document(record if encoder.tensors or encoder.has_watched else _written(record), encoder.tensors)


def encode_attribute(kind: str, value: Any) -> Any:
    """The value of an attribute as a graph's JSON has it."""
    return _Encoder(is_main=False).attribute(kind, value)


def _written(record: object) -> Any:
    """Records that wait for no digest, as text, which is smaller and passes between processes at once."""
    return msgspec.Raw(msgspec.json.encode(record))


def encode_dim(dim: Any) -> Any:
    if not isinstance(dim, Expr):
        return dim
    return dim.args[0] if dim.kind == "symbol" else [dim.kind, *map(encode_dim, dim.args)]


def encode_type(kind: Type) -> records.TypeRecord:
    element = getattr(kind, "element", None)
    inner = None if element is None else encode_type(element)
    match kind:
        case TensorType(dtype, shape):
            return records.TypeRecord(
                "tensor", str(dtype), None if shape is None else [*map(encode_dim, shape)]
            )
        case SparseTensorType(dense):
            return records.TypeRecord("sparse", element=encode_type(dense))
        case SequenceType():
            return records.TypeRecord("sequence", element=inner, length=encode_dim(kind.length))
        case OptionalType():
            return records.TypeRecord("optional", element=inner)
        case MapType():
            return records.TypeRecord("map", str(kind.key), element=inner)
        case OpaqueType(domain, name):
            return records.TypeRecord("opaque", name=(domain, name))
    raise TypeError(f"{kind!r} is no type of the IR")


def _float(number: float) -> float | str:
    return float(number) if math.isfinite(number) else f"0x{struct.pack('>d', number).hex()}"


def _string(text: str) -> str | dict[str, bytes]:
    try:
        text.encode()
    except UnicodeEncodeError:
        return {"base64": to_bytes(text)}
    return text


def _is_plain_list(kind: str, items: Any) -> bool:
    """Whether JSON takes a list as it is. A tree ensemble's have millions of items."""
    if kind == "strings":
        return all(_string(text) is text for text in set(items))
    if kind == "floats":
        return set(map(type, items)) == {float} and math.isfinite(sum(items))
    return kind == "ints" and set(map(type, items)) == {int}


class _Encoder:
    def __init__(self, is_main: bool) -> None:
        self.tensors: dict[str, TensorData] = {}
        self.has_watched = False
        self._is_main = is_main
        self._types: dict[Type, int] = {}
        self._operators: list[records.OperatorRecord] = []
        self._by_text: dict[bytes, int] = {}
        self._seen: dict[Operator | int, int] = {}
        self._spellings: list[records.SpellingRecord] = []
        self._spellings_seen: dict[bytes | int, int | None] = {}

    def graph(self, graph: Graph) -> records.GraphRecord:
        values = graph.values()
        numbers: dict[Value, Any] = dict(zip(values, count(), strict=False))
        numbers[OMITTED] = None
        captured, slot_of = set(graph.captures), numbers.__getitem__
        nodes = [
            records.NodeRecord(
                self._operator(node.op),
                [*map(slot_of, node.inputs)],
                [*map(slot_of, node.outputs)],
                [numbers[value] for value in node.captures] if node.captures else [],
                node.name,
                node.function,
                None if (spelling := node.spelling) is None else self._spelling(spelling, numbers),
                node.notes,
            )
            for node in graph.nodes
        ]
        encoded = [self._value(value, value in captured) for value in values]
        return records.GraphRecord(
            name=graph.name,
            doc=graph.doc,
            metadata=graph.metadata,
            port_notes=graph.port_notes,
            fault=graph.fault,
            types=[encode_type(kind) for kind in self._types],
            operators=self._operators,
            spellings=self._spellings,
            values=encoded,
            inputs=[numbers[value] for value in graph.inputs],
            captures=[numbers[value] for value in graph.captures],
            outputs=[numbers[value] for value in graph.outputs],
            nodes=_written(nodes),
        )

    def _value(self, value: Value, captured: bool) -> records.ValueRecord:
        types, kind = self._types, value.type
        record = records.ValueRecord(value.name, None if kind is None else types.setdefault(kind, len(types)))
        if value.declared is not None:
            record.declared = types.setdefault(value.declared, len(types))
        if value.proven is not None:
            record.proven = types.setdefault(value.proven, len(types))
        if value.default is not None:
            record.default = self._constant(value.default)
        if value.data is not None and not captured:
            record.data = self._constant(value.data)
        elif value.elements is not None and not value.dtype.is_float:
            record.elements = [encode_dim(element) for element in value.elements]
        return record

    def _constant(self, data: TensorData) -> records.TensorRecord:
        """A small watched weight is written last, unless it is in a subgraph: those are compared as text."""
        if type(data) is not WatchedData or not self._is_main or data.nbytes > INLINE_BYTES:
            record = self._tensor(data)
        else:
            self.has_watched = True
            record = records.TensorRecord(dtype=str(data.dtype), shape=data.shape, inline=cast(bytes, data))
        if data.origins is not None:
            record.origins = [
                (tensor if isinstance(tensor, str) else self._stored(tensor), size, quantized)
                for tensor, size, quantized in data.origins
            ]
        return record

    def _tensor(self, data: TensorData) -> records.TensorRecord:
        if data.nbytes <= INLINE_BYTES:
            return records.TensorRecord(dtype=str(data.dtype), shape=data.shape, inline=data.tobytes())
        return records.TensorRecord(stored=self._stored(data), dtype=str(data.dtype), shape=data.shape)

    def _stored(self, data: TensorData) -> str:
        """Stands for the digest until the document is bound."""
        return cast(str, self.tensors.setdefault(data.base.key, data.base))

    def _operator(self, op: Operator) -> int:
        if (number := self._seen.get(id(op))) is not None:
            return number
        key = op if compares_exactly(type(op)) else id(op)
        if (number := self._seen.get(key)) is None:
            domain, name = op.identity
            record = records.OperatorRecord(name, domain, op.is_opaque, self._attributes(op.attributes()))
            # By text and not by ==, which takes -0.0 for 0.0.
            number = self._by_text.setdefault(records.with_keys(record), len(self._operators))
            if number == len(self._operators):
                self._operators.append(record)
        self._seen[key] = self._seen[id(op)] = number
        return number

    def _spelling(self, spelling: Spelling, numbers: dict[Value, int]) -> int | None:
        seen = self._spellings_seen
        if id(spelling) not in seen:
            inputs = [self._earlier(entry, numbers) for entry in spelling.inputs or ()]
            if None in inputs:  # a pass has removed it
                return None
            record = records.SpellingRecord(
                spelling.opset,
                spelling.op_type,
                self._attributes(spelling.attributes),
                spelling.shared,
                None if spelling.inputs is None else [entry for entry in inputs if entry is not None],
            )
            seen[id(spelling)] = seen.setdefault(records.with_keys(record), len(self._spellings))
            if seen[id(spelling)] == len(self._spellings):
                self._spellings.append(record)
        return seen[id(spelling)]

    def _earlier(self, entry: int | Value, numbers: dict[Value, int]) -> int | records.EarlierRecord | None:
        if isinstance(entry, int):
            return entry
        if entry in numbers:
            return records.EarlierRecord(numbers[entry])
        data = entry.data
        return None if data is None else records.EarlierRecord(name=entry.name, data=self._tensor(data))

    def _attributes(self, attributes: Iterable[Attribute]) -> list[records.AttributeRecord]:
        return [records.AttributeRecord(a.name, a.kind, self.attribute(a.kind, a.value)) for a in attributes]

    def attribute(self, kind: str, value: Any) -> Any:
        if _is_plain_list(kind, value):
            return value
        if kind.endswith("s"):
            return [self.attribute(kind[:-1], item) for item in value]
        if isinstance(value, Graph):
            document = encode_graph(value)
            self.tensors.update(document.tensors)
            return document.content
        if isinstance(value, SparseData):
            return {
                "values": self._tensor(value.values),
                "indices": self._tensor(value.indices),
                "shape": value.shape,
            }
        simple: dict[str, Callable[[Any], Any]] = {
            "int": int,
            "float": _float,
            "string": _string,
            "type": encode_type,
            "tensor": self._tensor,
        }
        return simple[kind](value)
