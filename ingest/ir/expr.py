"""Symbolic integers and Python's operators on them. Every result equals what plain integers give.

Symbols are sizes, so they are at least 0. Sums and products are kept as polynomials over "atoms":
symbols, quotients, remainders, minima, maxima and broadcasts.
"""

from __future__ import annotations

import itertools
import math
import re
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from ingest.ir.intervals import BOUNDS, Bounds

Kind: TypeAlias = Literal["symbol", "unknown", "+", "*", "//", "%", "min", "max", "broadcast"]

_PLAIN_NAME = re.compile(r"[^\W\d][\w.]*")
_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = threading.Lock()
_LARGEST_EXPANSION = 128  # a larger product stays in factors
_MOST_QUOTIENT_TERMS = 32
remembered = lru_cache(maxsize=1 << 14, typed=True)  # or a NumPy integer would come back for an int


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
        return add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return add(self, -other)

    def __rsub__(self, other: Dim) -> Dim:
        return add(-self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return modulo(other, self)


Dim: TypeAlias = int | Expr
Terms: TypeAlias = dict[tuple[Expr, ...], int]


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
        expr.low, expr.high = BOUNDS[kind]([bounds(arg) for arg in args])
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


def terms_of(dim: Dim) -> Terms:
    terms: Terms = {}
    for term in dim.args if isinstance(dim, Expr) and dim.kind == "+" else (dim,):
        if isinstance(term, int):
            terms[()] = term
        elif term.kind != "*":
            terms[(term,)] = 1
        elif isinstance(term.args[0], int):
            terms[term.args[1:]] = term.args[0]
        else:
            terms[term.args] = 1
    return terms


def _monomial(factors: tuple[Expr, ...], scale: int) -> Dim:
    if not factors:
        return scale
    if scale != 1:
        return intern("*", (scale, *factors))
    if len(factors) > 1:
        return intern("*", factors)
    return factors[0]


def _polynomial(terms: Terms) -> Dim:
    parts = [_monomial(factors, scale) for factors, scale in terms.items() if scale]
    if len(parts) < 2:
        return parts[0] if parts else 0
    return intern("+", tuple(sorted(parts, key=sort_key)))


def content(dim: Dim) -> int:
    """The greatest integer that divides every term of `dim`."""
    return math.gcd(*terms_of(dim).values())


def largest_coefficient(dim: Dim) -> int:
    return max(map(abs, terms_of(dim).values()))


def total(parts: Iterable[Dim]) -> Dim:
    terms: Terms = {}
    for part in parts:
        for factors, scale in terms_of(part).items():
            terms[factors] = terms.get(factors, 0) + scale
    return _polynomial(terms)


def product(parts: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for part in parts:
        result = result * part
    return result


@remembered
def add(a: Dim, b: Dim) -> Dim:
    return total((int(a) if not isinstance(a, Expr) else a, int(b) if not isinstance(b, Expr) else b))


@remembered
def multiply(a: Dim, b: Dim) -> Dim:
    left, right = terms_of(a), terms_of(int(b) if not isinstance(b, Expr) else b)
    if (
        isinstance(a, Expr)
        and isinstance(b, Expr)
        and len(left) * b.size + len(right) * a.size > _LARGEST_EXPANSION
    ):
        left, right = (left if len(left) == 1 else {(a,): 1}), (right if len(right) == 1 else {(b,): 1})
    terms: Terms = {}
    for (these, this), (those, that) in itertools.product(left.items(), right.items()):
        factors = tuple(sorted(these + those, key=sort_key))
        terms[factors] = terms.get(factors, 0) + this * that
    return _polynomial(terms)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if long division of the polynomials leaves nothing over."""

    def leading(dim: Dim) -> tuple[tuple[Expr, ...], int]:
        return max(terms_of(dim).items(), key=lambda term: (len(term[0]), [f.key for f in term[0]]))

    by_factors, by_scale = leading(b)
    quotient: Dim = 0
    for _ in range(_MOST_QUOTIENT_TERMS):
        if a == 0:
            return quotient
        factors, scale = leading(a)
        rest = list(factors)
        for factor in by_factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        if scale % by_scale:
            return None
        step = _monomial(tuple(rest), scale // by_scale)
        quotient, a = quotient + step, a - step * b
    return None


@remembered
def floor_divide(a: Dim, b: Dim) -> Dim:
    if not isinstance(b, Expr):
        return _divide_by_int(a, int(b))
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    shared = content(b)
    if shared > 1 and (exact := exact_quotient(a, b // shared)) is not None:
        return exact // shared
    for factor in next(iter(terms_of(b))):
        # The divisor is not 0, so neither is a factor of it.
        dividend, divisor = exact_quotient(a, factor), exact_quotient(b, factor)
        if dividend is not None and divisor is not None:
            return dividend // divisor
    return intern("//", (a, b))


def _divide_by_int(a: Dim, divisor: int) -> Dim:
    if isinstance(a, int):
        return a // divisor
    if divisor == 0:
        raise ZeroDivisionError("a dim is divided by zero")
    if divisor < 0:
        return -a // -divisor
    terms = terms_of(a)
    carry, offset = divmod(terms.pop((), 0), divisor)
    whole = _polynomial({f: s // divisor for f, s in terms.items() if s % divisor == 0}) + carry
    rest = {f: s for f, s in terms.items() if s % divisor}
    if not rest:
        return whole
    if (shared := math.gcd(divisor, *rest.values())) > 1:
        reduced = _polynomial({f: s // shared for f, s in rest.items()}) + offset // shared
        return whole + reduced // (divisor // shared)
    dividend = _polynomial(rest) + offset
    for (first, *others), scale in rest.items():
        if scale == 1 and not others and first.kind == "//" and isinstance(inner := first.args[1], int):
            merged: Dim = (first.args[0] + (dividend - first) * inner) // (inner * divisor)
            return whole + merged
    quotient = intern("//", (dividend, divisor))
    return whole + (int(quotient.low) if quotient.low == quotient.high else quotient)


@remembered
def modulo(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        return 0 if exact_quotient(a, b) is not None else intern("%", (a, b))
    terms = terms_of(a)
    for factors, scale in terms.items():
        if len(factors) == 1 and (inner := factors[0]).kind == "%" and inner.args[1] % int(b) == 0:
            return modulo(a + scale * (inner.args[0] - inner), b)
    rest = _polynomial({factors: scale % int(b) for factors, scale in terms.items()})
    if isinstance(rest, int) or (rest.low >= 0 and rest.high < b):
        return rest
    return intern("%", (rest, int(b)))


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
