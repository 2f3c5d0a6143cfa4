"""Types as ONNX declares them."""

from ingest.ir import (
    DType,
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    Type,
    dims,
)
from ingest.ir.expr import render
from ingest.wire.proto import TypeProto


class TypeWriter:
    def __init__(self, bracket_names: bool) -> None:
        self._bracket_names = bracket_names
        self._written: dict[Type | None, TypeProto | None] = {}
        self.dtypes: set[DType] = set()
        """The element types seen so far."""

    def proto(self, kind: Type | None) -> TypeProto | None:
        """None if too little is known: ONNX has no way to say a shape without a dtype."""
        if kind not in self._written:
            self._written[kind] = self._proto(kind, varies=False)
        return self._written[kind]

    def _proto(self, kind: Type | None, varies: bool) -> TypeProto | None:
        proto = TypeProto()
        match kind:
            case TensorType(dtype) if dtype:
                self._fill(proto.tensor_type, kind, varies)
            case SparseTensorType(dense):
                self._fill(proto.sparse_tensor_type, dense, varies)
            case SequenceType(element) if inner := self._proto(element, varies=True):
                proto.sequence_type.elem_type.CopyFrom(inner)
            case OptionalType(element) if inner := self._proto(element, varies):
                proto.optional_type.elem_type.CopyFrom(inner)
            case MapType(element, key) if inner := self._proto(element, varies=True):
                proto.map_type.key_type = key
                proto.map_type.value_type.CopyFrom(inner)
            case OpaqueType(domain, name):
                proto.opaque_type.domain, proto.opaque_type.name = domain, name
            case _:
                return None
        return proto

    def _fill(self, proto: TypeProto.Tensor | TypeProto.SparseTensor, kind: TensorType, varies: bool) -> None:
        self.dtypes.add(kind.dtype)
        proto.elem_type = kind.dtype
        if kind.shape is not None:
            proto.shape.SetInParent()
        for dim in kind.shape or ():
            entry = proto.shape.dim.add()
            if isinstance(dim, int):
                entry.dim_value = dim
            elif dim is not dims.symbol("?") and (dims.is_resolved(dim) or not varies):
                entry.dim_param = render(dim, bracket_names=self._bracket_names)
