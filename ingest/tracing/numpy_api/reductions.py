"""Sums, extremes and statistics along axes, and their running forms."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.tracing.numpy_api import shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_axes,
    as_axis,
    as_float,
    cast,
    count,
    dims_of,
    is_float,
    rank,
    require,
)
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.indexing import along, sliced, take
from ingest.tracing.numpy_api.kernels import computed, narrowed, widened
from ingest.tracing.symbolic import Symbolic, copied, length

Axes = tuple[int, ...] | None
"""None stands for all, which needs no rank."""


def _axes(x: Any, axis: Any) -> Axes:
    if rank(x) == 0 and axis in (0, -1):  # NumPy allows these for a scalar
        return ()
    return None if axis is None else as_axes(x, axis)


def _reduced(op: Any, x: Any, axes: Axes, keepdims: Any) -> Any:
    return x if axes == () or rank(x) == 0 else op(keepdims=bool(keepdims))(x, axes)


def _lengths(x: Any, axes: Axes) -> list[Any]:
    return [dims.unknown()] if rank(x) is None else [dims_of(x)[axis] for axis in as_axes(x, axes)]


def _is_never_empty(x: Any, axes: Axes) -> bool:
    return all(dims.at_most(1, size) for size in _lengths(x, axes))


def as_rows(x: Any, axis: Any) -> Any:
    """`x` with these axes as one last axis."""
    axes = as_axes(x, axis)
    moved = shapes.moveaxis(x, axes, range(-len(axes), 0))
    return (
        moved
        if len(axes) == 1
        else shapes.reshaped(moved, [*moved.shape[: x.ndim - len(axes)], count(x, axes)])
    )


def with_axes(result: Any, x: Any, axis: Any, keepdims: Any) -> Any:
    """With `keepdims`, the result of reducing `x` gets the reduced axes back."""
    return shapes.expand_dims(result, as_axes(x, axis)) if keepdims else result


def _masked(x: Any, where: Any, identity: Any) -> Any:
    return x if where is True else np.where(where, x, cast(identity, x.dtype))


def _accumulating(x: Any, dtype: Any) -> Any:
    """`x` in the dtype in which NumPy adds or multiplies it up."""
    return cast(x, np.zeros(1, x.dtype).sum(keepdims=True).dtype if dtype is None else dtype)


def _holds_sizes(x: Any) -> bool:
    """Whether its elements are known expressions of dims, which inference follows through a Reduce."""
    return isinstance(x, Symbolic) and x.dtype == np.int64 and None not in (x.value.elements or [None])


def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    given = _masked(as_array(a), where, 0)
    x, axes = _accumulating(given, dtype), _axes(given, axis)
    if is_float(x) or _holds_sizes(x):
        total = _reduced(ops.ReduceSum, x, axes, keepdims)
    elif given.dtype.itemsize <= 2 and np.can_cast(given.dtype, x.dtype):
        total = cast(_reduced(ops.ReduceSum, cast(x, np.int64), axes, keepdims), x.dtype)
    else:  # onnxruntime's ReduceSum adds integers as float64, which would round these
        rows = as_rows(x, axes)
        ones = shapes.expanded(np.ones((), x.dtype), length(rows, -1))
        total = with_axes(rows @ ones, x, axes, keepdims)
    return total if initial is None else total + cast(initial, x.dtype)


def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = _accumulating(_masked(as_array(a), where, 1), dtype)
    axes = _axes(x, axis)
    if is_float(x) or _holds_sizes(x):
        total = _reduced(ops.ReduceProd, x, axes, keepdims)
    else:  # onnxruntime's ReduceProd rounds integers too
        running = cumulative(ops.CumProd(), as_rows(x, axes), -1, x.dtype, include_initial=True)
        total = with_axes(take(running, -1, -1), x, axes, keepdims)
    return total if initial is None else total * cast(initial, x.dtype)


def _truth(op: Any, a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
    """`any` by ReduceMax, or `all` by ReduceMin."""
    x = _masked(cast(a, bool), where, op is ops.ReduceMin)
    if _is_never_empty(x, axes := _axes(x, axis)):
        return _reduced(op, x, axes, keepdims)
    return cast(_reduced(op, cast(x, np.uint8), axes, keepdims), bool)  # onnxruntime fails on empty booleans


any_, all_ = partial(_truth, ops.ReduceMax), partial(_truth, ops.ReduceMin)


def _extreme(
    op: Any, a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Any:
    x = as_array(a)
    axes = _axes(x, axis)
    require(initial is not None or where is True, "`where` needs `initial`")
    require(initial is not None or 0 not in _lengths(x, axes), "an empty axis has no extreme")
    x = _masked(x, where, initial)
    result = _reduced(op, widened(op(), x), axes, keepdims)
    if initial is not None:
        extreme = np.maximum if op is ops.ReduceMax else np.minimum
        result = extreme(result, widened(op(), cast(initial, x.dtype)))
    if not is_float(x):
        return narrowed(op(), result, x)
    nans = np.isnan(x)  # onnxruntime skips most of them
    if initial is None:
        return np.where(_reduced(ops.ReduceMax, nans, axes, keepdims), np.nan, result)
    return np.where(any_(nans, axes, keepdims=keepdims), np.nan, result)


max_, min_ = partial(_extreme, ops.ReduceMax), partial(_extreme, ops.ReduceMin)


def _position(op: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """`argmax` or `argmin`."""
    x, at = along(a, axis)
    require(0 not in _lengths(x, (at,)), "an empty axis has no extreme")
    is_flat = axis is None or rank(a) == 0
    keeps = bool(keepdims) and not is_flat
    search = op(axis=at, keepdims=keeps)
    index = search(widened(search, x))
    if is_float(x):  # the first NaN wins
        nans = np.isnan(x)
        first = _position(ops.ArgMax, nans, at, keepdims=keeps)
        index = np.where(_reduced(ops.ReduceMax, nans, (at,), keeps), first, index)
    return with_axes(index, a, None, keepdims and is_flat)


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
    x = as_float(a) if dtype is None else cast(a, dtype)
    require(is_float(x), "`dtype` must be a float dtype")
    axes = _axes(x, axis)
    if where is True and _is_never_empty(x, axes):  # ReduceMean gives 0 for no elements, and NumPy NaN
        return _reduced(ops.ReduceMean, x, axes, keepdims)
    wide = cast(x, np.float32) if x.dtype.itemsize < 4 else x
    size = (
        count(x, axes)
        if where is True
        else sum_(shapes.expanded(cast(where, bool), x.shape), axes, keepdims=keepdims)
    )
    return cast(sum_(wide, axes, keepdims=keepdims, where=where) / cast(size, wide.dtype), x.dtype)


def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    correction: Any = None,
) -> Any:
    require(correction is None or ddof == 0, "give `ddof` or `correction`, not both")
    x, ddof = as_float(a) if dtype is None else cast(a, dtype), ddof if correction is None else correction
    squares = np.square(x - mean(x, axis, x.dtype, keepdims=True))
    if not isinstance(ddof, Symbolic) and ddof == 0:
        return mean(squares, axis, keepdims=keepdims)
    return sum_(squares, axis, keepdims=keepdims) / cast(
        np.maximum(count(x, _axes(x, axis)) - ddof, 0), x.dtype
    )


def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x, w = as_array(a), as_array(weights)
    dtype = np.result_type(x.dtype, w.dtype, *([] if is_float(x) else [np.float64]))
    if w.ndim != x.ndim:
        require(
            w.ndim == 1 and axis is not None, "the weights must have the array's shape, or that of `axis`"
        )
        w = shapes.expand_dims(w, [at for at in range(x.ndim) if at != as_axis(x, axis)])
    w = shapes.expanded(cast(w, dtype), x.shape)
    return sum_(cast(x, dtype) * w, axis, keepdims=keepdims) / sum_(w, axis, keepdims=keepdims)


def _skipping_nan(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def apply(a: Any, *others: Any, where: Any = True, **named: Any) -> Any:
        if is_float(a := as_array(a)):
            where = ~np.isnan(a) if where is True else ~np.isnan(a) & where
        return reduce(a, *others, where=where, **named)

    return apply


def _nan_extreme(op: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not is_float(a):
        return _extreme(op, a, axis, keepdims=keepdims)
    nans, worst = np.isnan(a), -np.inf if op is ops.ReduceMax else np.inf
    result = _reduced(op, np.where(nans, worst, a), _axes(a, axis), keepdims)
    return np.where(all_(nans, axis, keepdims=keepdims), np.nan, result)


def _nan_position(op: Any, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    worst = -np.inf if op is ops.ArgMax else np.inf
    return _position(op, np.where(np.isnan(a), worst, a) if is_float(a) else a, axis, keepdims=keepdims)


def _log_sum_exp(a: Any, axis: Any, *, keepdims: Any = False) -> Any:
    require(is_float(a), "it takes floats")
    most = max_(a, axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(most), most, 0)
    total = np.log(sum_(np.exp(a - shift), axis, keepdims=True)) + shift
    return total if keepdims else shapes.squeeze(total, as_axes(a, axis))


def nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    x = as_float(a)
    valid = ~np.isnan(x)
    squares = np.square(x - mean(x, axis, keepdims=True, where=valid))
    freedom = cast(sum_(valid, axis, keepdims=keepdims) - ddof, x.dtype)
    return np.where(freedom > 0, sum_(squares, axis, keepdims=keepdims, where=valid) / freedom, np.nan)


def cumulative(
    op: ops.Op, a: Any, axis: Any = None, dtype: Any = None, *, include_initial: bool = False
) -> Any:
    x, axis = along(a, axis)
    x = _accumulating(x, dtype)
    if include_initial:
        widths = [(int(at == axis), 0) for at in range(x.ndim)]
        x = np.pad(x, widths, constant_values=int(isinstance(op, ops.CumProd)))
    return computed(op, x, axis=axis)


def _running_extreme(extreme: np.ufunc, a: Any, axis: Any) -> Any:
    """In log2(length) steps, each of which looks back twice as far as the one before."""
    x, axis = along(a, operator.index(axis))
    size = length(x, axis)

    def step(_trip: Any, _going: Any, x: Any, reach: Any) -> tuple[Any, ...]:
        return 2 * reach < size, extreme(x, take(x, np.maximum(positions(size) - reach, 0), axis)), 2 * reach

    return ops.Loop(body=step)(None, True, x, 1)[0]


def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, axis = along(a, operator.index(axis))
    require(operator.index(n) >= 0, "the order must not be negative")
    if n == 0:
        return a
    if prepend is not None or append is not None:
        edge = [1 if at == axis else size for at, size in enumerate(x.shape)]
        parts = [as_array(part) for part in (prepend, x, append) if part is not None]
        x = np.concatenate([part if part.ndim else shapes.expanded(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = sliced(x, axis, slice(1, None)), sliced(x, axis, slice(-1))
        x = later != earlier if x.dtype == bool else later - earlier
    return copied(x)


def gradient(f: Any, spacing: Any = 1.0, *, axis: Any = None) -> Any:
    require(
        f.dtype != bool and rank(as_array(spacing)) == 0,
        "it can be traced only for numbers that are evenly spaced",
    )
    x, results = as_float(f), []
    for at in as_axes(x, axis):
        size = length(x, at)
        before, after = np.maximum(positions(size) - 1, 0), np.minimum(positions(size) + 1, size - 1)
        steps = shapes.expand_dims(cast(after - before, x.dtype), [*range(1, x.ndim - at)])
        results.append(cast((take(x, after, at) - take(x, before, at)) / (steps * spacing), x.dtype))
    return results[0] if len(results) == 1 else tuple(results)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = as_array(y)
    axis = as_axis(y, axis) - y.ndim
    if x is not None:
        x = as_array(x)
        dx = diff(x, axis=axis) if x.ndim > 1 else shapes.expand_dims(diff(x), [*range(1, -axis)])
    return sum_(dx * (sliced(y, axis, slice(1, None)) + sliced(y, axis, slice(-1))) / 2.0, axis)


def _by_ufunc(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's methods work along the first axis unless they are told otherwise."""
    return lambda array, axis=0, **options: reduce(
        array, axis, **{name: given for name, given in options.items() if given is not None}
    )


