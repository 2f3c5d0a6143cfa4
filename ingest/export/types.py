"""Types as ONNX declares them."""

from collections.abc import Container
from itertools import repeat

from ingest.ir import (
    Dim,
    DType,
    Expr,
    Graph,
    MapType,
    Node,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    Type,
    Value,
    dims,
)
from ingest.ir.expr import is_plain_name, render
from ingest.phases.input_dims import read_expression
from ingest.wire.proto import TypeProto

_MEASURING = ("Shape", "Size")
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


class TypeWriter:
    """Turns the types of one model's values into those that its export declares.

    The symbolic dims of the `respelled` values go in parentheses, so that they match no others.
    """

    def __init__(self, main: Graph, respelled: Container[Value] = ()) -> None:
        self._respelled = respelled
        self._spellings = _input_spellings(main)
        self._bracket_names = not all(map(is_plain_name, self._spellings.values()))
        self._measures_unproven = False
        self._interfaces: set[Value] = set()
        self._stacked: set[Value] = set()
        for node in main.walk():
            self._stacked.update(_stacked_results(node))
            self._measures_unproven |= node.op.op_type in _MEASURING and node.input(0).proven is not None
            for body in node.op.subgraphs() if node.op.op_type not in _CONTROL_FLOW else ():
                self._interfaces.update(body.inputs, body.outputs)  # BeamSearch reads its sizes there
        self._written: dict[Type | None, TypeProto | None] = {}
        self.dtypes: set[DType] = set()
        """The element types seen so far."""

    def declaration(self, value: Value) -> TypeProto | None:
        """The type to declare for `value`."""
        proto = self._safe_type(value)
        if proto is None or value not in self._respelled or value.is_output:
            return proto
        proto = TypeProto.FromString(proto.SerializeToString())  # other values share the first
        for dim in proto.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = f"({dim.dim_param})"
        return proto

    def _safe_type(self, value: Value) -> TypeProto | None:
        """The type of `value`, without the static sizes that a runtime must not rely on.

        A runtime's optimiser makes a constant of a Shape whose input is declared with static sizes. Where
        that could happen, no static size is declared that rests on the source's word alone.
        """
        kind, proven = value.type, value.proven
        if value in self._stacked:
            return self.proto(_with_declared_sizes(kind, value.declared))
        if kind is None or proven is None or not self._measures_unproven or value in self._interfaces:
            return self.proto(kind)
        known = [*proven.dims()]
        sizes = iter(known) if len(known) == len([*kind.dims()]) else repeat(dims.UNNAMED)

        def safe(dim: Dim) -> Dim:
            size = next(sizes)
            return size if isinstance(dim, int) else dim

        return self.proto(kind.map_dims(safe))

    def as_declared(self, value: Value) -> TypeProto | None:
        """The type of `value`, but only those of its dims that the source declared alike."""
        kind, declared = value.type, value.declared
        if value.proven or not isinstance(kind, TensorType) or not isinstance(declared, TensorType):
            return None if declared is None else self.declaration(value)
        if kind.shape is None or declared.shape is None or kind.rank != declared.rank:
            return self.proto(TensorType(kind.dtype))
        pairs = zip(kind.shape, declared.shape, strict=True)
        return self.proto(TensorType(kind.dtype, tuple(a if a == b else dims.UNNAMED for a, b in pairs)))

    def proto(self, kind: Type | None) -> TypeProto | None:
        """The type as ONNX writes it. None if it lacks a dtype, without which ONNX cannot say a shape."""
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
            elif dim is not dims.UNNAMED and (dims.is_resolved(dim) or not varies):
                entry.dim_param = self._spellings.get(dim) or render(dim, bracket_names=self._bracket_names)


def _stacked_results(node: Node) -> list[Value]:
    """The outputs of a loop's body that are stacked, and not carried."""
    if node.op.identity == ("", "Loop"):
        return node.op.subgraphs()[0].outputs[len(node.inputs) - 1 :]
    if node.op.identity == ("", "Scan"):
        body, settings = node.op.subgraphs()[0], {a.name: a.value for a in node.op.attributes()}
        return body.outputs[len(body.inputs) - settings["num_scan_inputs"] :]
    return []


def _with_declared_sizes(kind: Type | None, declared: Type | None) -> Type | None:
    """With no trip, onnxruntime takes the shape of a stacked result from its declaration."""
    if not isinstance(kind, TensorType) or not isinstance(declared, TensorType) or kind.rank != declared.rank:
        return kind
    sizes = declared.dims()
    return kind.map_dims(
        lambda dim: size if isinstance(size := next(sizes), int) and isinstance(dim, Expr) else dim
    )


def _input_spellings(main: Graph) -> dict[Expr, str]:
    """The name of each dim of the inputs. An expression keeps the source's spelling."""
    written = {dim for value in main.inputs if value.proven for dim in value.proven.dims()}
    stated = [dim for value in main.inputs if value.type for dim in value.type.dims()]
    spellings = {dim: render(dim) for dim in stated if isinstance(dim, Expr)}
    names = set(spellings.values())
    for name in sorted(dim.args[0] for dim in written if isinstance(dim, Expr)):
        if (meaning := read_expression(name, names)) in spellings and meaning.size > 1:
            spellings[meaning] = name
    return spellings
