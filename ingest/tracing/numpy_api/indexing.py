"""`x[key]`, `x[key] = value`, and the functions that pick elements by index."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.ops.rules import INT64_MAX
from ingest.tracing.numpy_api import shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_axes,
    as_axis,
    as_index,
    as_operand,
    as_sizes,
    cast,
    dims_of,
    is_at_least,
    rank,
    require,
    require_broadcast,
    require_option,
)
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.symbolic import Link, Symbolic, as_traced, copied, length, view

_ALL = slice(None)


class _Selection(NamedTuple):
    """A key as steps that each change one axis, and then index arrays that pick elements together."""

    steps: list[tuple[int, Any]]
    """An axis of the previous step's result, with an integer, a slice or None."""
    arrays: dict[int, Any]
    """By axis of the last step's result."""
    place: int
    """The first of the result's axes that come from the index arrays."""


def getitem(x: Any, key: Any) -> Any:
    parts = _parts(key)
    selection = _selection(x, parts)
    result = _selected(x, selection)
    is_copy = selection.arrays or any(isinstance(part, Symbolic) and not part._is_scalar() for part in parts)
    if is_copy or (rank(result) == 0 and not any(part is ... for part in parts)):
        return copied(result)
    link = Link(lambda x: _selected(x, selection), lambda x, new: _replaced(x, selection.steps, new), key)
    return view(x, link, result)


def with_item(x: Any, key: Any, value: Any) -> Any:
    """What `x` holds after `x[key] = value`."""
    parts, value = _parts(key), cast(value, x.dtype)
    selection = _selection(x, parts)
    if len(parts) == 1 and _is_mask(mask := parts[0]) and value.ndim <= x.ndim - mask.ndim:
        require_broadcast(value, dims_of(x)[mask.ndim :])
        return np.where(shapes.expand_dims(mask, [*range(mask.ndim, x.ndim)]), value, x)
    old = _selected(x, selection)
    new = shapes.expanded(shapes.squeeze(value, [*range(value.ndim - old.ndim)]), old.shape)
    if selection.arrays:
        whole = _selected(x, selection._replace(arrays={}))
        if value.ndim and any(_is_array(part) and not _is_mask(part) for part in parts):
            new = _last_for_repeats(whole, selection, new)
        new = _scattered(whole, selection.arrays, selection.place, new)
    return _replaced(x, selection.steps, new)


def _parts(key: Any) -> list[Any]:
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, slice):
            part = slice(*(_bound(entry) for entry in (part.start, part.stop, part.step)))
        elif _picks(part):
            part = as_array(part) if isinstance(part, bool) else as_operand(part)
            part = part if _is_mask(part) else as_index(part)
        parts.append(part)
    return parts


def _bound(entry: Any) -> Any:
    if entry is None:
        return None
    entry = as_index(entry)
    require(rank(entry) == 0, "the bounds of a slice must be scalars")
    if isinstance(entry, Symbolic):
        return entry if entry._is_scalar() else copied(entry)  # a later write to it must not move the view
    return max(-INT64_MAX, min(int(entry), INT64_MAX - 1))


def _is_mask(part: Any) -> bool:
    return isinstance(part, Symbolic | np.ndarray) and part.dtype == bool


def _picks(part: Any) -> bool:
    """Whether a part of a key is an integer, an index array or a mask."""
    return part is not None and part is not ... and not isinstance(part, slice)


def _is_array(part: Any) -> bool:
    return isinstance(part, Symbolic | np.ndarray) and (rank(part) != 0 or _is_mask(part))


def _width(part: Any) -> int:
    """How many axes of the indexed array a part of a key stands for."""
    return 0 if part is None or part is ... else part.ndim if _is_mask(part) else 1


def _selection(x: Any, parts: Sequence[Any]) -> _Selection:
    remaining = sum(map(_width, parts))
    ndim = x.ndim if sum(map(_is_array, parts)) else rank(x)
    require(sum(part is ... for part in parts) <= 1, "an index can have only one ellipsis")
    require(ndim is None or remaining <= ndim, f"there are too many indices for an array of rank {ndim}")
    steps: list[tuple[int, Any]] = []
    arrays: dict[int, Any] = {}
    axis = source = 0  # in the result so far, and in x
    from_end = False
    for part in parts:
        if from_end:
            axis = -remaining - (part is None)
        if part is ...:
            from_end, skipped = ndim is None, (ndim or 0) - source - remaining
            axis, source = axis + skipped, source + skipped
            continue
        if ndim is not None and _picks(part):
            _require_fit(part, dims_of(x)[source : source + _width(part)])
        if _is_mask(part) and part.ndim == 0:  # it adds an axis, and keeps or drops its one element
            steps.append((axis, None))
            arrays[axis], axis = nonzero(part[None])[0], axis + 1
        elif _is_array(part):
            arrays |= enumerate(nonzero(part) if _is_mask(part) else [part], axis)
            axis += _width(part)
        else:
            if not (isinstance(part, slice) and part.start is part.stop is part.step is None):
                steps.append((axis, part))
            axis += part is None or isinstance(part, slice)
        source, remaining = source + _width(part), remaining - _width(part)
    # Beside an index array, an integer counts as one. If anything comes between them, their axes go first.
    picks = [index for index, part in enumerate(parts) if _picks(part)]
    are_adjacent = arrays and picks[-1] - picks[0] < len(picks)
    return _Selection(steps, arrays, min(arrays) if are_adjacent else 0)