FUNCTIONS: Functions = {
    "sum": sum_,
    "prod": prod,
    "any": any_,
    "all": all_,
    **dict.fromkeys(("max", "amax"), max_),
    **dict.fromkeys(("min", "amin"), min_),
    "ptp": lambda a, axis=None, *, keepdims=False: (
        max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)
    ),
    "argmax": partial(_position, ops.ArgMax),
    "argmin": partial(_position, ops.ArgMin),
    "count_nonzero": lambda a, axis=None, *, keepdims=False: sum_(cast(a, bool), axis, keepdims=keepdims),
    "mean": mean,
    "average": average,
    "var": var,
    "std": lambda *given, **named: np.sqrt(var(*given, **named)),
    "nansum": _skipping_nan(sum_),
    "nanprod": _skipping_nan(prod),
    "nanmean": _skipping_nan(mean),
    "nanmax": partial(_nan_extreme, ops.ReduceMax),
    "nanmin": partial(_nan_extreme, ops.ReduceMin),
    "nanargmax": partial(_nan_position, ops.ArgMax),
    "nanargmin": partial(_nan_position, ops.ArgMin),
    "nanvar": nanvar,
    "nanstd": lambda *given, **named: np.sqrt(nanvar(*given, **named)),
    **dict.fromkeys(("cumsum", "cumulative_sum"), partial(cumulative, ops.CumSum())),
    **dict.fromkeys(("cumprod", "cumulative_prod"), partial(cumulative, ops.CumProd())),
    "gradient": gradient,
    "trapezoid": trapezoid,
    "logaddexp.reduce": _by_ufunc(_log_sum_exp),
    "add.reduce": _by_ufunc(sum_),
    "multiply.reduce": _by_ufunc(prod),
    "maximum.reduce": _by_ufunc(max_),
    "minimum.reduce": _by_ufunc(min_),
    "logical_or.reduce": _by_ufunc(any_),
    "logical_and.reduce": _by_ufunc(all_),
    "add.accumulate": _by_ufunc(partial(cumulative, ops.CumSum())),
    "multiply.accumulate": _by_ufunc(partial(cumulative, ops.CumProd())),
    "maximum.accumulate": _by_ufunc(partial(_running_extreme, np.maximum)),
    "minimum.accumulate": _by_ufunc(partial(_running_extreme, np.minimum)),
}

VIEWS: Functions = {"diff": diff}  # of order 0, it is its argument
