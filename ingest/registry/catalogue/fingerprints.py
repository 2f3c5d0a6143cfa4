"""Hashes of a version's graphs, in which no name and no order of nodes counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from ingest.ir import OMITTED, Attribute, DType, Graph, TensorData, TensorType, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.encode import encode_attribute
from ingest.registry.model import Model

_Describe = Callable[[TensorData], object]


class Fingerprints(NamedTuple):
    """Two hashes that cover all parts of a version."""

    graph: str
    """Covers the operators, their attributes and their edges, and of the weights only dtypes and shapes."""
    content: str
    """Covers the values of the weights too."""

    @classmethod
    def of(cls, model: Model) -> "Fingerprints":
        graphs = [part.graph for part in model.parts.values()]
        return cls(*(_hash(sorted(_graph(g, [], way) for g in graphs)) for way in (_outline, _contents)))


def _contents(data: TensorData) -> object:
    return data.dtype, data.shape, data.known_identity


def _outline(data: TensorData) -> object:
    """Sizes and axes belong to the graph."""
    is_setting = data.dtype is DType.INT64 and data.nbytes <= INLINE_BYTES
    return _contents(data) if is_setting else (data.dtype, data.shape)


def _hash(*parts: object) -> str:
    return blake3(msgspec.json.encode(parts)).hexdigest(16)


def _graph(graph: Graph, captured: list[str], describe: _Describe) -> str:
    """Each value's hash follows from those that it is computed from, and the graph's from its outputs'."""

    def hash_of(value: Value) -> str:
        return hashes[value] if value.data is None else _hash(describe(value.data))

    hashes = {OMITTED: "", **dict(zip(graph.captures, captured, strict=True))}
    for index, value in enumerate(graph.inputs):
        hashes[value] = _hash(index, _signature(value), value.default and describe(value.default))
    for node in graph.nodes:
        bodies = [_graph(body, [*map(hash_of, outer)], describe) for body, outer in node.bindings()]
        attributes = sorted((each.name, _attribute(each, describe)) for each in node.op.attributes())
        own = _hash(node.op.identity, attributes, bodies, [*map(hash_of, node.inputs)])
        hashes.update(
            (value, f"{own} {index}") for index, value in enumerate(node.outputs) if value is not OMITTED
        )
    return _hash([*map(hash_of, graph.outputs)])


def _signature(value: Value) -> object:
    """An input's type, without the names of its dims."""
    if not isinstance(value.type, TensorType):
        return type(value.type).__name__
    return value.dtype, value.shape and [dim if isinstance(dim, int) else None for dim in value.shape]


def _attribute(attribute: Attribute, describe: _Describe) -> Any:
    kind, value = attribute.kind.removesuffix("s"), attribute.value
    items = value if attribute.kind.endswith("s") else [value]
    if kind == "tensor":
        return [*map(describe, items)]
    if kind == "sparse_tensor":
        return [(describe(each.values), describe(each.indices), each.shape) for each in items]
    return None if kind == "graph" else encode_attribute(attribute.kind, value)
