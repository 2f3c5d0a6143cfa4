"""Expansions of the operators that read a shape, or give the same elements another shape or order."""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, known_array, reshaped
from ingest.ir import DType, Node, SequenceType, TensorType
from ingest.ops.emitting import known_dtype, known_rank
from ingest.ops.rules import INT64_MAX, normal_axes
from ingest.phases.builder import Builder
from ingest.phases.simplify.views import literal_target
from ingest.tracing.replacements import Rewrite
from ingest.tracing.traced import Traced


def shape(node: Node, x: Traced) -> Any:
    """A static shape is a constant, and a part of a shape is a Slice of the whole."""
    op = cast(ops.Shape, node.op)
    if (result := op(x)).value.is_constant:
        return result
    if op == ops.Shape():
        return None
    return ops.Slice()(ops.Shape()(x), [op.start], [INT64_MAX if op.end is None else op.end], [0])


def size_by_reduction(node: Node, x: Traced) -> Any:
    return ops.ReduceProd(keepdims=False)(ops.Shape()(x))


def size_by_products(node: Node, x: Traced) -> Any:
    return None if x.value.rank is None else x.size


def reshape_with_zeros(node: Node, x: Traced, target: Traced) -> Any:
    """A Reshape whose 0 means 0. The input first gets a 0 in each such place, for the Reshape to copy."""
    if not cast(ops.Reshape, node.op).allowzero:
        return None
    is_positive = converted(converted(target, DType.BOOL), DType.INT64)
    spread = ops.Expand()(ops.Reshape()(x, [-1]), ops.Concat(axis=0)(is_positive, [1]))
    return ops.Reshape()(spread, target)


def reshape_by_flatten(node: Node, x: Traced, target: Traced) -> Any:
    for axis in range(0 if x.value.rank is None else x.ndim + 1):
        if (flat := ops.Flatten(axis=axis)(x)).value.shape == node.outputs[0].shape:
            return flat
    return None


def reshape_by_axes(node: Node, x: Traced, target: Traced) -> Any:
    """A Reshape that only drops and adds dims of 1 is a Squeeze and an Unsqueeze."""
    source, result = x.value.shape, node.outputs[0].shape
    if source is None or result is None or [n for n in source if n != 1] != [n for n in result if n != 1]:
        return None
    dropped, added, before, after = [], [], 0, 0
    while before < len(source) or after < len(result):
        if source[before : before + 1] == result[after : after + 1]:
            before, after = before + 1, after + 1
        elif source[before : before + 1] == (1,):
            dropped.append(before)
            before += 1
        else:
            added.append(after)
            after += 1
    x = ops.Squeeze()(x, dropped) if dropped else x
    return ops.Unsqueeze()(x, added) if added else x


def _by_literal_target(node: Node, x: Traced) -> Any:
    """The node's result as a Reshape to a constant target, if the types allow one."""
    result = node.outputs[0].shape
    target = None if result is None else literal_target(x.value.shape or (), result)
    return None if target is None else ops.Reshape()(x, [*target])


def flatten(node: Node, x: Traced) -> Any:
    if (result := _by_literal_target(node, x)) is not None:
        return result
    axis = cast(ops.Flatten, node.op).axis
    if x.value.rank is not None:
        return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])
    parts = ops.Shape(end=axis)(x), ops.Shape(start=axis)(x)
    return ops.Reshape(allowzero=True)(x, ops.Concat(axis=0)(*map(ops.ReduceProd(), parts)))


def _known_axes(axes: Traced | None, rank: int | None) -> list[int] | None:
    if axes is None or rank is None or not axes.value.is_constant:
        return None
    return sorted(set(normal_axes(axes.value.numpy().ravel().tolist(), rank))) or None


def _unnamed(axes: Traced, rank: Any) -> Any:
    """For each of `rank` axes, 0 if `axes` names it and else 1."""
    places = ops.Reshape()(axes, [-1, 1])
    return ops.ScatterND()(ops.Expand()(1, rank), places, ops.Reshape()(places * 0, [-1]))


def unsqueeze(node: Node, x: Traced, axes: Traced) -> Any:
    if (result := _by_literal_target(node, x)) is not None:
        return result
    sizes = ops.Shape()(x)
    is_old = _unnamed(axes, ops.Shape()(sizes) + axes.size)
    places = is_old * np.cumsum(is_old if (fixed := known_array(is_old)) is None else fixed)
    return ops.Reshape(allowzero=True)(x, ops.Gather()(ops.Concat(axis=0)([1], sizes), places))


def unsqueeze_at_end(node: Node, x: Traced, axes: Traced) -> Any:
    """The new axes are appended and then moved. That needs no Shape, since a 0 in a target copies a dim."""
    rank = node.outputs[0].rank
    if rank is None or x.value.rank is None or (added := _known_axes(axes, rank)) is None:
        return None
    return np.moveaxis(ops.Reshape()(x, [0] * x.ndim + [1] * len(added)), range(x.ndim, rank), added)


