"""Kernels that move, pick or count elements."""

import math
from typing import Any

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, Ints, along, ints


def shape_of(x: Array, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def reshape(x: Array, shape: Ints, allowzero: bool = False) -> Array:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze(tuple(ints(axes)) or None)


def unsqueeze(x: Array, axes: Ints) -> Array:
    return np.expand_dims(x, ints(axes))


def transpose(x: Array, perm: Ints | None = None) -> Array:
    return x.transpose(perm)


def expand(x: Array, shape: Ints) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape)))


def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def sliced(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    key, starts = [slice(None)] * x.ndim, ints(starts)
    axes, steps = ints(axes) or range(len(starts)), ints(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ints(ends), steps, strict=True):
        # Even going backward, ONNX clamps the start, and onnxruntime reads these two ends as "all the way".
        key[axis] = slice(max(start, -x.shape[axis]), None if end in (2**31 - 1, 2**63 - 1) else end, step)
    return x[(*key, ...)]


def pad(
    x: Array, pads: Ints, constant_value: Any = None, axes: Ints | None = None, mode: str = "constant"
) -> Array:
    """A negative amount crops."""
    pads, widths = ints(pads), [(0, 0)] * x.ndim
    for index, axis in enumerate(ints(axes) or range(len(pads) // 2)):
        widths[axis] = pads[index], pads[index + len(pads) // 2]
    if not any(pads):
        return x
    kept = x[tuple(slice(max(-a, 0), max(n + b, 0)) for n, (a, b) in zip(x.shape, widths, strict=True))]
    if mode != "constant":
        return np.pad(kept, np.maximum(widths, 0), mode)  # type: ignore[call-overload]
    fill = ("" if x.dtype == object else 0) if constant_value is None else constant_value
    sizes = [size + sum(both) for size, both in zip(x.shape, widths, strict=True)]
    y = np.full(sizes, np.asarray(fill, x.dtype).reshape(()))
    y[tuple(slice(max(a, 0), max(a, 0) + n) for n, (a, _) in zip(kept.shape, widths, strict=True))] = kept
    return y


def arange(start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if start.dtype.kind == "f" else len(range(first, last, step))
    return (first + np.arange(count) * step).astype(start.dtype)


def gather(x: Array, indices: Array, axis: int = 0) -> Array:
    # `take` would first copy all of an `x` that is not contiguous.
    return np.asarray(np.take(x, indices, axis) if x.flags.c_contiguous else x[along(axis, indices)], x.dtype)


def gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    key = [slice(size) for size in indices.shape]
    key[axis] = slice(None)
    return np.take_along_axis(x[tuple(key)], indices, axis)


def scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    y = np.array(x)
    # With an axis in front, an index of no numbers needs no case of its own.
    key = (np.zeros(indices.shape[:-1], np.intp), *np.moveaxis(indices, -1, 0), ...)
    if reduction == "none":
        y[None][key] = updates
    elif reduction == "mean":
        wide = np.float64 if x.dtype.kind == "f" else object  # in which no sum overflows
        sums = scatter_nd(x.astype(wide), indices, updates.astype(wide), "add")
        counts = scatter_nd(np.ones(x.shape, wide), indices, np.ones(updates.shape, wide), "add")
        y[...] = sums // counts if wide is object else sums / counts
    else:
        combine: Any = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
        combine.at(y[None], key, updates)
    return y


def non_zero(x: Array) -> Array:
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)
