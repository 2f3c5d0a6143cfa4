"""Functions that give the same elements another shape or order. Most of them give views."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ingest import ops
from ingest.errors import Code
from ingest.ir import dims
from ingest.tracing.blame import blame
from ingest.tracing.numpy_api.arguments import (
    NO_COMPLEX,
    Functions,
    as_array,
    as_axes,
    as_axis,
    as_index,
    as_sizes,
    cast,
    count,
    dims_of,
    holds_symbolic,
    is_at_least,
    known,
    rank,
    require,
    require_broadcast,
    require_option,
)
from ingest.tracing.symbolic import MOST_EVALUATED, Link, Symbolic, as_traced, copied, length, mutable, view


def reshaped(x: Any, shape: Any) -> Any:
    """`x.reshape(shape)`, as a plain value."""
    if isinstance(shape, Symbolic) and rank(shape) != 0:
        return ops.Reshape(allowzero=True)(x, as_index(shape))
    sizes = [max(size, -1) if isinstance(size, int) else size for size in as_sizes(shape)]
    own = () if rank(x) is None else dims_of(x)
    # Without `allowzero` a 0 copies a dim. That is the usual form, so it stays where it means the same.
    may_copy = any(
        not (is_at_least(size, 1) or known(size) in (-1, *own[axis : axis + 1]))
        for axis, size in enumerate(sizes)
    )
    require(not {0, -1} <= {*map(known, sizes)}, "a -1 beside a 0 could be any size")
    return ops.Reshape(allowzero=may_copy)(x, sizes)


def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    require_option("order", order, "C", "F")
    x = as_array(a)
    result = reshaped(x, shape) if order == "C" else reshaped(x.T, as_sizes(shape)[::-1]).T
    return copied(result) if copy else view(x, contents=result)


def ravel(a: Any, order: str = "C") -> Any:
    return reshape(a, -1, order)


def transpose(a: Any, axes: Any = None) -> Any:
    x = as_array(a)
    if axes is None:
        return view(x, Link(ops.Transpose(), lambda _, new: ops.Transpose()(new))) if rank(x) != 0 else x
    perm = normalize_axis_tuple(axes, len(axes) if rank(x) is None else x.ndim)
    require(rank(x) in (None, len(perm)), f"the axes {list(axes)} do not match the rank")
    if perm == tuple(range(len(perm))):
        return x
    back = tuple(map(perm.index, range(len(perm))))
    return view(x, Link(ops.Transpose(perm=perm), lambda _, new: ops.Transpose(perm=back)(new)))


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    moved = dict(zip(as_axes(a, destination), as_axes(a, source), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


def rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    axis, start = as_axis(a, axis), start + a.ndim * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    first, second = as_axis(a, axis1), as_axis(a, axis2)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def expand_dims(a: Any, axis: Any) -> Any:
    x, given = as_array(a), axis if isinstance(axis, list | tuple) else [axis]
    if not (axes := as_axes(x, given, len(given))):
        return x
    return view(x, Link(lambda x: ops.Unsqueeze()(x, axes), lambda _, new: ops.Squeeze()(new, axes)))


def squeeze(a: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None:
        if any(size != 1 and not dims.differ(size, 1) for size in dims_of(x)):
            problem = f"which dims of {x!r} are 1 is known only at run time: give `axis`"
            raise blame(problem, Code.RUN_TIME_VALUE)
        axis = [index for index, size in enumerate(dims_of(x)) if size == 1]
    if not (axes := as_axes(x, axis)):
        return x
    return view(x, Link(lambda x: ops.Squeeze()(x, axes), lambda _, new: ops.Unsqueeze()(new, axes)))


def at_least(ndim: int, *arrays: Any) -> Any:
    """`atleast_1d`, `atleast_2d` and `atleast_3d`."""
    results = []
    for x in map(as_array, arrays):
        x = expand_dims(x, [*range(min(ndim, 2) - x.ndim)])
        results.append(expand_dims(x, -1) if x.ndim < ndim else x)
    return results[0] if len(results) == 1 else tuple(results)


def flip(m: Any, axis: Any = None) -> Any:
    axes = as_axes(x := as_array(m), axis)
    return x[tuple(slice(None, None, -1 if index in axes else None) for index in range(x.ndim))]


def rot90(m: Any, k: Any = 1, axes: Sequence[int] = (0, 1)) -> Any:
    first, second = as_axes(m, axes)
    turns = operator.index(k) % 4
    flipped = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


def _expand(x: Any, sizes: Sequence[Any]) -> Any:
    """ONNX's Expand, with a Slice to make a dim empty, since onnxruntime's optimiser would skip that."""
    emptied = [axis for axis in range(-min(x.ndim, len(sizes)), 0) if known(sizes[axis]) == 0]
    if emptied:
        x = ops.Slice()(x, [0] * len(emptied), [0] * len(emptied), emptied)
    if not holds_symbolic([x, *sizes]) and math.prod(np.broadcast_shapes(x.shape, sizes)) > MOST_EVALUATED:
        x = as_traced(x)
    return ops.Expand()(x, sizes)


def expanded(x: Any, shape: Any) -> Any:
    """`np.broadcast_to(x, shape)`, as a plain value."""
    sizes = as_sizes(shape)
    target = tuple(dims.unknown() if (entry := known(size)) is None else entry for size in sizes)
    require_broadcast(x, target)
    return x if dims_of(x) == target else _expand(x, sizes)


def stretched(a: Any, b: Any, pairs: Iterable[tuple[int, int]]) -> tuple[Any, Any]:
    """Two arrays, broadcast against each other on these pairs of their axes only."""

    def grown(x: Any, other: Any, axes: dict[int, int]) -> Any:
        sizes = {
            at: length(other, by) for at, by in axes.items() if dims_of(other)[by] not in (1, dims_of(x)[at])
        }
        return _expand(x, [sizes.get(at, 1) for at in range(x.ndim)]) if sizes else x

    forward = dict(pairs)
    return grown(a, b, forward), grown(b, a, {by: at for at, by in forward.items()})


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    sizes = as_sizes(shape)
    return view(as_array(array), Link(lambda x: expanded(x, sizes)))


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = [*map(as_array, args)]

    def read(x: Any) -> Any:
        for shape in shapes:
            x = _expand(x, shape)
        return x

    if len({*map(dims_of, arrays)}) == 1:
        return tuple(arrays)
    shapes = [x.shape for x in arrays if x.ndim]
    return tuple(view(x, Link(read)) for x in arrays)


def astype(x: Any, dtype: Any, /, order: str = "K", *, copy: bool = True, device: Any = None) -> Any:
    require_option("device", device, None, "cpu")
    result = cast(x, dtype)
    if result is x and not copy:
        return x if order == "K" else view(x, contents=x)
    return copied(result) if x._is_scalar() else mutable(copied(result))


def real(val: Any) -> Any:
    require(val.dtype.kind != "c", NO_COMPLEX)
    return val


VIEWS: Functions = {
    "reshape": reshape,
    "ravel": ravel,
    "transpose": transpose,
    "moveaxis": moveaxis,
    "rollaxis": rollaxis,
    "swapaxes": swapaxes,
    "matrix_transpose": lambda x, /: swapaxes(x, -1, -2),
    "linalg.matrix_transpose": lambda x, /: swapaxes(x, -1, -2),
    "expand_dims": expand_dims,
    "squeeze": squeeze,
    "atleast_1d": lambda *arys: at_least(1, *arys),
    "atleast_2d": lambda *arys: at_least(2, *arys),
    "atleast_3d": lambda *arys: at_least(3, *arys),
    "flip": flip,
    "flipud": lambda m: flip(m, 0),
    "fliplr": lambda m: flip(m, 1),
    "rot90": rot90,
    "broadcast_to": broadcast_to,
    "broadcast_arrays": broadcast_arrays,
    "astype": astype,
    "real": real,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: count(a) if axis is None else length(a, as_axis(a, axis)),
}
