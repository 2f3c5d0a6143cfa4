"""NumPy's ufuncs and Python's operators. NumPy itself says which dtypes each one computes in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ingest import ops
from ingest.errors import Code
from ingest.ir import DType
from ingest.tracing.blame import blame
from ingest.tracing.numpy_api import floats, integers, products
from ingest.tracing.numpy_api.arguments import (
    NO_COMPLEX,
    UNSUPPORTED,
    as_dtype,
    as_operand,
    cast,
    has_dtype,
    is_at_least,
    is_float,
    is_number,
    require,
)
from ingest.tracing.numpy_api.kernels import computed
from ingest.tracing.symbolic import Symbolic, copied, weakened

_INT64, _FLOAT64, _BOOL = map(np.dtype, ("int64", "float64", "bool"))
_WEAK: dict[str, Any] = {"b": _BOOL, "i": int, "f": float}
"""What `resolve_dtypes` takes for a Python number of each kind."""


def apply_ufunc(ufunc: np.ufunc, *inputs: Any, dtype: Any = None, casting: Any = "same_kind") -> Any:
    require(ufunc in _UFUNCS, UNSUPPORTED)
    operands = [*map(as_operand, inputs)]
    if dtype is None and not all(map(has_dtype, operands)):
        return _without_dtype(ufunc, operands)
    kinds = [*map(_promotes_as, operands)]
    if ufunc in _COMPARISONS:
        kinds = _comparable(operands, kinds)
    loop = _loop(ufunc, None if dtype is None else as_dtype(dtype).numpy, casting, *kinds)
    implementation = (loop[0] == _BOOL and _ON_BOOLS.get(ufunc)) or _UFUNCS[ufunc]
    return implementation(*map(cast, operands, loop))


def apply_operator(ufunc: np.ufunc, *inputs: Any) -> Any:
    """A Python operator. It is the ufunc, except that Python's numbers among themselves stay such."""
    if any(isinstance(x, list | tuple) for x in inputs):
        _refuse_list_operator(ufunc, next(x for x in inputs if isinstance(x, Symbolic)))
    if not all(map(is_number, inputs)):
        is_square = ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2
        if is_square and inputs[0].value.dtype is DType.BOOL and not inputs[0]._is_scalar():
            return apply_ufunc(np.square, inputs[0])  # an array's `** 2`, whose dtype differs from `power`'s
        return apply_ufunc(ufunc, *inputs)
    kinds = {*map(_promotes_as, inputs)}
    dtype: np.dtype[Any] = _FLOAT64 if float in kinds else _INT64
    if kinds == {_BOOL} and ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        dtype = _BOOL
    if ufunc is np.power and dtype is _INT64 and not is_at_least(inputs[1], 0):
        if not integers.has_negative(inputs[1]):
            problem = "the sign of the exponent decides between an int and a float: make the base a float"
            raise blame(problem, Code.RUN_TIME_VALUE)
        dtype = _FLOAT64
    require(complex not in kinds, NO_COMPLEX)
    operands = [cast(x, dtype) for x in inputs]
    if dtype is _INT64 and ufunc in _ON_SIZES:
        return weakened(_ON_SIZES[ufunc](*operands))
    result = apply_ufunc(ufunc, *operands)
    return tuple(map(weakened, result)) if ufunc is np.divmod else weakened(result)


def _refuse_list_operator(ufunc: np.ufunc, x: Symbolic) -> None:
    """Between a list and the scalar `x`, some operators are Python's, which are not elementwise."""
    if ufunc is np.multiply and x._is_scalar() and x.dtype.kind in "iu":
        raise ValueError("Python would repeat the list: use np.multiply, or np.full with like=x")
    if ufunc in (np.equal, np.not_equal) and x.is_weak:
        raise ValueError("Python would compare a number with the whole list: use np.equal")


def _promotes_as(x: Any) -> Any:
    if isinstance(x, Symbolic):
        return _WEAK[x.dtype.kind] if x.is_weak else x.dtype
    return x.dtype if isinstance(x, np.ndarray) else _BOOL if type(x) is bool else type(x)


