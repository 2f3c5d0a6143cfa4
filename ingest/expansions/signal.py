"""Expansions of the Fourier transforms and their windows.

A complex tensor has a last axis of 2. A table is a NumPy array where its sizes are static, and else traced.
"""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import (
    Table,
    around_axis,
    converted,
    entries,
    in_float32,
    known_number,
    padded_axis,
    reshaped,
)
from ingest.ir import DType, Node
from ingest.ops.axes import from_front
from ingest.tracing.symbolic import weakened
from ingest.tracing.traced import Traced

_LONGEST_MATRIX = 1024
"""A longer transform is split into shorter ones, so that its tables do not grow with the square."""
_LONGEST_WINDOW = 1 << 14


def _size(given: Traced) -> Any:
    """A scalar input as an int, or as a traced one."""
    size = known_number(given)
    return weakened(entries(ops.Reshape()(given, [1]))[0]) if size is None else size


def _is_short(*sizes: Any) -> bool:
    return all(isinstance(size, int) and size <= _LONGEST_MATRIX for size in sizes)


def _indices(count: Any, longest: int = _LONGEST_MATRIX) -> Any:
    """0 up to `count`. Above `longest` they are traced, so that no huge table is stored."""
    return np.arange(count) if isinstance(count, int) and count <= longest else ops.Range()(0, count, 1)


def _roots(powers: Any, n: Any, sign: int, x: Traced) -> Any:
    """`exp(sign * 2πi * powers / n)` in the dtype of `x`. Whole turns are taken off exactly, in integers."""
    if isinstance(powers, Traced) or isinstance(n, Traced):
        turns = converted(ops.Mod()(powers, n), x.value.dtype) / n
    else:
        turns = powers % n / n
    angles = turns * (sign * math.tau)
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(x.dtype)


def _times_i(z: Any) -> Any:
    return z[..., ::-1] * np.array([-1, 1], z.dtype)


def _product(a: Traced, b: Any) -> Any:
    return a * b[..., :1] + _times_i(a) * b[..., 1:]


def _fitted(x: Traced, axis: int, size: Any) -> Any:
    """`x` cut, or filled up with zeros, to this size on the axis."""
    own, shape = x.shape[axis], x.value.shape or ()
    if isinstance(own, int) and isinstance(size, int):
        if own >= size:
            return x if own == size else ops.Slice()(x, [0], [size], [axis])
    elif isinstance(size, Traced) and size.value.elements == (shape[axis],):
        return x
    return padded_axis(x, axis, 0, size - own)


def _matrix(x: Traced, rows: Any, columns: Any, n: Any, sign: int) -> Any:
    """The transform as a real table of [rows, the parts of `x`, columns, 2]."""
    roots = _roots(_indices(rows)[:, None] * _indices(columns), n, sign, x)
    return np.stack([roots, _times_i(roots)][: x.shape[-1]], 1)


def _regrouped(x: Traced, rank: int, *sizes: Any) -> Any:
    """`x` with these sizes for its last `rank` axes."""
    if all(isinstance(size, int) for size in sizes):
        return reshaped(x, [*x.shape[:-rank], *sizes])
    # In a target of single dims, onnxruntime makes the computed one a -1, which fails for an empty batch.
    return ops.Reshape(allowzero=True)(x, ops.Concat(axis=0)(ops.Shape(end=-rank)(x), [*sizes]))


def _by_matrix(x: Traced, length: Any, n: Any, count: Any, sign: int) -> Any:
    """The first `count` terms of the transform of size `n`. The last axis before the parts has `length`."""
    depth = length * x.shape[-1]
    matrix = _matrix(x, length, count, n, sign).reshape(depth, count * 2)
    return _regrouped(_regrouped(x, 2, depth) @ matrix, 1, count, 2)


