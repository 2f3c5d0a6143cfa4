"""Functions that make arrays: `zeros_like` and its kin, and those that take `like=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ingest import ops
from ingest.tracing.numpy_api import shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_index,
    as_operand,
    as_sizes,
    cast,
    holds_symbolic,
    rank,
    require,
    require_option,
    result_type,
)
from ingest.tracing.numpy_api.kernels import computed
from ingest.tracing.symbolic import MOST_EVALUATED, Symbolic, as_traced, copied, mutable, unevaluated, view


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    require_option("device", device, None, "cpu")
    fill, sizes = as_array(fill_value) if dtype is None else cast(fill_value, dtype), as_sizes(shape)
    return shapes.expanded(fill, sizes) if holds_symbolic([fill, sizes]) else np.broadcast_to(fill, sizes)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    x = as_array(a)
    dtype = x.dtype if dtype is None else dtype
    if shape is None and (rank(x) is None or (holds_symbolic(x.shape) and rank(as_operand(fill_value)) == 0)):
        return ops.Expand()(cast(fill_value, dtype), ops.Shape()(x))
    return full(x.shape if shape is None else shape, fill_value, dtype, device=device)


def _filled(value: int) -> Callable[..., Any]:
    def make(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
        return full(shape, value, float if dtype is None else dtype, device=device)

    return make


def _filled_like(value: int) -> Callable[..., Any]:
    return lambda a, *others, **named: full_like(a, value, *others, **named)


def positions(stop: Any, start: Any = 0) -> Any:
    """`np.arange(start, stop)` for integers that may be traced."""
    if holds_symbolic([start, stop]):
        return ops.Range()(start, stop, 1)
    if (size := int(stop - start)) <= MOST_EVALUATED:
        return np.arange(start, stop)
    return unevaluated(ops.Range(), np.array([start, stop, 1], np.int64), (size,))


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None) -> Any:
    require_option("device", device, None, "cpu")
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if not holds_symbolic(bounds):
        return np.arange(*bounds, dtype=dtype)
    require(
        result_type(np.int64, *bounds).kind == "i", "a traced range takes int64 or less: scale its result"
    )
    return cast(ops.Range()(*map(as_index, bounds)), np.int64 if dtype is None else dtype)


def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None, device: Any = None
) -> Any:
    require_option("device", device, None, "cpu")
    start, stop, num = as_operand(start), as_operand(stop), as_index(num)
    own = result_type(start, stop, 1.0)
    first, last = cast(start, own), cast(stop, own)
    steps = shapes.expand_dims(positions(num), [*range(1, 1 + max(first.ndim, last.ndim))])
    intervals = np.maximum(num - 1 if endpoint else num, 1)
    result = cast(steps, own) * ((last - first) / cast(intervals, own)) + first
    result = np.where(steps == intervals, last, result)
    if dtype is None:
        return result
    return cast(np.floor(result) if np.dtype(dtype).kind in "iu" else result, dtype)


def _offsets(rows: Any, columns: Any) -> Any:
    """How far above the main diagonal each element of a matrix is."""
    return positions(rows if columns is None else columns) - as_traced(positions(rows))[:, None]


def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C", *, device: Any = None
) -> Any:
    require_option("device", device, None, "cpu")
    return cast(_offsets(N, M) == k, dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return cast(_offsets(N, M) <= k, dtype)


def _triangle(upper: bool) -> Callable[..., Any]:
    def keep(m: Any, k: Any = 0) -> Any:
        x = shapes.expanded(m, m.shape * 2) if rank(m) == 1 else m
        return computed(ops.Trilu(upper=upper), x, k=as_index(k))

    return keep


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    require_option("indexing", indexing, "xy", "ij")
    require_option("copy", copy, True)
    vectors = [as_array(x).ravel() for x in xi]
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else [*range(len(xi))]
    shape = [vectors[axis].size for axis in axes]
    grids = [
        shapes.expand_dims(x, [a for a in axes if a != axis]) for x, axis in zip(vectors, axes, strict=True)
    ]
    return tuple(grids if sparse else (shapes.expanded(grid, shape) for grid in grids))


def asarray(a: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    require_option("device", device, None, "cpu")
    result = as_array(a) if dtype is None else cast(a, dtype)
    require(copy is not False or result is a, "it needs a copy")
    is_scalar = isinstance(result, Symbolic) and result._is_scalar()
    return mutable(copied(result) if copy or is_scalar else result)


NEW_ARRAYS: Functions = {
    "full": full,
    "zeros": _filled(0),
    "ones": _filled(1),
    "empty": _filled(0),
    "full_like": full_like,
    "zeros_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "empty_like": _filled_like(0),
    "arange": arange,
    "eye": eye,
    "identity": lambda n, dtype=float: eye(n, dtype=dtype),
    "tri": tri,
    "array": lambda object, dtype=None: asarray(object, dtype),
    "copy": lambda a, order="K", subok=False: as_array(a),
    "imag": lambda val: full_like(shapes.real(val), 0),
}
"""Their results are traced even if they are constant, because people go on to write to them."""

FUNCTIONS: Functions = {
    "linspace": linspace,
    "tril": _triangle(False),
    "triu": _triangle(True),
    "meshgrid": meshgrid,
}

VIEWS: Functions = {
    "asarray": asarray,
    "asanyarray": asarray,
    "ascontiguousarray": lambda a, dtype=None: view(a, contents=shapes.at_least(1, asarray(a, dtype))),
}
