"""Expansions of the operators that write elements at given indices.

Each sees its data as rows, and each update as one for a row. onnxruntime's ScatterND loses updates of the
same row when it runs on several threads, so those are reduced to one before they are written.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.indexing import as_rows, element_coordinates, long_indices, own_positions, tuple_rows
from ingest.expansions.steps import Table, converted, gathered, known_array, reshaped
from ingest.ir import DType, Node
from ingest.ops.emitting import known_rank
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.shapes import expanded
from ingest.tracing.symbolic import length
from ingest.tracing.traced import Traced

_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_MOST_ROWS = 1 << 20
"""The length of a constant that says where each row comes from."""


def _beside(vector: Any, rows: Traced) -> Any:
    """A vector with an entry for each row, shaped to broadcast against the rows."""
    return np.expand_dims(vector, [*range(1, rows.ndim)])


def _running(combine: Callable[..., Any], keys: Traced, values: Traced) -> Any:
    """The running reduction within each run of equal keys. Each round doubles how far back it reaches."""
    count = length(keys, 0)

    def one_round(reach: Any, values: Any) -> tuple[Any, Any]:
        earlier = positions(count) - reach
        is_joined = (earlier >= 0) & (keys[earlier] == keys)
        return is_joined, np.where(_beside(is_joined, values), combine(values[earlier], values), values)

    def trip(_: Traced, going: Traced, reach: Traced, values: Traced) -> Any:
        is_joined, values = one_round(reach, values)
        goes_on = (2 * reach < count) & (np.sum(is_joined) > 0)  # no run is longer if none was joined
        return goes_on, 2 * reach, values

    if not isinstance(count, int):
        return ops.Loop(body=trip)(None, count > 1, 1, values)[1]
    for power in range(max(count - 1, 0).bit_length()):
        _, values = one_round(1 << power, values)
    return values


def _reduced(reduction: str, x: Traced, rows: Traced, updates: Traced) -> tuple[Any, Any]:
    """The distinct rows among `rows`, and what each becomes."""
    if reduction != "mean" and (fixed := known_array(rows)) is not None and len({*fixed}) == fixed.size:
        return rows, _COMBINE[reduction](x[rows], updates)
    keys, order = ops.TopK(axis=0, largest=False)(rows, [length(rows, 0)])
    is_last = ops.Slice()(keys != ops.Concat(axis=0)(keys[1:], [-1]), [0], [length(rows, 0)])
    ends = ops.Reshape()(ops.NonZero()(is_last), [-1])
    rows, updates = keys[ends], updates[order]
    if reduction != "mean":
        combine = _COMBINE[reduction]
        return rows, combine(x[rows], _running(combine, keys, updates)[ends])

    # Each term is divided first, so that no sum overflows.
    dtype = x.value.dtype
    wide = DType.FLOAT64 if dtype.is_float else dtype if dtype is DType.UINT64 else DType.INT64
    terms = converted(_beside(ends - ops.Concat(axis=0)([-1], ends)[:-1] + 1, x), wide)
    group = ops.CumSum(exclusive=True)(converted(is_last, DType.INT64), 0)

    def total(part: Callable[..., Any]) -> Any:
        parts = part(converted(updates, wide), terms[group])
        return part(converted(x[rows], wide), terms) + _running(np.add, keys, parts)[ends]

    mean = total(np.divide) if dtype.is_float else total(np.floor_divide) + total(np.remainder) // terms
    return rows, converted(mean, dtype)


def _written(x: Traced, reduction: str, flat: Traced, rows: Any, updates: Traced) -> Any:
    """`x` after the updates of these rows of `flat`, which is its view from `as_rows`."""
    if reduction != "none":
        rows = ops.Reshape()(rows, [-1])
        rows, updates = _reduced(reduction, flat, rows, reshaped(updates, [rows.size, *flat.shape[1:]]))
    return reshaped(ops.ScatterND()(flat, ops.Unsqueeze()(rows, [-1]), updates), x.shape)


def scatter_elements(node: Node, x: Traced, indices: Traced, updates: Traced) -> Any:
    op = cast(ops.ScatterElements, node.op)
    flat, rows = as_rows(x, element_coordinates(x, indices, op.axis))
    return _written(x, op.reduction, flat, rows, updates)


def scatter_nd_unreduced(node: Node, x: Traced, indices: Traced, updates: Traced) -> Any:
    """For a target whose ScatterND lacks the reduction."""
    reduction = cast(ops.ScatterND, node.op).reduction
    return None if reduction == "none" else _written(x, reduction, *tuple_rows(x, indices), updates)


def scatter_nd_by_elements(node: Node, x: Traced, indices: Traced, updates: Traced) -> Any:
    flat, rows = tuple_rows(x, indices)
    rows = ops.Reshape()(rows, [-1])
    updates = reshaped(updates, [rows.size, *flat.shape[1:]])
    scatter = ops.ScatterElements(reduction=cast(ops.ScatterND, node.op).reduction)
    return reshaped(scatter(flat, expanded(_beside(rows, flat), updates.shape), updates), x.shape)


def scatter_nd_by_gather(node: Node, x: Traced, indices: Traced, updates: Traced) -> Any:
    """With constant indices, it is known which row of the data or the updates each row becomes."""
    op, index = cast(ops.ScatterND, node.op), known_array(indices)
    if index is None or op.reduction != "none":
        return None
    leading, rest = x.shape[: index.shape[-1]], x.shape[index.shape[-1] :]
    if not all(isinstance(size, int) for size in leading) or (count := math.prod(leading)) > _MOST_ROWS:
        return None
    added = np.arange(math.prod(index.shape[:-1])).reshape(index.shape[:-1])
    if (sources := op.fold(np.arange(count).reshape(leading), index, count + added)) is None:
        return None
    both = ops.Concat(axis=0)(reshaped(x, [count, *rest]), reshaped(updates, [added.size, *rest]))
    return gathered(both, sources)


def tensor_scatter(node: Node, cache: Traced, update: Traced, starts: Traced | None) -> Any:
    op = cast(ops.TensorScatter, node.op)
    axis = op.axis % known_rank(cache.value)
    *leading, place = (own_positions(update, at, axis + 1) for at in range(axis + 1))
    if starts is not None:
        first = ops.Unsqueeze()(starts, [*range(1, axis + 1)])
        if op.mode == "circular":
            room = np.maximum(length(cache, axis), 1)
            place = ops.Mod()(ops.Mod()(first, room) + place, room)  # twice, so that the sum cannot overflow
        else:
            place = first + place
    return _written(cache, "none", *as_rows(cache, [*leading, place]), update)


TABLE: Table = {
    ops.ScatterElements: scatter_elements,
    ops.ScatterND: (long_indices, scatter_nd_by_gather, scatter_nd_by_elements, scatter_nd_unreduced),
    ops.TensorScatter: tensor_scatter,
}
