"""Where an export must allow for how onnxruntime loads a model."""

from __future__ import annotations

from collections.abc import Container

from ingest import ops
from ingest.ir import DType, Graph, Node, TensorType, Value
from ingest.ops import random
from ingest.ops.movement import Movement
from ingest.phases.builder import Builder

_LOOKED_THROUGH = (Movement, ops.MaxPool, ops.Identity, ops.Cast, ops.Dropout, ops.If)

_OPSETS = frozenset(range(100))
_FLOAT8 = (DType.FLOAT8_E4M3FN, DType.FLOAT8_E4M3FNUZ, DType.FLOAT8_E5M2, DType.FLOAT8_E5M2FNUZ)
_FLOAT32_ONLY = ("Elu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Softplus", "Softsign", "ThresholdedRelu")

_GAPS: dict[str, tuple[Container[DType], Container[int]]] = {
    # Its kernels for these skip some opsets, or end early.
    "Clip": ([DType.FLOAT64], [11]),
    "GridSample": ([DType.FLOAT64], range(20)),
    "IsNaN": ([DType.BFLOAT16], range(20)),
    **dict.fromkeys(("CenterCropPad", "Pad"), ([DType.BFLOAT16], range(21))),
    **dict.fromkeys(("Reshape", "Shape"), (_FLOAT8, range(21))),
    **dict.fromkeys((*random.__all__, "GlobalLpPool", "MaxRoiPool", "RoiAlign"), ([*DType], range(22, 100))),
    # With no kernel it runs ONNX's function body, but only at the opsets for which that was written.
    **dict.fromkeys(_FLOAT32_ONLY, ([DType.FLOAT64], _OPSETS - {18})),
    "LeakyRelu": ([DType.FLOAT64], _OPSETS - {16, 17, 18}),
    "PRelu": ([DType.FLOAT64, DType.INT32, DType.UINT32, DType.INT64], _OPSETS - {16, 17, 18}),
    "Relu": ([DType.INT64], _OPSETS - {18}),
    "Swish": ([*DType], _OPSETS - {24}),
    # It prefers the body to a cast, and the body adds a float32.
    "MeanVarianceNormalization": ([DType.FLOAT16], [13, 18]),
}
"""For what onnxruntime 1.32 loads at some opsets only: the first input's dtypes, and the opsets that fail."""


def is_in_gap(node: Node, opset: int) -> bool:
    """Whether onnxruntime cannot load the node at this opset, though it can at another."""
    dtypes, opsets = _GAPS.get(node.op.op_type, ((), ()))
    return opset in opsets and not node.op.identity[0] and node.input(0).dtype in dtypes


def source_is_in_gap(graph: Graph, opset: int) -> bool:
    """Whether the source has such a node itself, and so was made for another runtime."""
    return any(is_in_gap(node, opset) and not (node.notes and node.notes.absorbed) for node in graph.walk())


def fails_from_opset_21(graph: Graph) -> bool:
    """Whether onnxruntime's optimiser may move an int8 quantisation across a node that only moves data.

    From opset 21 on it gives the copy an `output_dtype`, later turns the pair into uint8 without changing
    that, and then refuses its own graph.
    """
    for node in graph.walk():
        if isinstance(node.op, ops.DequantizeLinear) and node.inputs[0].dtype is DType.INT8:
            users = node.outputs[0].users
            if any(_moves(user) and not _is_quantized(user.outputs[0]) for user in users):
                return True
        elif isinstance(node.op, ops.QuantizeLinear) and node.outputs[0].dtype is DType.INT8:
            producer = node.inputs[0].producer
            if producer and _moves(producer) and not _is_dequantized(producer.input(0)):
                return True
    return False


def fails_from_opset_17(graph: Graph) -> bool:
    """Whether a Cast from float16 leads into a layer normalisation that is spelled out.

    From opset 17 on, onnxruntime fuses both into a LayerNormalization of mixed dtypes, and then refuses that.
    """
    casts = (node for node in graph.walk() if isinstance(node.op, ops.Cast))
    return any(node.inputs[0].dtype is DType.FLOAT16 and is_centred(node.outputs[0]) for node in casts)


def is_centred(value: Value) -> bool:
    """Whether its mean may be taken and subtracted, as at the start of a layer normalisation."""
    return {ops.ReduceMean, ops.Sub} <= {type(user.op) for user in value.users}


def needs_scalars(node: Node) -> bool:
    """Whether it is a Range of constants, for which onnxruntime no longer takes vectors of one element."""
    return isinstance(node.op, ops.Range) and all(value.is_constant for value in node.inputs)


def _moves(node: Node) -> bool:
    return isinstance(node.op, _LOOKED_THROUGH) or getattr(node.op, "views_input", False)


def _is_quantized(value: Value) -> bool:
    return not value.is_output and all(isinstance(user.op, ops.QuantizeLinear) for user in value.users)


def _is_dequantized(value: Value) -> bool:
    return value.producer is not None and isinstance(value.producer.op, ops.DequantizeLinear)


def without_shape(value: Value, emit: Builder, opset: int) -> Value:
    """`value`, by a way that no shape inference follows.

    A runtime refuses the whole model once it sees that a node cannot run, even in a branch that is never
    taken, and the exported types may show it what the source's did not.
    """
    if value.rank is None or opset < 9:
        return value
    shape = Value(f"{value.name}/Shape", TensorType(DType.INT64, (value.rank,)))
    emit.nodes.append(Node(ops.Shape(), [value], [shape]))  # the builder would fold it
    every = emit.add(ops.Greater(), shape, emit.constant(-1, DType.INT64))
    return emit.add(ops.Reshape(allowzero=opset >= 14), value, emit.add(ops.Compress(), shape, every))