def _require_fit(part: Any, sizes: Sequence[Any]) -> None:
    if _is_mask(part):
        if any(map(dims.differ, dims_of(part), sizes)):
            raise IndexError(f"a mask of the shape {list(dims_of(part))} does not match {list(sizes)}")
    elif not isinstance(part, Symbolic) and isinstance(size := sizes[0], int):
        require(np.all((-size <= part) & (part < size)), f"an index is out of range for a dim of {size}")


def _stepped(x: Any, axis: int, part: Any) -> Any:
    if part is None:
        return ops.Unsqueeze()(x, [axis])
    return sliced(x, axis, part) if isinstance(part, slice) else ops.Gather(axis=axis)(x, part)


def sliced(x: Any, axis: int, part: slice) -> Any:
    step = 1 if part.step is None else part.step
    is_forward = is_at_least(step, 0)
    require(is_forward or is_at_least(-step, 0), "the sign of a slice's step must be known")
    first, last = (0, INT64_MAX) if is_forward else (-1, -INT64_MAX)
    start, stop = first if part.start is None else part.start, last if part.stop is None else part.stop
    if not is_forward and (isinstance(start, Symbolic) or start < -1):
        # ONNX moves a start before the axis to its first element, where Python takes nothing.
        forward = slice(-1 - start, None if part.stop is None else -1 - stop, -step)
        return sliced(sliced(x, axis, slice(None, None, -1)), axis, forward)
    if not is_forward and not isinstance(stop, Symbolic) and stop == 2**31 - 1:
        stop += 1  # onnxruntime takes the largest int32 for "to the first element"
    return ops.Slice()(x, [start], [stop], [axis], [step])


def _selected(x: Any, selection: _Selection) -> Any:
    steps, arrays, place = selection
    windows = x._link.read if isinstance(x, Symbolic) else None
    if isinstance(windows, _Windows) and all(isinstance(part, slice) for _, part in steps):
        x, steps = windows(x._base, steps), []
    for axis, part in steps:
        x = _stepped(x, axis, part)
    if not arrays:
        return x
    if len(arrays) == 1:
        ((first, index),) = arrays.items()
        picked, count = ops.Gather(axis=first)(x, index), index.ndim
    else:
        index = _coordinates(arrays)
        picked = ops.GatherND()(shapes.moveaxis(x, [*arrays], range(len(arrays))), index)
        first, count = 0, index.ndim - 1
    return shapes.moveaxis(picked, range(first, first + count), range(place, place + count))


def _coordinates(arrays: dict[int, Any]) -> Any:
    return np.stack(shapes.broadcast_arrays(*arrays.values()), -1)


def _last_for_repeats(x: Any, selection: _Selection, new: Any) -> Any:
    """`new`, with the last value for each use of a repeated index. ScatterND writes them in any order."""
    flat: Any = None
    for axis, index in selection.arrays.items():
        if isinstance(index, Symbolic) or np.any(index < 0):
            index = index + (index < 0) * length(x, axis)
        flat = index if flat is None else flat * length(x, axis) + index
    if not isinstance(flat, Symbolic) and np.unique(flat).size == flat.size:
        return new
    order = np.argsort(flat, None, stable=True)
    last = take(order, np.searchsorted(take(flat, order), flat, "right") - 1)
    place, shape = selection.place, new.shape
    return take(shapes.reshaped(new, [*shape[:place], flat.size, *shape[place + flat.ndim :]]), last, place)


def _scattered(x: Any, arrays: dict[int, Any], place: int, new: Any) -> Any:
    index, axes, front = _coordinates(arrays), [*arrays], range(len(arrays))
    updates = shapes.moveaxis(new, range(place, place + index.ndim - 1), range(index.ndim - 1))
    return shapes.moveaxis(ops.ScatterND()(shapes.moveaxis(x, axes, front), index, updates), front, axes)


def _replaced(x: Any, steps: Sequence[tuple[int, Any]], new: Any) -> Any:
    """`x` with `new` in place of what the steps select."""
    if not steps:
        return new
    (axis, part), *others = steps
    if others:
        new = _replaced(_stepped(x, axis, part), others, new)
    if part is None:
        return ops.Squeeze()(new, [axis])
    axis %= x.ndim
    index = sliced(positions(length(x, axis)), 0, part) if isinstance(part, slice) else as_array(part)
    return _scattered(x, {axis: index}, axis, new)


