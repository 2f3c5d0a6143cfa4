"""Writes to arrays: `out=`, `+=`, `x[key] = value`, and the functions that work in place."""

from __future__ import annotations

import sys
from dis import get_instructions
from functools import cache
from types import FrameType
from typing import Any

import numpy as np

from ingest import ops
from ingest.tracing.numpy_api import indexing, shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_operand,
    cast,
    dims_of,
    has_dtype,
    is_number,
    rank,
    require,
    require_broadcast,
    result_type,
)
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.symbolic import Symbolic

_REAL_ARRAY = "a NumPy array cannot hold a traced value: pass like=x to np.zeros or np.array"


def converted(result: Any, target: Any, casting: Any = "same_kind") -> Any:
    """`result` in the dtype of the array that is to hold it. Refuses one that the array cannot hold."""
    result = as_array(result)
    if rank(result) is not None and rank(target) is not None:
        require_broadcast(result, dims_of(target))
    if not (has_dtype(result) and has_dtype(target)):
        return ops.CastLike()(result, target)
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise TypeError(f"the result is {result.dtype}, which {target.dtype} cannot take as {casting!r}")
    return cast(result, target.dtype)


def assign(target: Any, contents: Any) -> None:
    require(isinstance(target, Symbolic), _REAL_ARRAY)
    target._assign(contents)


def store(target: Any, result: Any, where: Any = True, casting: Any = "same_kind") -> Any:
    """`out=target`."""
    require(isinstance(target, Symbolic), _REAL_ARRAY)
    result = converted(result, target, casting)
    if None in (rank(result), rank(target)):
        result = ops.Expand()(result, ops.Shape()(target))
    else:
        result = shapes.expanded(result, target.shape)
    assign(target, result if where is True else np.where(where, result, target))
    return target


def setitem(x: Symbolic, key: Any, value: Any) -> None:
    # `x[key] += 1` has already written through the view that it now stores.
    if not (isinstance(value, Symbolic) and value._is_view(x, key)):
        assign(x, indexing.with_item(x, key, value))


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    store(dst, cast(src, result_type(dst, src)) if is_number(src) else src, where, casting)


def fill_diagonal(a: Any, val: Any) -> None:
    require(a.ndim == 2 and rank(as_operand(val)) == 0, "it can be traced only for a matrix and a scalar")
    assign(a, np.where(np.eye(*a.shape, dtype=np.bool_, like=a), cast(val, a.dtype), a))


def putmask(a: Any, /, mask: Any, values: Any) -> None:
    require(rank(as_operand(values)) == 0, "it can be traced only for one value: use np.copyto")
    store(a, cast(values, a.dtype), shapes.reshaped(cast(mask, bool), a.shape))


def add_at(a: Any, indices: Any, b: Any, /) -> None:
    require(isinstance(a, Symbolic), _REAL_ARRAY)
    amounts = as_operand(b)
    require(result_type(a, amounts).kind == a.dtype.kind, f"cast the amounts to {a.dtype} first")
    places = indexing.getitem(shapes.reshaped(positions(a.size), a.shape), indices)
    wide = np.float32 if a.dtype == np.float16 else a.dtype  # onnxruntime cannot add up float16
    amounts = shapes.expanded(cast(amounts, wide), places.shape)
    total = ops.ScatterElements(reduction="add")(cast(a, wide).ravel(), places.ravel(), amounts.ravel())
    assign(a, shapes.reshaped(cast(total, a.dtype), a.shape))


class _Probe:
    """Counts the references to an array that has one name, as `Traced.__array_ufunc__` counts them."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> int:
        return sys.getrefcount(inputs[0])


@cache
def _references_of_one_name() -> int:
    array: Any = np.zeros(1)
    array += _Probe()
    return int(array)


def require_sole_name(array: Any, references: int, caller: FrameType) -> None:
    """Allow `array += x` on a NumPy array only if binding its name to the result has the same effect.

    That is so if the name is a variable, and nothing else refers to the array or its memory. An attribute or
    an item may be stored elsewhere than it was read from, as a class's attribute is through an instance.
    """
    later = (step.opname for step in get_instructions(caller.f_code) if step.offset >= caller.f_lasti)
    current, following, *_ = *(name for name in later if name != "EXTENDED_ARG"), ""
    require(current == "BINARY_OP" and following.startswith(("STORE_FAST", "STORE_DEREF")), _REAL_ARRAY)
    require(array.flags.writeable, "the array is read-only")
    owns_memory = array.base is None or (
        isinstance(array.base, np.ndarray) and array.base.base is None and sys.getrefcount(array.base) == 2
    )
    if references > _references_of_one_name() or not owns_memory:
        raise ValueError(f"another name or a view would miss the change, since {_REAL_ARRAY}")


FUNCTIONS: Functions = {
    "copyto": copyto,
    "putmask": putmask,
    "add.at": add_at,
    "fill_diagonal": fill_diagonal,
    "put_along_axis": lambda arr, indices, values, axis: assign(
        arr, indexing.put_along_axis(arr, indices, values, axis)
    ),
}
