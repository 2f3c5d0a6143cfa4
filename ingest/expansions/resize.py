"""Expansions of Resize, which works along one axis at a time.

The coordinates are computed in float32, in the order of onnxruntime's own steps, so that the same pixel is
nearest. As there, an axis with a scale of 1 stays as it is, and so does an input that keeps its whole shape.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np

from ingest import ops
from ingest.expansions.interpolation import RADIUS, Taps, clamped, filter_weights, taps_around
from ingest.expansions.steps import Table, converted, known_array, like, reshaped, widened, with_rank
from ingest.expansions.windows import along, is_static, sizes_in, sliced
from ingest.ir import Node, dims
from ingest.ops.base import Inexpressible
from ingest.tracing.numpy_api import arguments
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.symbolic import weakened
from ingest.tracing.traced import Traced

_TIE = 1e-6
"""onnxruntime takes a coordinate that is this close to the middle between two pixels for a tie."""


class _Axis(NamedTuple):
    """An axis that may change. Each number is static or traced."""

    axis: int
    size: Any
    new_size: Any
    scale: Any
    start: Any
    end: Any
    """The bounds of the crop, as fractions of the axis."""


def resize(
    method: Callable[..., Any],
    node: Node,
    x: Traced,
    roi: Traced | None,
    scales: Traced | None,
    sizes: Traced | None,
) -> Any:
    op = cast(ops.Resize, node.op)
    if op.mode != "nearest" and not x.value.dtype.is_float:
        raise Inexpressible("runtimes disagree on how to round interpolated integers")
    if x.value.rank is None and not op.axes:  # there is a scale or a size for each axis
        x = with_rank(x, len(cast(Traced, scales if sizes is None else sizes)))
    y = x if op.mode == "nearest" else widened(x)
    axes = _changing_axes(op, x, roi, scales, sizes)
    moved = [one for axis in axes for one in _unless_same_sizes([axis])] if op.antialias else axes
    for axis in reversed(moved):  # the last axis is the slowest to read, so it goes while there are few rows
        if (y := method(op, y, axis)) is None:
            return None
    for axis in axes if op.coordinate_transformation_mode == "tf_crop_and_resize" else ():
        coordinates = _coordinates(op, axis)
        is_outside = (coordinates < 0) | (coordinates > _float(axis.size) - 1)
        y = np.where(along(is_outside, axis.axis, y.ndim), like(y, op.extrapolation_value), y)
    return converted(y, x.value.dtype)


def _float(number: Any) -> Any:
    return arguments.cast(number, np.float32)


def _floats(vector: Traced, count: int) -> list[Any]:
    known = known_array(vector)
    return [_float(vector[index] if known is None else known[index]) for index in range(count)]


def _whole(number: Any) -> Any:
    return weakened(number.astype(np.int64))


def _changing_axes(
    op: ops.Resize, x: Traced, roi: Traced | None, scales: Traced | None, sizes: Traced | None
) -> list[_Axis]:
    places = [axis % x.ndim for axis in op.axes or range(x.ndim)]
    old, count = [x.shape[axis] for axis in places], len(places)
    if sizes is None:
        factors = _floats(cast(Traced, scales), count)
        new = [_scaled(size, scale) for size, scale in zip(old, factors, strict=True)]
    else:
        new = sizes_in(sizes, count)
        factors = [*map(_ratio, new, old)]
        if op.keep_aspect_ratio_policy != "stretch":
            choose = np.minimum if op.keep_aspect_ratio_policy == "not_larger" else np.maximum
            factors = [scale := reduce(choose, factors)] * count
            new = [_whole(scale * _float(size) + 0.5) for size in old]
    is_cropped = roi is not None and op.coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = _floats(cast(Traced, roi), 2 * count) if is_cropped else [0] * count + [1] * count
    axes = map(_Axis, places, old, new, factors, bounds[:count], bounds[count:])
    changing = [axis for axis in axes if not is_static(axis.scale) or axis.scale != 1]
    is_stretched = sizes is not None and op.keep_aspect_ratio_policy == "stretch"
    return changing if is_stretched else _unless_same_sizes(changing)


def _unless_same_sizes(axes: list[_Axis]) -> list[_Axis]:
    """A scale just above 1 may keep a size. If all of these do, they are copied."""
    if any(is_static(axis.scale) and not 1 < axis.scale < 2 for axis in axes):
        return axes
    are_same = reduce(operator.and_, (axis.size == axis.new_size for axis in axes), True)
    if is_static(are_same):
        return [] if are_same else axes
    return [axis._replace(scale=np.where(are_same, 1, axis.scale)) for axis in axes]


def _scaled(size: Any, scale: Any) -> Any:
    is_whole = is_static(scale) and scale % 1 == 0
    return size * int(scale) if is_whole else _whole(_float(size) * scale)


def _ratio(new: Any, old: Any) -> Any:
    """It is static also where one symbolic size is a multiple of the other."""
    a, b = arguments.known(new), arguments.known(old)
    if a is not None and b is not None:
        if a == b or b == 0:
            return _float(1)
        if a * dims.content(b) == b * dims.content(a):
            return _float(dims.content(a)) / _float(dims.content(b))
    return _float(new) / np.maximum(_float(old), 1)


def _coordinates(op: ops.Resize, axis: _Axis) -> Any:
    """Where each pixel of the output lies in the input."""
    index, size, new_size = map(_float, (positions(axis.new_size), axis.size, axis.new_size))
    scale, mode = axis.scale, op.coordinate_transformation_mode
    if mode == "asymmetric":
        return index / scale
    if mode == "align_corners":
        found = index * (size - 1) / np.maximum(new_size - 1, 1)
    elif mode == "tf_crop_and_resize":
        steps = index * (axis.end - axis.start) * (size - 1) / np.maximum(new_size - 1, 1)
        middle = 0.5 * (axis.start + axis.end) * (size - 1)
        found = np.where(new_size > 1, axis.start * (size - 1) + steps, middle)
    elif mode == "half_pixel_symmetric":  # onnxruntime adds these up in float64
        offset = size / 2 * (1 - new_size / (scale * size))
        found = _float(offset + (index.astype(np.float64) + 0.5) / scale - 0.5)
    elif mode == "tf_half_pixel_for_nn":
        found = (index + 0.5) / scale
    else:
        found = (index + 0.5) / scale - 0.5
        return np.where(new_size > 1, found, 0) if mode == "pytorch_half_pixel" else found
    return found if is_static(scale) else np.where(scale == 1, index, found)


def _taps(op: ops.Resize, axis: _Axis) -> Taps:
    coordinates = _coordinates(op, axis)
    if op.mode == "nearest":
        return Taps(_nearest(coordinates, op.nearest_mode))
    if op.antialias:  # the filter is as much wider as the axis shrinks
        scale, radius = np.minimum(axis.scale, 1), RADIUS[op.mode]
        reach = _whole(np.ceil(radius / scale))
        places = np.floor(coordinates) + _float(positions(reach + 1, 1 - reach))[:, None]
        distances = np.minimum(abs(places - coordinates) * scale, radius)
        weights = filter_weights(distances, op.mode, op.cubic_coeff_a)
    else:
        places, weights = taps_around(coordinates, op.mode, op.cubic_coeff_a)
    if op.exclude_outside:
        weights = weights * ((places >= 0) & (places < _float(axis.size)))
    if op.exclude_outside or op.antialias:
        total = weights.sum(0)
        weights = weights / np.where(total == 0, 1, total)
    if not is_static(axis.scale):  # it may be the batch's, whose items must not pass on a NaN to each other
        places = np.where(axis.scale == 1, coordinates, places)
    return Taps(places, weights)


def _nearest(coordinates: Any, mode: str) -> Any:
    if mode == "ceil":
        return np.ceil(coordinates)
    below = np.floor(coordinates)
    if mode == "floor":
        return below
    beyond_middle = coordinates - below - 0.5
    return below + (beyond_middle > _TIE if mode == "round_prefer_floor" else beyond_middle >= -_TIE)


def _by_gather(op: ops.Resize, x: Traced, axis: _Axis) -> Any:
    places, weights = _taps(op, axis)
    values = ops.Gather(axis=axis.axis)(x, clamped(places, 0, _float(axis.size) - 1))
    if weights is None:
        return values
    terms = values * along(weights.astype(x.dtype), axis.axis, x.ndim)
    return ops.ReduceSum(keepdims=False)(terms, [axis.axis])


def _by_slices(op: ops.Resize, x: Traced, axis: _Axis) -> Any:
    """For a whole factor, whose taps repeat: each phase of the output is a sum of shifted inputs."""
    moves_with_size = op.coordinate_transformation_mode in ("align_corners", "tf_crop_and_resize")
    if moves_with_size or op.exclude_outside or not is_static(axis.scale) or axis.scale % 1:
        return None
    factor, at = int(axis.scale), axis.axis
    if not factor or arguments.known(axis.new_size) != arguments.known(axis.size * factor):
        return None
    places, weights = _taps(op, axis._replace(size=1, new_size=factor))
    shifts = np.atleast_2d(places).astype(int)
    front, back = max(-shifts.min(), 0), max(shifts.max(), 0)
    shape, x = [*x.shape], ops.Unsqueeze()(x, [at + 1])
    if front or back:
        first, last = x[(slice(None),) * at + (slice(1),)], x[(slice(None),) * at + (slice(-1, None),)]
        x = ops.Concat(axis=at)(*[first] * front, x, *[last] * back)
    shifted = {shift: sliced(x, at, front + shift, back - shift) for shift in sorted({*shifts.flat})}
    if weights is None:
        joined = ops.Concat(axis=at + 1)(*(shifted[shift] for shift in shifts[0]))
    else:
        shares = {shift: (weights * (shifts == shift)).sum(0).astype(x.dtype) for shift in shifted}
        joined = reduce(operator.add, (shifted[s] * along(shares[s], at + 1, x.ndim) for s in shifted))
    shape[at] = axis.new_size
    return reshaped(joined, shape)


TABLE: Table = {ops.Resize: (partial(resize, _by_gather), partial(resize, _by_slices))}
