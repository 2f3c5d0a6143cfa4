"""Functions that join, split, pad and repeat arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.tracing.numpy_api import indexing, shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_axis,
    as_index,
    as_sizes,
    cast,
    dims_of,
    is_at_least,
    known,
    promoted,
    rank,
    require,
    require_option,
)
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.indexing import along, sliced
from ingest.tracing.numpy_api.kernels import narrowed, widened
from ingest.tracing.symbolic import Link, Symbolic, length, view


def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = (
        promoted(*arrays) if axis is None and dtype is None else arrays
    )  # only there can a number be joined
    parts = [along(x, None)[0] if axis is None else as_array(x) for x in parts]
    common = np.result_type(*(x.dtype for x in parts)) if dtype is None else np.dtype(dtype)
    for x in parts:
        require(np.can_cast(x.dtype, common, casting), f"{x.dtype} cannot be cast to {common} as {casting!r}")
    axis = as_axis(parts[0], 0 if axis is None else axis)
    # ONNX does not hold an empty input to the shape of the others, as NumPy does.
    for a, b in pairwise(dims_of(x) for x in parts if rank(x) is not None):
        fits = len(a) == len(b) and not any(
            dims.differ(a[at], b[at]) for at in range(len(a)) if at != axis % len(a)
        )
        require(fits, f"the shapes {list(a)} and {list(b)} differ off the axis")
    return ops.Concat(axis=axis)(*(cast(x, common) for x in parts))


def stack(arrays: Any, axis: Any = 0, **options: Any) -> Any:
    return concatenate([shapes.expand_dims(x, operator.index(axis)) for x in arrays], axis, **options)


def hstack(tup: Any, **options: Any) -> Any:
    parts = [shapes.at_least(1, x) for x in tup]
    return concatenate(parts, int(parts[0].ndim > 1), **options)


def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else shapes.at_least(2, x).T for x in map(as_array, tup)], 1)


def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    (x, axis), index = along(arr, axis), as_index(obj)
    require(rank(index) == 0, "it can be traced only for one index")
    new = cast(values, x.dtype)
    new = shapes.moveaxis(shapes.expand_dims(new, [*range(x.ndim - new.ndim)]), 0, axis)
    new = shapes.expanded(new, [length(new if at == axis else x, at) for at in range(x.ndim)])
    return concatenate([sliced(x, axis, slice(index)), new, sliced(x, axis, slice(index, None))], axis)


def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0, *, equal: bool = False) -> list[Any]:
    x, cuts = as_array(ary), indices_or_sections
    before = (slice(None),) * (axis := as_axis(x, axis) % x.ndim)
    if isinstance(cuts, list | tuple) or rank(cuts):
        return [indexing.getitem(x, (*before, slice(*bounds))) for bounds in pairwise([None, *cuts, None])]
    count, size = operator.index(cuts), length(x, axis)
    require(count > 0, "the number of sections must be positive")
    require(not (equal and isinstance(size, int) and size % count), f"{size} is no multiple of {count}")
    sizes = [size // count] * count if equal else [(size + later) // count for later in range(count)][::-1]
    parts = ops.Split(axis=axis)(x, sizes, outputs=count)
    keys = [(*before, slice(*bounds)) for bounds in pairwise([0, *accumulate(sizes)])]
    return [view(x, _link(key), part) for key, part in zip(keys, parts, strict=True)]


def _link(key: Any) -> Link:
    return Link(lambda x: indexing.getitem(x, key), lambda x, new: indexing.with_item(x, key, new))


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    return array_split(ary, indices_or_sections, axis, equal=True)


def tile(A: Any, reps: Any) -> Any:
    x, counts = as_array(A), as_sizes(reps)
    x = shapes.expand_dims(x, [*range(len(counts) - x.ndim)])
    return ops.Tile()(x, [1] * (x.ndim - len(counts)) + counts) if counts else x


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (x, axis), counts = along(a, axis), as_index(repeats)
    if rank(counts) == 0 or dims_of(counts) == (1,):
        times, shape = counts[0] if rank(counts) else counts, [*x.shape]
        copies = shapes.expanded(
            shapes.expand_dims(x, axis + 1), [*shape[: axis + 1], times, *shape[axis + 1 :]]
        )
        return shapes.reshaped(copies, [*shape[:axis], shape[axis] * times, *shape[axis + 1 :]])
    require(
        counts.ndim == 1 and not dims.differ(dims_of(counts)[0], dims_of(x)[axis]),
        "it needs one count for each element",
    )
    if not isinstance(counts, Symbolic):
        return indexing.take(x, np.repeat(np.arange(counts.size), counts), axis)
    ends = np.cumsum(shapes.expanded(counts, length(x, axis)))
    return indexing.take(x, np.searchsorted(ends, positions(ends[-1:].sum()), "right"), axis)


def resize(a: Any, new_shape: Any) -> Any:
    sizes, x = as_sizes(new_shape), np.pad(a.ravel(), (0, 1))  # an empty array gives zeros
    return shapes.reshaped(indexing.take(x, positions(math.prod(sizes)) % np.maximum(a.size, 1)), sizes)


def _repeated(items: list[Any], count: int) -> list[Any]:
    """`count` items, of which one may stand for all."""
    require(len(items) in (1, count), f"it needs one value or {count}, not {len(items)}")
    return items * count if len(items) == 1 else items


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None:
        return shapes.reshaped(roll(x.ravel(), shift, 0), x.shape)
    shifts, axes = as_sizes(shift), as_sizes(axis)
    count = max(len(shifts), len(axes))
    for at, step in zip(_repeated(axes, count), _repeated(shifts, count), strict=True):
        size = length(x, at := as_axis(x, at))
        if isinstance(size, int) and isinstance(step, int):
            cut = -step % max(size, 1)
            x = concatenate([sliced(x, at, slice(cut, None)), sliced(x, at, slice(cut))], at)
        else:
            x = indexing.take(x, (positions(size) - step) % np.maximum(size, 1), at)
    return x


def _per_side(given: Any, ndim: int) -> list[list[Any]]:
    """One of `pad`'s arguments as a pair for each axis."""

    def items(given: Any, count: int) -> list[Any]:
        return _repeated([*given] if isinstance(given, list | tuple) or rank(given) else [given], count)

    is_nested = rank(as_array(given)) == 2
    return [items(row, 2) for row in (items(given, ndim) if is_nested else [given] * ndim)]


