"""Functions of floats that ONNX lacks, or that onnxruntime has only for float32.

Each formula keeps the precision of the dtype over its whole range, and gives NumPy's infinities and NaNs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ingest import ops
from ingest.tracing.numpy_api.arguments import cast

_LOG_2 = math.log(2)
_HUGE = 1e9
"""Beyond this, `x * x + 1` is `x * x` in float64."""


def in_float32(formula: Callable[..., Any]) -> Callable[..., Any]:
    """`formula`, with shorter floats computed in float32 and rounded once, as NumPy does."""

    def apply(*operands: Any) -> Any:
        if (dtype := operands[0].dtype).itemsize >= 4:
            return formula(*operands)
        return cast(formula(*(cast(x, np.float32) for x in operands)), dtype)

    return apply


def _unless_float64(op: ops.Op, formula: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: formula(x) if x.dtype == np.float64 else op(x)


def signbit(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)  # the quotient tells the two zeros apart


def _copysign(x: Any, sign: Any) -> Any:
    return np.where(np.signbit(sign), -abs(x), abs(x))


def _wraps(rest: Any, b: Any) -> Any:
    """Whether C's remainder has the other sign than the divisor, and so is not Python's."""
    return rest * np.sign(b) < 0


@in_float32
def remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return abs(np.where(_wraps(rest, b), rest + b, rest)) * np.sign(b)  # a zero has that sign too


@in_float32
def floor_divide(a: Any, b: Any) -> Any:
    """It comes from the exact remainder, since `a / b` is rounded."""
    rest, quotient = np.fmod(a, b), a / b
    near = (a - rest) / b - _wraps(rest, b)
    below = np.floor(near)
    whole = np.where(near == 0, quotient * 0, below + (near - below > 0.5))
    return np.where(b == 0, quotient, whole)


def _log1p(x: Any) -> Any:
    """The second term makes up for the rounding of `1 + x`. It is 0 at the bounds, and not needed beyond."""
    near = ops.Clip()(x, -0.5, 1)
    rounded = 1 + near
    return np.log(1 + x) + (near - (rounded - 1)) / rounded


def _expm1(x: Any) -> Any:
    return np.tanh(x * 0.5) * (np.exp(x) + 1)


def _logarithm(base: int) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        near = np.log(x) / math.log(base)
        whole = np.rint(near)  # a power of the base must give it exactly, or a floor would be off by one
        return np.where(base**whole == x, whole, near)

    return apply


def _cbrt(x: Any) -> Any:
    near = np.copysign(abs(x) ** (1 / 3), x)
    refined = near - (near - x / (near * near)) / 3  # 1 / 3 is rounded, and a step of Newton's mends that
    return np.where((x == 0) | np.isinf(x), x, refined)


def _logaddexp(a: Any, b: Any) -> Any:
    return np.where(a == b, a + _LOG_2, np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


def _hypot(a: Any, b: Any) -> Any:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    plain, scaled = np.sqrt(a * a + b * b), large * np.sqrt(1 + np.square(small / large))
    is_safe = (large == 0) | ((large > 1 / _HUGE) & (large < _HUGE))  # the squares stay in range
    return np.where(np.isinf(a) | np.isinf(b), np.inf, np.where(is_safe, plain, scaled))


def _arctan(x: Any) -> Any:
    """float32's angle, plus its error, which is so small that it equals its own tangent."""
    x = np.clip(x, -1e30, 1e30)
    angle = cast(np.arctan(cast(x, np.float32)), np.float64)
    sin, cos = np.sin(angle), np.cos(angle)
    return np.where(x == 0, x, angle + (x * cos - sin) / (cos + x * sin))


def _arctan2(y: Any, x: Any) -> Any:
    rise, run = abs(y), abs(x)
    slope = np.where(rise == run, np.sign(rise), rise / run)  # 0 / 0 counts as 0, and inf / inf as 1
    angle = np.arctan(slope)
    return np.copysign(np.where(np.signbit(x), math.pi - angle, angle), y)


def _cosh(x: Any) -> Any:
    root = np.exp(abs(x) / 2)  # exp(x) overflows before the result does
    return root / 2 * root + 0.5 / root / root


def _arcsinh(x: Any) -> Any:
    size, square = abs(x), x * x
    moderate = np.log1p(size + square / (1 + np.sqrt(1 + square)))
    return np.copysign(np.where(size > _HUGE, np.log(size) + _LOG_2, moderate), x)


def _arccosh(x: Any) -> Any:
    return np.where(x > _HUGE, np.log(x) + _LOG_2, np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


_FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    np.copysign: _copysign,
    np.log1p: _log1p,
    np.expm1: _expm1,
    np.exp2: lambda x: 2**x,
    np.log2: _logarithm(2),
    np.log10: _logarithm(10),
    np.cbrt: _cbrt,
    np.logaddexp: _logaddexp,
    np.hypot: _hypot,
    np.arctan2: _arctan2,
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
}

IDENTITIES: dict[Any, Callable[[Any], Any]] = {
    ops.Tan: lambda x: np.sin(x) / np.cos(x),
    ops.Asin: lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    ops.Acos: lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    ops.Sinh: lambda x: np.tanh(x) * np.cosh(x),
    ops.Cosh: _cosh,
    ops.Asinh: _arcsinh,
    ops.Acosh: _arccosh,
    ops.Atanh: lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
}
"""Operators in terms of more common ones, for float32 and float64."""

UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: in_float32(formula) for ufunc, formula in _FORMULAS.items()},
    **{cls.function: _unless_float64(cls(), formula) for cls, formula in IDENTITIES.items()},
    np.signbit: signbit,
    np.arctan: _unless_float64(ops.Atan(), _arctan),
}
