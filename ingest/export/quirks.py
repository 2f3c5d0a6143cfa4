"""Where an export must allow for how onnxruntime loads a model."""

from __future__ import annotations

from collections.abc import Container

from ingest import ops
from ingest.ir import OMITTED, DType, Graph, Node, TensorType, Value
from ingest.ops import random
from ingest.phases.builder import Builder

_OPSETS = frozenset(range(100))
_FLOAT8 = (DType.FLOAT8_E4M3FN, DType.FLOAT8_E4M3FNUZ, DType.FLOAT8_E5M2, DType.FLOAT8_E5M2FNUZ)
_FLOAT32_ONLY = ("Elu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Softplus", "Softsign", "ThresholdedRelu")

_GAPS: dict[str, tuple[Container[DType], Container[int]]] = {
    # Its kernels for these skip some opsets, or end early.
    "Clip": ([DType.FLOAT64], [11]),
    "GridSample": ([DType.FLOAT64], range(20)),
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

_BFLOAT16_OPSETS: dict[str, Container[int]] = {
    **dict.fromkeys(("Concat", "Flatten", "Gather", "GatherElements", "GatherND", "Size"), _OPSETS),
    **dict.fromkeys(("Compress", "LayerNormalization", "Reshape", "ReverseSequence", "Shape"), _OPSETS),
    **dict.fromkeys(("ScatterElements", "ScatterND", "Shrink", "Sign", "Slice", "Split"), _OPSETS),
    **dict.fromkeys(("Squeeze", "TensorScatter", "Transpose", "Unsqueeze"), _OPSETS),
    **dict.fromkeys(("IsInf", "IsNaN"), range(20, 100)),
    **dict.fromkeys(("CenterCropPad", "Pad"), range(21, 100)),
    **dict.fromkeys(("Celu", "Einsum", "Unique"), range(28, 100)),
    "ReduceLogSumExp": [18],
}
"""The operators that it runs on bfloat16, and at which opsets. It has no arithmetic for that dtype."""

_DTYPE_BOUND = (ops.BitCast, ops.Cast, ops.CastLike, ops.Identity, ops.QuantizeLinear)
"""What cannot be computed in another dtype, or need not be."""


def is_in_gap(node: Node, opset: int) -> bool:
    """Whether onnxruntime cannot load the node at this opset, though it can at another or in another form."""
    dtypes, opsets = _GAPS.get(node.op.op_type, ((), ()))
    is_listed = opset in opsets and not node.op.identity[0] and node.input(0).dtype in dtypes
    return is_listed or _lacks_bfloat16(node, opset)


def source_is_in_gap(graph: Graph, opset: int) -> bool:
    """Whether the source has such a node itself, and so was made for another runtime."""
    return any(
        _lacks_bfloat16(node, opset) if node.notes and node.notes.absorbed else is_in_gap(node, opset)
        for node in graph.walk()
    )


def _lacks_bfloat16(node: Node, opset: int) -> bool:
    return can_widen(node) and opset not in _BFLOAT16_OPSETS.get(node.op.op_type, ())


def can_widen(node: Node) -> bool:
    """Whether the node works on tensors of bfloat16, and gives the same by way of float32."""
    if not any(value.dtype is DType.BFLOAT16 for value in node.inputs):
        return False
    op, values = node.op, (value for value in (*node.inputs, *node.outputs) if value is not OMITTED)
    is_plain = op.pure and not op.identity[0] and not op.subgraphs() and not isinstance(op, _DTYPE_BOUND)
    return is_plain and all(value.dtype for value in values)


def widen(node: Node, emit: Builder) -> list[Value]:
    """The results of a node that `can_widen`, computed in float32 and rounded once."""
    assert isinstance(node.op, ops.Op)
    cast = ops.Cast(to=DType.FLOAT32)
    inputs = [emit.add(cast, value) if value.dtype is DType.BFLOAT16 else value for value in node.inputs]
    results = emit.add_many(node.op, inputs, len(node.outputs))
    return [
        new if old is OMITTED or new.dtype is old.dtype else emit.add(ops.Cast(to=old.dtype), new)
        for old, new in zip(node.outputs, results, strict=True)
    ]


def is_less_stable(node: Node, graph: Graph) -> bool:
    """Whether it is a GroupNormalization that `fuse` has made.

    onnxruntime takes the variance as the mean square less the squared mean, which is wrong or negative
    beside a large mean. The source's nodes need not have that fault.
    """
    return isinstance(node.op, ops.GroupNormalization) and node.spelling is None and "fuse" in graph.passes


def needs_scalars(node: Node) -> bool:
    """Whether it is a Range of constants, for which onnxruntime no longer takes vectors of one element."""
    return isinstance(node.op, ops.Range) and all(value.is_constant for value in node.inputs)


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
