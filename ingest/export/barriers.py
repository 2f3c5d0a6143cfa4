"""Keeps onnxruntime's optimiser from the rewrites that break a model or change its results.

Each such rewrite starts from a pattern of nodes. A barrier, `Max(x, -inf)`, on one edge of the pattern
changes no value and hides the pattern. A hazard is a function that finds those edges, given one node of the
pattern. It goes by operator names, so it reads both the IR and its lowered copy. The list is that of
onnxruntime 1.32 on a CPU.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import NamedTuple

from ingest import ops
from ingest.errors import Code, IngestError, printable
from ingest.export.splicing import replace_input
from ingest.ir import OMITTED, Attribute, DType, Graph, MemoryData, Node, Value
from ingest.ir.operator import values_by_name

_FIRST_TO_BROADCAST = 8
_FARTHEST = 16  # nodes that a search passes, which keeps an export linear in time

_MOVING = frozenset({"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})
"""What the optimiser carries a quantisation across."""
_VANISHING = frozenset({"Cast", "CastLike", "Dropout", "Expand", "Identity", "Pad"})
"""What it may remove, or merge into a neighbour."""
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})


class _Edge(NamedTuple):
    value: Value
    user: Node


class _Place(NamedTuple):
    """Where a node stands."""

    graph: Graph
    is_nested: bool
    opset: int


_Hazard = Callable[[Node, _Place], list[_Edge]]


def add_barriers(lowered: Graph, given: Graph, opset: int, listed: Container[str] | None) -> None:
    """Put barriers into `lowered`, the copy of `given` for this opset, using only `listed` operators."""
    found = [*_edges(lowered, _FAULTS, opset)]
    if lossy := [*_edges(lowered, _LOSSES, opset)]:
        # Where the given graph has the pattern too, its author's runtime has always computed it so.
        own = {_dequantized_name(edge) for _, edge in _edges(given, _LOSSES, opset)}
        found += [(graph, edge) for graph, edge in lossy if _dequantized_name(edge) not in own]
    by_graph = defaultdict[Graph, list[_Edge]](list)
    for graph, edge in found:
        by_graph[graph].append(edge)
    for graph, edges in by_graph.items():
        _insert(graph, edges, partial(_barrier, opset, listed))


def needs_more_barriers(graph: Graph, source: int, opset: int) -> bool:
    """Whether the graph needs a barrier at `opset` that it does not need at its source's."""
    needed = {edge for _, edge in _edges(graph, _FAULTS, opset)}
    return bool(needed and needed - {edge for _, edge in _edges(graph, _FAULTS, source)})


def _edges(
    graph: Graph, hazards: dict[str, _Hazard], opset: int, is_nested: bool = False
) -> Iterator[tuple[Graph, _Edge]]:
    place = _Place(graph, is_nested, opset)
    for node in graph.nodes:
        if (hazard := hazards.get(kind_of(node))) and node.inputs and node.outputs:
            yield from ((graph, edge) for edge in hazard(node, place))
        for subgraph in node.op.subgraphs():
            yield from _edges(subgraph, hazards, opset, is_nested=True)


def _insert(graph: Graph, edges: list[_Edge], barrier: Callable[[Value], Node]) -> None:
    blocked = defaultdict[Node, list[Value]](list)
    for value, user in edges:
        blocked[user].append(value)
    nodes, copies = list[Node](), dict[Value, Value]()
    for node in graph.nodes:
        for value in blocked.get(node, ()):
            if value not in copies:
                nodes.append(barrier(value))
                copies[value] = nodes[-1].outputs[0]
            replace_input(node, value, copies[value])
        nodes.append(node)
    graph.nodes = nodes


def _barrier(opset: int, listed: Container[str] | None, value: Value) -> Node:
    """A node that copies `value`. Max and Min come first, as no pass removes them from an export either."""
    copy = Value(f"{value.name}/barrier", value.type)
    copy.proven = value.proven
    for name, bound in (("Max", -math.inf), ("Min", math.inf)):
        if opset >= _FIRST_TO_BROADCAST and (listed is None or name in listed):
            constant = Value.constant(f"{copy.name}/bound", MemoryData.of(bound, value.dtype))
            return Node(ops.Opaque(op_domain="", name=name), [value, constant], [copy])
    if value.rank and (listed is None or "Concat" in listed):
        concat = ops.Opaque(op_domain="", name="Concat", values=(Attribute("axis", "int", 0),))
        return Node(concat, [value], [copy])
    problem = f"onnxruntime's optimiser would break the model at {value.name!r}"
    raise IngestError(Code.UNSUPPORTED, printable(f"{problem}: add Max to the list of operators"))


