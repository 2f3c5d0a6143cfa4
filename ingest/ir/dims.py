"""Making, comparing and evaluating dims. Every result equals what plain integers give, if they give one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal

from ingest.ir.expr import (
    Dim,
    Expr,
    bounds,
    content,
    exact_quotient,
    intern,
    largest_coefficient,
    product,
    remembered,
    sort_key,
    terms_of,
    total,
)

__all__ = [
    "UNNAMED",
    "at_most",
    "broadcast",
    "ceil_divide",
    "content",
    "differ",
    "equal",
    "evaluate",
    "is_provisional",
    "is_resolved",
    "is_zero_with",
    "largest_coefficient",
    "less",
    "maximum",
    "minimum",
    "product",
    "substitute",
    "symbol",
    "total",
    "truncate_divide",
    "unknown",
    "usually_differ",
]


_PROOF_DEPTH = 4
_MOST_CASES = 8  # the arguments of a wider minimum, maximum or broadcast are not compared
_SAMPLE_SIZES = (96, 20160)  # with many divisors, as a model may require
_placeholders = itertools.count()


def symbol(name: str) -> Expr:
    """The size that the model's inputs call `name`."""
    return intern("symbol", (name,))


UNNAMED = symbol("?")
"""In a type as a file declares it: a dim with neither a size nor a name."""


def unknown() -> Expr:
    """A size that equals no other. Inference gives it a lasting name when a rule returns it."""
    return intern("unknown", (f"?{next(_placeholders)}",))


def is_provisional(dim: Expr) -> bool:
    """Whether `dim` holds a result of `unknown` that has no lasting name yet."""
    return any(kind == "unknown" and name.startswith("?") for kind, name in dim.leaves)


def is_resolved(dim: Dim) -> bool:
    """Whether the sizes of the model's inputs determine `dim`."""
    return isinstance(dim, int) or all(kind == "symbol" for kind, _ in dim.leaves)


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def truncate_divide(a: Dim, b: Dim) -> Dim | None:
    """`a / b` rounded toward zero, as ONNX divides integers; None if the sign of `b` is not known."""
    if not at_most(0, b):
        return truncate_divide(-a, -b) if at_most(b, 0) else None
    if (exact := exact_quotient(a, b) if b != 0 else None) is not None:
        return exact
    return maximum(a, 0) // b - maximum(-a, 0) // b


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is proven. False means only that it is not."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return a is b or _never_negative(b - a, _PROOF_DEPTH)


def differ(a: Dim, b: Dim) -> bool:
    """Whether `a != b` is proven."""
    return at_most(a + 1, b) or at_most(b + 1, a)


def usually_differ(a: Dim, b: Dim) -> bool:
    """Whether `a != b` for both a small and a large sample of sizes. That proves nothing of the others."""
    if a == b:
        return False
    leaves = sorted({leaf for dim in (a, b) if isinstance(dim, Expr) for leaf in dim.leaves})
    for size in _SAMPLE_SIZES:
        sizes = {intern(kind, (name,)): size * number for number, (kind, name) in enumerate(leaves, 1)}
        try:
            if substitute(a, sizes) == substitute(b, sizes):
                return False
        except (ValueError, ZeroDivisionError):  # the model does not take such sizes
            return False
    return True


def is_zero_with(dim: Dim, other: Dim) -> bool:
    """Whether the size `dim` is proven to be 0 wherever `other` is."""
    return (other != 0 and exact_quotient(dim, other) is not None) or at_most(dim, other)


def less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, and 0 elsewhere."""
    if at_most(b, a):
        return 0
    return 1 if at_most(a + 1, b) else minimum(maximum(b - a, 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, and 0 elsewhere."""
    return 1 - maximum(less(a, b), less(b, a))


@remembered
def _never_negative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    atoms = [(f[0], s) for f, s in terms_of(dim).items() if len(f) == 1 and f[0].size > 1]
    if not atoms:
        return False
    # The largest atom goes first, since it may hold the others.
    atom, scale = max(atoms, key=lambda term: (term[0].size, term[0].key))
    rest = dim - scale * atom
    if atom.kind in ("min", "max", "broadcast") and len(atom.args) <= _MOST_CASES:
        one_suffices = atom.kind == ("max" if scale > 0 else "min")
        cases = (_never_negative(rest + scale * arg, depth - 1) for arg in atom.args)
        return any(cases) if one_suffices else all(cases)
    if atom.kind == "//" and isinstance(divisor := atom.args[1], int):
        dividend = atom.args[0] - (divisor - 1 if scale > 0 else 0)
        return _never_negative(rest * divisor + scale * dividend + divisor - 1, depth - 1)
    worst = atom.low if scale > 0 else atom.high
    return abs(worst) != math.inf and _never_negative(rest + scale * int(worst), depth - 1)