def _comparable(operands: Sequence[Any], kinds: list[Any]) -> list[Any]:
    """NumPy compares integers with any Python int, even one that their dtype cannot hold."""
    for index, (x, other) in enumerate(zip(operands, kinds[::-1], strict=True)):
        if kinds[index] is int and isinstance(other, np.dtype) and other.kind in "iu":
            limits = np.iinfo(other)
            if isinstance(x, Symbolic):
                kinds[index] = _INT64
            elif not limits.min <= x <= limits.max:
                kinds[index] = np.asarray(x).dtype
    return kinds


@cache
def _loop(ufunc: np.ufunc, result: np.dtype[Any] | None, casting: Any, *kinds: Any) -> tuple[Any, ...]:
    """The dtype to which NumPy casts each input."""
    own = {kind for kind in kinds if isinstance(kind, np.dtype)}
    if not own:
        kinds = tuple(map(np.dtype, kinds))
    elif len(own) == 1 and not (dtype := DType.of(*own)).is_native and dtype.is_float:
        kinds = tuple(kind if kind is complex else dtype.numpy for kind in kinds)  # bfloat16 stays bfloat16
    signature = (None,) * ufunc.nin + (result,) * ufunc.nout
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=signature, casting=casting)
    require(all(dtype.kind != "c" for dtype in loop), NO_COMPLEX)
    return loop[: ufunc.nin]


def _without_dtype(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    """The plain operator, which gives NumPy's result for any dtype with which the model loads at all."""
    untyped = next(x for x in operands if not has_dtype(x))
    op = _OPERATORS.get(ufunc)
    if ufunc is np.divide:
        kinds = [_promotes_as(x) for x in operands if has_dtype(x)]
        op = op if any(np.dtype(kind).kind == "f" for kind in kinds) else None
    if op is None:
        raise blame(f"the dtype of {untyped!r} is not known: give it one with astype", Code.RUN_TIME_VALUE)
    return op(
        *(ops.CastLike()(x, untyped) if is_number(x) and _promotes_as(x) is int else x for x in operands)
    )


def _by_kind(on_floats: Callable[..., Any], on_integers: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others: (on_floats if is_float(x) else on_integers)(x, *others)


def _comparison(op: ops.Op) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Any:
        if a.dtype.kind == "b" and not isinstance(op, ops.Equal):
            return op(cast(a, np.int32), cast(b, np.int32))
        if {a.dtype.kind, b.dtype.kind} != {"i", "u"}:
            return op(a, b)
        # No dtype holds both int64 and uint64. Where one is negative, the signs decide.
        signs = [np.minimum(x, 0) if x.dtype.kind == "i" else np.int64(0) for x in (a, b)]
        return np.where(signs[0] != signs[1], op(*signs), op(cast(a, np.uint64), cast(b, np.uint64)))

    return compare


def _logical(op: ops.Op) -> Callable[..., Any]:
    return lambda *operands: op(*(cast(x, bool) for x in operands))


def _ignoring_nan(extreme: np.ufunc) -> Callable[[Any, Any], Any]:
    return _by_kind(lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, extreme(a, b))), extreme)


def _float_power(base: Any, exponent: Any) -> Any:
    is_root = not isinstance(exponent, Symbolic) and exponent.ndim == 0 and exponent == 0.5
    return ops.Sqrt()(base) if is_root else ops.Pow()(base, exponent)  # as NumPy: they differ at -inf


def _modf(x: Any) -> tuple[Any, Any]:
    return np.where(np.isinf(x), np.sign(x) * 0, np.fmod(x, 1)), np.trunc(x)