def _padded(x: Any, widths: Sequence[Sequence[Any]], mode: Any, fill: Any = None) -> Any:
    op = ops.Pad(mode=mode)
    fill = None if fill is None else widened(op, cast(fill, x.dtype))
    return narrowed(op, op(widened(op, x), [pair[side] for side in (0, 1) for pair in widths], fill), x)


def mirrored(index: Any, size: Any, mode: str) -> Any:
    """Where the element at `index` of an endlessly padded axis comes from."""
    if mode == "wrap":
        return index % size
    period = 2 * size if mode == "symmetric" else np.maximum(2 * size - 2, 1)
    index = index % period
    return np.minimum(index, period - index - int(mode == "symmetric"))


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Any:
    require_option("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    require(mode == "constant" or constant_values is None, f"the mode {mode!r} takes no `constant_values`")
    x = as_array(array)
    if isinstance(pad_width, dict):
        by_axis = {as_axis(x, axis): _per_side(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [[*map(as_index, pair)] for pair in _per_side(pad_width, x.ndim)]
    require(not any(is_at_least(-width, 1) for pair in widths for width in pair), "a width is negative")
    if not (padded := [axis for axis, pair in enumerate(widths) if [*map(known, pair)] != [0, 0]]):
        return x
    if mode == "edge" or (
        mode == "constant" and (constant_values is None or rank(as_array(constant_values)) == 0)
    ):
        return _padded(x, widths, mode, constant_values)
    if mode == "constant":
        fills = _per_side(constant_values, x.ndim)
        for axis in padded:
            for side in (0, 1):
                one = [
                    [width if (at, s) == (axis, side) else 0 for s, width in enumerate(pair)]
                    for at, pair in enumerate(widths)
                ]
                x = _padded(x, one, mode, fills[axis][side])
        return x
    # onnxruntime reflects only once, so the width must be less than the length.
    if mode == "reflect" and all(is_at_least(length(x, at) - w, 1) for at in padded for w in widths[at]):
        return _padded(x, widths, mode)
    for axis in padded:
        size, (before, after) = length(x, axis), widths[axis]
        x = indexing.take(x, mirrored(positions(size + after, -before), size, mode), axis)
    return x


FUNCTIONS: Functions = {
    "concatenate": concatenate,
    "stack": stack,
    "hstack": hstack,
    "vstack": lambda tup, **options: concatenate([shapes.at_least(2, x) for x in tup], 0, **options),
    "dstack": lambda tup: concatenate([shapes.at_least(3, x) for x in tup], 2),
    "column_stack": column_stack,
    "append": lambda arr, values, axis=None: concatenate([as_array(arr), as_array(values)], axis),
    "insert": insert,
    "tile": tile,
    "repeat": repeat,
    "resize": resize,
    "roll": roll,
    "pad": pad,
}

VIEWS: Functions = {
    "split": split,
    "array_split": array_split,
    "vsplit": lambda ary, indices_or_sections: split(ary, indices_or_sections, 0),
    "hsplit": lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)),
    "dsplit": lambda ary, indices_or_sections: split(ary, indices_or_sections, 2),
    "unstack": lambda x, /, *, axis=0: tuple(shapes.moveaxis(x, axis, 0)),
}
