"""Reads a few nodes as a formula, so that a pattern holds however an exporter has ordered its terms."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import msgspec

from ingest import ops
from ingest.ir import DType, Node, Value
from ingest.phases.simplify.matching import has_one_use, scalar

Polynomial: TypeAlias = Mapping[int, float]
"""The coefficient of each power."""

ROUNDING = {DType.FLOAT32: 2.0**-22, DType.FLOAT16: 2.0**-10, DType.BFLOAT16: 2.0**-7}
"""The dtypes that are fused, with how far rounding moves a product of constants.

The operators' attributes and statistics are float32, which would cost a float64 model its precision.
"""

_DEEPEST = 6
_HIGHEST_POWER = 3


def is_about(number: float, exact: float, dtype: DType) -> bool:
    return math.isclose(number, exact, rel_tol=ROUNDING.get(dtype, ROUNDING[DType.FLOAT32]))


class Product(msgspec.Struct):
    """A number times powers of values."""

    coefficient: float = 1.0
    powers: dict[Value, int] = {}

    def sole(self, power: int) -> Value | None:
        """The value of which this is just that power."""
        is_plain = self.coefficient == 1 and [*self.powers.values()] == [power]
        return next(iter(self.powers)) if is_plain else None


def product(value: Value) -> Product:
    """The factors of `value`. One that has other uses is not taken apart."""
    found, pending = Product(), [(value, 1, 0)]
    while pending:
        factor, power, depth = pending.pop()
        node = factor.producer if not depth or (depth < _DEEPEST and has_one_use(factor)) else None
        if (number := scalar(factor)) and 1e-30 < abs(number) < 1e30 and abs(power) <= _HIGHEST_POWER:
            found.coefficient *= number**power
        elif node is not None and (exponents := _exponents(node)):
            found.coefficient *= -1 if isinstance(node.op, ops.Neg) and power % 2 else 1
            pending += [(x, power * n, depth + 1) for x, n in zip(node.inputs, exponents, strict=False)]
        else:
            found.powers[factor] = found.powers.get(factor, 0) + power
    return found


def _exponents(node: Node) -> tuple[int, ...]:
    """The powers of its inputs that a node multiplies."""
    match node.op:
        case ops.Mul():
            return 1, 1
        case ops.Div():
            return 1, -1
        case ops.Reciprocal():
            return (-1,)
        case ops.Neg():
            return (1,)
        case ops.Pow() if (power := scalar(node.inputs[1])) in (-1, 2, 3):
            return (int(power),)
    return ()


def polynomial(value: Value, x: Value, depth: int = _DEEPEST) -> Polynomial | None:
    """`value` as a polynomial in `x`."""
    if value is x:
        return {1: 1.0}
    if (number := scalar(value)) is not None:
        return {0: number}
    if not depth or (node := value.producer) is None:
        return None
    is_sum = isinstance(node.op, ops.Add | ops.Sub)
    result: Polynomial = {} if is_sum else {0: -1.0 if isinstance(node.op, ops.Neg) else 1.0}
    counts = (1, -1 if isinstance(node.op, ops.Sub) else 1) if is_sum else _exponents(node)
    for operand, count in zip(node.inputs, counts, strict=False):
        if (part := polynomial(operand, x, depth - 1)) is None:
            return None
        if is_sum:
            result = _collected([*result.items(), *((n, count * c) for n, c in part.items())])
            continue
        if count < 0:
            if part.keys() != {0} or not part[0]:
                return None
            part = {0: 1 / part[0]}
        for _ in range(abs(count)):
            result = _collected((m + n, a * b) for m, a in result.items() for n, b in part.items())
    return result if counts and max(result) <= _HIGHEST_POWER else None


def _collected(terms: Iterable[tuple[int, float]]) -> Polynomial:
    sums: dict[int, float] = defaultdict(float)
    for power, coefficient in terms:
        sums[power] += coefficient
    return sums


def is_polynomial(value: Value, x: Value, exact: Polynomial, factor: float = 1.0) -> bool:
    """Whether `factor * value` is this polynomial in `x`, up to the rounding of its constants."""
    found = polynomial(value, x) or {}
    return found.keys() == exact.keys() and all(is_about(factor * found[n], exact[n], x.dtype) for n in exact)


def work_between(x: Value, root: Node, *others: Value) -> list[Node]:
    """The nodes that lead from `x` to `root`, in a pattern whose only other operands are sizes and these."""
    leads: dict[Value, bool] = {**dict.fromkeys(others, False), x: True}
    nodes: dict[Node, None] = {}

    def visit(value: Value) -> bool:
        if value not in leads:
            node = None if value.dtype.is_integer else value.producer
            leads[value] = node is not None and any([*map(visit, node.inputs)])
            if node is not None and leads[value]:
                nodes[node] = None
        return leads[value]

    for value in root.inputs:
        visit(value)
    return [*nodes]