def kind_of(node: Node | None) -> str:
    """The node's operator, if that is of the default domain."""
    return "" if node is None or node.op.identity[0] else node.op.op_type


def is_centred(value: Value) -> bool:
    """Whether its mean may be subtracted and the rest divided, as in a spelled-out layer normalisation."""
    differences = [user.outputs[0] for user in value.users if kind_of(user) == "Sub"]
    is_divided = any(kind_of(user) == "Div" for each in differences for user in each.users)
    return is_divided and "ReduceMean" in map(kind_of, value.users)


def is_filter(value: Value) -> bool:
    """Whether the value is a convolution's weight, directly or through a Reshape, Transpose or the like."""
    readers = (reader for user in value.users for reader in _readers(user, value, _MOVING))
    layers = (reader for reader in readers if kind_of(reader) in ("Conv", "ConvTranspose"))
    return any(_origin(layer.input(1), _MOVING) is value.producer for layer in layers)


def _is_folded(value: Value) -> bool:
    """Whether the optimiser makes a constant of it, which it does not of a dequantised one."""
    pending = [value]
    for _ in range(_FARTHEST):
        pending = [each for each in pending if not each.is_constant and each is not OMITTED]
        producers = {each.producer for each in pending}
        if not producers or any(kind_of(node) in ("", "DequantizeLinear") for node in producers):
            break
        pending = [each for node in producers if node for each in node.inputs]
    return not pending


def _passed_input(node: Node, kinds: Container[str] = ()) -> Value | None:
    """The input that the optimiser sees through this node: one that may vanish, or is of these kinds."""
    if (kind := kind_of(node)) in _ARITHMETIC and len(node.inputs) == 2:
        for x, other in (node.inputs, node.inputs[::-1]):
            if other.data is not None and other.data.size == 1:
                return x
    return node.input(0) if kind in _VANISHING or kind in kinds else None


def _origin(value: Value, kinds: Container[str] = ()) -> Node | None:
    """The first node before `value` that the optimiser does not see through."""
    for _ in range(_FARTHEST):
        if value.producer is None or (earlier := _passed_input(value.producer, kinds)) is None:
            break
        value = earlier
    return value.producer


def _readers(node: Node, value: Value, kinds: Container[str] = ()) -> list[Node]:
    """The first nodes, from this user of `value` on, that the optimiser does not see through."""
    pending, found = [_Edge(value, node)], []
    for _ in range(_FARTHEST):
        passed = {user: _passed_input(user, kinds) is read for read, user in pending}
        found += [user for user, passes in passed.items() if not passes]
        results = (user.outputs[0] for user, passes in passed.items() if passes)
        pending = [_Edge(result, user) for result in results for user in result.users]
    return found


def _moved_int8(node: Node, place: _Place) -> list[_Edge]:
    """An int8 DequantizeLinear before a node that only moves data, with no QuantizeLinear after that.

    The optimiser adds a pair there. From opset 21 on it gives that an `output_dtype`, later turns the pair
    into uint8 without changing the attribute, and then refuses its own graph.
    """
    codes, real = node.inputs[0], node.outputs[0]
    is_per_tensor = node.input(1).shape in ((), (1,))
    if place.opset < 21 or codes.dtype is not DType.INT8 or codes.is_constant or not is_per_tensor:
        return []

    def gets_pair(reader: Node) -> bool:
        if kind_of(reader) == "If":  # whose branch it may inline
            return _is_folded(reader.inputs[0])
        return kind_of(reader) in _MOVING and not _is_quantized(reader.outputs[0])

    return [_Edge(real, user) for user in real.users if any(map(gets_pair, _readers(user, real)))]


def _is_quantized(value: Value) -> bool:
    return not value.is_output and all(kind_of(user) == "QuantizeLinear" for user in value.users)


def _cast_into_normalization(node: Node, place: _Place) -> list[_Edge]:
    """A Cast before a spelled-out layer normalisation.

    The optimiser fuses both into one node of mixed dtypes, and then refuses that. Below opset 17 it has a
    kernel that mixes float16 and float32.
    """
    x, y = node.inputs[0], node.outputs[0]
    dtypes = {x.dtype, y.dtype}
    is_allowed = len(dtypes) == 1 or (place.opset < 17 and dtypes == {DType.FLOAT16, DType.FLOAT32})
    if is_allowed or not y.dtype.is_float or not is_centred(y):
        return []
    return [_Edge(y, user) for user in y.users]


