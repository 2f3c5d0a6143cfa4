"""Expansions of arithmetic, and of Max, Min and Clip."""

from functools import reduce
from typing import Any, cast

import ml_dtypes
import numpy as np

from ingest import ops
from ingest.expansions.steps import (
    HALF_FLOATS,
    Table,
    computed_as,
    converted,
    in_float32,
    known_array,
    known_number,
    like,
    reshaped,
)
from ingest.ir import DType, Node, Value
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype
from ingest.tracing.numpy_api import floats, integers
from ingest.tracing.traced import Traced

_finfo: Any = ml_dtypes.finfo  # NumPy's lacks bfloat16

_SHORT_INTEGERS = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
_MOST_FACTORS = 16
"""Of a power of floats that is written as a product. Each factor adds to its rounding error."""
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Shrink", "ThresholdedRelu"}
_STEP_FUNCTIONS = _COMPARISONS | {"Cast", "Ceil", "Floor", "Mod", "Range", "Resize", "Round", "Sign"}
"""The operators whose result may jump if the last bit of an input changes."""
_INEXACT = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Erf", "Exp", "Sigmoid", "Softmax", "Tanh"}
"""Operators whose last bits differ between runtimes, so that no model can rely on those of their inputs."""


def short_arithmetic(node: Node, a: Traced, b: Traced) -> Any:
    """In int32. The cast back drops the high bits, as the short type's own arithmetic does."""
    return computed_as(DType.INT32, node.op, a, b) if a.value.dtype in _SHORT_INTEGERS else None


def subtract(node: Node, a: Traced, b: Traced) -> Any:
    """Unsigned integers have no Neg, but a product with their largest one wraps around to the same."""
    is_unsigned = known_dtype(b.value).numpy.kind == "u"
    return a + (b * np.iinfo(b.dtype).max if is_unsigned else -b)


def negate_by_product(node: Node, x: Traced) -> Any:
    return x * like(x, -1)


def negate_by_difference(node: Node, x: Traced) -> Any:
    return like(x, 0) - x


def absolute_by_max(node: Node, x: Traced) -> Any:
    return x if known_dtype(x.value).numpy.kind == "u" else np.maximum(x, -x)


def absolute_by_relu(node: Node, x: Traced) -> Any:
    return ops.Relu()(x) + ops.Relu()(-x) if x.value.dtype.is_float else None


@in_float32
def sign(node: Node, x: Traced) -> Any:
    """A zero and a NaN are their own signs."""
    if (dtype := known_dtype(x.value)).is_float:
        return np.where(x > 0, 1, np.where(x < 0, -1, x))
    return converted(x > 0, dtype) - converted(x < 0, dtype)


def divide_by_reciprocal(node: Node, a: Traced, b: Traced) -> Any:
    return ops.Reciprocal()(b) if a.value.dtype.is_float and known_number(a, beside=b) == 1 else None


def divide_by_product(node: Node, a: Traced, b: Traced) -> Any:
    """A product with the inverse of a constant, if that is a normal float.

    Unless the constant is a power of two, the last bit may differ, so no step function may follow.
    """
    if not a.value.dtype.is_float or (divisor := known_array(b)) is None:
        return None
    wide, least = divisor.astype(np.float64), float(_finfo(divisor.dtype).smallest_normal)
    if not np.all((abs(wide) >= least) & (abs(wide) <= 1 / least)):
        return None
    if np.any(abs(np.frexp(wide)[0]) != 0.5) and _reaches_step_function(node.outputs[0]):
        return None
    return a * np.asarray(1 / wide, divisor.dtype)


def _reaches_step_function(value: Value) -> bool:
    """Whether it may be rounded or compared before an inexact operator has taken it."""
    pending, seen = [*value.users], set[Node]()
    while pending:
        user = pending.pop()
        name, reals = user.op.op_type, [result for result in user.outputs if result.dtype.is_float]
        if user.op.subgraphs() or (name in _STEP_FUNCTIONS and not (name == "Cast" and reals)):
            return True
        if name not in _INEXACT and user not in seen:
            seen.add(user)
            pending += [later for result in reals for later in result.users]
    return False


def modulo(node: Node, a: Traced, b: Traced) -> Any:
    """What Div leaves has the dividend's sign. Adding the divisor gives it the divisor's."""
    dtype, truncates = known_dtype(a.value), cast(ops.Mod, node.op).fmod
    if dtype.is_float:
        if truncates:
            raise Inexpressible("the quotient of floats is rounded, so it gives no exact remainder")
        return floats.remainder(a, b)
    rest = a - ops.Div()(a, b) * b
    if truncates or dtype.numpy.kind == "u":
        return rest
    return rest + b * converted(rest * ops.Sign()(b) < 0, dtype)


def power(node: Node, base: Traced, exponent: Traced) -> Any:
    """As a power of two floats of one dtype, which is all that opsets before 12 have."""
    dtype, given = known_dtype(base.value), exponent.value
    if dtype.is_float and dtype is given.dtype:
        return None
    if dtype is DType.INT64 and not given.dtype.is_float:
        if (product := power_by_products(node, base, exponent)) is None:
            raise Inexpressible(
                "floats would round an int64 power, so its exponent must be one positive constant"
            )
        return product
    known = known_array(exponent) if dtype.is_float else None
    fits = known is not None and np.array_equal(known.astype(dtype.numpy), known)
    wide = dtype if fits else DType.FLOAT64
    return converted(ops.Pow()(converted(base, wide), converted(exponent, wide)), dtype)