_OPERATORS: dict[np.ufunc, ops.Op] = {
    np.add: ops.Add(),
    np.subtract: ops.Sub(),
    np.multiply: ops.Mul(),
    np.divide: ops.Div(),
    np.matmul: ops.MatMul(),
    np.negative: ops.Neg(),
    np.maximum: ops.Max(),
    np.minimum: ops.Min(),
    np.equal: ops.Equal(),
    np.less: ops.Less(),
    np.less_equal: ops.LessOrEqual(),
    np.greater: ops.Greater(),
    np.greater_equal: ops.GreaterOrEqual(),
    np.bitwise_and: ops.BitwiseAnd(),
    np.bitwise_or: ops.BitwiseOr(),
    np.bitwise_xor: ops.BitwiseXor(),
    np.invert: ops.BitwiseNot(),
    np.left_shift: ops.BitShift(direction="LEFT"),
    np.right_shift: ops.BitShift(direction="RIGHT"),
    np.absolute: ops.Abs(),
    np.fabs: ops.Abs(),
    np.sign: ops.Sign(),
    np.rint: ops.Round(),
    np.sqrt: ops.Sqrt(),
    np.exp: ops.Exp(),
    np.log: ops.Log(),
    np.sin: ops.Sin(),
    np.cos: ops.Cos(),
    np.tanh: ops.Tanh(),
}
"""The ufuncs that are one operator, for the dtypes that the operator takes."""

_ORDERINGS = (np.equal, np.less, np.less_equal, np.greater, np.greater_equal)
_COMPARISONS = frozenset((*_ORDERINGS, np.not_equal))

_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **_OPERATORS,
    **floats.UFUNCS,
    **products.UFUNCS,
    **{ufunc: _comparison(_OPERATORS[ufunc]) for ufunc in _ORDERINGS},
    **{ufunc: partial(computed, _OPERATORS[ufunc]) for ufunc in (np.maximum, np.minimum)},
    np.not_equal: lambda a, b: ops.Not()(a == b),
    np.negative: lambda x: 0 - x if x.dtype.kind == "u" else ops.Neg()(x),
    np.sign: _by_kind(floats.in_float32(ops.Sign()), ops.Sign()),  # onnxruntime loses a float16 NaN
    np.positive: copied,
    np.conjugate: copied,
    np.square: lambda x: x * x,
    np.reciprocal: _by_kind(ops.Reciprocal(), lambda x: np.where(abs(x) == 1, x, 0)),
    np.power: _by_kind(_float_power, integers.power),
    np.float_power: ops.Pow(),
    np.floor_divide: _by_kind(floats.floor_divide, integers.floor_divide),
    np.remainder: _by_kind(floats.remainder, integers.remainder),
    np.fmod: _by_kind(ops.Mod(fmod=True), integers.fmod),
    np.divmod: lambda a, b: (a // b, a % b),
    np.modf: _modf,
    np.floor: _by_kind(ops.Floor(), copied),
    np.ceil: _by_kind(ops.Ceil(), copied),
    np.trunc: _by_kind(lambda x: np.where(x < 0, np.ceil(x), np.floor(x)), copied),
    np.fmax: _ignoring_nan(np.maximum),
    np.fmin: _ignoring_nan(np.minimum),
    np.isnan: _by_kind(ops.IsNaN(), lambda x: x != x),
    np.isinf: _by_kind(ops.IsInf(), lambda x: x != x),
    np.isfinite: _by_kind(lambda x: abs(x) < np.inf, lambda x: x == x),
    np.logical_and: _logical(ops.And()),
    np.logical_or: _logical(ops.Or()),
    np.logical_xor: _logical(ops.Xor()),
    np.logical_not: _logical(ops.Not()),
}
"""Each takes arrays that have the dtypes of NumPy's loop."""

_ON_BOOLS: dict[np.ufunc, Callable[..., Any]] = {
    **dict.fromkeys((np.add, np.maximum, np.bitwise_or), ops.Or()),
    **dict.fromkeys((np.multiply, np.minimum, np.bitwise_and), ops.And()),
    np.bitwise_xor: ops.Xor(),
    np.invert: ops.Not(),
    np.absolute: copied,
}

_ON_SIZES: dict[np.ufunc, Callable[..., Any]] = {
    np.floor_divide: integers.floored_quotient,
    np.remainder: ops.Mod(),
}
"""Python raises for a divisor of 0, so its ints need no guard, which would hide the size that results."""
