"""Turns the skeleton's tensors, types and attributes into their IR forms."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, TypeAlias

from ingest.errors import Code, IngestError
from ingest.ir import (
    Attribute,
    Dim,
    DType,
    MapType,
    MemoryData,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseData,
    SparseTensorType,
    TensorData,
    TensorType,
    Type,
    dims,
)
from ingest.ir.data import to_text
from ingest.options import Limits
from ingest.wire.proto import AttributeProto, SparseTensorProto, TensorProto, TypeProto, text
from ingest.wire.sparse import densify
from ingest.wire.tensors import Forms, checked_shape, invalid, small_tensor

DimReader: TypeAlias = Callable[[int | str], Dim]
"""Makes a dim from what the file says of it: a number, a name, or an empty string."""

ATTRIBUTE_FIELDS: dict[int, tuple[str, str]] = {
    AttributeProto.FLOAT: ("float", "f"),
    AttributeProto.INT: ("int", "i"),
    AttributeProto.STRING: ("string", "s"),
    AttributeProto.TENSOR: ("tensor", "t"),
    AttributeProto.GRAPH: ("graph", "g"),
    AttributeProto.SPARSE_TENSOR: ("sparse_tensor", "sparse_tensor"),
    AttributeProto.TYPE_PROTO: ("type", "tp"),
    AttributeProto.FLOATS: ("floats", "floats"),
    AttributeProto.INTS: ("ints", "ints"),
    AttributeProto.STRINGS: ("strings", "strings"),
    AttributeProto.TENSORS: ("tensors", "tensors"),
    AttributeProto.GRAPHS: ("graphs", "graphs"),
    AttributeProto.SPARSE_TENSORS: ("sparse_tensors", "sparse_tensors"),
    AttributeProto.TYPE_PROTOS: ("types", "type_protos"),
}
"""For each of AttributeProto's types, the IR's kind and the field that holds the value."""


def as_written(given: int | str) -> Dim:
    """A dim of a hint. Its name binds nothing, and is `?` if the file gives no size."""
    if isinstance(given, str):
        return dims.symbol(given or "?")
    return given if given >= 0 else dims.UNNAMED


class ValueReader:
    """Reads the parts of one model. It can be sent to another process."""

    def __init__(self, payloads: Sequence[TensorData], limits: Limits) -> None:
        self._payloads = payloads
        self._limits = limits
        self._forms: Forms = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Each of many subgraphs takes it along, so the payloads are pickled and unpickled only once."""
        return _unpickled_reader, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self._payloads, self._limits), pickle.HIGHEST_PROTOCOL)

    def tensor(self, proto: TensorProto) -> TensorData:
        if proto.HasField("raw_data") or not proto.external_data or proto.external_data[0].key != "location":
            return small_tensor(proto, self._limits, self._forms)
        return self._payloads[int(proto.external_data[0].value)]

    def sparse(self, proto: SparseTensorProto) -> SparseData:
        values = self.tensor(proto.values)
        if proto.HasField("indices"):
            indices = self.tensor(proto.indices)
        elif values.size:
            raise invalid(proto.values.name, "is sparse, but has no indices")
        else:
            indices = MemoryData(DType.INT64, (0,), b"")
        return SparseData(values, indices, checked_shape(proto.values.name, proto.dims, self._limits))

    def dense(self, name: str, sparse: SparseData) -> TensorData:
        return densify(name, sparse, self._limits)

    def type(self, proto: TypeProto, read_dim: DimReader = as_written) -> Type | None:
        match proto.WhichOneof("value"):
            case "tensor_type":
                return self._tensor_type(proto.tensor_type, read_dim)
            case "sparse_tensor_type":
                return SparseTensorType(self._tensor_type(proto.sparse_tensor_type, read_dim))
            case "sequence_type":
                return SequenceType(self.type(proto.sequence_type.elem_type, read_dim))
            case "optional_type":
                return OptionalType(self.type(proto.optional_type.elem_type, read_dim))
            case "map_type":
                return MapType(
                    self.type(proto.map_type.value_type, read_dim), _dtype(proto.map_type.key_type)
                )
            case "opaque_type":
                return OpaqueType(text(proto.opaque_type.domain), text(proto.opaque_type.name))
        return None

    def _tensor_type(
        self, proto: TypeProto.Tensor | TypeProto.SparseTensor, read_dim: DimReader
    ) -> TensorType:
        if not proto.HasField("shape"):
            return TensorType(_dtype(proto.elem_type))
        self._limits.check("rank", len(proto.shape.dim), "a declared rank")
        given = (
            dim.dim_value if dim.HasField("dim_value") else text(dim.dim_param) for dim in proto.shape.dim
        )
        return TensorType(_dtype(proto.elem_type), tuple(map(read_dim, given)))

    def attribute(self, proto: AttributeProto) -> Attribute:
        """An attribute. Subgraphs stay GraphProtos, since they wait for the types of their captures."""
        kind, field = ATTRIBUTE_FIELDS.get(proto.type) or _untyped_kind(proto)
        value = getattr(proto, field)
        if kind == "ints":  # a tree ensemble repeats a few numbers and strings millions of times
            value = _interned(value[:])
        elif kind == "strings":
            value = tuple(map(cache(to_text), value))
        elif kind in ("floats", "graphs"):
            value = tuple(value[:])
        elif kind.endswith("s"):
            value = tuple(self._item(kind[:-1], item) for item in value)
        elif kind not in ("int", "float", "graph"):
            value = self._item(kind, value)
        return Attribute(text(proto.name), kind, value)

    def _item(self, kind: str, value: Any) -> Any:
        if kind == "type":
            return self.type(value) or TensorType(DType.UNDEFINED)
        if kind == "string":
            return to_text(value)
        return self.tensor(value) if kind == "tensor" else self.sparse(value)


def _interned(numbers: list[int]) -> tuple[int, ...]:
    """The same numbers, with one object for each value."""
    first: dict[int, int] = {}
    return tuple(map(first.setdefault, numbers, numbers))


@lru_cache(maxsize=1)
def _unpickled_reader(pickled: bytes) -> ValueReader:
    return ValueReader(*pickle.loads(pickled))


def _untyped_kind(proto: AttributeProto) -> tuple[str, str]:
    """Before IR version 2, an attribute did not state its type."""
    present = {field.name for field, _ in proto.ListFields()}
    for kind, field in ATTRIBUTE_FIELDS.values():
        if field in present:
            return kind, field
    raise IngestError(Code.INVALID_NODE, f"the attribute {text(proto.name)!r} has no value")


def _dtype(number: int) -> DType:
    try:
        return DType(number)
    except ValueError:
        raise IngestError(Code.UNSUPPORTED, f"a value has the unknown element type {number}") from None