def _transposed_times_vector(node: Node, place: _Place) -> list[_Edge]:
    """MatMul(Transpose(x), vector), which the optimiser fuses into a kernel that reads `x` wrongly."""
    x = node.inputs[0]
    is_fused = node.input(1).rank == 1 and x.dtype.is_float and kind_of(_origin(x)) == "Transpose"
    return [_Edge(x, node)] if is_fused else []


def _dequantized_weight(node: Node) -> Node | None:
    """The DequantizeLinear of a constant that this product takes as its second operand."""
    origin = _origin(node.input(1), {"Transpose"})
    return (
        origin if origin and kind_of(origin) == "DequantizeLinear" and origin.input(0).is_constant else None
    )


def _nested_quantized_product(node: Node, place: _Place) -> list[_Edge]:
    """A product with a dequantised weight, in a subgraph.

    The optimiser's fusion of the two refuses a constant of an outer graph, and gives zeros for float16.
    """
    if not place.is_nested or (origin := _dequantized_weight(node)) is None:
        return []
    fails = node.inputs[1].dtype is DType.FLOAT16 or any(v in place.graph.captures for v in origin.inputs)
    return [_Edge(node.inputs[1], node)] if fails else []


def _quantized_product(node: Node, place: _Place) -> list[_Edge]:
    """A product with a dequantised weight, whose other operand the optimiser rounds to int8."""
    return [_Edge(node.inputs[1], node)] if _dequantized_weight(node) else []


def _quantized_gemm(node: Node, place: _Place) -> list[_Edge]:
    """A Gemm with a dequantised weight, whose other operand the optimiser rounds to int8.

    It does so only if the Gemm neither scales nor transposes, and any bias has one element for each column.
    """
    given, bias = values_by_name(node.op.attributes()), node.input(2)
    is_product = given.get("alpha", 1) == 1 and not given.get("transA") and not given.get("transB")
    is_by_column = given.get("beta", 1) == 1 and bias.shape == (node.outputs[0].shape or ())[-1:]
    return _quantized_product(node, place) if is_product and (bias is OMITTED or is_by_column) else []


def _float_weight(node: Node, place: _Place) -> list[_Edge]:
    """A layer with a float weight between quantised values. The optimiser rounds that weight to int8."""
    x, y = node.inputs[0], node.outputs[0]
    if kind_of(_origin(x, _MOVING)) != "DequantizeLinear" or not _is_folded(node.input(1)):
        return []
    readers = (reader for user in y.users for reader in _readers(user, y, _MOVING | {"Clip", "Relu"}))
    return [_Edge(x, node)] if "QuantizeLinear" in map(kind_of, readers) else []


def _float_linear(node: Node, place: _Place) -> list[_Edge]:
    """The source of a Linear was a Gemm, or became one in the optimiser, unless it is a bare MatMul."""
    is_bare = node.input(2) is OMITTED and node.notes is not None and bool(node.notes.absorbed)
    return [] if is_bare else _float_weight(node, place)


def _dequantized_name(edge: _Edge) -> str:
    """The name of the dequantised value behind an edge, which is the same before and after lowering."""
    origin = _origin(edge.value, _MOVING)
    return (origin.outputs[0] if origin else edge.value).name


def _any_of(*hazards: _Hazard) -> _Hazard:
    return lambda node, place: [edge for hazard in hazards for edge in hazard(node, place)]


_FAULTS: dict[str, _Hazard] = {
    "Cast": _cast_into_normalization,
    "DequantizeLinear": _moved_int8,
    "Gemm": _nested_quantized_product,
    "MatMul": _any_of(_transposed_times_vector, _nested_quantized_product),
}
"""The patterns with which a model does not load, or gives wrong results."""

_LOSSES: dict[str, _Hazard] = {
    "Conv": _float_weight,
    "ConvTranspose": _float_weight,
    "Gemm": _any_of(_float_weight, _quantized_gemm),
    "Linear": _any_of(_float_linear, _quantized_product),
    "MatMul": _quantized_product,
}
"""The patterns in which the optimiser gives up precision for speed."""
