"""Reads the arguments of NumPy's functions: arrays, dtypes, axes and sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ingest import ops
from ingest.errors import Code
from ingest.ir import Dim, DType, Expr, TensorData, dims
from ingest.tracing.blame import blame
from ingest.tracing.symbolic import Symbolic, copied, length, weakened

Functions = dict[str, Callable[..., Any]]
"""Implementations by their names below `numpy`. The parameters have NumPy's names and order."""

UNSUPPORTED = "it cannot be traced: use the classes of ingest.ops"
NO_COMPLEX = "ONNX cannot compute with complex numbers"

_NUMBERS = {"b": False, "i": 0, "f": 0.0}


def require(condition: object, problem: str) -> None:
    """Refuse the call unless `condition` holds. The error gets the call's name and line on its way out."""
    if not condition:
        raise ValueError(problem)


def require_option(name: str, given: object, *supported: object) -> None:
    require(given in supported, f"`{name}={given!r}` cannot be traced")


def is_number(x: object) -> bool:
    """Whether it is a Python number or stands for one, and so has no dtype of its own."""
    return x.is_weak if isinstance(x, Symbolic) else type(x) in (bool, int, float, complex)


def holds_symbolic(x: object) -> bool:
    return any(map(holds_symbolic, x)) if isinstance(x, list | tuple) else isinstance(x, Symbolic)


def as_array(x: Any) -> Any:
    """`np.asarray`, for what may be or hold a traced value."""
    if isinstance(x, Symbolic):
        return copied(x) if x.is_weak else x
    if holds_symbolic(x):
        return np.stack([*map(as_array, x)])
    is_special = isinstance(x, np.ndarray) and x.__array_priority__ > 0  # a matrix or a masked array
    require(not is_special, f"a {type(x).__name__} has rules of its own: convert it with np.asarray")
    array = x.numpy() if isinstance(x, TensorData) else np.asanyarray(x)  # a weight stays itself
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(f"ONNX has no tensor for this {type(x).__name__}")
    return array


def as_operand(x: Any) -> Any:
    """An array, or a number that has yet to get its dtype."""
    return x if is_number(x) else as_array(x)


def as_dtype(dtype: DType | DTypeLike) -> DType:
    try:
        if isinstance(dtype, str) and dtype.upper() in DType.__members__:
            return DType[dtype.upper()]
        return dtype if isinstance(dtype, DType) else DType.of(dtype)
    except (TypeError, ValueError) as error:
        raise blame(error, Code.INVALID_TENSOR) from None


def cast(x: Any, dtype: DType | DTypeLike) -> Any:
    """`x` as an array of this dtype: `x` itself, if it is one."""
    to = as_dtype(dtype)
    if not isinstance(x, Symbolic):
        return np.asanyarray(as_operand(x), to.numpy)
    if x.value.dtype is to:
        return as_array(x)
    require(to is not DType.STRING, "ONNX formats numbers in its own way: use ops.Cast")
    require(to.numpy.kind != "c", NO_COMPLEX)
    return ops.Cast(to=to, saturate=not to.name.startswith("FLOAT8"))(as_array(x))


def has_dtype(x: Any) -> bool:
    """False for a traced value whose dtype is not known, such as the result of an unknown operator."""
    return not isinstance(x, Symbolic) or bool(x.value.dtype)


def is_float(x: Any) -> bool:
    return DType.of(x.dtype).is_float


def as_float(x: Any) -> Any:
    """Integers and booleans as float64, as NumPy's statistics take them."""
    x = as_array(x)
    return x if is_float(x) else cast(x, np.float64)


def result_type(*operands: Any) -> np.dtype[Any]:
    """NumPy's promotion, except that a float dtype which NumPy lacks stays beside a Python number."""
    dtypes = [x.dtype if isinstance(x, Symbolic) else x for x in operands if not is_number(x)]
    numbers = [_NUMBERS[x.dtype.kind] if isinstance(x, Symbolic) else x for x in operands if is_number(x)]
    if dtypes and DType.of(own := np.result_type(*dtypes)).is_float and complex not in map(type, numbers):
        return own
    return np.result_type(*dtypes, *numbers)


def promoted(*operands: Any) -> list[Any]:
    """The operands as arrays of their common dtype."""
    converted = [*map(as_operand, operands)]
    dtype = result_type(*converted)
    return [cast(x, dtype) for x in converted]


def rank(x: Any) -> int | None:
    return x.value.rank if isinstance(x, Symbolic) else np.ndim(x)


def dims_of(x: Any) -> tuple[Dim, ...]:
    """The shape as the IR has it, which takes no nodes."""
    return (x.value.shape or ())[: x.ndim] if isinstance(x, Symbolic) else np.shape(x)


def as_axis(x: Any, axis: Any, added: int = 0) -> int:
    """An axis of `x` with `added` more axes. It counts from the front, unless the rank is not known."""
    return operator.index(axis) if rank(x) is None else normalize_axis_index(axis, x.ndim + added)


def as_axes(x: Any, axis: Any, added: int = 0) -> tuple[int, ...]:
    """Like `as_axis`, for one axis, several, or None for all."""
    if axis is None:
        return tuple(range(x.ndim))
    if rank(x) is None:
        return tuple(map(operator.index, axis if isinstance(axis, Iterable) else [axis]))
    return normalize_axis_tuple(axis, x.ndim + added)


def as_index(x: Any) -> Any:
    """An int, or integers as int64."""
    if isinstance(x, int | np.integer):
        return int(x)
    x = as_operand(x)
    is_integer = hasattr(x, "dtype") and (x.dtype.kind in "iu" or (isinstance(x, np.ndarray) and not x.size))
    require(is_integer, "an index or a size must be an integer")
    return x if is_number(x) else cast(x, np.int64)


def as_sizes(shape: Any) -> list[Any]:
    """One size or several, as a list."""
    is_single = not isinstance(shape, list | tuple) and rank(shape) == 0
    return [as_index(size) for size in ([shape] if is_single else shape)]


def known(x: Any) -> Dim | None:
    """An integer scalar as an int or an expression of dims. None if the IR has neither."""
    if not isinstance(x, Symbolic):
        return int(x) if np.ndim(x) == 0 else None
    entry = x.value.elements[0] if x.value.elements and x.value.rank == 0 else None
    return entry if isinstance(entry, int | Expr) else None


def is_at_least(x: Any, least: int) -> bool:
    """Whether it is proven that an integer scalar is `least` or more."""
    return (entry := known(x)) is not None and dims.at_most(least, entry)


def count(x: Any, axes: Iterable[int] | None = None) -> Any:
    """The number of elements along these axes, or along all."""
    if axes is None and rank(x) is None:
        return weakened(ops.Size()(x))
    first, *others = [length(x, axis) for axis in (range(x.ndim) if axes is None else axes)] or [1]
    return math.prod(others, start=first)


def require_broadcast(x: Any, shape: tuple[Dim, ...]) -> None:
    """Refuse an array that is proven not to broadcast to `shape`."""
    own = dims_of(x)
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(dims.differ(a, 1) and dims.differ(a, b) for a, b in pairs):
        raise ValueError(f"the shape {list(own)} does not broadcast to {list(shape)}")
