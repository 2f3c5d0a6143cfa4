"""Expansions of the operators that read or select elements by index."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import (
    Table,
    converted,
    counted_from_front,
    gathered,
    known_array,
    known_number,
    like,
    reshaped,
)
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_rank
from ingest.ops.rules import INT64_MAX
from ingest.tracing.numpy_api.arguments import is_at_least, known
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.shapes import expanded
from ingest.tracing.symbolic import length
from ingest.tracing.traced import Traced

_MOST_SLICES = 64
"""The Slices that stand for one Gather."""
_MOST_MASKED = 1 << 20
"""The elements of a constant mask."""


def own_positions(x: Traced, axis: int, rank: int) -> Any:
    """The positions along an axis of `x`, shaped to broadcast against `rank` axes."""
    steps, later = positions(length(x, axis)), rank - 1 - axis
    return ops.Unsqueeze()(steps, [*range(1, later + 1)]) if later else steps


def as_rows(x: Traced, coordinates: Sequence[Any]) -> tuple[Any, Any]:
    """`x` with one leading axis for those that the coordinates index, and the row that they name in it."""
    sizes, count = x.shape, len(coordinates)
    row = coordinates[0]
    for size, coordinate in zip(sizes[1:], coordinates[1:], strict=False):
        row = row * size + coordinate
    return reshaped(x, [math.prod(sizes[:count]), *sizes[count:]]), row


def element_coordinates(x: Traced, indices: Traced, axis: int) -> list[Any]:
    """For each axis of `x`, the positions of the elements that GatherElements or ScatterElements names."""
    rank = known_rank(x.value)
    return [
        counted_from_front(indices, length(x, at)) if at == axis % rank else own_positions(indices, at, rank)
        for at in range(rank)
    ]


def tuple_rows(x: Traced, indices: Traced, batch: int = 0) -> tuple[Any, Any]:
    """`as_rows` for the index tuples of GatherND or ScatterND."""
    if not isinstance(depth := length(indices, -1), int):
        raise Inexpressible("the length of its index tuples must be static")
    coordinates = [own_positions(indices, axis, indices.ndim - 1) for axis in range(batch)]
    coordinates += [counted_from_front(indices[..., at], length(x, batch + at)) for at in range(depth)]
    if depth == 0:  # an empty tuple names the whole, which becomes the one entry of a new axis
        x = ops.Unsqueeze()(x, [batch])
        coordinates.append(expanded(np.int64(0), indices.shape[:-1]))
    return as_rows(x, coordinates)


def long_indices(node: Node, x: Traced, indices: Traced, *updates: Traced) -> Any:
    """For an opset whose operator takes no int32 indices."""
    if indices.value.dtype is not DType.INT32:
        return None
    return cast(ops.Op, node.op)(x, converted(indices, DType.INT64), *updates)


def gather_nd(node: Node, x: Traced, indices: Traced) -> Any:
    batch = cast(ops.GatherND, node.op).batch_dims
    if batch == 0 and known(length(indices, -1)) == 1:
        return gathered(x, ops.Squeeze()(indices, [-1]))
    return gathered(*tuple_rows(x, indices, batch))


def gather_elements(node: Node, x: Traced, indices: Traced) -> Any:
    axis = cast(ops.GatherElements, node.op).axis
    if x.value.rank == 1:
        return ops.Gather()(x, indices)
    return ops.Gather()(*as_rows(x, element_coordinates(x, indices, axis)))


def _runs(indices: list[int]) -> list[range]:
    """The indices as ranges, none of which has both signs."""
    runs: list[range] = []
    for index in indices:
        if runs and (index < 0) == ((last := runs[-1])[0] < 0):
            step = index - last[-1]
            if step == last.step or (step and len(last) == 1):
                runs[-1] = range(last.start, index + (1 if step > 0 else -1), step)
                continue
        runs.append(range(index, index + 1))
    return runs


def gather_by_slices(node: Node, x: Traced, indices: Traced) -> Any:
    """Constant indices that fall into a few evenly spaced runs."""
    if (fixed := known_array(indices)) is None:
        return None
    if len(runs := _runs(fixed.ravel().tolist()) or [range(0)]) > _MOST_SLICES:
        return None
    axis, parts = cast(ops.Gather, node.op).axis % known_rank(x.value), []
    for run in runs:
        passes_the_end = (run.stop < 0) != (run.start < 0)
        stop = (INT64_MAX if run.step > 0 else -INT64_MAX) if passes_the_end else run.stop
        parts.append(ops.Slice()(x, [run.start], [stop], [axis], [run.step]))
    joined = ops.Concat(axis=axis)(*parts) if parts[1:] else parts[0]
    if indices.ndim < 2:
        return joined if indices.ndim else ops.Squeeze()(joined, [axis])
    return reshaped(joined, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def compress(node: Node, x: Traced, condition: Traced) -> Any:
    if (axis := cast(ops.Compress, node.op).axis) is None:
        x, axis = ops.Reshape()(x, [-1]), 0
    if not is_at_least((size := length(x, axis)) - length(condition, 0), 0):
        condition = condition[:size]
    return gathered(x, ops.Reshape()(ops.NonZero()(condition), [-1]), axis)


def reverse_sequence(node: Node, x: Traced, lengths: Traced) -> Any:
    op = cast(ops.ReverseSequence, node.op)
    coordinates = [own_positions(x, axis, 2) for axis in (0, 1)]
    time, ends = coordinates[op.time_axis], ops.Unsqueeze()(lengths, [op.time_axis])
    coordinates[op.time_axis] = ops.Where()(time < ends, ends - 1 - time, time)
    return gathered(*as_rows(x, coordinates))


def triangle(node: Node, x: Traced, k: Traced | None) -> Any:
    """A Where on a mask, which is a constant if it can be and is not too large."""
    op, sizes = cast(ops.Trilu, node.op), (length(x, -2), length(x, -1))
    offset = 0 if k is None else known_number(k)
    if offset is not None and all(isinstance(n, int) for n in sizes) and math.prod(sizes) <= _MOST_MASKED:
        dropped = np.logical_not(cast(Any, op.fold(np.ones(sizes, bool), np.array(offset))))
    else:
        rows, columns = (ops.Range()(0, size, 1) for size in sizes)
        if k is not None:
            rows = rows + ops.Min()(reshaped(k, []), INT64_MAX // 2)  # so that the sum cannot overflow
        dropped = columns < rows[:, None] if op.upper else rows[:, None] < columns
    if x.value.dtype is DType.BOOL:
        return x & ~dropped
    return ops.Where()(dropped, like(x, "" if x.value.dtype is DType.STRING else 0), x)


def _row_keys(x: Any) -> Any:
    """For each entry of the first axis, an integer that compares as the entry does, element by element."""
    count, width = length(x, 0), math.prod(x.shape[1:])
    codes = np.unique(x, return_inverse=True)[1].reshape(count, width)

    def refine(column: Traced, going: Traced, keys: Traced) -> Any:
        merged = keys * (count * width) + ops.Gather(axis=1)(codes, column)
        return going, np.unique(merged, return_inverse=True)[1]

    return ops.Loop(body=refine)(width, None, expanded(np.int64(0), [count]))


def unique(node: Node, x: Any) -> Any:
    """By a stable sort. All NaNs count as one value, as in NumPy."""
    op = cast(ops.Unique, node.op)
    if x.value.dtype is DType.STRING:
        raise Inexpressible("no other operator sorts strings")
    x, axis = (ops.Reshape()(x, [-1]), 0) if op.axis is None else (x, op.axis)
    keys = x if x.ndim == 1 else _row_keys(np.moveaxis(x, axis, 0))
    _, firsts, inverse, counts = np.unique(keys, True, True, True)
    if not op.sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return [ops.Gather(axis=axis)(x, firsts), firsts, inverse, counts][: len(node.outputs)]


TABLE: Table = {
    ops.Gather: gather_by_slices,
    ops.GatherElements: gather_elements,
    ops.GatherND: (long_indices, gather_nd),
    ops.Compress: compress,
    ops.ReverseSequence: reverse_sequence,
    ops.Trilu: triangle,
    ops.Unique: unique,
}
