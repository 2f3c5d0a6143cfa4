"""Sorting, and the functions that rest on an order. Every sort is stable, and puts NaNs last."""

from __future__ import annotations

import math
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.tracing.numpy_api import shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_float,
    as_index,
    as_sizes,
    cast,
    dims_of,
    is_float,
    promoted,
    rank,
    require,
    require_option,
)
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.indexing import along, compress, sliced, take
from ingest.tracing.numpy_api.kernels import narrowed, widened
from ingest.tracing.numpy_api.reductions import as_rows, with_axes
from ingest.tracing.symbolic import length

_SHORT = 32
"""Up to this length, a search compares each value with every element, which takes memory for all pairs."""


def _is_short(x: Any) -> bool:
    return rank(x) is not None and dims.at_most(math.prod(dims_of(x)), _SHORT)


def _sorted(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> tuple[Any, Any]:
    """The sorted elements, and where each was."""
    require_option("kind", kind, None, "stable", "mergesort", "quicksort", "heapsort")
    x, axis = along(a, axis)
    op = ops.TopK(axis=axis, largest=False)
    values, indices = op(widened(op, x), [length(x, axis)])
    return narrowed(op, values, x), indices


def lexsort(keys: Any) -> Any:
    first, *others = map(as_array, keys)
    order = _sorted(first)[1]
    for key in others:
        order = np.take_along_axis(order, _sorted(np.take_along_axis(key, order, -1))[1], -1)
    return order


def _partition(*_given: Any, **_named: Any) -> Any:
    raise ValueError("NumPy's order within the parts cannot be traced: use np.sort or np.argsort")


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """It counts the elements that sort before each value, so `a` need not be sorted."""
    require_option("side", side, "left", "right")
    x, values = promoted(as_array(a), as_array(v))
    require(x.ndim == 1, "it searches a vector")
    if not _is_short(x):
        return _ranks(x, values, side == "left")
    values = shapes.expand_dims(values, -1)
    before = x < values if side == "left" else x <= values
    if is_float(x):
        before = before | (np.isnan(values) & ~np.isnan(x) if side == "left" else np.isnan(values))
    return np.sum(before, -1)


def _ranks(x: Any, values: Any, values_first: bool) -> Any:
    """`searchsorted` by one stable sort of both arrays together, in which the first array wins a tie."""
    flat = values.ravel()
    order = _sorted(np.concatenate([flat, x] if values_first else [x, flat]))[1]
    counts = np.cumsum(order >= flat.size if values_first else order < x.size)
    counts = ops.ScatterElements()(order, order, counts)
    return shapes.reshaped(
        sliced(counts, 0, slice(flat.size) if values_first else slice(x.size, None)), values.shape
    )


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = as_array(bins)
    found = searchsorted(edges, x, "left" if right else "right")
    return np.where(np.any(edges[:1] > edges[-1:]), edges.size - found, found)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (cast(given, np.float64) for given in (x, xp, fp))
    below = np.maximum(searchsorted(xp, x, "right") - 1, 0)
    x0, y0 = take(xp, below), take(fp, below)
    x1, y1 = take(xp, below + 1, mode="clip"), take(fp, below + 1, mode="clip")
    slope = (y1 - y0) / (x1 - x0)
    between = slope * (x - x0) + y0
    between = np.where(np.isnan(between), slope * (x - x1) + y1, between)  # y0 may be infinite
    between = np.where((x == x0) | ((y0 == y1) & ~np.isnan(x)) | (xp.size == 1), y0, between)
    outside = [fp[0] if left is None else left, fp[-1] if right is None else right]
    return np.select([x < xp[0], x > xp[-1]], outside, between)


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """By a sort, since onnxruntime's Unique loses NaNs and lacks most dtypes."""
    x = as_array(ar)
    values, order = _sorted(x, None)
    steps = positions(values.size)
    previous = take(values, steps - 1)
    differs = values != previous
    is_first = (steps == 0) | (differs & ~np.isnan(previous) if equal_nan else differs)
    results = [compress(is_first, values)]
    if return_index:
        results.append(compress(is_first, order))
    if return_inverse:
        results.append(shapes.reshaped(ops.ScatterElements()(order, order, np.cumsum(is_first) - 1), x.shape))
    if return_counts:
        results.append(np.diff(compress(is_first, steps), append=values.size))
    return tuple(results) if len(results) > 1 else results[0]


def _unique_with(*fields: str) -> Callable[[Any], Any]:
    """The array API's forms of `unique`."""
    result = namedtuple("UniqueResult", ("values", *fields))  # type: ignore[misc]
    wanted = [field in fields for field in ("indices", "inverse_indices", "counts")]
    return lambda x: result(*unique(x, *wanted, equal_nan=False))


def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    x, tests = as_array(element), as_array(test_elements).ravel()
    if _is_short(x) or _is_short(tests) or "O" in (x.dtype.kind, tests.dtype.kind):  # ONNX cannot sort text
        found = np.any(x[..., None] == tests, -1)
    else:
        if x.dtype.kind == "u" and tests.dtype.kind == "i":  # int64 and uint64 would meet in float64
            tests = cast(compress(tests >= 0, tests), np.uint64)
        tests = np.sort(tests)
        keys = cast(x, np.uint64) if x.dtype.kind == "i" and tests.dtype == np.uint64 else x
        place = searchsorted(tests, keys)
        found = (place < tests.size) & (take(np.pad(tests, (0, 1)), place) == x)
    return ~found if invert else found


def setdiff1d(ar1: Any, ar2: Any) -> Any:
    values = unique(ar1)
    return compress(isin(values, ar2, invert=True), values)


def histogram(a: Any, bins: Any = 10, range: Any = None) -> tuple[Any, Any]:
    require(range is not None or rank(bins) == 1, "it needs `range`, or the edges as `bins`")
    require(not isinstance(bins, str), "`bins` must be a count or the edges")
    x = as_array(a).ravel()
    edges = np.histogram_bin_edges(np.zeros(0, x.dtype), bins, range)
    below = [searchsorted(x, edges[:-1]), searchsorted(x, edges[-1:], "right")]
    return np.diff(np.concatenate(below)), edges


def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    index = cast(x, np.int64) if as_array(x).dtype == bool else as_index(x)
    require(index.ndim == 1, "it counts a vector")
    amounts = np.ones_like(index) if weights is None else cast(weights, np.float64)
    size = np.maximum(np.max(index, initial=-1) + 1, as_index(minlength))
    return ops.ScatterElements(reduction="add")(
        shapes.expanded(np.zeros((), amounts.dtype), size), index, amounts
    )


def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    rest, coordinates = as_array(as_index(indices)), []
    for size in as_sizes(shape)[::-1]:
        rest, coordinate = np.divmod(rest, size)
        coordinates.append(coordinate)
    return tuple(coordinates[::-1])


def median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    rows = np.sort(as_rows(as_float(a), axis))
    size = length(rows, -1)
    middle = np.mean(sliced(rows, -1, slice((size - 1) // 2, size // 2 + 1)), -1)
    return with_axes(np.where(np.isnan(rows[..., -1:]).any(-1), np.nan, middle), a, axis, keepdims)


def nanmedian(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    rows = np.sort(as_rows(as_float(a), axis))
    size = np.sum(~np.isnan(rows), -1, keepdims=True)
    rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, 1)], constant_values=np.nan)  # for an empty row
    middle = np.take_along_axis(rows, np.concatenate([(size - 1) // 2, size // 2], -1), -1)
    return with_axes(np.mean(middle, -1), a, axis, keepdims)


def _quantile(function: Callable[..., Any], whole: int) -> Callable[..., Any]:
    def apply(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: Any = False) -> Any:
        require_option("method", method, "linear")
        x, fractions = as_array(a), np.asarray(q) / whole
        dtype = function(np.zeros(1, x.dtype), q).dtype  # it checks `q` too
        rows = np.sort(as_rows(x, axis))
        place = (length(rows, -1) - 1) * fractions.ravel()
        below = np.floor(place)
        low, high = (take(rows, cast(below, np.int64) + step, -1, mode="clip") for step in (0, 1))
        part, gap = cast(place - below, dtype), high - low
        found = np.where(part < 0.5, low + gap * part, high - gap * (1 - part))
        if whole == 1 and np.asarray(q).dtype.kind != "f":  # NumPy does not interpolate for an int
            found = cast(low, dtype)
        if is_float(x):
            found = np.where(np.isnan(rows[..., -1:]), np.nan, found)
        results = [with_axes(found[..., index], x, axis, keepdims) for index in range(fractions.size)]
        require(fractions.ndim <= 1, "`q` must be a number or a vector")
        return np.stack(results) if fractions.ndim else results[0]

    return apply


FUNCTIONS: Functions = {
    "sort": lambda *given, **named: _sorted(*given, **named)[0],
    "argsort": lambda *given, **named: _sorted(*given, **named)[1],
    "lexsort": lexsort,
    **dict.fromkeys(("partition", "argpartition"), _partition),
    "searchsorted": searchsorted,
    "digitize": digitize,
    "interp": interp,
    "unique": unique,
    "unique_values": lambda x: unique(x, equal_nan=False),
    "unique_counts": _unique_with("counts"),
    "unique_inverse": _unique_with("inverse_indices"),
    "unique_all": _unique_with("indices", "inverse_indices", "counts"),
    "isin": isin,
    "setdiff1d": setdiff1d,
    "histogram": histogram,
    "bincount": bincount,
    "unravel_index": unravel_index,
    "median": median,
    "nanmedian": nanmedian,
    "quantile": _quantile(np.quantile, 1),
    "percentile": _quantile(np.percentile, 100),
}
