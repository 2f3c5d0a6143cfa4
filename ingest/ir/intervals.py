"""The lowest and highest value of each kind of expression, from those of its arguments."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

Bounds: TypeAlias = tuple[float, float]


def _loosened(low: float, high: float) -> Bounds:
    """Bounds that stay small enough to mix with float infinities."""
    far = 1 << 256
    return (-math.inf if low < -far else min(low, far)), (math.inf if high > far else max(high, -far))


def _sum_bounds(parts: list[Bounds]) -> Bounds:
    lows, highs = zip(*(_loosened(*part) for part in parts), strict=True)
    return _loosened(sum(lows), sum(highs))


def _product_bounds(parts: list[Bounds]) -> Bounds:
    result: Bounds = (1, 1)
    for part in parts:
        corners = [a * b if a and b else 0 for a in result for b in _loosened(*part)]
        result = _loosened(min(corners), max(corners))
    return result


def _quotient_bounds(parts: list[Bounds]) -> Bounds:
    (low, high), (least, most) = parts
    if least < 0:
        return -math.inf, math.inf
    if least == most != 0:
        return (low if low == -math.inf else low // least), (high if high == math.inf else high // least)
    return min(low, 0), max(high, 0)


def _remainder_bounds(parts: list[Bounds]) -> Bounds:
    least, most = parts[1]
    return min(least + 1, 0), max(most - 1, 0)


def _extreme_bounds(
    low: Callable[[Iterable[float]], float], high: Callable[[Iterable[float]], float]
) -> Callable[[list[Bounds]], Bounds]:
    return lambda parts: (low(part[0] for part in parts), high(part[1] for part in parts))


def _broadcast_bounds(parts: list[Bounds]) -> Bounds:
    return max(0, min(part[0] for part in parts)), max(part[1] for part in parts)


BOUNDS: dict[str, Callable[[list[Bounds]], Bounds]] = {
    "+": _sum_bounds,
    "*": _product_bounds,
    "//": _quotient_bounds,
    "%": _remainder_bounds,
    "min": _extreme_bounds(min, min),
    "max": _extreme_bounds(max, max),
    "broadcast": _broadcast_bounds,
}
