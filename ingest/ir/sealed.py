"""A finished subgraph in a form that passes between processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ingest.ir.data import TensorData
from ingest.ir.graph import Graph, Node, Value
from ingest.ir.records import Document

_INSERT = ("", "SequenceInsert")
_PASSING = (("", "Identity"), _INSERT)


class Summary(msgspec.Struct):
    """A graph and its subgraphs in numbers."""

    operators: Counter[str] = msgspec.field(default_factory=Counter)
    """Nodes by ONNX name, which has its domain in front unless that is the default."""
    opaque: set[str] = set()
    values: int = 0
    """The nodes' outputs that are, or may be, tensors."""
    ranked: int = 0
    """The values with a known dtype and rank."""
    resolved: int = 0
    """The values whose every dim follows from the inputs' dims."""
    weights: list[tuple[str, TensorData]] = []
    """The constants and input defaults that are too large to stay inline, by name."""


class Trail(NamedTuple):
    """An output that is the graph's input number `input`, with `inserts` items added if it is a sequence."""

    input: int
    inserts: int


def trails(graph: Graph) -> list[Trail | None]:
    """For each output, the input that it hands on. That is all that a loop asks of its body's nodes."""
    if isinstance(graph, SealedGraph) and not graph.is_open:
        return graph.trails
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    found = []
    for value in graph.outputs:
        inserts = 0
        while (node := value.producer) is not None and node.op.identity in _PASSING and not node.op.is_opaque:
            value, inserts = node.inputs[0], inserts + (node.op.identity == _INSERT)
        found.append(Trail(numbers[value], inserts) if value in numbers else None)
    return found


class SealedGraph(Graph):
    """A graph's inputs, outputs and captures, with its nodes encoded. Asking for the nodes opens it."""

    def __init__(
        self, graph: Graph, document: Document, summary: Summary, decode: Callable[[Document], Graph]
    ) -> None:
        inputs, outputs, captures = (map(_unlinked, v) for v in (graph.inputs, graph.outputs, graph.captures))
        super().__init__(graph.name, inputs, (), outputs, captures)
        del self.nodes
        self.describe_as(graph)
        self.document = document
        self.summary = summary
        self.trails = trails(graph)
        self._decode = decode
        self._original: Graph | None = graph

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_original": None}

    @property
    def is_open(self) -> bool:
        return "nodes" in self.__dict__

    def __getattr__(self, name: str) -> list[Node]:
        if name != "nodes":
            raise AttributeError(name)
        opened = self._original or self._decode(self.document)
        for inner, outline in zip(opened.captures, self.captures, strict=True):
            inner.data = outline.data
        self.inputs, self.outputs, self.captures = opened.inputs, opened.outputs, opened.captures
        self.nodes = opened.nodes
        return self.nodes


def _unlinked(value: Value) -> Value:
    copy = Value(value.name, value.type)
    copy.declared, copy.data, copy.elements = value.declared, value.data, value.elements
    return copy
