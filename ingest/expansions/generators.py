"""Expansions of the operators that repeat a tensor, or make one from a few numbers."""

from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import HALF_FLOATS, Table, converted, counted_from_front, entries, reshaped
from ingest.ir import DType, Node, dims
from ingest.ops.emitting import known_dtype, known_numbers
from ingest.tracing.numpy_api.arguments import dims_of, known
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.shapes import expanded
from ingest.tracing.symbolic import length
from ingest.tracing.traced import Traced

_MOST_COPIES = 64
"""The inputs of a Concat that repeats a tensor."""
_MOST_STORED = 1 << 20
"""The elements of a constant that stands for an operator."""


def constant_of_shape(node: Node, shape: Traced) -> Any:
    value = cast(ops.ConstantOfShape, node.op).value
    if value is None or value.dtype.is_native:
        return ops.Expand()(np.float32(0) if value is None else value.reshaped(()), shape)
    # onnxruntime cannot expand the dtypes that NumPy lacks. float32 holds them all.
    return ops.Expand()(value.numpy().reshape(()).astype(np.float32), shape).astype(value.dtype)


def tile_by_expand(node: Node, x: Traced, repeats: Traced) -> Any:
    """Each repeated axis gets a new one in front, which is expanded and merged with it."""
    apart, copies, merged = [], [], []
    for axis, count in enumerate(entries(repeats, x.value.rank)):
        size = length(x, axis)
        is_single = 1 in (known(count), known(size))
        merged.append(size if known(count) == 1 else size * count)
        apart += [size] if is_single else [1, size]
        copies += merged[-1:] if is_single else [count, size]
    return reshaped(expanded(reshaped(x, apart), copies), merged)


def tile_by_concat(node: Node, x: Traced, repeats: Traced) -> Any:
    """Many copies are made by doubling."""
    for axis, count in enumerate(known_numbers(repeats.value, "repeats")):
        join, rest = ops.Concat(axis=axis), []
        while count > _MOST_COPIES:
            count, is_odd = divmod(count, 2)
            rest += [x] * is_odd
            x = join(x, x)
        if count != 1:
            x = join(*[x] * count, *rest) if count else ops.Slice()(x, [0], [0], [axis])
    return x


def expand_by_tile(node: Node, x: Traced, shape: Traced) -> Any:
    target = entries(shape)
    if (added := len(target) - x.ndim) > 0:
        x = ops.Unsqueeze()(x, [*range(added)])
    repeats = []
    for axis, (dim, size) in enumerate(zip(dims_of(x), [1] * -added + target, strict=True)):
        if dims.differ(dim, 1) or known(size) in (1, dim):
            repeats.append(1)
        else:
            repeats.append(size if dim == 1 else 1 + (size - 1) * (length(x, axis) == 1))
    return ops.Tile()(x, repeats) if any(known(count) != 1 for count in repeats) else x


def expand_by_product(node: Node, x: Traced, shape: Traced) -> Any:
    """A product with ones broadcasts. Each axis has its own, so that the constants stay small."""
    dtype, target = known_dtype(x.value), entries(shape)
    times = ops.And() if dtype is DType.BOOL else ops.Mul()
    if dtype is DType.STRING:
        return None
    if not all(isinstance(size, int) and size <= _MOST_STORED for size in target):
        return times(x, ops.ConstantOfShape(value=cast(Any, np.ones(1, dtype.numpy)))(shape))
    for later, size in enumerate(reversed(target)):
        if later >= x.ndim or size not in (1, dims_of(x)[-1 - later]):
            x = times(x, np.ones([size] + [1] * later, dtype.numpy))
    return x


def range_(node: Node, start: Traced, limit: Traced, delta: Traced) -> Any:
    """`start + i * delta`, where the `i` are a constant or the running sum of ones."""
    dtype, (count,) = known_dtype(start.value), node.outputs[0].shape or (None,)
    wide = DType.INT64 if dtype.is_integer else DType.FLOAT32 if dtype in HALF_FLOATS else dtype
    start, limit, delta = (converted(reshaped(x, []), wide) for x in (start, limit, delta))
    if isinstance(count, int) and count <= _MOST_STORED:
        steps = np.arange(count).astype(wide.numpy)
        if start.value.is_constant and delta.value.is_constant:
            return (start.value.numpy() + steps * delta.value.numpy()).astype(dtype.numpy)
    else:
        if dtype.is_integer and known(delta) == 1:
            needed = limit if known(start) == 0 else limit - start
        elif dtype.is_integer:
            needed = -((start - limit) // delta)
        else:  # onnxruntime divides in float64, which decides the count if the range ends at a step
            needed = np.ceil(converted(limit - start, DType.FLOAT64) / converted(delta, DType.FLOAT64))
        ones = ops.Expand()(1, [ops.Max()(converted(needed, DType.INT64), 0)])
        steps = converted(ops.CumSum(exclusive=True)(ones, 0), wide)
    scaled = steps if known(delta) == 1 else steps * delta
    return converted(scaled if known(start) == 0 and isinstance(scaled, Traced) else start + scaled, dtype)


def eye_like(node: Node, x: Traced) -> Any:
    op = cast(ops.EyeLike, node.op)
    rows, columns = positions(length(x, 0)), positions(length(x, 1))
    is_on = ops.Equal()(ops.Unsqueeze()(rows, [1]), columns - op.k if op.k else columns)
    return converted(is_on, op.dtype or known_dtype(x.value))


def one_hot(node: Node, indices: Traced, depth: Traced, values: Traced) -> Any:
    axis = cast(ops.OneHot, node.op).axis
    count = converted(reshaped(depth, []), DType.INT64)
    classes = ops.Range()(0, count, 1)
    if later := (-1 - axis if axis < 0 else indices.ndim - axis):
        classes = ops.Unsqueeze()(classes, [*range(1, later + 1)])
    is_hot = ops.Unsqueeze()(counted_from_front(indices, count), [axis]) == classes
    return ops.Gather()(values if values.value.rank == 1 else values.ravel(), converted(is_hot, DType.INT32))


TABLE: Table = {
    ops.ConstantOfShape: constant_of_shape,
    ops.Tile: (tile_by_expand, tile_by_concat),
    ops.Expand: (expand_by_tile, expand_by_product),
    ops.Range: range_,
    ops.EyeLike: eye_like,
    ops.OneHot: one_hot,
}
