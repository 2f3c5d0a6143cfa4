"""Graphs, nodes and values, in SSA form."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import msgspec

from ingest.errors import ModelWarning
from ingest.ir.data import TensorData
from ingest.ir.dtypes import Array, DType
from ingest.ir.operator import Attribute, Operator, formal_inputs
from ingest.ir.text import graph_lines, node_line
from ingest.ir.tracer import active_tracer
from ingest.ir.types import Element, TensorType, Type

MOST_ELEMENTS = 128
"""An integer or boolean tensor of up to this size carries its elements through inference."""
MOST_FLOAT_ELEMENTS = 12
"""A float tensor of up to this size carries its elements. Shapes need them only as scales and bounds."""


def tracks_elements(dtype: DType, size: int) -> bool:
    if dtype is DType.FLOAT32 or dtype is DType.FLOAT64 or dtype is DType.FLOAT16:
        return size <= MOST_FLOAT_ELEMENTS
    return size <= MOST_ELEMENTS and (dtype is DType.BOOL or (dtype.is_integer and dtype.is_native))


@lru_cache(maxsize=1 << 12)
def _constant_form(dtype: DType, shape: tuple[int, ...]) -> tuple[TensorType, struct.Struct | None]:
    """The type of such a constant, and what reads its elements if they are tracked."""
    if not tracks_elements(dtype, size := math.prod(shape)):
        return TensorType(dtype, shape), None
    return TensorType(dtype, shape), struct.Struct(f"{size}{dtype.numpy.char}")


class Value:
    """An edge of a graph: dynamic, constant, or the stand-in for an omitted optional input or output."""

    __slots__ = (
        "data",
        "declared",
        "default",
        "elements",
        "is_output",
        "is_unread",
        "name",
        "producer",
        "proven",
        "type",
        "users",
    )

    def __init__(self, name: str, type: Type | None = None) -> None:
        self.name = name
        self.type = type
        self.declared: Type | None = None
        """The type that the source file claims, which may be stale."""
        self.proven: Type | None = None
        """Set if `type` or `elements` rest on what the source declared: the type that holds without it."""
        self.data: TensorData | None = None
        """The contents of a constant."""
        self.default: TensorData | None = None
        """What a graph input is when the caller leaves it out."""
        self.elements: tuple[Element, ...] | None = None
        """What is known of a small tensor's elements, in row-major order."""
        self.producer: Node | None = None
        self.users: dict[Node, int] = {}
        """The nodes that read or capture the value, with how often each does."""
        self.is_output = False
        self.is_unread = False
        """Whether this is a weight that an edit passes on, and whose contents no pass may look at."""

    @classmethod
    def constant(cls, name: str, data: TensorData) -> Value:
        kind, layout = _constant_form(data.dtype, data.shape)
        value = cls(name, kind)
        value.data = data
        if layout is not None:
            elements = layout.unpack(data.tobytes())
            value.elements = tuple(map(int, elements)) if elements and type(elements[0]) is bool else elements
        return value

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_omitted(self) -> bool:
        return self is OMITTED

    @property
    def is_used(self) -> bool:
        return self.is_output or bool(self.users)

    @property
    def dtype(self) -> DType:
        """The element type of a tensor; UNDEFINED if it is not known or this is no tensor."""
        return self.type.dtype if isinstance(self.type, TensorType) else DType.UNDEFINED

    @property
    def shape(self) -> tuple[Any, ...] | None:
        """The dims of a tensor; None if the rank is not known or this is no tensor."""
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def rank(self) -> int | None:
        return self.type.rank if isinstance(self.type, TensorType) else None

    @property
    def kind(self) -> Literal["scalar", "shape", "tensor", "other"]:
        """How a code generator may hold the value. A shape is a short int64 vector with known elements."""
        if not isinstance(self.type, TensorType):
            return "other"
        if self.rank == 0:
            return "scalar"
        is_shape = self.rank == 1 and self.dtype is DType.INT64 and self.elements is not None
        return "shape" if is_shape else "tensor"

    def numpy(self) -> Array:
        """The contents of a constant, read-only. From a registry, the array is memory-mapped."""
        if self.data is None:
            raise ValueError(f"{self.name!r} is not a constant")
        return self.data.numpy()

    def __repr__(self) -> str:
        return "<omitted>" if self is OMITTED else f"<{self.name!r}: {self.type or '?'}>"


OMITTED = Value("")

Metadata: TypeAlias = tuple[tuple[str, str], ...]


