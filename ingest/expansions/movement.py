"""Expansions of the operators that move, select or measure elements."""

from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, computed_as, converted, like, size_of
from ingest.ir import DType, Node, SequenceType, TensorType
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_numbers, known_rank
from ingest.ops.rules import INT64_MAX
from ingest.tracing.traced import Traced


def sequence_copy(node: Node, x: Traced) -> Any:
    """Identity took no sequence before opset 14."""
    if not isinstance(x.type, SequenceType) or not isinstance(item := x.type.element, TensorType):
        return None
    return ops.SequenceErase()(ops.SequenceInsert()(x, np.empty(0, item.dtype.numpy)))


def part_of_shape(node: Node, x: Traced) -> Any:
    op = cast(ops.Shape, node.op)
    if op == ops.Shape():
        return None
    return ops.Slice()(ops.Shape()(x), [op.start], [INT64_MAX if op.end is None else op.end], [0])


def reshape_with_zeros(node: Node, x: Traced, target: Traced) -> Any:
    """A Reshape whose 0 means 0. The input first gets a 0 in each such place, for the Reshape to copy."""
    if not cast(ops.Reshape, node.op).allowzero:
        return None
    is_positive = converted(converted(target, DType.BOOL), DType.INT64)
    spread = ops.Expand()(ops.Reshape()(x, [-1]), ops.Concat(axis=0)(is_positive, [1]))
    return ops.Reshape()(spread, target)


def long_indices(node: Node, x: Traced, indices: Traced, *updates: Traced) -> Any:
    if indices.value.dtype is not DType.INT32:
        return None
    return cast(ops.Op, node.op)(x, converted(indices, DType.INT64), *updates)


def triangle(node: Node, x: Traced, k: Traced | None) -> Any:
    rows, columns = (ops.Range()(0, size_of(x, axis), 1) for axis in (-2, -1))
    if k is not None:
        k = k if k.value.rank == 0 else ops.Squeeze()(k)
        rows = ops.Add()(rows, ops.Min()(k, INT64_MAX // 2))  # or it overflows
    is_outside = ops.Less() if cast(ops.Trilu, node.op).upper else ops.Greater()
    dropped = is_outside(columns, ops.Unsqueeze()(rows, [1]))
    if x.value.dtype is DType.BOOL:
        return ops.And()(ops.Not()(dropped), x)
    return ops.Where()(dropped, like(x, "" if x.value.dtype is DType.STRING else 0), x)


def split(node: Node, x: Traced, sizes: Traced | None) -> Any:
    """A Split by count as one with sizes, and that as Slices."""
    axis, count = cast(ops.Split, node.op).axis, len(node.outputs)
    if sizes is None:
        length = size_of(x, [axis])
        chunk = ops.Div()(ops.Add()(length, [count - 1]), [count])
        last = ops.Sub()(length, ops.Mul()(chunk, [count - 1]))
        return ops.Split(axis=axis)(x, ops.Concat(axis=0)(*[chunk] * (count - 1), last), outputs=count)
    if count == 1:  # such a Split only checks the size, so a Gather out of range must fail in its place
        excess = ops.Abs()(ops.Sub()(size_of(x, [axis]), sizes))
        return ops.Slice()(x, [0], ops.Gather()(sizes, excess), [axis])
    parts, start = [], [0]
    for index in range(count):
        end = ops.Add()(start, ops.Gather()(sizes, [index]))
        parts.append(ops.Slice()(x, start, end, [axis]))
        start = end
    return parts


def pad(node: Node, x: Traced, pads: Traced, value: Traced | None, axes: Traced | None) -> Any:
    """A Pad with axes as one without, one that wraps as Gathers, and one of booleans in int32."""
    op = cast(ops.Pad, node.op)
    if axes is not None:
        return op(x, _of_all_axes(pads, known_numbers(axes.value, "axes"), known_rank(x.value)), value)
    if op.mode == "wrap":
        return _wrapped(x, known_numbers(pads.value, "pads"))
    return computed_as(DType.INT32, op, x, pads, value) if x.value.dtype is DType.BOOL else None


def _of_all_axes(pads: Traced, given: tuple[int, ...], rank: int) -> Any:
    """The pads of the `given` axes, with 0 for the others."""
    axes, count = [axis % rank for axis in given], len(given)
    if axes == [*range(rank)]:
        return pads
    places = [axes.index(a) + side if a in axes else 2 * count for side in (0, count) for a in range(rank)]
    return ops.Gather()(ops.Concat(axis=0)(pads, [0]), places)


def _wrapped(x: Traced, pads: tuple[int, ...]) -> Traced:
    if min(pads, default=0) < 0:
        raise Inexpressible("it cannot both crop and wrap")
    for axis, (before, after) in enumerate(zip(pads, pads[len(pads) // 2 :], strict=False)):
        if before or after:
            size = size_of(x, axis)
            places = ops.Range()(-before, ops.Add()(size, after), 1)
            x = ops.Gather(axis=axis)(x, ops.Mod()(places, size))
    return x


TABLE: Table = {
    ops.Identity: sequence_copy,
    ops.Shape: part_of_shape,
    ops.Reshape: reshape_with_zeros,
    ops.GatherND: long_indices,
    ops.ScatterND: long_indices,
    ops.Trilu: triangle,
    ops.Split: split,
    ops.Pad: pad,
}