def _by_factors(x: Traced, rows: Any, columns: Any, sign: int) -> Any:
    """One stage of Cooley and Tukey's transform, for a length of `rows * columns`."""
    grid = _regrouped(x, 2, rows, columns, x.shape[-1]).swapaxes(-3, -2)
    twiddles = _roots(_indices(columns)[:, None] * _indices(rows), rows * columns, sign, x)
    grid = _product(_by_matrix(grid, rows, rows, rows, sign), twiddles).swapaxes(-3, -2)
    return _regrouped(
        _by_matrix(grid, columns, columns, columns, sign).swapaxes(-3, -2), 3, rows * columns, 2
    )


def _by_chirp(x: Traced, n: Any, sign: int) -> Any:
    """Bluestein's transform: a convolution with a chirp, whose length is padded to a square."""
    side = math.isqrt(2 * n) + 1 if isinstance(n, int) else math.floor((2 * n) ** 0.5) + 1
    size, places = side * side, ops.Range()(0, side * side, 1)
    distances, period = np.minimum(places, size - places), 2 * n + (n == 0)  # never a modulus of 0
    chirp = _roots(places[:n] * places[:n], period, sign, x)
    kernel = _by_factors(_roots(distances * distances, period, -sign, x) / size, side, side, -1)
    spectrum = _by_factors(_fitted(_product(_fitted(x, -1, 2), chirp), -2, size), side, side, -1)
    return _product(_fitted(_by_factors(_product(spectrum, kernel), side, side, 1), -2, n), chirp)