def power_by_products(node: Node, base: Traced, exponent: Traced) -> Any:
    """For one constant exponent: a positive whole number, or for floats also a negative one, 1/2 or -1/2."""
    count, is_float = known_number(exponent, beside=base), known_dtype(base.value).is_float
    if count is None or count == 0 or (count < 0 and not is_float):
        return None
    if is_float and abs(count) == 0.5:
        return _root(base) if count > 0 else ops.Reciprocal()(_root(base))
    if count % 1 or (is_float and abs(count) > _MOST_FACTORS):
        return None
    dtype = base.value.dtype
    wide = converted(base, DType.FLOAT32) if dtype in HALF_FLOATS and count != 2 else base
    factor = wide if count > 0 else ops.Reciprocal()(wide)
    return converted(integers.power(factor, np.asarray(abs(int(count)))), dtype)


def _root(x: Traced) -> Any:
    """`x ** 0.5`, which unlike Sqrt gives `inf` for `-inf`, and 0 for -0."""
    flipped = x * -0.5 + like(x, -float(_finfo(x.dtype).max))  # negative for all but `-inf`
    return ops.Abs()(ops.Sqrt()(ops.Max()(x, flipped)))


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


def extreme_by_opposite(node: Node, *inputs: Traced) -> Any:
    """`min(a, b)` is `-max(-a, -b)`, for floats: the least integer has no negative."""
    opposite = ops.Min() if isinstance(node.op, ops.Max) else ops.Max()
    return -opposite(*(-x for x in inputs)) if inputs[0].value.dtype.is_float else None


def extreme_by_clip(node: Node, *inputs: Traced) -> Any:
    """The open side gets an infinite bound, since by default Clip makes an infinity finite."""
    x, bound = _bounded(inputs)
    if bound is None:
        return None
    return ops.Clip()(x, bound, np.inf) if isinstance(node.op, ops.Max) else ops.Clip()(x, -np.inf, bound)


def max_by_relu(node: Node, *inputs: Traced) -> Any:
    x, bound = _bounded(inputs)
    return ops.Relu()(x) if bound == 0 else None


def _bounded(inputs: tuple[Traced, ...]) -> tuple[Traced, Any]:
    """A float input and the constant number that is the only other one. Else that number is None."""
    if len(inputs) == 2 and inputs[0].value.dtype.is_float:
        for x, other in (inputs, inputs[::-1]):
            if (bound := known_number(other, beside=x)) is not None and not np.isnan(bound):
                return x, bound
    return inputs[0], None


def clip(node: Node, x: Traced, low: Traced | None, high: Traced | None) -> Any:
    """`min(max(x, low), high)`. A float's default bounds are the finite limits of its dtype."""
    dtype = known_dtype(x.value)
    for op, bound, side in ((ops.Max(), low, -1), (ops.Min(), high, 1)):
        if bound is not None and known_number(bound) != side * np.inf:
            x = op(x, reshaped(bound, []))
        elif bound is None and dtype.is_float:
            x = op(x, like(x, side * float(_finfo(dtype.numpy).max)))
    return x


def total(node: Node, *inputs: Traced) -> Any:
    """A partial sum of half floats might overflow where the whole does not."""
    if inputs[0].value.dtype in HALF_FLOATS and len(inputs) > 2:
        return computed_as(DType.FLOAT32, ops.Sum(), *inputs)
    return reduce(ops.Add(), inputs)


@in_float32
def mean(node: Node, *inputs: Traced) -> Any:
    return reduce(ops.Add(), inputs) * (1 / len(inputs))


def cast_like(node: Node, x: Traced, other: Traced) -> Any:
    op = cast(ops.CastLike, node.op)
    return ops.Cast(to=known_dtype(other.value), saturate=op.saturate, round_mode=op.round_mode)(x)


def half_range(node: Node, start: Traced, *others: Traced) -> Any:
    stash = cast(ops.Range, node.op).stash_type
    is_half = start.value.dtype in HALF_FLOATS and stash.bits > 16
    return computed_as(stash, ops.Range(), start, *others) if is_half else None


TABLE: Table = {
    **dict.fromkeys((ops.Add, ops.Mul), short_arithmetic),
    ops.Sub: (subtract, short_arithmetic),
    ops.Div: (divide_by_reciprocal, divide_by_product, short_arithmetic),
    ops.Neg: (negate_by_product, negate_by_difference),
    ops.Abs: (absolute_by_max, absolute_by_relu),
    ops.Sign: sign,
    ops.Mod: modulo,
    ops.Pow: (power, power_by_products),
    ops.Max: (max_by_relu, extreme_by_clip, extreme, extreme_by_opposite),
    ops.Min: (extreme_by_clip, extreme, extreme_by_opposite),
    ops.Clip: clip,
    **dict.fromkeys((ops.Sum, microsoft.BiasAdd), total),
    ops.Mean: mean,
    ops.CastLike: cast_like,
    ops.Range: half_range,
}
