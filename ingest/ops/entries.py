"""Arithmetic on single elements of which at least one is symbolic. None means that the result is not known.

Sizes are taken to fit float32, also when they are scaled by a constant of a few significant bits.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from ingest.ir import Dim, DType, Expr, dims
from ingest.ir.types import Element, Ratio

Fraction: TypeAlias = tuple[Dim, int]

_FLOAT32_INTEGERS = 1 << 24
_SHORT = 1 << 8  # bounds the odd part of a factor, and the denominator of a sum
_NEAR_OVERFLOW = {32: 1 << 24, 64: 1 << 48}


def may_wrap(dim: Dim, dtype: DType) -> bool:
    """Sizes are taken to fit an integer type, but not once they meet a number near its limit."""
    return dims.largest_coefficient(dim) >= _NEAR_OVERFLOW[max(dtype.bits, 32)]


def exact(entry: Element) -> Fraction | None:
    """The numerator and denominator of an entry that has not been rounded."""
    if isinstance(entry, Ratio):
        return (entry.numerator, entry.denominator) if entry.denominator.bit_count() == 1 else None
    if isinstance(entry, float):
        return entry.as_integer_ratio() if abs(entry) < _FLOAT32_INTEGERS else None
    return None if entry is None else (entry, 1)


def _float(numerator: Dim, denominator: int) -> Element:
    if denominator >= _FLOAT32_INTEGERS:
        return None
    if isinstance(numerator, int):
        return numerator / denominator
    shared = math.gcd(dims.content(numerator), denominator)
    reduced = numerator // shared
    assert isinstance(reduced, Expr)
    return reduced if shared == denominator else Ratio(reduced, denominator // shared)


def _is_short(factor: Dim) -> bool:
    return isinstance(factor, Expr) or abs(factor) <= _SHORT * (factor & -factor)


def aligned(combine: Callable[[Dim, Dim], Dim], a: Element, b: Element) -> Element:
    """A sum, difference, minimum or maximum of floats."""
    if not (x := exact(a)) or not (y := exact(b)) or (common := max(x[1], y[1])) > _SHORT:
        return None
    return _float(combine(x[0] * (common // x[1]), y[0] * (common // y[1])), common)


def float_product(a: Element, b: Element) -> Element:
    if not (x := exact(a)) or not (y := exact(b)) or not (_is_short(x[0]) and _is_short(y[0])):
        return None
    # A zero would have the sign of the other factor.
    return None if 0 in (x[0], y[0]) else _float(x[0] * y[0], x[1] * y[1])


def float_quotient(a: Element, b: Element) -> Element:
    if not (x := exact(a)) or not (y := exact(b)):
        return None
    divisor = y[0]
    if isinstance(divisor, Expr) or divisor == 0 or not (y[1] == 1 or _is_short(divisor)):
        return None
    return _float(x[0] * (y[1] if divisor > 0 else -y[1]), x[1] * abs(divisor))


def negated(entry: Expr | Ratio) -> Element:
    return _float(-entry.numerator, entry.denominator) if isinstance(entry, Ratio) else -entry


def rounded(entry: Expr | Ratio, divide: Callable[[Dim, Dim], Dim | None]) -> Dim | None:
    """The integer next to a float. Rounding a quotient of float32 integers never carries it to an integer."""
    return divide(entry.numerator, entry.denominator) if isinstance(entry, Ratio) else entry


def compared(compare: Callable[[Dim, Dim], Dim], a: Element, b: Element) -> Dim | None:
    if not (x := exact(a)) or not (y := exact(b)):
        return None
    return compare(x[0] * y[1], y[0] * x[1])


def chosen(condition: Element, a: Element, b: Element) -> Element:
    """`a` where the condition is 1, and `b` where it is 0."""
    if isinstance(condition, int):
        return a if condition else b
    if a == b and a != 0:  # 0.0 and -0.0 are equal
        return a
    if not (isinstance(condition, Expr) and isinstance(a, int | Expr) and isinstance(b, int | Expr)):
        return None
    if any(isinstance(entry, int) and entry < 0 for entry in (a, b)):
        return None  # Reshape would take a computed -1 for a size
    if condition in (dims.less(a, b), 1 - dims.less(b, a)):
        return dims.minimum(a, b)
    if condition in (dims.less(b, a), 1 - dims.less(a, b)):
        return dims.maximum(a, b)
    return b + condition * (a - b)
