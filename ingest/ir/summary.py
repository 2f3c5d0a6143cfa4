"""Counts that describe a graph without opening it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import msgspec

from ingest.ir.data import INLINE_BYTES, TensorData
from ingest.ir.dims import is_resolved
from ingest.ir.graph import OMITTED, Graph, Node, Value
from ingest.ir.operator import Operator
from ingest.ir.types import TensorType, Type


class Summary(msgspec.Struct):
    """A graph and its subgraphs in numbers."""

    operators: Counter[str] = msgspec.field(default_factory=Counter)
    """Nodes by ONNX name, which has its domain in front unless that is the default."""
    opaque: set[str] = set()
    values: int = 0
    """The nodes' outputs that are, or may be, tensors."""
    ranked: int = 0
    """Those with a known dtype and rank."""
    resolved: int = 0
    """Those whose every dim follows from the inputs' dims."""
    weights: list[tuple[str, TensorData]] = []
    """The constants and input defaults that are too large to stay inline, by name."""
    pure: bool = True


class SealedGraph(Graph):
    """A finished subgraph from another process. It is decoded only if somebody asks for its nodes."""

    def __init__(
        self,
        outline: Graph,
        encoded: bytes,
        tensors: dict[str, TensorData],
        summary: Summary,
        opener: Callable[[], Graph],
    ) -> None:
        self.__dict__.update(outline.__dict__)
        del self.nodes
        self.encoded = encoded
        self.tensors = tensors
        self.summary = summary
        self._opener = opener

    @property
    def is_open(self) -> bool:
        return "nodes" in self.__dict__

    def __getattr__(self, name: str) -> list[Node]:
        if name != "nodes":
            raise AttributeError(name)
        opened = self._opener()
        for inner, outline in zip(opened.captures, self.captures, strict=True):
            inner.data = outline.data
        self.inputs, self.outputs, self.captures = opened.inputs, opened.outputs, opened.captures
        self.nodes = opened.nodes
        return self.nodes


def qualified_name(op: Operator) -> str:
    domain = op.identity[0]
    return f"{domain}.{op.op_type}" if domain else op.op_type


def summarize(graph: Graph) -> Summary:
    if isinstance(graph, SealedGraph) and not graph.is_open:
        return graph.summary
    summary = Summary()
    for op, count in Counter(node.op for node in graph.nodes).items():
        summary.operators[qualified_name(op)] += count
        summary.pure &= op.pure
        if op.is_opaque:
            summary.opaque.add(qualified_name(op))
        for subgraph in op.subgraphs():
            _include(summary, summarize(subgraph))
    types = Counter(value.type for node in graph.nodes for value in node.outputs if value is not OMITTED)
    for kind, count in types.items():
        _grade(summary, kind, count)
    summary.weights[:0] = _weights([*graph.inputs, *graph.constants])
    return summary


def _weights(values: list[Value]) -> list[tuple[str, TensorData]]:
    named = ((value.name, value.data or value.default) for value in values)
    return [(name, data) for name, data in named if data is not None and data.nbytes > INLINE_BYTES]


def _grade(summary: Summary, kind: Type | None, count: int) -> None:
    if kind is None or isinstance(kind, TensorType):
        summary.values += count
    if isinstance(kind, TensorType) and kind.dtype and kind.shape is not None:
        summary.ranked += count
        summary.resolved += count * all(map(is_resolved, kind.shape))


def _include(summary: Summary, inner: Summary) -> None:
    summary.operators.update(inner.operators)
    summary.opaque |= inner.opaque
    summary.values += inner.values
    summary.ranked += inner.ranked
    summary.resolved += inner.resolved
    summary.weights += inner.weights
    summary.pure &= inner.pure
