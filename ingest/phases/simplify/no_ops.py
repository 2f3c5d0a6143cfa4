"""Nodes that give back their input, and outputs that nobody wants."""

from __future__ import annotations

import math

from ingest import ops
from ingest.ir import OMITTED, DType, Node, Value
from ingest.phases.simplify.editor import Editor, can_take_name
from ingest.phases.simplify.matching import VIEWS, filling, ints, keeps_shape, scalar
from ingest.phases.simplify.rule import Instead, Outcome, Rule

_SELECTING = (ops.ReduceSum, ops.ReduceMean, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin)
_UNSHIFTED = {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"}
_WITH_OPTIONAL_OUTPUTS = (
    ops.Dropout,
    ops.GRU,
    ops.LayerNormalization,
    ops.LSTM,
    ops.MaxPool,
    ops.RNN,
    ops.SoftmaxCrossEntropyLoss,
    ops.Unique,
)


def identity(op: ops.Identity, node: Node, editor: Editor) -> Outcome:
    """Identity(x) = x, unless both names must stay or a subgraph takes the result for dynamic."""
    (x,), (y,) = node.inputs, node.outputs
    return None if x.is_constant or (y.is_output and not can_take_name(x, y)) else x


def same_shape(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """A view, a repetition or a reduction of single elements changes nothing if the shape stays.

    One with computed sizes goes only when simplifying, since tools that match patterns expect it.
    """
    if not keeps_shape(node, node.inputs[0]):
        return None
    is_computed = any(not (value.is_constant or value.is_omitted) for value in node.inputs[1:])
    return None if is_computed and "fold-shapes" not in editor.builder.passes else node.inputs[0]


def one_operand(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """Concat(x) = Sum(x) = Mean(x) = Min(x) = Max(x) = x."""
    return node.inputs[0] if len(node.inputs) == 1 else None


def one_part(op: ops.Split, node: Node, editor: Editor) -> Value | None:
    """Split(x) = x if there is one part. One whose size is in doubt stays, since it checks that size."""
    x = node.inputs[0]
    is_whole = op.num_outputs == 1 or (x.shape is not None and node.outputs[0].shape == x.shape)
    return x if is_whole and len(node.outputs) == 1 else None


def empty_parts(op: ops.Concat, node: Node, editor: Editor) -> Outcome:
    """Concat(x, e) = Concat(x) where e has the length 0 on the axis, and x is no more in doubt than e."""
    shape = node.outputs[0].shape
    if shape is None:
        return None
    axis = op.axis % len(shape)
    empty = (*shape[:axis], 0, *shape[axis + 1 :])
    parts = [value for value in node.inputs if value.shape != empty]
    return Instead(op, parts) if 0 < len(parts) < len(node.inputs) else None


def same_dtype(op: ops.Cast, node: Node, editor: Editor) -> Value | None:
    """Cast(x, to) = x if x has that dtype, and no infinity that the cast would saturate."""
    x = node.inputs[0]
    return x if x.dtype is op.to and not (op.to is DType.FLOAT8_E5M2 and op.saturate) else None


def known_dtype(op: ops.CastLike, node: Node, editor: Editor) -> Outcome:
    """CastLike(x, y) = Cast(x, to) if y is known to have that dtype."""
    x, like = node.inputs
    if not like.dtype:
        return None
    return Instead(ops.Cast(to=like.dtype, saturate=op.saturate, round_mode=op.round_mode), [x])


def same_order(op: ops.Transpose, node: Node, editor: Editor) -> Value | None:
    """Transpose(x) = x if no axis moves."""
    x = node.inputs[0]
    return x if (op.perm == tuple(range(len(op.perm))) if op.perm else x.rank in (0, 1)) else None


def whole_slice(op: ops.Slice, node: Node, editor: Editor) -> Value | None:
    """A slice that steps forward and keeps the shape takes everything."""
    steps = () if node.input(4) is OMITTED else ints(node.inputs[4])
    return same_shape(op, node, editor) if steps is not None and min(steps, default=1) > 0 else None


def whole_gather(op: ops.Gather, node: Node, editor: Editor) -> Value | None:
    """Gather(x, [0, 1, ..., n - 1]) = x on an axis of length n."""
    indices = ints(node.inputs[1])
    return same_shape(op, node, editor) if indices and indices == tuple(range(len(indices))) else None


def no_padding(op: ops.Pad, node: Node, editor: Editor) -> Value | None:
    """Pad(x, 0) = x."""
    return node.inputs[0] if filling(node.inputs[1]) == 0 else None


def no_bounds(op: ops.Clip, node: Node, editor: Editor) -> Value | None:
    """Clip(x, -inf, inf) = x. An omitted bound is the largest finite number, so it clips only floats."""
    x, low, high = node.inputs[0], node.input(1), node.input(2)
    if x.dtype.is_integer:
        return x if low is high is OMITTED else None
    return x if (scalar(low), scalar(high)) == (-math.inf, math.inf) else None


def same_scale(op: ops.Resize, node: Node, editor: Editor) -> Value | None:
    """Resize(x) = x if every scale is 1 and the coordinates are not shifted."""
    has_sizes = node.input(3) is not OMITTED and op.keep_aspect_ratio_policy == "stretch"
    is_unit = has_sizes or filling(node.input(2)) == 1
    is_plain = op.coordinate_transformation_mode in _UNSHIFTED
    return same_shape(op, node, editor) if is_unit and is_plain else None


def unit_window(op: ops.MaxPool | ops.AveragePool, node: Node, editor: Editor) -> Value | None:
    """A pool is no change if its window is one element that visits each once."""
    is_unit = {*op.kernel_shape, *(op.strides or ())} == {1} and not any(op.pads or ())
    return node.inputs[0] if is_unit else None


def not_training(op: ops.Dropout, node: Node, editor: Editor) -> Value | None:
    """Dropout(x) = x unless it trains. The driver keeps it for a mask that is used."""
    return node.inputs[0] if node.input(2) is OMITTED or node.inputs[2].elements == (0,) else None


def unused_outputs(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """An optional output that nothing reads need not be computed. Recurrent layers may omit any."""
    first = 0 if isinstance(op, ops.LSTM | ops.GRU | ops.RNN) else 1
    if all(value.is_used or value is OMITTED for value in node.outputs[first:]):
        return None
    node.outputs[first:] = [value if value.is_used else OMITTED for value in node.outputs[first:]]
    while node.outputs[-1] is OMITTED:
        node.outputs.pop()
    return Instead(op, node.inputs)


RULES = [
    Rule("identity", identity, ops.Identity),
    Rule("unused-outputs", unused_outputs, _WITH_OPTIONAL_OUTPUTS, sees_impure=True),
    Rule("no-op", same_shape, (*VIEWS, ops.Expand, ops.Tile, *_SELECTING)),
    Rule("no-op", one_operand, (ops.Concat, ops.Sum, ops.Mean, ops.Min, ops.Max)),
    Rule("no-op", one_part, ops.Split),
    Rule("no-op", empty_parts, ops.Concat),
    Rule("no-op", same_dtype, ops.Cast),
    Rule("no-op", known_dtype, ops.CastLike),
    Rule("no-op", same_order, ops.Transpose),
    Rule("no-op", whole_slice, ops.Slice),
    Rule("no-op", whole_gather, ops.Gather),
    Rule("no-op", no_padding, ops.Pad),
    Rule("no-op", no_bounds, ops.Clip),
    Rule("no-op", same_scale, ops.Resize),
    Rule("no-op", unit_window, (ops.MaxPool, ops.AveragePool)),
    Rule("no-op", not_training, ops.Dropout, sees_impure=True),
]
