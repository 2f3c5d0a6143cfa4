"""Counts that describe a graph without opening it again."""

from __future__ import annotations

from collections import Counter

from ingest.ir.data import INLINE_BYTES, TensorData
from ingest.ir.dims import is_resolved
from ingest.ir.graph import OMITTED, Graph, Value
from ingest.ir.operator import Operator
from ingest.ir.sealed import SealedGraph, Summary
from ingest.ir.types import TensorType, Type

__all__ = ["Summary", "qualified_name", "summarize"]


def qualified_name(op: Operator) -> str:
    domain = op.identity[0]
    return f"{domain}.{op.op_type}" if domain else op.op_type


def summarize(graph: Graph) -> Summary:
    if isinstance(graph, SealedGraph) and not graph.is_open:
        return graph.summary
    summary = Summary()
    for op, count in Counter([node.op for node in graph.nodes]).items():
        summary.operators[qualified_name(op)] += count
        if op.is_opaque:
            summary.opaque.add(qualified_name(op))
        for subgraph in op.subgraphs():
            _include(summary, summarize(subgraph))
    types = Counter([value.type for node in graph.nodes for value in node.outputs if value is not OMITTED])
    for kind, count in types.items():
        _grade(summary, kind, count)
    summary.weights[:0] = _weights([*graph.inputs, *graph.constants])
    return summary


def _weights(values: list[Value]) -> list[tuple[str, TensorData]]:
    return [
        (value.name, data)
        for value in values
        if (data := value.data or value.default) is not None and data.nbytes > INLINE_BYTES
    ]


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
