"""The IR as text for people to read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ingest.errors import printable
from ingest.ir.data import TensorData
from ingest.ir.dtypes import DType

if TYPE_CHECKING:
    from ingest.ir.graph import Graph, Node, Value

_SHOWN = 8  # elements of a tensor or a list
_BARE = re.compile(r"[\w./:-]+")


def _name(value: Value) -> str:
    if value.is_omitted:
        return "_"
    return f"%{value.name}" if _BARE.fullmatch(value.name) else f"%{value.name!r}"


def _typed(value: Value) -> str:
    return "_" if value.is_omitted else f"{_name(value)}: {value.type or '?'}"


def _literal(value: Any) -> str:
    if isinstance(value, TensorData):
        return str(value.numpy().tolist()) if 0 < value.size <= _SHOWN else repr(value)
    if isinstance(value, tuple):
        more = [f"… {len(value)} in all"] if len(value) > _SHOWN else []
        return f"[{', '.join([*map(_literal, value[:_SHOWN]), *more])}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    return repr(value) if isinstance(value, str) else str(value)


def node_label(node: Node) -> str:
    """The node as an error names it."""
    operator = getattr(node.op, "op_type", "")
    output = next((value.name for value in node.outputs if value.name), "")
    return f"the {operator} node {repr(node.name) if node.name else f'with output {output!r}'}"


def node_line(node: Node) -> str:
    arguments = [_name(value) for value in node.inputs]
    for attribute in node.op.attributes():
        if not attribute.kind.startswith("graph"):
            value = str(attribute.value) if isinstance(attribute.value, DType) else _literal(attribute.value)
            arguments.append(f"{attribute.name}={value}")
    operator = ".".join(filter(None, node.op.identity))
    origin = f"  # from {node.function}" if node.function else ""
    return printable(f"{', '.join(map(_typed, node.outputs))} = {operator}({', '.join(arguments)}){origin}")


def graph_lines(graph: Graph, title: str = "") -> Iterator[str]:
    inputs = (_typed(v) + (f" = {_literal(v.default)}" if v.default else "") for v in graph.inputs)
    yield printable(f"{title or f'graph {graph.name}'}({', '.join(inputs)}) {{")
    if graph.fault:
        yield printable(f"  # cannot run: {graph.fault}")
    for value in graph.constants:
        yield printable(f"  const {_typed(value)} = {_literal(value.data)}")
    for node in graph.nodes:
        yield f"  {node_line(node)}"
        titles = {a.value: a.name for a in node.op.attributes() if a.kind == "graph"}
        for subgraph, outer in node.bindings():
            head, *body = graph_lines(subgraph, titles.get(subgraph, ""))
            yield f"    {head}"
            for inner, value in zip(subgraph.captures, outer, strict=True):
                yield printable(f"      capture {_name(inner)} = {_name(value)}")
            yield from (f"    {line}" for line in body)
    yield printable(f"  return {', '.join(map(_typed, graph.outputs))}")
    yield "}"
