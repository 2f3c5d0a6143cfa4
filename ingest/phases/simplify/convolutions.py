"""Folds a constant scale and shift of each channel into the convolution before it. This changes weights."""

from __future__ import annotations

import numpy as np

from ingest import ops
from ingest.ir import OMITTED, MemoryData, Node, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.dtypes import Array
from ingest.phases.budget import Budget
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import FLOATS, VIEWS, either_way, has_one_use, made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

MOST_WEIGHT_BYTES = 64 << 20
"""A scaled weight is held in memory."""

_MOVES = (*VIEWS, ops.MaxPool, ops.Pad, ops.Slice, ops.Transpose)
_MOST_MOVES = 16


def _is_dequantized(value: Value) -> bool:
    """Whether a DequantizeLinear gives `value`, maybe by way of nodes that only move its elements."""
    for _ in range(_MOST_MOVES):
        if (move := made_by(value, _MOVES)) is None:
            break
        value = move.inputs[0]
    return made_by(value, ops.DequantizeLinear) is not None


def _channels(value: Value) -> int | None:
    """How many channels `value` has, if it comes from a convolution of constants that serves nothing else.

    One with a dequantised input is left alone: if a QuantizeLinear came to follow it, onnxruntime would round
    its weight to int8.
    """
    conv = made_by(value, (ops.Conv, ops.ConvTranspose))
    if conv is None or not has_one_use(value) or value.dtype not in FLOATS or not value.shape:
        return None
    if _is_dequantized(conv.inputs[0]):
        return None
    weight, bias, count = conv.inputs[1], conv.input(2), value.shape[1]
    has_constants = weight.is_constant and (bias is OMITTED or (bias.is_constant and bias.shape == (count,)))
    return count if has_constants and isinstance(count, int) and count else None


def _scaled(conv: Node, scale: Array, budget: Budget) -> Array | None:
    weight = conv.inputs[1]
    size = weight.data.nbytes if weight.data else 0
    if size > (MOST_WEIGHT_BYTES if has_one_use(weight) else INLINE_BYTES) or size > budget.scaled:
        return None
    if size > INLINE_BYTES and not isinstance(weight.data, MemoryData):  # else the result replaces it
        budget.scaled -= size
    array = weight.numpy()
    if isinstance(conv.op, ops.ConvTranspose):  # its weight is [in, out / group, ...]
        group = conv.op.group
        if len(array) % group:
            return None
        grouped = array.reshape(group, len(array) // group, array.shape[1], -1)
        return (grouped * scale.reshape(group, 1, -1, 1)).reshape(array.shape)
    return np.asarray(array * scale.reshape(-1, *[1] * (array.ndim - 1)))


def _folded(value: Value, scale: Array | None, shift: Array | None, editor: Editor) -> Outcome:
    """Conv(x, W, b) * scale + shift = Conv(x, W * scale, b * scale + shift), up to rounding."""
    conv = value.producer
    assert conv is not None and isinstance(conv.op, ops.Op)
    inputs = [conv.inputs[0], conv.inputs[1], conv.input(2)]
    bias = None if inputs[2] is OMITTED else inputs[2].numpy().astype(np.float64)
    changed: dict[int, Array | None] = {}
    if scale is not None:
        changed[1], bias = _scaled(conv, scale, editor.builder.budget), None if bias is None else bias * scale
    if shift is not None or bias is not None:
        changed[2] = np.asarray(sum(term for term in (bias, shift) if term is not None))
    for index, array in changed.items():
        if array is None or not np.isfinite(array := array.astype(value.dtype.numpy)).all():
            return None
        inputs[index] = editor.builder.constant(array)
    return Instead(conv.op, inputs[: 2 + (inputs[2] is not OMITTED)], absorbs=[conv])


@np.errstate(all="ignore")
def batch_normalization(op: ops.BatchNormalization, node: Node, editor: Editor) -> Outcome:
    """With fixed statistics, it is a scale and a shift."""
    x, *given = node.inputs
    count = _channels(x)
    if op.training_mode or count is None or not all(v.is_constant and v.shape == (count,) for v in given):
        return None
    gain, offset, mean, variance = (value.numpy().astype(np.float64) for value in given)
    scale = gain / np.sqrt(variance + op.epsilon)
    return _folded(x, scale, offset - mean * scale, editor)


@np.errstate(all="ignore")
def arithmetic(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """Conv + c, Conv - c, Conv * c and Conv / c, where c varies only by channel."""
    commutes = isinstance(op, ops.Add | ops.Mul)
    for x, constant in either_way(node) if commutes else [(node.inputs[0], node.inputs[1])]:
        if (
            constant.data is None
            or (count := _channels(x)) is None
            or (rank := x.rank or 0) < len(constant.data.shape)
        ):
            continue
        first, channels, *spatial = ((1,) * rank + constant.data.shape)[-rank:]
        if {first, *spatial} != {1} or channels not in (1, count):
            continue
        numbers = np.broadcast_to(constant.numpy().astype(np.float64).ravel(), count)
        if isinstance(op, ops.Add | ops.Sub):
            return _folded(x, None, numbers if commutes else -numbers, editor)
        return _folded(x, numbers if commutes else 1 / numbers, None, editor)
    return None


RULES = [
    Rule("fold-into-conv", batch_normalization, ops.BatchNormalization, Stage.COALESCE),
    Rule("fold-into-conv", arithmetic, (ops.Add, ops.Sub, ops.Mul, ops.Div), Stage.COALESCE),
]