def _flattened(kind: str, parts: Iterable[Dim]) -> list[Dim]:
    nested = (part.args if isinstance(part, Expr) and part.kind == kind else (part,) for part in parts)
    return sorted(set(itertools.chain.from_iterable(nested)), key=sort_key)


def _pruned(parts: list[Dim], covers: Callable[[Dim, Dim], bool]) -> list[Dim]:
    """`parts` without those that another one makes needless."""
    if len(parts) > _MOST_CASES:
        return parts
    kept: list[Dim] = []
    for part in parts:
        if not any(covers(other, part) for other in kept):
            kept = [*(other for other in kept if not covers(part, other)), part]
    return kept


@remembered
def _extreme(kind: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    def covers(one: Dim, other: Dim) -> bool:
        return at_most(one, other) if kind == "min" else at_most(other, one)

    if covers(a, b) or covers(b, a):
        return a if covers(a, b) else b
    forms = [
        _pruned(_flattened(kind, parts), covers) for parts in ((a, b), _cases(kind, a) + _cases(kind, b))
    ]
    kept = min(forms, key=lambda parts: sum(part.size if isinstance(part, Expr) else 1 for part in parts))
    return kept[0] if len(kept) == 1 else intern(kind, tuple(kept))


def _cases(kind: Literal["min", "max"], dim: Dim) -> list[Dim]:
    """Dims of which `dim` is the minimum or maximum: `max(a, b) - 1` is that of `a - 1` and `b - 1`."""
    for factors, scale in terms_of(dim).items():
        if len(factors) != 1:
            continue
        atom = factors[0]
        inner = kind if scale > 0 else "min" if kind == "max" else "max"
        cases: Sequence[Dim] = ()
        if atom.kind == inner:
            cases = atom.args
        elif atom.kind == "//" and isinstance(atom.args[1], int):
            cases = [case // atom.args[1] for case in _cases(inner, atom.args[0])]
        if 1 < len(cases) <= _MOST_CASES:
            return [dim + scale * (case - atom) for case in cases]
    return [dim]


def _in_halves(combine: Callable[[Dim, Dim], Dim], parts: Sequence[Dim]) -> Dim:
    """Like `reduce`, which would copy an ever longer result for each part."""
    if not (middle := len(parts) // 2):
        return parts[0]
    return combine(_in_halves(combine, parts[:middle]), _in_halves(combine, parts[middle:]))


def minimum(*parts: Dim) -> Dim:
    return _in_halves(partial(_extreme, "min"), parts)


def maximum(*parts: Dim) -> Dim:
    return _in_halves(partial(_extreme, "max"), parts)


def broadcast(*sizes: Dim) -> Dim:
    """The size that these broadcast to, given that they do. Raises ValueError if they cannot."""
    return _in_halves(_broadcast_pair, sizes)


def _broadcast_pair(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, Expr) and isinstance(b, Expr):
        return _broadcast_symbolic(a, b)
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"the sizes {a} and {b} do not broadcast")
    return a if isinstance(a, int) else b


@remembered
def _broadcast_symbolic(a: Expr, b: Expr) -> Dim:
    kept = _pruned(_flattened("broadcast", (a, b)), _decides_broadcast)
    return kept[0] if len(kept) == 1 else intern("broadcast", tuple(kept))


def _decides_broadcast(one: Dim, other: Dim) -> bool:
    """Whether `one` is 1 only where `other` is 1 too."""
    terms = terms_of(one - 1)
    offset = terms.pop((), 0)
    if differ(one, 1) or (terms and offset % math.gcd(*terms.values())):
        return True
    if isinstance(one, Expr) and one.kind in ("symbol", "unknown"):
        try:
            return substitute(other, {one: 1}) == 1
        except (ZeroDivisionError, ValueError):
            return False
    return False


_COMBINE: dict[str, Callable[[list[Dim]], Dim]] = {
    "+": total,
    "*": product,
    "//": lambda args: args[0] // args[1],
    "%": lambda args: args[0] % args[1],
    "min": lambda args: minimum(*args),
    "max": lambda args: maximum(*args),
    "broadcast": lambda args: broadcast(*args),
}


def substitute(dim: Dim, values: Mapping[Expr, Dim]) -> Dim:
    """`dim` with the given symbols, or larger parts, replaced."""
    if isinstance(dim, int):
        return dim
    if dim in values or dim.kind not in _COMBINE:
        return values.get(dim, dim)
    return _COMBINE[dim.kind]([substitute(arg, values) for arg in dim.args])


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    """`dim` with the named input dims at these sizes: an int if they determine it."""
    return substitute(dim, {symbol(name): size for name, size in sizes.items()})
