"""What a code generator needs beside the graph itself: names, the operators, and those that it lacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from ingest.errors import Code, IngestError, printable
from ingest.ir import OMITTED, Graph, Node, Value
from ingest.ir.names import Names, identifier
from ingest.ir.operator import Operator
from ingest.ir.summary import qualified_name
from ingest.operator_specs import AttributeSpec, OperatorSpec, PortSpec, operators
from ingest.ops import Op

__all__ = [
    "CORE",
    "AttributeSpec",
    "OperatorSpec",
    "PortSpec",
    "identifiers",
    "lowered",
    "operators",
    "require_supported",
    "unsupported",
]

Supported: TypeAlias = Iterable[type[Op] | str]
"""Operators by class, which covers its special kinds, or by ONNX name, with any domain and a dot in front."""

_CORE = {
    "arithmetic": "Abs Add Div Floor Max Min Mod Mul Neg Pow Sub",
    "functions": "Atan Cos Erf Exp Log Sin Sqrt Tanh",
    "logic": "And BitwiseAnd Equal Less Not Where",
    "dtypes": "BitCast Cast",
    "reductions": "ArgMax CumSum ReduceMax ReduceProd ReduceSum TopK",
    "products": "Conv MatMul",
    "shapes": "Concat Expand Identity Pad Range Reshape Shape Slice Transpose",
    "indices": "Gather GatherElements NonZero ScatterND",
    "sequences": "SequenceAt SequenceEmpty SequenceInsert SequenceLength",
    "control flow": "If Loop",
}
CORE = frozenset(name for family in _CORE.values() for name in family.split())
"""The names of the few operators to which `lowered` can bring almost all others."""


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


def _test(supported: Supported) -> Callable[[Operator], bool]:
    listed = {supported} if isinstance(supported, str) else set(supported)
    classes = tuple(entry for entry in listed if isinstance(entry, type))
    return lambda op: isinstance(op, classes) or qualified_name(op) in listed


def unsupported(graph: Graph, supported: Supported) -> list[Node]:
    """The nodes, those of subgraphs included, whose operator is none of `supported`."""
    is_supported = _test(supported)
    return [node for node in graph.walk() if not is_supported(node.op)]


def lowered(graph: Graph, operators: Supported) -> Graph:
    """`graph` or, if it has others than `operators`, a copy in which they are written out in those.

    One `unsupported` error lists the operators for which there is no way, each with those that would do in
    its place.
    """
    is_supported = _test(operators)
    if all(is_supported(node.op) for node in graph.walk()):
        return graph
    from ingest.export.backends import for_back_end  # it needs onnx, and the rest of this module does not

    copy, obstacles = for_back_end(graph, is_supported)
    instead: defaultdict[str, set[str]] = defaultdict(set)
    for obstacle in obstacles:
        instead[obstacle.operator] |= obstacle.lacking.keys()
    _require_none((obstacle.operator for obstacle in obstacles), instead)
    return copy


def require_supported(graph: Graph, supported: Supported) -> None:
    """Raise one `unsupported` error that lists every operator that the graph needs and `supported` lacks."""
    _require_none((qualified_name(node.op) for node in unsupported(graph, supported)), {})


def _require_none(lacking: Iterable[str], instead: Mapping[str, set[str]]) -> None:
    def described(name: str, count: int) -> str:
        if name in (others := instead.get(name, {name})):
            return f"{name} ({count})"
        return f"{name} ({count}, or {' and '.join(sorted(others))} in its place)"

    if counts := Counter(lacking):
        listed = ", ".join(described(*pair) for pair in sorted(counts.items()))
        raise IngestError(Code.UNSUPPORTED, printable(f"the back end lacks these operators: {listed}"))
