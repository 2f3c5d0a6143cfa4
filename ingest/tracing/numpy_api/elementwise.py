"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_float,
    as_operand,
    cast,
    dims_of,
    is_float,
    is_number,
    promoted,
    require,
)
from ingest.tracing.numpy_api.kernels import computed, narrowed, widened
from ingest.tracing.symbolic import Symbolic


def where(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    require(len(choices) == 2, "it takes both x and y, or neither")
    op, (x, y) = ops.Where(), promoted(*choices)
    return narrowed(op, op(cast(condition, bool), widened(op, x), widened(op, y)), x)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed([*zip(condlist, choices, strict=True)]):
        result = where(condition, choice, result)
    return result


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    require(
        all(x is None for x in (a_min, a_max)) or all(x is None for x in (min, max)), "a bound is given twice"
    )
    a, low, high = as_array(a), a_min if min is None else min, a_max if max is None else max
    if a.dtype.kind in "iu":  # a Python int beyond the dtype's range bounds nothing
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
        low, high = (_within(bound, limits) for bound in (low, high))
    if low is None or high is None:  # Clip would make an infinity finite
        return a if low is high else np.minimum(a, high) if low is None else np.maximum(a, low)
    a, low, high = promoted(a, low, high)
    if all(not isinstance(x, Symbolic) and x.ndim == 0 and x == x for x in (low, high)):
        return computed(ops.Clip(), a, low, high)
    return np.minimum(np.maximum(a, low), high)


def _within(bound: Any, limits: np.iinfo[Any]) -> Any:
    """Keeps a bound that was computed from dims from wrapping around in a short dtype."""
    if isinstance(bound, Symbolic) and bound.is_weak and not is_float(bound) and limits.dtype != np.int64:
        return cast(clip(bound, limits.min, limits.max), limits.dtype)
    return bound


def round_(a: Any, decimals: Any = 0) -> Any:
    a, decimals = as_array(a), operator.index(decimals)
    if a.dtype.kind in "iu":
        return a if decimals >= 0 else cast(round_(as_float(a), decimals), a.dtype)
    if decimals == 0:
        return np.rint(a)
    require(is_float(a), f"{a.dtype} has no decimals")
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not is_float(x := as_array(x)):
        return x
    most = np.finfo(x.dtype).max
    fills = (nan, most if posinf is None else posinf, -most if neginf is None else neginf)
    return select([np.isnan(x), x == np.inf, x == -np.inf], [cast(fill, x.dtype) for fill in fills], x)


def sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)


def polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    return reduce(lambda y, coefficient: y * x + coefficient, as_array(p), np.zeros_like(x))


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = as_operand(a), b * 1.0 if is_number(b) else as_float(b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Any, a2: Any) -> Any:
    a, b = as_array(a1), as_array(a2)
    if a.ndim != b.ndim or any(map(dims.differ, dims_of(a), dims_of(b))):
        return False
    if dims_of(a) == dims_of(b):
        return np.all(a == b)
    same_shape = np.all(as_array(a.shape) == as_array(b.shape))
    a, b = (ops.Slice()(x.ravel(), [0], [np.minimum(a.size, b.size)]) for x in (a, b))
    return same_shape & np.all(a == b)


FUNCTIONS: Functions = {
    "where": where,
    "select": select,
    "clip": clip,
    "round": round_,
    "around": round_,
    "fix": lambda x: np.trunc(x),
    "nan_to_num": nan_to_num,
    "sinc": sinc,
    "polyval": polyval,
    "isposinf": lambda x: x == np.inf,
    "isneginf": lambda x: x == -np.inf,
    "isclose": isclose,
    "allclose": allclose,
    "array_equal": array_equal,
}