class Spelling(msgspec.Struct, frozen=True):
    """How the source wrote a node. An export at the same opset writes it so again."""

    opset: int
    op_type: str
    attributes: tuple[Attribute, ...] = ()
    shared: tuple[str, ...] = ()
    """The other attributes: graphs and long lists, whose values are the operator's own."""
    inputs: tuple[int | Value, ...] | None = None
    """Each is a position among the node's inputs, or a value that comes before it. None: the node's own."""


class Notes(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the source says of a node, an input or an output, beside what it computes."""

    doc: str = ""
    metadata: Metadata = ()
    absorbed: tuple[Absorbed, ...] = ()


class Absorbed(msgspec.Struct, frozen=True, array_like=True):
    """One of the source's nodes that were coalesced into another."""

    op_type: str
    name: str
    output: str
    notes: Notes | None


class Node:
    """One use of an operator. Making a node links it to its values; `detach` unlinks it."""

    __slots__ = (
        "_spelled_inputs",
        "_spelled_op",
        "_spelling",
        "captures",
        "function",
        "inputs",
        "name",
        "notes",
        "op",
        "outputs",
    )

    def __init__(
        self,
        op: Operator,
        inputs: list[Value],
        outputs: list[Value],
        captures: Sequence[Value] = (),
        name: str = "",
        function: str = "",
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.outputs = outputs
        self.captures = captures
        """The outer values behind the `captures` of each subgraph in turn."""
        self.name = name
        self.function = function
        """The local function that the node was inlined from, if any."""
        self.notes: Notes | None = None
        self._spelling: Spelling | None = None
        self._spelled_op = op
        for value in (*inputs, *captures) if captures else inputs:
            if value is not OMITTED:
                value.users[self] = value.users.get(self, 0) + 1
        for value in outputs:
            if value is not OMITTED:
                value.producer = self

    @property
    def spelling(self) -> Spelling | None:
        """How the source wrote the node.

        It lapses when the node is given another operator, or another input that the source did not write.
        """
        if (spelling := self._spelling) is None or self.op is not self._spelled_op:
            return None
        if spelling.inputs is not None:
            if len(self.inputs) != len(self._spelled_inputs):
                return None
            for index, (now, before) in enumerate(zip(self.inputs, self._spelled_inputs, strict=True)):
                if index not in spelling.inputs and not _is_same(_contents(now), before):
                    return None
        return spelling

    @spelling.setter
    def spelling(self, spelling: Spelling | None) -> None:
        self._spelling, self._spelled_op = spelling, self.op
        if spelling is not None and spelling.inputs is not None:
            self._spelled_inputs = [*map(_contents, self.inputs)]

    def attach(self) -> None:
        """Undo `detach`: become a user of the inputs and captures that the node has now."""
        for value in (*self.inputs, *self.captures):
            if value is not OMITTED:
                value.users[self] = value.users.get(self, 0) + 1

    def detach(self) -> None:
        for value in (*self.inputs, *self.captures) if self.captures else self.inputs:
            value.users.pop(self, None)

    def input(self, index: int) -> Value:
        """The input at `index`, which is the omitted value past the end."""
        return self.inputs[index] if index < len(self.inputs) else OMITTED

    def bindings(self) -> Iterator[tuple[Graph, Sequence[Value]]]:
        """Each subgraph, with the outer values that its captures stand for."""
        start = 0
        for graph in self.op.subgraphs():
            yield graph, self.captures[start : (start := start + len(graph.captures))]

    @property
    def parameters(self) -> dict[str, Any]:
        """The inputs that configure the operator, such as axes or pads, by name.

        Each is a number or a tuple if it is static, None if omitted, and a `Value` if it comes at run time.
        """
        formals = enumerate(formal_inputs(type(self.op)))
        return {formal.name: _lifted(self.input(index)) for index, formal in formals if formal.parameter}

    @property
    def operands(self) -> list[Value]:
        """The inputs that are not `parameters`, in order."""
        lifted = {index for index, formal in enumerate(formal_inputs(type(self.op))) if formal.parameter}
        return [value for index, value in enumerate(self.inputs) if index not in lifted]

    def __repr__(self) -> str:
        return node_line(self)


_Contents: TypeAlias = TensorData | Literal["omitted", "computed"]


def _contents(value: Value) -> _Contents:
    return value.data or ("omitted" if value is OMITTED else "computed")


def _is_same(now: _Contents, before: _Contents) -> bool:
    """Whether an input still is what it was. A pass may have folded a computed one."""
    if isinstance(now, str) or isinstance(before, str):
        return now == before or (before == "computed" and now != "omitted")
    is_alike = (now.dtype, now.shape) == (before.dtype, before.shape)
    return now is before or (is_alike and now.tobytes() == before.tobytes())


def _lifted(value: Value) -> Any:
    if value.data is None:
        return None if value is OMITTED else value
    array = value.numpy()
    return array.item() if array.ndim == 0 else tuple(array.ravel().tolist())


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the source says about the model as a whole."""

    ir_version: int = 0
    opsets: dict[str, int] = {}
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc: str = ""
    metadata: Metadata = ()


class Graph:
    """Nodes in an order in which they can run. Constants have no producer: their users lead to them."""

    def __init__(
        self,
        name: str = "",
        inputs: Iterable[Value] = (),
        nodes: Iterable[Node] = (),
        outputs: Iterable[Value] = (),
        captures: Iterable[Value] = (),
    ) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.note_inputs()
        self.nodes = list(nodes)
        self._noted_nodes: dict[Node, tuple[Operator, list[Type | None]]] | None = None
        self.outputs = list(outputs)
        self.captures = list(captures)
        """In a subgraph, the stand-ins for outer values. `Node.bindings` pairs the two by position."""
        self.doc = ""
        self.metadata: Metadata = ()
        self.port_notes: dict[str, Notes] = {}
        """The notes of the inputs and outputs, by name."""
        self.fault = ""
        """Why this branch cannot run with the known shapes, if it cannot."""
        self.info = ModelInfo()
        self.warnings: list[ModelWarning] = []
        self.passes: dict[str, int] = {}
        """How often each pass changed this graph or a subgraph."""
        for value in self.outputs:
            value.is_output = True

    def note_inputs(self) -> None:
        """Remember the inputs with their types, from which the graph's other types follow."""
        self._input_types = {value: value.type for value in self.inputs}

    def has_new_input(self, value: Value) -> bool:
        """Whether a program has added this input since, or given it another type."""
        return value not in self._input_types or self._input_types[value] != value.type

    def former_input_type(self, name: str) -> Type | None:
        """The noted type of the input that had this name."""
        return next((kind for value, kind in self._input_types.items() if value.name == name), None)

    def note_nodes(self) -> None:
        """Record each node's operator and input types, so that a later edit by hand can be detected.

        Only the functions that return a graph to the user call this.
        """
        self._noted_nodes = {node: (node.op, [value.type for value in node.inputs]) for node in self.nodes}
        for node in self.nodes:
            for graph in node.op.subgraphs():
                graph.note_nodes()

    def former_types(self, node: Node) -> list[Type | None] | None:
        """The noted types of the node's inputs. None if a program has added it, or given it another `op`."""
        op, types = (self._noted_nodes or {}).get(node, (None, None))
        return types if op is node.op else None

    def is_edited(self, node: Node) -> bool:
        """Whether a program has added the node, or given it another `op` or inputs of other types."""
        return self._noted_nodes is not None and self.former_types(node) != [v.type for v in node.inputs]

    def annotate_as(self, other: Graph) -> None:
        """Take over what the source says of `other`."""
        self.doc, self.metadata, self.port_notes = other.doc, other.metadata, dict(other.port_notes)
        self.info = msgspec.structs.replace(other.info, opsets=dict(other.info.opsets))

    def describe_as(self, other: Graph) -> None:
        """Take over all that `other` has beside its name, values and nodes."""
        self.annotate_as(other)
        self.fault, self.warnings, self.passes = other.fault, other.warnings, other.passes

    @property
    def constants(self) -> list[Value]:
        """The constants of this graph itself, in the order of their first use."""
        used = [
            value
            for node in self.nodes
            for value in ((*node.inputs, *node.captures) if node.captures else node.inputs)
            if value.data is not None
        ]
        found = dict.fromkeys(used + [value for value in self.outputs if value.data is not None])
        for value in self.captures:
            found.pop(value, None)
        return list(found)

    def values(self) -> list[Value]:
        """Every value of this graph itself: inputs, captures, constants, then the nodes' outputs."""
        made = [value for node in self.nodes for value in node.outputs if value is not OMITTED]
        return [*self.inputs, *self.captures, *self.constants, *made]

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.op.subgraphs():
                yield from graph.walk()

    def cut(self, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> Graph:
        """A new graph that computes the values named `outputs` from those named `inputs`.

        By default the outputs are this graph's, and the inputs are those of its own that they need.
        """
        from ingest.phases.cuts import cut  # it needs inference, which is built on this module

        return cut(self, inputs, outputs)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Inline the graph, within a trace. It gives one value, or a tuple if it has several outputs."""
        return active_tracer("a graph").inline(self, inputs, named)

    def __str__(self) -> str:
        return "\n".join(graph_lines(self))

    def __repr__(self) -> str:
        return f"<graph {self.name!r}>"
