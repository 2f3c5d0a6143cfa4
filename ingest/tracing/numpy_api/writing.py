"""Writes to arrays: `out=`, `+=`, `x[key] = value`, and the functions that work in place."""

from __future__ import annotations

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

_NOT_TRACED = (
    "a NumPy array cannot hold a traced value: make it with like=x, or write `a = a + x` for `a += x`"
)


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
    require(isinstance(target, Symbolic), _NOT_TRACED)
    target._assign(contents)


def store(target: Any, result: Any, where: Any = True, casting: Any = "same_kind") -> Any:
    """`out=target`."""
    require(isinstance(target, Symbolic), _NOT_TRACED)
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
    require(isinstance(a, Symbolic), _NOT_TRACED)
    amounts = as_operand(b)
    require(result_type(a, amounts).kind == a.dtype.kind, f"cast the amounts to {a.dtype} first")
    places = indexing.getitem(shapes.reshaped(positions(a.size), a.shape), indices)
    wide = np.float32 if a.dtype == np.float16 else a.dtype  # onnxruntime cannot add up float16
    amounts = shapes.expanded(cast(amounts, wide), places.shape)
    total = ops.ScatterElements(reduction="add")(cast(a, wide).ravel(), places.ravel(), amounts.ravel())
    assign(a, shapes.reshaped(cast(total, a.dtype), a.shape))


FUNCTIONS: Functions = {
    "copyto": copyto,
    "putmask": putmask,
    "add.at": add_at,
    "fill_diagonal": fill_diagonal,
    "put_along_axis": lambda arr, indices, values, axis: assign(
        arr, indexing.put_along_axis(arr, indices, values, axis)
    ),
}
