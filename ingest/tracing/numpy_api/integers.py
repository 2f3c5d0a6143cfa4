"""Division and powers of integers, which round down and wrap around as NumPy's do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ingest import ops
from ingest.ir import Expr, dims
from ingest.tracing.numpy_api.arguments import cast, is_at_least, known, require
from ingest.tracing.symbolic import Symbolic


def _guarded(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`divide` for any divisor. A runtime fails on 0, where NumPy gives 0, and on the least integer / -1."""

    def apply(a: Any, b: Any) -> Any:
        if is_at_least(b, 1) or not (isinstance(b, Symbolic) or np.any((b == 0) | (b == -1))):
            return divide(a, b)
        is_special = (b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0
        return divide(a, np.where(is_special, 1, b)) * np.where(is_special, b, 1)

    return apply


def floored_quotient(a: Any, b: Any) -> Any:
    """`a // b` for a divisor that is not 0."""
    if a.dtype.kind == "u" or (is_at_least(a, 0) and is_at_least(b, 0)):
        return ops.Div()(a, b)  # it truncates, which here is to round down
    rest = ops.Mod()(a, b)
    if isinstance(known(a), Expr):  # this form keeps a size symbolic, but may overflow for other numbers
        return ops.Div()(a - rest, b)
    quotient = ops.Div()(a, b)
    return quotient - (a - quotient * b != rest)


floor_divide = _guarded(floored_quotient)
remainder = _guarded(ops.Mod())
fmod = _guarded(lambda a, b: a - ops.Div()(a, b) * b)


def has_negative(x: Any) -> bool:
    """Whether an element is known to be below 0, or is the negative of a size."""
    if not isinstance(x, Symbolic):
        return bool(np.any(np.less(x, 0)))
    entries = x.value.elements or ()
    return any(isinstance(entry, int | Expr) and entry != 0 and dims.at_most(entry, 0) for entry in entries)


def power(base: Any, exponent: Any) -> Any:
    """By repeated squaring, since onnxruntime's Pow computes in float64 and so loses the low bits."""
    require(not has_negative(exponent), "a negative power needs floats: cast the integers first")
    if not isinstance(exponent, Symbolic) and exponent.ndim == 0 and exponent > 0:
        result = base
        for bit in f"{exponent:b}"[1:]:
            result = result * result * base if bit == "1" else result * result
        return result

    def step(_trip: Any, _going: Any, result: Any, square: Any, bits: Any) -> tuple[Any, ...]:
        return np.any(bits > 1), np.where(bits & 1, result * square, result), square * square, bits >> 1

    ones = base * 0 + exponent * 0 + 1
    return ops.Loop(body=step)(None, True, ones, base, cast(exponent, np.uint64))[0]