def squeeze(node: Node, x: Traced, axes: Traced | None) -> Any:
    if (result := _by_literal_target(node, x)) is not None:
        return result
    sizes = ops.Shape()(x)
    if dropped := _known_axes(axes, x.value.rank):
        target = ops.Gather()(sizes, [axis for axis in range(x.ndim) if axis not in dropped])
        return ops.Reshape(allowzero=True)(x, target)
    is_kept = sizes != 1
    if axes is not None:  # if they are empty, all dims of 1 go
        is_unnamed = converted(_unnamed(axes, ops.Shape()(sizes)), DType.BOOL)
        has_axes = axes.size > 0
        is_kept = is_unnamed if has_axes is True else is_unnamed & (is_kept | has_axes)
    return ops.Reshape(allowzero=True)(x, ops.Compress(axis=0)(sizes, is_kept))


def squeeze_at_end(node: Node, x: Any, axes: Traced | None) -> Any:
    """The reverse of `unsqueeze_at_end`."""
    if (dropped := _known_axes(axes, x.value.rank)) is None:
        return None
    kept = x.ndim - len(dropped)
    return ops.Reshape()(np.moveaxis(x, dropped, range(kept, x.ndim)), [0] * kept)


def depth_to_space(node: Node, x: Traced) -> Any:
    op = cast(ops.DepthToSpace, node.op)
    (batch, depth, height, width), side = x.shape, op.side
    depth //= side * side
    if op.mode == "DCR":
        blocks = reshaped(x, [batch, side, side, depth, height, width]).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = reshaped(x, [batch, depth, side, side, height, width]).transpose(0, 1, 4, 2, 5, 3)
    return reshaped(blocks, [batch, depth, height * side, width * side])


def space_to_depth(node: Node, x: Traced) -> Any:
    op = cast(ops.SpaceToDepth, node.op)
    (batch, depth, height, width), side = x.shape, op.side
    height, width = height // side, width // side
    order = (0, 3, 5, 1, 2, 4) if op.mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = reshaped(x, [batch, depth, height, side, width, side]).transpose(order)
    return reshaped(blocks, [batch, depth * side * side, height, width])


def sequence_copy(node: Node, x: Traced) -> Any:
    """Identity took no sequence before opset 14."""
    if not isinstance(x.type, SequenceType) or not isinstance(item := x.type.element, TensorType):
        return None
    return ops.SequenceErase()(ops.SequenceInsert()(x, np.empty(0, item.dtype.numpy)))


def _copy_by(step: Any) -> Rewrite:
    """An expansion of Identity. `step(x)` gives an operator and other inputs that leave `x` as it is."""

    def copy(node: Node, x: Traced) -> Any:
        if not isinstance(x.type, TensorType) or (found := step(x)) is None:
            return None
        op, *others = found
        builder = cast(Builder, x.scope)
        inputs = [x.value, *map(builder.constant, others)]
        # Folded, the copy of a constant would be a constant, which needs an Identity again.
        return builder.place(op, inputs, [builder.names.claim(f"{builder.hint}/copy")], folds=False)

    return copy


def _neutral(op: ops.Op, number: float) -> Rewrite:
    """A copy by arithmetic, in the dtypes for which every runtime has it."""
    usual = (DType.FLOAT32, DType.FLOAT16, DType.FLOAT64, DType.INT32, DType.INT64)
    return _copy_by(lambda x: (op, np.array(number).astype(x.dtype)) if x.value.dtype in usual else None)


_COPIES = (
    _copy_by(lambda x: (ops.Reshape(), np.zeros(known_rank(x.value), np.int64))),
    _copy_by(lambda x: (ops.Cast(to=known_dtype(x.value)),)),
    _copy_by(lambda x: (ops.Concat(axis=0),) if x.value.rank else None),
    _copy_by(lambda x: (ops.Transpose(perm=tuple(range(known_rank(x.value)))),)),
    _neutral(ops.Mul(), 1),
    _neutral(ops.Add(), -0.0),  # adding 0.0 would lose the sign of a zero
)

TABLE: Table = {
    ops.Identity: (sequence_copy, *_COPIES),
    ops.Shape: shape,
    ops.Size: (size_by_reduction, size_by_products),
    ops.Reshape: (reshape_by_axes, reshape_by_flatten, reshape_with_zeros),
    ops.Flatten: flatten,
    ops.Unsqueeze: (unsqueeze, unsqueeze_at_end),
    ops.Squeeze: (squeeze, squeeze_at_end),
    ops.DepthToSpace: depth_to_space,
    ops.SpaceToDepth: space_to_depth,
}
