"""Operators that keep the order of the elements and change only the shape."""

from __future__ import annotations

from functools import lru_cache

from ingest import ops
from ingest.ir import DType, Expr, Node, Shape, Value, dims
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import VIEWS, ints, keeps_shape, made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage


@lru_cache(maxsize=1 << 10)
def literal_target(source: Shape, shape: Shape, inferred: int | None = None) -> tuple[int, ...] | None:
    """A constant target that turns `source` into `shape` at every size.

    A -1 fails beside a dim of 0, so it needs the others to be positive, or to be at `inferred` already.
    """
    target = [
        size if isinstance(size, int) and size else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    if -1 not in target:
        return tuple(target)
    axis = target.index(-1)
    is_safe = axis == inferred or all(dims.at_most(1, size) for size in shape[:axis] + shape[axis + 1 :])
    return tuple(target) if is_safe and target.count(-1) == 1 else None


def _inferred_axis(node: Node) -> int | None:
    """Where the node has a -1 that fails beside a dim of 0. Under `allowzero`, onnxruntime lets it pass."""
    is_plain = isinstance(node.op, ops.Reshape) and not node.op.allowzero
    entries = node.inputs[1].elements if is_plain else None
    return entries.index(-1) if entries and -1 in entries else None


def _as_reshape(x: Value, node: Node, editor: Editor) -> Instead | None:
    """The node's result as a Reshape of `x` to a constant target."""
    shape = node.outputs[0].shape
    target = None if shape is None else literal_target(x.shape or (), shape, _inferred_axis(node))
    return None if target is None else Instead(ops.Reshape(), [x, editor.vector(target)])


def constant_target(op: ops.Reshape, node: Node, editor: Editor) -> Outcome:
    """A computed target is a constant with 0 and -1, where the shapes prove it."""
    return None if node.inputs[1].is_constant else _as_reshape(node.inputs[0], node, editor)


def _without_ones(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 by which `long` exceeds `short`, if that is all the difference."""
    added: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(added) :][:1] != (size,):
            added.append(axis)
    is_all = len(long) - len(added) == len(short) and all(long[axis] == 1 for axis in added)
    return added if is_all else None


def _moved_ones(source: Shape, shape: Shape) -> tuple[int, ...] | None:
    """The permutation that turns `source` into `shape` and keeps the order of the dims other than 1."""
    kept = _without_ones(source)
    if len(source) != len(shape) or [source[axis] for axis in kept] != [n for n in shape if n != 1]:
        return None
    others, ones = iter(kept), (axis for axis, size in enumerate(source) if size == 1)
    return tuple(next(ones if size == 1 else others) for size in shape)


def _is_view(node: Node) -> bool:
    """Whether the node leaves the elements in their order."""
    if not isinstance(node.op, ops.Transpose):
        return True
    return (shape := node.inputs[0].shape) is not None and _moves_only_ones(shape, node.op.perm)


@lru_cache(maxsize=1 << 10)
def _moves_only_ones(shape: Shape, perm: tuple[int, ...] | None) -> bool:
    order = [axis for axis in perm or reversed(range(len(shape))) if shape[axis] != 1]
    return order == sorted(order)


def _has_every_view(dtype: DType) -> bool:
    """For floats of 8 bits and packed types, onnxruntime has some of these operators and not others."""
    return dtype.is_native or dtype is DType.BFLOAT16


def _from(x: Value, node: Node, editor: Editor) -> Outcome:
    """One view of `x` with the shape of the node's result."""
    source, shape = x.shape, node.outputs[0].shape
    if source is not None and source == shape:
        return x
    if not _has_every_view(x.dtype):
        if not isinstance(node.op, ops.Reshape):
            return None
    elif source is not None and shape is not None:
        if axes := _added_ones(source, shape):
            return Instead(ops.Unsqueeze(), [x, editor.vector(axes)])
        if axes := _added_ones(shape, source):
            return Instead(ops.Squeeze(), [x, editor.vector(axes)])
        if perm := _moved_ones(source, shape):
            return Instead(ops.Transpose(perm=perm), [x])
    if (reshape := _as_reshape(x, node, editor)) is not None:
        return reshape
    if isinstance(node.op, ops.Reshape) and (node.op.allowzero or _has_no_zero(node.inputs[1])):
        return Instead(node.op, [x, node.inputs[1]])
    return None


def _has_no_zero(target: Value) -> bool:
    """Whether a target is sure to copy no dim of its input."""
    entries = target.elements
    return entries is not None and all(
        isinstance(entry, int | Expr) and dims.differ(entry, 0) for entry in entries
    )


def view_of_view(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """Only the last of two views matters. A Transpose that moves nothing but dims of 1 is a view."""
    inner = made_by(node.inputs[0], (*VIEWS, ops.Transpose))
    if inner is None or not _is_view(node):
        return None
    return _from(inner.inputs[0], node, editor) if _is_view(inner) else _regrouped_transpose(inner, node)


def _runs(source: Shape, merged: Shape) -> list[range] | None:
    """The run of axes of `source` that each dim of `merged` is the product of."""
    runs, end = [], 0
    for size in merged:
        start = end
        while dims.product(source[start:end]) != size:
            if (end := end + 1) > len(source):
                return None
        runs.append(range(start, end))
    return runs if end == len(source) else None


def _regrouped_transpose(turn: Node, node: Node) -> Instead | None:
    """A view that merges dims or adds dims of 1, a Transpose, and a view that undoes it are one Transpose."""
    view, merged = made_by(turn.inputs[0], VIEWS), turn.inputs[0].shape
    if view is None or merged is None or not isinstance(turn.op, ops.Transpose):
        return None
    x, shape = view.inputs[0], node.outputs[0].shape
    if x.shape is None or shape is None or len(shape) != x.rank or (runs := _runs(x.shape, merged)) is None:
        return None
    perm = tuple(axis for index in turn.op.perm or reversed(range(len(runs))) for axis in runs[index])
    is_undone = tuple(x.shape[axis] for axis in perm) == shape
    return Instead(ops.Transpose(perm=perm), [x], absorbs=[turn]) if is_undone else None


def transpose_of_ones(op: ops.Transpose, node: Node, editor: Editor) -> Value | None:
    """Exchanging dims of 1 changes nothing."""
    return node.inputs[0] if keeps_shape(node, node.inputs[0]) and _is_view(node) else None


def reshape_as_transpose(op: ops.Reshape, node: Node, editor: Editor) -> Outcome:
    """A Reshape that only moves dims of 1 is a Transpose, which needs no target and merges with others."""
    x, shape = node.inputs[0], node.outputs[0].shape
    source = x.shape
    if source is None or shape is None or 1 not in shape or source == shape or not _has_every_view(x.dtype):
        return None
    perm = _moved_ones(source, shape)
    return None if perm is None else Instead(ops.Transpose(perm=perm), [x])


def ones_without_target(op: ops.Reshape, node: Node, editor: Editor) -> Outcome:
    """A Reshape that only adds or drops dims of 1 needs no computed target."""
    outcome = None if ints(node.inputs[1]) is not None else _from(node.inputs[0], node, editor)
    return outcome if isinstance(outcome, Instead) and not isinstance(outcome.op, ops.Reshape) else None


RULES = [
    Rule("reshape-target", constant_target, ops.Reshape, Stage.TARGETS),
    Rule("no-op", transpose_of_ones, ops.Transpose),
    Rule("chains", view_of_view, (*VIEWS, ops.Transpose)),
    Rule("reshape-as-transpose", reshape_as_transpose, ops.Reshape),
    Rule("reshape-target", ones_without_target, ops.Reshape),
]
