"""Expansions of comparisons, boolean operators and Where."""

from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, known_array, like
from ingest.ir import DType, Node
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced

_MIRRORED: dict[type, ops.Op] = {
    ops.Less: ops.Greater(),
    ops.Greater: ops.Less(),
    ops.LessOrEqual: ops.GreaterOrEqual(),
    ops.GreaterOrEqual: ops.LessOrEqual(),
}


def mirrored(node: Node, a: Traced, b: Traced) -> Any:
    """`a < b` is `b > a`."""
    return _MIRRORED[type(node.op)](b, a)


def or_equal(node: Node, a: Traced, b: Traced) -> Any:
    """`a <= b` is `not a > b` only for integers, since every comparison with a NaN is false."""
    low, high = (a, b) if isinstance(node.op, ops.LessOrEqual) else (b, a)
    if a.value.dtype.is_integer:
        return ops.Not()(ops.Less()(high, low))
    return ops.Or()(ops.Less()(low, high), ops.Equal()(a, b))


def equal(node: Node, a: Traced, b: Traced) -> Any:
    dtype = known_dtype(a.value)
    if dtype is DType.BOOL:
        return ~(a ^ b)
    return None if dtype is DType.STRING else (a <= b) & (a >= b)


def de_morgan(node: Node, a: Traced, b: Traced) -> Any:
    return ~(~a | ~b) if isinstance(node.op, ops.And) else ~(~a & ~b)


def unequal(node: Node, a: Traced, b: Traced) -> Any:
    return a != b


def is_false(node: Node, x: Traced) -> Any:
    return ops.Equal()(x, False)


def on_numbers(node: Node, first: Traced, second: Traced | None = None) -> Any:
    """Not, And, Or or Xor as arithmetic on zeros and ones. The cast back is true for all but 0."""
    a = converted(first, DType.FLOAT32)
    if second is None:
        return converted(a - 1, DType.BOOL)
    combine = {"And": np.multiply, "Or": np.add, "Xor": np.subtract}[node.op.op_type]
    return converted(combine(a, converted(second, DType.FLOAT32)), DType.BOOL)


def where_by_arithmetic(node: Node, condition: Any, x: Traced, y: Traced) -> Any:
    """Each choice times 0 or 1. Floats must be known to be finite, since `inf * 0` is NaN."""
    dtype = known_dtype(x.value)
    if dtype is DType.BOOL:
        return (condition & x) | (~condition & y)
    are_finite = dtype.is_float and all(
        known is not None and np.isfinite(known).all() for known in map(known_array, (x, y))
    )
    if not (dtype.is_integer or are_finite):
        return None
    chosen = converted(condition, dtype)
    return chosen * x + (1 - chosen) * y


def where_by_lookup(node: Node, condition: Traced, x: Traced, y: Traced) -> Any:
    """The condition is an index into the two choices, which are stacked."""
    if None in (condition.value.rank, x.value.rank, y.value.rank):
        return None
    index = converted(condition, DType.INT64)
    if x.ndim == y.ndim == 0:
        return ops.Gather()(np.stack([y, x]), index)
    index, *choices = np.broadcast_arrays(index, y, x)
    return ops.GatherElements()(np.stack(choices), index[None])[0]


def is_nan(node: Node, x: Traced) -> Any:
    return ops.IsNaN()(converted(x, DType.FLOAT32)) if known_dtype(x.value).bits < 32 else x != x


def is_infinite(node: Node, x: Traced) -> Any:
    op = cast(ops.IsInf, node.op)
    if known_dtype(x.value).bits < 32:
        return op(converted(x, DType.FLOAT32))
    most = like(x, float(np.finfo(x.dtype).max))
    if op.detect_positive:
        return (abs(x) if op.detect_negative else x) > most
    return x < (-most if op.detect_negative else -np.inf)


TABLE: Table = {
    **dict.fromkeys((ops.Less, ops.Greater), mirrored),
    **dict.fromkeys((ops.LessOrEqual, ops.GreaterOrEqual), (mirrored, or_equal)),
    ops.Equal: equal,
    ops.Not: (is_false, on_numbers),
    **dict.fromkeys((ops.And, ops.Or), (de_morgan, on_numbers)),
    ops.Xor: (unequal, on_numbers),
    ops.Where: (where_by_arithmetic, where_by_lookup),
    ops.IsNaN: is_nan,
    ops.IsInf: is_infinite,
}
