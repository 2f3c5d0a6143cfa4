"""Expansions of rounding, roots, and exponential and trigonometric functions.

Each is accurate relative to its result, also near 0, and overflows only where the result does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, half_in_float32, in_float32, like
from ingest.ir import DType, Node
from ingest.ops.emitting import known_dtype
from ingest.tracing.numpy_api.floats import IDENTITIES
from ingest.tracing.replacements import Rewrite
from ingest.tracing.traced import Traced


def ceil(node: Node, x: Traced) -> Any:
    return -ops.Floor()(-x)


def floor_by_ceil(node: Node, x: Traced) -> Any:
    return -ops.Ceil()(-x)


@in_float32
def floor_by_cast(node: Node, x: Traced) -> Any:
    """A cast to integers truncates. A float that is too large for one is whole already."""
    dtype = known_dtype(x.value)
    limit = 2.0 ** np.finfo(dtype.numpy).nmant
    integers = DType.INT64 if dtype is DType.FLOAT64 else DType.INT32
    whole = converted(converted(ops.Clip()(x, -limit, limit), integers), dtype)
    return ops.Where()(abs(x) < limit, whole - converted(x < whole, dtype), x)


@in_float32
def round_to_even(node: Node, x: Traced) -> Any:
    """The even number below, plus 0, 1 or 2. A tie goes to 0 or 2."""
    even = ops.Floor()(x * 0.5) * 2
    return ops.Where()(even + 0.5 < x, ops.Where()(x < even + 1.5, even + 1, even + 2), even)


def reciprocal(node: Node, x: Traced) -> Any:
    return ops.Div()(like(x, 1), x)


def reciprocal_by_power(node: Node, x: Traced) -> Any:
    return ops.Pow()(x, like(x, -1))


@in_float32
def sqrt(node: Node, x: Traced) -> Any:
    """The bound makes the root of `-inf` a NaN, where Pow gives `inf`."""
    return ops.Pow()(ops.Max()(x, like(x, -1)), like(x, 0.5))


@in_float32
def log1p(node: Node, x: Traced) -> Any:
    return np.log1p(x)


@in_float32
def expm1(node: Node, x: Traced) -> Any:
    return np.expm1(x)


@in_float32
def tanh(node: Node, x: Traced) -> Any:
    """By the addition theorem, from the part of `x` within 1/2 of 0 and the rest.

    `2 * sigmoid(2 * x) - 1` cancels near 0, so it serves only for the rest. For the first part, Lambert's
    continued fraction reaches the dtype's precision in a few terms.
    """
    near = ops.Clip()(x, -0.5, 0.5)
    square, last = near * near, 13 if x.value.dtype is DType.FLOAT64 else 7
    fraction: Any = last
    for odd in range(last - 2, 0, -2):
        fraction = square / fraction + odd
    a, b = near / fraction, ops.Sigmoid()((x - near) * 2) * 2 - 1
    return ops.Clip()((a + b) / (a * b + 1), -1, 1)


def _by_identity(formula: Callable[[Any], Any]) -> Rewrite:
    return in_float32(lambda node, x: formula(x))


TABLE: Table = {
    ops.Ceil: ceil,
    ops.Floor: (floor_by_ceil, floor_by_cast),
    ops.Round: round_to_even,
    ops.Reciprocal: (reciprocal, reciprocal_by_power),
    ops.Sqrt: sqrt,
    ops.Log1p: log1p,
    ops.Expm1: expm1,
    ops.Tanh: tanh,
    **{cls: _by_identity(formula) for cls, formula in IDENTITIES.items()},
    # These gained bfloat16 in a later opset.
    **dict.fromkeys((ops.Atan, ops.Cos, ops.Erf, ops.Exp, ops.Log, ops.Sin), half_in_float32),
}
