"""Matrix products, `einsum` and norms."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import reduce
from string import ascii_lowercase
from typing import Any

import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.tracing.numpy_api import indexing, joining, shapes
from ingest.tracing.numpy_api.arguments import (
    Functions,
    as_array,
    as_axes,
    as_float,
    cast,
    count,
    dims_of,
    is_float,
    promoted,
    rank,
    require,
    require_option,
)
from ingest.tracing.numpy_api.kernels import computed
from ingest.tracing.symbolic import copied, length, view

Labels = list[Hashable]
"""A name for each axis of an array, as in `einsum`."""


def _arrays(*operands: Any) -> list[Any]:
    """Unlike a ufunc, a product gives a Python number its default dtype before it promotes."""
    return promoted(*map(as_array, operands))


def matmul(a: Any, b: Any) -> Any:
    # onnxruntime's optimiser gets a transposed matrix times a vector wrong, so the vector becomes a column.
    if is_float(a) and rank(b) == 1 and rank(a) not in (0, 1, None):
        return ops.Squeeze()(ops.MatMul()(a, ops.Unsqueeze()(b, [1])), [-1])
    return computed(ops.MatMul(), a, b)


def _ordered(x: Any, labels: Labels, order: Labels) -> Any:
    return shapes.transpose(x, [*map(labels.index, order)])


def _reduced(x: Any, labels: Labels, needed: Collection[Hashable]) -> tuple[Any, Labels]:
    """`x` with one axis for each label that is needed: the diagonal of a repeated one, summed over others."""
    for label in dict.fromkeys(labels):
        while len(axes := [axis for axis, own in enumerate(labels) if own == label][:2]) == 2:
            x = indexing.diagonal(x, 0, *axes)
            labels = [*(own for axis, own in enumerate(labels) if axis not in axes), label]
    if summed := tuple(axis for axis, label in enumerate(labels) if label not in needed):
        x = np.sum(x, summed, x.dtype)
    return x, [label for label in labels if label in needed]


def _contracted(
    a: Any, left: Labels, b: Any, right: Labels, needed: Collection[Hashable]
) -> tuple[Any, Labels]:
    """One MatMul that sums over the labels which both arrays have and which are not needed."""
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def matrices(x: Any, labels: Labels, *groups: Labels) -> Any:
        sizes = [count(x, map(labels.index, group)) for group in (*([label] for label in batch), *groups)]
        return shapes.reshaped(_ordered(x, labels, [*batch, *groups[0], *groups[1]]), sizes)

    product = matrices(a, left, rows, inner) @ matrices(b, right, inner, columns)
    sizes = [
        *(length(a, left.index(label)) for label in rows),
        *(length(b, right.index(label)) for label in columns),
    ]
    return shapes.reshaped(product, [*product.shape[:-2], *sizes]), [*batch, *rows, *columns]


def _parsed(subscripts: str, arrays: Sequence[Any]) -> tuple[list[Labels], Labels]:
    """The labels of each input and of the output. The axes under `...` are numbered from the last."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    np.einsum(subscripts, *(np.ones([1] * x.ndim) for x in arrays))  # NumPy says what is wrong with them

    def labels(term: str, hidden: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    terms = inputs.split(",")
    hidden = [x.ndim - len(term.replace("...", "")) for x, term in zip(arrays, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(
            sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        )
    return [*map(labels, terms, hidden)], labels(output, max(hidden))


def einsum(subscripts: Any, /, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    require(isinstance(subscripts, str), "it can be traced only with the subscripts as a string")
    arrays = _arrays(*operands)
    if dtype is not None:
        require(np.can_cast(arrays[0].dtype, dtype), f"{arrays[0].dtype} cannot be cast safely to {dtype}")
        arrays = [cast(x, dtype) for x in arrays]
    terms, output = _parsed(subscripts, arrays)
    sizes = {
        pair for x, term in zip(arrays, terms, strict=True) for pair in zip(term, dims_of(x), strict=True)
    }
    letters = dict(
        zip(dict.fromkeys(label for term in terms for label in term), ascii_lowercase, strict=False)
    )
    # onnxruntime's Einsum rounds integers, and crashes on an empty sum.
    is_safe = is_float(arrays[0]) and all(label in output or dims.at_most(1, size) for label, size in sizes)
    is_plain = all(term and len({*term}) == len(term) for term in terms) and len(sizes) == len(letters)
    if len(arrays) > 1 and is_safe and is_plain:
        *inputs, result = ("".join(letters[label] for label in term) for term in (*terms, output))
        return ops.Einsum(equation=f"{','.join(inputs)}->{result}")(*arrays)
    x, labels = _reduced(arrays[0], terms[0], {*output}.union(*terms[1:]))
    for index in range(1, len(arrays)):
        needed = {*output}.union(*terms[index + 1 :])
        y, right = _reduced(arrays[index], terms[index], {*needed, *labels})
        summed = [label for label in labels if label not in needed]
        x, y = shapes.stretched(x, y, zip(map(labels.index, summed), map(right.index, summed), strict=True))
        x, labels = _contracted(x, labels, y, right, needed)
    result = _ordered(x, labels, output)
    is_view = len(arrays) == 1 and output and {*output} == {*terms[0]}
    return view(arrays[0], contents=result) if is_view else copied(result)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _arrays(a, b)
    first, second = axes if isinstance(axes, list | tuple) else (range(-operator.index(axes), 0), range(axes))
    shared = dict(zip(as_axes(b, second), as_axes(a, first), strict=True))
    require(
        not any(dims.differ(dims_of(b)[j], dims_of(a)[i]) for j, i in shared.items()),
        "the summed dims differ",
    )
    right: Labels = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return _contracted(a, [*range(a.ndim)], b, right, ())[0]


def dot(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    if 0 in (rank(a), rank(b)):
        return a * b
    return a @ b if b.ndim <= 2 or rank(a) == 1 else tensordot(a, b, (-1, -2))


def inner(a: Any, b: Any, /) -> Any:
    a, b = _arrays(a, b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def outer(a: Any, b: Any) -> Any:
    return as_array(a).ravel()[:, None] * as_array(b).ravel()


def kron(a: Any, b: Any) -> Any:
    ndim = max(as_array(x).ndim for x in (a, b))
    a, b = (shapes.expand_dims(x, [*range(ndim - x.ndim)]) for x in _arrays(a, b))
    blocks = shapes.expand_dims(a, [*range(1, 2 * ndim, 2)]) * shapes.expand_dims(b, [*range(0, 2 * ndim, 2)])
    return shapes.reshaped(blocks, [*map(operator.mul, a.shape, b.shape)])


def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    a, b = (shapes.moveaxis(x, axis, -1) for x in _arrays(x1, x2))
    require(not dims.differ(dims_of(a)[-1], dims_of(b)[-1]), "the vectors differ in length")
    return np.sum(a * b, -1, a.dtype)


def cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    a, b = (shapes.moveaxis(x, axis, -1) for x in _arrays(a, b))
    require(not any(dims.differ(dims_of(x)[-1], 3) for x in (a, b)), "it can be traced only for vectors of 3")
    ahead, behind = [1, 2, 0], [2, 0, 1]
    return shapes.moveaxis(a[..., ahead] * b[..., behind] - a[..., behind] * b[..., ahead], -1, axis)


def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return np.sum(indexing.diagonal(a, offset, axis1, axis2), -1, dtype)


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    """One step for each element of the shorter vector, so that no tensor holds all pairs."""
    require_option("mode", mode, "full", "same", "valid")
    a, v = (shapes.at_least(1, given) for given in _arrays(a, v))
    require(a.ndim == v.ndim == 1, "it takes two vectors")
    require(0 not in (*dims_of(a), *dims_of(v)), "a vector is empty")
    short, long = np.minimum(a.size, v.size), np.maximum(a.size, v.size)
    start = {"full": 0, "same": (short - 1) // 2, "valid": short - 1}[mode]
    size = {"full": a.size + v.size - 1, "same": long, "valid": long - short + 1}[mode]
    is_in_order = _is_unrolled(v) or (not _is_unrolled(a) and a.size >= v.size)
    x, kernel = ops.If(then_branch=lambda: (a, v), else_branch=lambda: (v, a))(is_in_order)
    zero = np.zeros((), np.float32 if a.dtype == np.float16 else a.dtype)
    padded, inside = (joining.pad(one, kernel.size - 1) for one in (x, np.ones_like(x, bool)))

    def add_tap(total: Any, tap: Any) -> Any:
        window = slice(first := start + kernel.size - 1 - tap, first + size)
        term = cast(indexing.sliced(padded, 0, window), zero.dtype) * indexing.take(kernel, tap)
        return total + np.where(indexing.sliced(inside, 0, window), term, zero)  # padding times inf is NaN

    total = np.zeros_like(inside, zero.dtype, shape=size)
    if _is_unrolled(kernel):
        total = reduce(add_tap, range(kernel.size), total)
    else:
        total = ops.Loop(body=lambda tap, going, sum_: (going, add_tap(sum_, tap)))(kernel.size, None, total)
    return cast(shapes.reshaped(total, size), a.dtype)


def _is_unrolled(kernel: Any) -> bool:
    """Whether the steps of a convolution are few enough to be written out, and so need no Loop."""
    return isinstance(kernel.size, int) and kernel.size <= 16


def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    require_option("mode", mode, "full", "valid")
    return convolve(a, as_array(v)[::-1], mode)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    x = as_float(x)
    if ord in (1, 2) and rank(x) != 0 and axis != ():
        op = ops.ReduceL1 if ord == 1 else ops.ReduceL2
        return op(keepdims=bool(keepdims))(x, None if axis is None else as_axes(x, axis))
    if ord == 0:
        return np.sum(x != 0, axis, x.dtype, keepdims=keepdims)
    if abs(ord) == np.inf:
        return _extreme(abs(x), ord, axis, keepdims)
    return np.sum(abs(x) ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))


def _extreme(sizes: Any, ord: Any, axis: Any, keepdims: Any) -> Any:
    """The largest of the sizes for a positive order, and the smallest for a negative one."""
    return (
        np.max(sizes, axis, keepdims=keepdims, initial=0)
        if ord > 0
        else np.min(sizes, axis, keepdims=keepdims)
    )


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = as_float(x)
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    require(len(axes := as_axes(x, axis)) in (1, 2), "`ord` needs one axis or two")
    if len(axes) == 1:
        require(not isinstance(ord, str), f"a vector has no norm {ord!r}")
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    require_option("ord", ord, "fro", 1, -1, np.inf, -np.inf)
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    return _extreme(np.sum(abs(x), axes[abs(ord) != 1], keepdims=True), ord, axes, keepdims)


def cov(m: Any, *, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    require(m.ndim in (1, 2), "it takes a vector or a matrix")
    x = cast(m if rowvar else m.T, np.float64)
    x = x - np.mean(x, -1, keepdims=True)
    result = x @ x.T / np.maximum(length(x, -1) - (int(not bias) if ddof is None else ddof), 0)
    return shapes.squeeze(result)  # as NumPy does, so the number of variables must be static


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    parts = [part if rowvar else part.T for part in (as_array(one) for one in (x, y) if one is not None)]
    rows = cast(np.vstack(parts), np.float64)
    rows = rows - np.mean(rows, -1, keepdims=True)
    sizes = vector_norm(rows, axis=-1)
    return shapes.squeeze(np.clip(rows @ rows.T / sizes[:, None] / sizes, -1, 1))


def det(a: Any) -> Any:
    require(a.dtype == np.float32, "onnxruntime has Det only for float32")
    return ops.Det()(a)


UFUNCS: dict[np.ufunc, Callable[..., Any]] = {np.matmul: matmul}

FUNCTIONS: Functions = {
    "dot": dot,
    "vdot": lambda a, b, /: dot(as_array(a).ravel(), as_array(b).ravel()),
    "inner": inner,
    "kron": kron,
    **dict.fromkeys(("outer", "linalg.outer"), outer),
    **dict.fromkeys(("tensordot", "linalg.tensordot"), tensordot),
    **dict.fromkeys(("vecdot", "linalg.vecdot"), vecdot),
    **dict.fromkeys(("cross", "linalg.cross"), cross),
    "linalg.matmul": lambda x1, x2, /: np.matmul(x1, x2),
    "trace": trace,
    "linalg.trace": lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype),
    "convolve": convolve,
    "correlate": correlate,
    "cov": cov,
    "corrcoef": corrcoef,
    "linalg.norm": norm,
    "linalg.vector_norm": vector_norm,
    "linalg.matrix_norm": lambda x, /, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims),
    "linalg.det": det,
}

VIEWS: Functions = {"einsum": einsum}
