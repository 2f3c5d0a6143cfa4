"""The representation of symbolic integers: interned nodes with bounds and a canonical text."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

Kind: TypeAlias = Literal["symbol", "unknown", "+", "*", "//", "%", "min", "max", "broadcast"]
Bounds: TypeAlias = tuple[float, float]

_PLAIN_NAME = re.compile(r"[^\W\d][\w.]*")
_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = threading.Lock()


class Expr:
    """An integer that is not known until run time. Equal canonical forms are one object.

    A "symbol" names a dim of a model's input, and an "unknown" any other size; both have their name as
    the only argument. The arguments of the other kinds are dims. Build expressions with Python's
    operators and the functions of `ingest.ir.dims`, which keep them canonical.
    """

    __slots__ = ("__weakref__", "args", "high", "key", "kind", "leaves", "low", "size")

    kind: Kind
    args: tuple[Any, ...]
    low: float
    high: float
    size: int
    leaves: frozenset[tuple[Kind, str]]
    """The kind and name of each symbol and unknown within."""
    key: str
    """Orders expressions alike in every process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (self.kind, self.args)

    def __str__(self) -> str:
        return render(self)

    __repr__ = __str__

    def __add__(self, other: Dim) -> Dim:
        return dims.add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return dims.multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return dims.multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return dims.add(self, -other)

    def __rsub__(self, other: Dim) -> Dim:
        return dims.add(-self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return dims.floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return dims.floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return dims.modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return dims.modulo(other, self)


Dim: TypeAlias = int | Expr


def intern(kind: Kind, args: tuple[Any, ...]) -> Expr:
    """The one expression of this kind and these arguments, which must be canonical already."""
    if (found := _interned.get((kind, args))) is not None:
        return found
    expr = Expr()
    expr.kind, expr.args = kind, args
    if kind in ("symbol", "unknown"):
        expr.low, expr.high, expr.size = 0, math.inf, 1
        expr.leaves = frozenset([(kind, args[0])])
        expr.key = f"{args[0]!r}{kind[0]}"
    else:
        inner = [arg for arg in args if isinstance(arg, Expr)]
        expr.low, expr.high = _BOUNDS[kind]([bounds(arg) for arg in args])
        # A long integer counts as several parts, so that a limit on the size also limits coefficients.
        expr.size = sum(
            arg.size if isinstance(arg, Expr) else 1 + int(arg).bit_length() // 64 for arg in args
        )
        expr.leaves = frozenset().union(*(arg.leaves for arg in inner))
        expr.key = f"{kind}({','.join(map(sort_key, args))})"
    with _interning:
        return _interned.setdefault((kind, args), expr)


def sort_key(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else f"~{dim}"


def bounds(dim: Dim) -> Bounds:
    """A lowest and a highest value that `dim` cannot pass; either may be infinite."""
    return (dim.low, dim.high) if isinstance(dim, Expr) else (dim, dim)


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


_BOUNDS: dict[Kind, Callable[[list[Bounds]], Bounds]] = {
    "+": _sum_bounds,
    "*": _product_bounds,
    "//": _quotient_bounds,
    "%": _remainder_bounds,
    "min": _extreme_bounds(min, min),
    "max": _extreme_bounds(max, max),
    "broadcast": _broadcast_bounds,
}


def is_plain_name(name: str) -> bool:
    """Whether a symbol's name can stand in an expression without being read as arithmetic."""
    return _PLAIN_NAME.fullmatch(name) is not None


def render(dim: Dim, *, bracket_names: bool = False) -> str:
    """`dim` as a Python expression. With `bracket_names`, no part of it can be mistaken for a longer name."""

    def operand(part: Dim) -> str:
        compound = part.kind in ("+", "*", "//", "%") if isinstance(part, Expr) else part < 0
        return f"({text(part)})" if compound else text(part)

    def signed(term: Dim) -> tuple[str, str]:
        if isinstance(term, int):
            return "-" if term < 0 else "+", str(abs(term))
        if term.kind != "*":
            return "+", text(term)
        scale, *factors = term.args if isinstance(term.args[0], int) else (1, *term.args)
        shown = factors if abs(scale) == 1 else [abs(scale), *factors]
        return "-" if scale < 0 else "+", " * ".join(map(operand, shown))

    def text(part: Dim) -> str:
        if isinstance(part, int):
            return str(part)
        if part.kind in ("symbol", "unknown"):
            name: str = part.args[0]
            return name if part is dim or (is_plain_name(name) and not bracket_names) else f"({name})"
        if part.kind in ("+", "*"):
            terms = sorted(map(signed, part.args if part.kind == "+" else [part]), key=lambda term: term[0])
            line = " ".join(f"{sign} {term}" for sign, term in terms)
            return line[2:] if line[0] == "+" else f"-{line[2:]}"
        if part.kind in ("//", "%"):
            return f"{operand(part.args[0])} {part.kind} {operand(part.args[1])}"
        return f"{part.kind}({', '.join(map(text, part.args))})"

    return text(dim)


from ingest.ir import dims  # noqa: E402  (the operators above are that module's functions)
