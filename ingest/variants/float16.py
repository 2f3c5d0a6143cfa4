"""Which nodes can compute in float16, and which must not be touched at all.

Products go to float16. A node that moves elements, or combines a few, follows if all that it reads is float16
or fits it. Every other node stays: so do sums, powers, attentions, and what meets a mask or an epsilon.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from ingest import ops
from ingest.check.comparison import finite_peak
from ingest.ir import DType, Node, TensorData, Value
from ingest.ops.recurrent import Recurrent
from ingest.variants.encodings import HALF
from ingest.variants.roles import weight_behind

PRODUCTS = (ops.MatMul, ops.Linear, ops.Gemm, ops.Einsum, ops.Conv, ops.ConvTranspose, Recurrent)
_FOLLOWERS = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Abs, ops.Min, ops.Max, ops.Where, ops.Clip),
    *(ops.Relu, ops.LeakyRelu, ops.PRelu, ops.Elu, ops.Selu, ops.Gelu, ops.Erf, ops.Tanh, ops.Sigmoid),
    *(ops.HardSigmoid, ops.HardSwish, ops.MaxPool, ops.GlobalMaxPool, ops.AveragePool, ops.Resize),
    *(ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Expand, ops.Tile, ops.Pad),
    *(ops.Concat, ops.Split, ops.Slice, ops.Gather, ops.Identity, ops.DepthToSpace, ops.SpaceToDepth),
    *(ops.LayerNormalization, ops.RMSNormalization),  # which keep their statistics wider
)
_NEED_EXACT_INPUTS = (
    *(ops.Sin, ops.Cos, ops.Tan),
    *(ops.Floor, ops.Ceil, ops.Round, ops.Mod, ops.Equal, ops.Range),
)


def narrowed_inputs(node: Node) -> list[int]:
    """The positions of the inputs that change their dtype if the node computes in float16."""
    data = node.inputs[:1] if isinstance(node.op, ops.Resize) else node.inputs
    return [index for index, value in enumerate(data) if value.dtype is DType.FLOAT32]


def sensitive_nodes(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that compute sizes, scales, angles or stored statistics, back to the nearest layer."""
    bindings = (zip(graph.captures, outer, strict=True) for node in nodes for graph, outer in node.bindings())
    outer_values = dict(pair for pairs in bindings for pair in pairs)
    waiting, found = [value for node in nodes for value in _exact_inputs(node)], set[Node]()
    while waiting:
        if (value := waiting.pop()) in outer_values:
            waiting.append(outer_values[value])
        elif value.dtype.is_float and (node := value.producer) and node not in found and not _is_layer(node):
            found.add(node)
            waiting += [*node.inputs, *(output for graph in node.op.subgraphs() for output in graph.outputs)]
    untouched = (*_NEED_EXACT_INPUTS, ops.BatchNormalization)
    return found | {node for node in nodes if isinstance(node.op, untouched)}


def _exact_inputs(node: Node) -> list[Value]:
    if isinstance(node.op, _NEED_EXACT_INPUTS) or (isinstance(node.op, ops.Cast) and node.op.to.is_integer):
        return node.inputs
    return node.inputs[1:] if isinstance(node.op, ops.Resize) else []


def _is_layer(node: Node) -> bool:
    """Whether the node is a product or reads a table. Positions times frequencies are no layer."""
    if isinstance(node.op, PRODUCTS):
        return not _is_outer_product(node)
    reads_weights = isinstance(node.op, ops.Gather) or node.op.domain == "com.microsoft"
    return reads_weights and any(weight_behind(value) and (value.rank or 0) > 1 for value in node.inputs)


def _is_outer_product(node: Node) -> bool:
    if isinstance(node.op, ops.Einsum):
        return node.outputs[0].rank == sum(value.rank or 0 for value in node.inputs)
    return isinstance(node.op, ops.MatMul | ops.Linear) and (node.inputs[0].shape or ())[-1:] == (1,)


def half_nodes(
    nodes: Sequence[Node],
    excluded: Container[Node],
    fits: Callable[[TensorData], bool],
    starts: Sequence[Value] = (),
) -> set[Node]:
    """Those of `nodes`, which are in order, that can compute in float16.

    `fits` tells whether float16 holds a weight. `starts` are values to treat as float16 from the start.
    """
    found, is_half = set[Node](), set(starts)
    for node in nodes:
        read = [node.inputs[index] for index in narrowed_inputs(node)]
        computed = [value for value in read if not value.is_constant and weight_behind(value) is None]
        if isinstance(node.op, PRODUCTS):
            can = not any(map(_is_fake_quantized, computed))
        else:
            is_fed = is_half.issuperset(computed) if computed else _is_layer(node)
            can = isinstance(node.op, _FOLLOWERS) and is_fed and not _is_square(node)
        is_typed = all(value.dtype or value.is_omitted for value in (*node.inputs, *node.outputs))
        if can and read and is_typed and node not in excluded and all(_fits(value, fits) for value in read):
            found.add(node)
            is_half.update(node.outputs)
    return found


def _fits(value: Value, fits: Callable[[TensorData], bool]) -> bool:
    if (weight := weight_behind(value)) is not None:
        return weight.dtype is DType.FLOAT16 or fits(weight)
    return not value.is_constant or HALF.holds(finite_peak(value.numpy()))


def _is_square(node: Node) -> bool:
    """A square overflows from 256 on."""
    return isinstance(node.op, ops.Mul) and node.inputs[0] is node.inputs[1]


def _is_fake_quantized(value: Value) -> bool:
    """Whether it is a quantised activation, whose reader a runtime computes in integers."""
    node = value.producer
    return bool(node and isinstance(node.op, ops.DequantizeLinear) and _is_quantized_here(node.inputs[0]))


def _is_quantized_here(codes: Value) -> bool:
    return codes.producer is not None and isinstance(codes.producer.op, ops.QuantizeLinear)
