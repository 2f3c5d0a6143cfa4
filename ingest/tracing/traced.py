"""The stand-in for a run-time value, which spells Python's and NumPy's operators in ONNX's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ingest import ops
from ingest.errors import Code
from ingest.ir import DType, Expr, SequenceType, Type, Value, dims
from ingest.ops.rules import INT64_MAX
from ingest.tracing.blame import blame


class Traced(NDArrayOperatorsMixin):
    """A value that is known only at run time. A traced function sees any other as a NumPy array."""

    __slots__ = ("is_weak", "scope", "value")

    def __init__(self, value: Value, scope: object, is_weak: bool = False) -> None:
        self.value = value
        self.scope = scope
        """The builder of the graph or body that has the value."""
        self.is_weak = is_weak
        """Whether it stands for a Python number, as a dim does, and so takes the dtype of what it meets."""

    @property
    def type(self) -> Type | None:
        return self.value.type

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self.value.dtype:
            raise blame(f"the dtype of {self!r} is not known", Code.RUN_TIME_VALUE)
        return self.value.dtype.numpy

    @property
    def ndim(self) -> int:
        if self.value.rank is None:
            raise blame(f"the rank of {self!r} is not known: use ops.Shape", Code.RUN_TIME_VALUE)
        return self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each static dim, and a traced scalar for each other."""
        return tuple(map(self._size, range(self.ndim)))

    def _size(self, axis: int) -> Any:
        size = (self.value.shape or ())[axis]
        return size if isinstance(size, int) else weakened(ops.Shape()(self)[axis])

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        perm = [axis % self.ndim if axis < 0 else axis for axis in _unpacked(axes)]
        return ops.Transpose(perm=tuple(perm) or None)(self)

    def reshape(self, *shape: Any) -> Any:
        return ops.Reshape()(self, _unpacked(shape))

    def astype(self, dtype: DType | DTypeLike) -> Any:
        return ops.Cast(to=as_dtype(dtype))(self)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.type, SequenceType):
            return ops.SequenceAt()(self, key)
        return _indexed(self, key if isinstance(key, tuple) else (key,))

    def __len__(self) -> int:
        kind = self.type
        size = kind.length if isinstance(kind, SequenceType) else next(iter(self.value.shape or ()), None)
        if not isinstance(size, int):
            raise blame(f"the length of {self!r} is not static: use ops.Loop", Code.RUN_TIME_VALUE)
        return size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        problem = f"Python cannot branch on {self!r}, which is known only at run time"
        raise blame(f"{problem}: use ops.If or ops.Where", Code.RUN_TIME_VALUE)

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        problem = f"Python cannot read {self!r}, which is known only at run time"
        raise blame(f"{problem}: use an operator, such as ops.Gather or ops.Loop", Code.RUN_TIME_VALUE)

    __float__ = __array__ = __index__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `a += x` comes with `out`, and only has to bind the name anew.
        in_place = all(target is inputs[0] for target in options.pop("out", ()))
        if method != "__call__" or options or not in_place or ufunc not in _UFUNCS:
            raise blame(f"this use of numpy.{ufunc.__name__} cannot be traced: use the classes of ingest.ops")
        result = _UFUNCS[ufunc](*inputs)
        return weakened(result) if all(map(is_weak, inputs)) else result

    def __repr__(self) -> str:
        known = self.value.elements if self.value.rank == 0 else None
        return f"<{known[0]}>" if known and isinstance(known[0], Expr) else repr(self.value)


def as_dtype(dtype: DType | DTypeLike) -> DType:
    try:
        if isinstance(dtype, str) and dtype.upper() in DType.__members__:
            return DType[dtype.upper()]
        return dtype if isinstance(dtype, DType) else DType.of(dtype)
    except (TypeError, ValueError) as error:
        raise blame(error, Code.INVALID_TENSOR) from None


def is_weak(operand: object) -> bool:
    """Whether it has no dtype of its own."""
    return (
        operand.is_weak if isinstance(operand, Traced) else not isinstance(operand, np.ndarray | np.generic)
    )


def weakened(result: Any) -> Any:
    return Traced(result.value, result.scope, is_weak=True) if isinstance(result, Traced) else result.tolist()


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """NumPy takes `f(2, 3)` and `f((2, 3))` alike."""
    is_packed = len(arguments) == 1 and (isinstance(arguments[0], list | tuple) or _rank(arguments[0]))
    return arguments[0] if is_packed else arguments


def _rank(operand: Any) -> int:
    return 1 if isinstance(operand, list | tuple) else getattr(operand, "ndim", 0)


def _indexed(x: Any, key: tuple[Any, ...]) -> Any:
    taken = sum(part is not None and part is not ... for part in key)
    picks = [part for part in key if part is not None and part is not ... and not isinstance(part, slice)]
    if taken > x.ndim or sum(part is ... for part in key) > 1:
        raise blame(f"there are too many indices for {x!r}")
    if any(map(_is_mask, picks)) or (len(picks) > 1 and any(map(_rank, picks))):
        raise blame("a mask, or an array beside another index, needs ops.Compress or ops.GatherND")
    axis, skipped = 0, x.ndim - taken
    for part in key:
        if part is ...:
            axis += skipped
        elif part is None:
            x, axis = ops.Unsqueeze()(x, [axis]), axis + 1
        elif isinstance(part, slice):
            x, axis = _sliced(x, part, axis), axis + 1
        else:
            before, x = x.ndim, ops.Gather(axis=axis)(x, part)
            axis += x.ndim - before + 1
    return x


def _is_mask(index: Any) -> bool:
    if isinstance(index, list | tuple):
        return any(map(_is_mask, index))
    return isinstance(index, bool) or getattr(index, "dtype", None) == np.bool_


