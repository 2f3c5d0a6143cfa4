"""Where an export must allow for how onnxruntime loads a model."""

from __future__ import annotations

from ingest import ops
from ingest.ir import DType, Graph, Node, TensorType, Value
from ingest.ops import random
from ingest.ops.movement import Movement
from ingest.phases.builder import Builder

_LOOKED_THROUGH = (Movement, ops.MaxPool, ops.Identity, ops.Cast, ops.Dropout, ops.If)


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


def fails_from_opset_22(graph: Graph) -> bool:
    """Whether the graph draws random numbers, for which onnxruntime has no kernels from then on."""
    return any(node.op.op_type in random.__all__ for node in graph.walk())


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