def _transformed(x: Traced, n: Any, count: Any, sign: int) -> Any:
    """The first `count` terms of the transform of size `n`, in the way that suits that size."""
    x = x if isinstance(x.shape[-1], int) else _fitted(x, -1, 2)
    if _is_short(n):
        length = min(x.shape[-2] or n, n) if isinstance(x.shape[-2], int) else n
        return _by_matrix(_fitted(x, -2, length), length, n, count, sign)
    x = _fitted(x, -2, n)
    if isinstance(n, int):
        rows = max(size for size in range(1, min(math.isqrt(n), _LONGEST_MATRIX) + 1) if n % size == 0)
        if _is_short(n // rows):
            return _fitted(_by_factors(x, rows, n // rows, sign), -2, count)
    return _fitted(_by_chirp(x, n, sign), -2, count)


@in_float32
def dft(node: Node, x: Any, dft_length: Traced | None, axis: Traced | None) -> Any:
    op = cast(ops.DFT, node.op)
    given = -2 if axis is None else known_number(axis)
    if given is None or x.value.rank is None:
        return _on_any_axis(op, x, dft_length, axis if axis is not None else ops.Identity()(-2))
    along, to_real = from_front(given, x.ndim), op.inverse and op.onesided
    x = np.moveaxis(x, along, -2)
    n = _size(dft_length) if dft_length is not None else 2 * (x.shape[-2] - 1) if to_real else x.shape[-2]
    half = n // 2 + 1
    if to_real:  # each bin stands for its mirror image too, except one that is its own
        bins = _indices(half)[:, None]
        x = _fitted(x, -2, half) * (1 + ((bins > 0) & (2 * bins < n)).astype(x.dtype))
    count = half if op.onesided and not to_real else n
    y = _transformed(x / n, n, count, 1) if op.inverse else _transformed(x, n, count, -1)
    return np.moveaxis(y[..., :1] if to_real else y, -2, along)


def _on_any_axis(op: ops.DFT, x: Traced, dft_length: Traced | None, axis: Any) -> Any:
    rows, before, after = around_axis(x, axis)
    others, parts = after[:-1], after[-1:]
    shape = ops.Concat(axis=0)([*rows.shape[:2]], ops.ReduceProd()(others), parts)
    y = op(ops.Reshape(allowzero=True)(rows, ops.Reshape()(shape, [4])).swapaxes(1, 2), dft_length)
    shape = ops.Concat(axis=0)(before, [y.shape[2]], others, [y.shape[3]])
    return ops.Reshape(allowzero=True)(y.swapaxes(1, 2), shape)


def _framing(node: Node, signal: Traced, window: Traced | None, given: Traced | None) -> tuple[Any, Any, Any]:
    """An STFT's signal with an axis for the parts, the length of a frame, and the number of bins."""
    n = _size(given) if given is not None else signal.shape[1] if window is None else window.shape[0]
    bins = n // 2 + 1 if cast(ops.STFT, node.op).onesided else n
    return signal[..., None] if signal.ndim == 2 else signal, n, bins


@in_float32
def stft(node: Node, signal: Traced, step: Traced, window: Traced | None, length: Traced | None) -> Any:
    (x, n, bins), hop = _framing(node, signal, window, length), _size(step)
    starts = ops.Range()(0, x.shape[1] - n + 1, hop)
    frames = ops.Gather(axis=1)(x, starts[:, None] + _indices(n))
    frames = frames if window is None else frames * window[:, None]
    is_real = x.value.shape[2] == 1
    return _fitted(ops.DFT(onesided=is_real and cast(ops.STFT, node.op).onesided)(frames), -2, bins)


@in_float32
def stft_by_conv(
    node: Node, signal: Traced, step: Traced, window: Traced | None, length: Traced | None
) -> Any:
    """With a filter for each part of each bin. It needs no Shape, whatever the signal's length."""
    (x, n, bins), hop = _framing(node, signal, window, length), known_number(step)
    if hop is None or not _is_short(n, x.shape[2]) or x.value.dtype is not DType.FLOAT32:
        return None
    filters = _matrix(x, n, bins, n, -1).transpose(2, 3, 1, 0).reshape(bins * 2, -1, n)
    y = ops.Conv(strides=(hop,))(x.swapaxes(1, 2), filters if window is None else window * filters)
    return reshaped(y.swapaxes(1, 2), [y.shape[0], y.shape[2], bins, 2])


def cosine_window(node: Node, size: Traced) -> Any:
    """A sum of cosines, in float64: ONNX's bodies compute every dtype in float32."""
    op, n = cast(ops.HammingWindow, node.op), _size(size)
    with np.errstate(invalid="ignore"):  # a symmetric window of one element is 0 / 0
        cosine = np.cos(_indices(n, _LONGEST_WINDOW) * math.tau / (n if op.periodic else n - 1))
    if isinstance(node.op, ops.BlackmanWindow):
        y = 0.42 - 0.5 * cosine + 0.08 * (2 * cosine * cosine - 1)
    else:
        y = 0.5 - 0.5 * cosine if isinstance(node.op, ops.HannWindow) else op.alpha - op.beta * cosine
    return y.astype(op.output_datatype.numpy)


def mel_weights(node: Node, bands: Traced, length: Traced, rate: Traced, *edges: Traced) -> Any:
    """Triangles whose corners are evenly spaced in `log(1 + hertz / 700)`, and then rounded down to bins."""
    count, n = _size(bands), _size(length)
    hertz = (x.astype(np.float64) if (known := known_number(x)) is None else known for x in edges)
    low, high = (np.log(1 + edge / 700) for edge in hertz)
    corners = 700 * (np.exp(low + _indices(count + 2) * ((high - low) / (count + 2))) - 1)
    corners = np.floor((n + 1) * corners / _size(rate))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = _indices(n // 2 + 1, _LONGEST_WINDOW)[:, None]
    rising, falling = (
        (bins - left) / np.maximum(centre - left, 1),
        (right - bins) / np.maximum(right - centre, 1),
    )
    weights = np.where(bins == centre, 1, np.maximum(np.minimum(rising, falling), 0))
    return weights.astype(cast(ops.MelWeightMatrix, node.op).output_datatype.numpy)


TABLE: Table = {
    ops.DFT: dft,
    ops.STFT: (stft_by_conv, stft),
    **dict.fromkeys((ops.HannWindow, ops.HammingWindow, ops.BlackmanWindow), cosine_window),
    ops.MelWeightMatrix: mel_weights,
}
