"""Kernels that work along axes."""

from typing import Any

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, Ints, along, ints, lowest, widened


def reduced(
    combine: Any,
    x: Array,
    axes: Ints | None = None,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
    **start: Any,
) -> Array:
    distinct = {axis + x.ndim if axis < 0 else axis for axis in ints(axes)}
    chosen = tuple(distinct) or (() if noop_with_empty_axes else None)
    wide = widened(x)
    return combine.reduce(wide, chosen, wide.dtype, keepdims=keepdims, **start).astype(x.dtype, copy=False)


def reduce_sum(x: Array, **settings: Any) -> Array:
    return reduced(np.add, x, **settings)


def reduce_prod(x: Array, **settings: Any) -> Array:
    return reduced(np.multiply, x, **settings)


def reduce_max(x: Array, **settings: Any) -> Array:
    return reduced(np.maximum, x, initial=lowest(x.dtype), **settings)


def reduce_mean(x: Array, **settings: Any) -> Array:
    sums = reduce_sum(widened(x) if x.dtype.kind == "f" else x.astype(np.float64), **settings)
    count = x.size // sums.size if x.size else 1  # the mean of nothing is 0, as in onnxruntime
    return (sums / count).astype(x.dtype, copy=False)


def arg_max(x: Array, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Array:
    if select_last_index:
        return x.shape[axis] - 1 - arg_max(np.flip(x, axis), axis, keepdims)
    return np.argmax(x, axis, keepdims=keepdims).astype(np.int64, copy=False)


def cumulative_sum(x: Array, axis: Array, exclusive: bool = False, reverse: bool = False) -> Array:
    (axis,) = ints(axis)
    terms = widened(np.flip(x, axis) if reverse else x)
    if exclusive:
        terms = np.roll(terms, 1, axis)
        terms[along(axis, slice(1))] = 0
    sums = np.cumsum(terms, axis, terms.dtype).astype(x.dtype, copy=False)
    return np.flip(sums, axis) if reverse else sums


def top_k(x: Array, k: Array, axis: int = -1, largest: bool = True, outputs: int = 1) -> Any:
    """Of equal elements, the earlier comes first."""
    (k,) = ints(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"TopK cannot take {k} of {x.shape[axis]} elements")
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    indices = order[along(axis, slice(k))].astype(np.int64)
    values = np.take_along_axis(x, indices, axis)
    return values if outputs == 1 else (values, indices)