def nonzero(a: Any) -> tuple[Any, ...]:
    mask = cast(a, bool)
    require(mask.ndim > 0, "it needs an array with an axis")
    found = ops.NonZero()(mask)
    return tuple(ops.Gather()(found, axis) for axis in range(mask.ndim))


def along(a: Any, axis: Any) -> tuple[Any, int]:
    """An array and one of its axes, where None stands for the flattened array."""
    x = as_array(a)
    if rank(x) == 0 or (axis is None and rank(x) != 1):
        x = shapes.reshaped(x, -1)
    return x, 0 if axis is None else as_axis(x, axis)


def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    require_option("mode", mode, "raise", "wrap", "clip")
    (x, axis), index = along(a, axis), as_operand(indices)
    index = cast(index, np.int64) if _is_mask(index) else as_index(index)
    if mode != "raise":
        index = (
            index % length(x, axis)
            if mode == "wrap"
            else np.minimum(np.maximum(index, 0), length(x, axis) - 1)
        )
    if rank(x) is not None:
        _require_fit(index, dims_of(x)[axis:])
    return ops.Gather(axis=axis)(x, index)


def _aligned(x: Any, index: Any, axis: int) -> tuple[Any, Any]:
    """An array and its indices along `axis`, broadcast against each other on the other axes."""
    require(x.ndim == index.ndim, "the array and the indices must have the same rank")
    others = [at for at in range(x.ndim) if at != axis]
    return shapes.stretched(x, index, zip(others, others, strict=True))


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, axis = along(arr, axis)
    return ops.GatherElements(axis=axis)(*_aligned(x, as_index(indices), axis))


def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> Any:
    axis = as_axis(arr, operator.index(axis))
    _, index = _aligned(arr, as_index(indices), axis)
    return ops.ScatterElements(axis=axis)(arr, index, shapes.expanded(cast(values, arr.dtype), index.shape))


def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    x, axis = along(a, axis)
    return ops.Compress(axis=axis)(x, cast(condition, bool))


def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = along(arr, axis)
    size, key = length(x, axis), obj if isinstance(obj, slice) else as_array(obj)
    everything = np.ones(size, bool) if isinstance(size, int) else shapes.expanded(np.asarray(True), size)
    return compress(with_item(everything, key, False), x, axis)


def _diagonal(x: Any, offset: int, axes: Sequence[int]) -> Any:
    x = shapes.moveaxis(x, axes, (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = positions(np.maximum(np.minimum(length(x, -2) - row, length(x, -1) - column), 0))
    return getitem(x, (..., steps + row, steps + column))


def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return view(a, Link(lambda x: _diagonal(x, operator.index(offset), (axis1, axis2))))


def diag(v: Any, k: Any = 0) -> Any:
    require(v.ndim in (1, 2), "it takes a vector or a matrix")
    if v.ndim == 2:
        return diagonal(v, k)
    k = operator.index(k)
    columns = np.pad(v, (max(k, 0), max(-k, 0)))
    steps = as_traced(positions(columns.size))
    return np.where(steps - steps[:, None] == k, columns, np.zeros((), v.dtype))


class _Windows(msgspec.Struct):
    """Reads a sliding window view. A stride goes to the windows' starts, so only those kept take memory."""

    sizes: dict[int, Any]
    """By axis."""

    def __call__(self, x: Any, slices: Sequence[tuple[int, slice]] = ()) -> Any:
        parts = dict(slices)
        for axis, size in self.sizes.items():
            count = length(x, axis) - size + 1
            require(not is_at_least(-count, 0), "the window is larger than the array")
            starts = as_traced(positions(count))[parts.pop(axis, _ALL)]
            x = shapes.moveaxis(take(x, starts[:, None] + positions(size), axis), axis + 1, -1)
        return _selected(x, _Selection([*parts.items()], {}, 0))


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    sizes, axes = as_sizes(window_shape), as_axes(x, axis)
    require(len(sizes) == len(axes), "it needs one window size for each axis")
    return view(x, Link(_Windows(dict(zip(axes, sizes, strict=True)))))


FUNCTIONS: Functions = {
    "take": take,
    "take_along_axis": take_along_axis,
    "compress": compress,
    "extract": lambda condition, arr: compress(as_array(condition).ravel(), arr),
    "delete": delete,
    "nonzero": nonzero,
    "flatnonzero": lambda a: nonzero(a.ravel())[0],
    "argwhere": lambda a: np.stack(nonzero(a), -1),
}

VIEWS: Functions = {
    "diagonal": diagonal,
    "linalg.diagonal": lambda x, /, *, offset=0: diagonal(x, offset, -2, -1),
    "diag": diag,
    "lib.stride_tricks.sliding_window_view": sliding_window_view,
}