def _sliced(x: Any, part: slice, axis: int) -> Any:
    if part.start is None and part.stop is None and part.step is None:
        return x
    step = 1 if part.step is None else part.step
    first, last = (0, INT64_MAX) if step > 0 else (-1, -INT64_MAX)
    start, stop = first if part.start is None else part.start, last if part.stop is None else part.stop
    if step < 0 and (isinstance(start, Traced) or start < -1):
        # ONNX moves a start before the axis to its first element, where Python takes nothing.
        forward = slice(-1 - start, None if part.stop is None else -1 - stop, -step)
        return _sliced(_sliced(x, slice(None, None, -1), axis), forward, axis)
    return ops.Slice()(x, [start], [stop], [axis], [step])


def _as_float(number: Any) -> Any:
    return number * 1.0 if isinstance(number, Traced) else np.multiply(number, 1.0).tolist()


def _divide(a: Any, b: Any) -> Any:
    quotient = ops.Div()(_as_float(a) if is_weak(a) and is_weak(b) else a, b)
    if _is_integer(quotient):
        raise blame("`/` needs floats: cast the integers first, or use `//`")
    return quotient


def _floor_divide(a: Any, b: Any) -> Any:
    quotient = ops.Div()(a, b)
    if not _is_integer(quotient):
        return _float_divmod(quotient)[0]
    if _is_size(a) and _is_size(b):
        return quotient
    remainder = ops.Mod()(a, b)
    if quotient.dtype == np.int64:  # this form keeps sizes symbolic, but would overflow a shorter dtype
        return ops.Div()(ops.Sub()(a, remainder), b)
    return quotient - (ops.Sub()(a, quotient * b) != remainder).astype(quotient.dtype)


def _remainder(a: Any, b: Any) -> Any:
    quotient = ops.Div()(a, b)
    return ops.Mod()(a, b) if _is_integer(quotient) else _float_divmod(quotient)[1]


def _float_divmod(division: Traced) -> tuple[Any, Any]:
    """`a // b` and `a % b` for this `a / b`. They come from the exact remainder, since `a / b` is rounded."""
    assert division.value.producer is not None
    dtype = division.dtype
    wide = np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    a, b = (_cast(Traced(value, division.scope), wide) for value in division.value.producer.inputs)
    rest = ops.Mod(fmod=True)(a, b)
    wraps = rest * ops.Sign()(b) < 0
    near = (a - rest) / b - wraps.astype(wide)
    below = ops.Floor()(near)
    quotient = ops.Where()(b == 0, a / b, below + (near - below > 0.5).astype(wide))
    return _cast(quotient, dtype), _cast(ops.Where()(wraps, rest + b, rest), dtype)


def _cast(operand: Any, dtype: np.dtype[Any]) -> Any:
    return operand if operand.dtype == dtype else operand.astype(dtype)


def _power(base: Any, exponent: Any) -> Any:
    power = ops.Pow()(base, exponent)
    if not _is_integer(power) or not _has_negative(exponent):
        return power
    if not (is_weak(base) and is_weak(exponent)):
        raise blame("a negative power needs floats: cast the integers first")
    return ops.Pow()(_as_float(base), exponent)


def _has_negative(operand: Any) -> bool:
    """Whether an element is known to be below 0, or is the negative of a size."""
    if isinstance(operand, list | tuple):
        return any(map(_has_negative, operand))
    if not isinstance(operand, Traced):
        return bool(np.any(np.less(operand, 0)))
    known = operand.value.elements or ()
    return any(isinstance(entry, int | Expr) and entry != 0 and dims.at_most(entry, 0) for entry in known)


def _is_integer(result: Any) -> bool:
    return DType.of(result.dtype).is_integer


def _is_size(operand: Any) -> bool:
    """Whether it is never negative, so that ONNX's division, which truncates, rounds down."""
    known = (operand.value.elements or (None,)) if isinstance(operand, Traced) else (operand,)
    return all(isinstance(entry, int | Expr) and dims.at_most(0, entry) for entry in known)


def _logical(on_bools: ops.Op, on_integers: ops.Op) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        traced = next(operand for operand in operands if isinstance(operand, Traced))
        return (on_bools if traced.value.dtype is DType.BOOL else on_integers)(*operands)

    return apply


_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: ops.Add(),
    np.subtract: ops.Sub(),
    np.multiply: ops.Mul(),
    np.divide: _divide,
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.power: _power,
    np.matmul: ops.MatMul(),
    np.negative: ops.Neg(),
    np.positive: lambda x: x,
    np.absolute: ops.Abs(),
    np.equal: ops.Equal(),
    np.not_equal: lambda a, b: ops.Not()(ops.Equal()(a, b)),
    np.less: ops.Less(),
    np.less_equal: ops.LessOrEqual(),
    np.greater: ops.Greater(),
    np.greater_equal: ops.GreaterOrEqual(),
    np.bitwise_and: _logical(ops.And(), ops.BitwiseAnd()),
    np.bitwise_or: _logical(ops.Or(), ops.BitwiseOr()),
    np.bitwise_xor: _logical(ops.Xor(), ops.BitwiseXor()),
    np.invert: _logical(ops.Not(), ops.BitwiseNot()),
    np.left_shift: ops.BitShift(direction="LEFT"),
    np.right_shift: ops.BitShift(direction="RIGHT"),
    np.maximum: ops.Max(),
    np.minimum: ops.Min(),
    np.sqrt: ops.Sqrt(),
    np.exp: ops.Exp(),
    np.log: ops.Log(),
    np.sin: ops.Sin(),
    np.cos: ops.Cos(),
    np.tanh: ops.Tanh(),
}
