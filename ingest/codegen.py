"""What a code generator needs beside the graph itself: names, and the operators that it lacks."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from ingest.errors import Code, IngestError, printable
from ingest.ir import OMITTED, Graph, Node, Value
from ingest.ir.names import Names, identifier
from ingest.ir.summary import qualified_name
from ingest.ops import Op

__all__ = ["identifiers", "require_supported", "unsupported"]

Supported: TypeAlias = Iterable[type[Op] | str]
"""Operators by class, which covers its special kinds, or by ONNX name, with any domain and a dot in front."""


def identifiers(graph: Graph, reserved: Iterable[str] = ()) -> dict[Value, str]:
    """An identifier for each value, unique across all subgraphs. A capture has that of its outer value.

    Each is ASCII, starts with a letter, and is neither a Python keyword nor `reserved`.
    """
    names = Names(reserved)
    found: dict[Value, str] = {}

    def visit(graph: Graph) -> None:
        values = graph.values()
        for value in (*graph.inputs, *graph.outputs, *values):
            if value not in found and value is not OMITTED:
                found[value] = names.claim(identifier(value.name))
        for node in graph.nodes:
            for subgraph, outer in node.bindings():
                found.update(zip(subgraph.captures, (found[value] for value in outer), strict=True))
                visit(subgraph)

    visit(graph)
    return found


def unsupported(graph: Graph, supported: Supported) -> list[Node]:
    """The nodes, those of subgraphs included, whose operator is none of `supported`."""
    listed = {supported} if isinstance(supported, str) else set(supported)
    classes = tuple(entry for entry in listed if isinstance(entry, type))
    return [
        node
        for node in graph.walk()
        if not isinstance(node.op, classes) and qualified_name(node.op) not in listed
    ]


def require_supported(graph: Graph, supported: Supported) -> None:
    """Raise one `unsupported` error that lists every operator that the graph needs and `supported` lacks."""
    if counts := Counter(qualified_name(node.op) for node in unsupported(graph, supported)):
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
        raise IngestError(Code.UNSUPPORTED, printable(f"the back end lacks these operators: {listed}"))
