"""Expansions of arithmetic, activations and other elementwise operators."""

import math
from functools import reduce
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import HALF_FLOATS, Table, computed_as, converted, like
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced

_SHORT_INTEGERS = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)


def short_arithmetic(node: Node, a: Traced, b: Traced) -> Any:
    """In int32. The cast back drops the high bits, as the short type's own arithmetic does."""
    return computed_as(DType.INT32, node.op, a, b) if a.value.dtype in _SHORT_INTEGERS else None


def power(node: Node, base: Traced, exponent: Traced) -> Any:
    """As a power of two floats of one dtype, which is all that opsets before 12 have."""
    dtype, given = known_dtype(base.value), exponent.value
    if dtype.is_float and dtype is given.dtype:
        return None
    if dtype is DType.INT64 and not given.dtype.is_float:
        return _repeated_product(base, exponent)
    is_known = dtype.is_float and given.is_constant
    fits = is_known and np.array_equal(given.numpy().astype(dtype.numpy), given.numpy())
    wide = dtype if fits else DType.FLOAT64
    return converted(ops.Pow()(converted(base, wide), converted(exponent, wide)), dtype)


def _repeated_product(base: Traced, exponent: Traced) -> Any:
    """An int64 power, which may have more digits than a float64."""
    given = exponent.value
    count = given.numpy().item() if given.data and given.data.size == 1 else 0
    if not 0 < count < DType.INT64.bits or (given.rank or 0) > (base.value.rank or 0):
        raise Inexpressible(
            "floats would round an int64 power, so its exponent must be one positive constant"
        )
    return reduce(ops.Mul(), [base] * count)


def extreme(node: Node, best: Traced, *others: Traced) -> Any:
    """Max or Min, by comparing and choosing."""
    dtype = known_dtype(best.value)
    if dtype in _SHORT_INTEGERS:
        return computed_as(DType.INT32, node.op, best, *others)
    beats = ops.Greater() if isinstance(node.op, ops.Max) else ops.Less()
    # onnxruntime has no Where for the unsigned types, and the casts keep every bit.
    plain = DType.INT64 if dtype in (DType.UINT32, DType.UINT64) else dtype
    for other in others:
        wins = beats(other, best)
        if dtype.is_float:  # a NaN wins too
            best = ops.Where()(ops.Equal()(other, other), best, other)
        best = converted(ops.Where()(wins, converted(other, plain), converted(best, plain)), dtype)
    return best


def total(node: Node, *inputs: Traced) -> Any:
    return reduce(ops.Add(), inputs)


def relu(node: Node, x: Traced) -> Any:
    return ops.Max()(x, like(x, 0))


def softplus(node: Node, x: Traced) -> Any:
    """`max(x, 0) + log(1 + exp(-|x|))`, since the `exp(x)` of ONNX's body overflows."""
    rest = ops.Log()(ops.Add()(ops.Exp()(ops.Neg()(ops.Abs()(x))), like(x, 1)))
    return ops.Add()(ops.Relu()(x), rest)


def gelu(node: Node, x: Traced) -> Any:
    """In the steps that PyTorch writes, and that runtimes therefore fuse."""
    if cast(ops.Gelu, node.op).approximate == "tanh":
        cubic = ops.Add()(x, ops.Mul()(ops.Pow()(x, like(x, 3)), like(x, 0.044715)))
        curve = ops.Tanh()(ops.Mul()(cubic, like(x, math.sqrt(2 / math.pi))))
    else:
        curve = ops.Erf()(ops.Div()(x, like(x, math.sqrt(2))))
    return ops.Mul()(ops.Mul()(x, like(x, 0.5)), ops.Add()(curve, like(x, 1)))


def integer_clip(node: Node, x: Traced, low: Traced | None, high: Traced | None) -> Any:
    if not x.value.dtype.is_integer:
        return None
    x = x if low is None else ops.Max()(x, low)
    return x if high is None else ops.Min()(x, high)


def narrow_test(node: Node, x: Traced) -> Any:
    """IsNaN or IsInf of a float with fewer than 32 bits."""
    is_narrow = x.value.dtype.is_float and x.value.dtype.bits < 32
    return cast(ops.Op, node.op)(converted(x, DType.FLOAT32)) if is_narrow else None


def cast_like(node: Node, x: Traced, other: Traced) -> Any:
    op = cast(ops.CastLike, node.op)
    return ops.Cast(to=known_dtype(other.value), saturate=op.saturate, round_mode=op.round_mode)(x)


def half_range(node: Node, start: Traced, *others: Traced) -> Any:
    stash = cast(ops.Range, node.op).stash_type
    is_half = start.value.dtype in HALF_FLOATS and stash.bits > 16
    return computed_as(stash, ops.Range(), start, *others) if is_half else None


TABLE: Table = {
    **dict.fromkeys((ops.Add, ops.Sub, ops.Mul, ops.Div), short_arithmetic),
    ops.Pow: power,
    ops.Max: extreme,
    ops.Min: extreme,
    ops.Sum: total,
    ops.Relu: relu,
    ops.Softplus: softplus,
    ops.Gelu: gelu,
    ops.Clip: integer_clip,
    ops.IsNaN: narrow_test,
    ops.IsInf: narrow_test,
    ops.CastLike: cast_like,
    ops.Range: half_range,
}
