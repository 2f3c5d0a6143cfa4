"""The functions that generated modules call. Their keywords are ONNX's attributes and lifted parameters."""

import itertools
import math

import numpy as np
from numpy import inf, nan  # noqa: F401  (generated literals use both)


def trips(most, shape):
    return (np.full(shape, trip) for trip in (itertools.count() if most is None else range(most.item())))


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def power(a, b):
    return np.power(a, b).astype(a.dtype)


def total(*terms):
    return sum(terms[1:], terms[0])


def erf(x):
    return np.vectorize(math.erf, [x.dtype])(x)


def clip(x, min=None, max=None):
    x = x if min is None else np.maximum(x, np.asarray(min, x.dtype))
    return x if max is None else np.minimum(x, np.asarray(max, x.dtype))


def cast(x, to, **only_for_float8):
    return x.astype(to)


def linear(x, weight, bias=None, *, layout):
    y = x @ (weight if layout == "in_out" else weight.T)
    return y if bias is None else y + bias


def gemm(a, b, c=None, alpha=1, beta=1, transA=False, transB=False):
    y = alpha * ((a.mT if transA else a) @ (b.mT if transB else b))
    return (y if c is None else y + beta * c).astype(a.dtype)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-inf))
    return powers / powers.sum(axis, keepdims=True)


def attention(q, k, v, mask=None, *, scale, softmax_precision=None, zeroes_nan=False, **for_export):
    scores = q @ k.mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -inf) if mask.dtype == bool else scores + mask
    with np.errstate(invalid="ignore"):
        weights = softmax(scores.astype(softmax_precision or v.dtype)).astype(v.dtype)
    return (np.nan_to_num(weights) if zeroes_nan else weights) @ v


def layer_norm(x, scale, bias=0, axis=-1, epsilon=1e-5, stash_type=np.float32, outputs=1):
    axes, wide = tuple(range(axis % x.ndim, x.ndim)), x.astype(np.promote_types(x.dtype, stash_type))
    mean, inverse = wide.mean(axes, keepdims=True), (wide.var(axes, keepdims=True) + epsilon) ** -0.5
    y = ((wide - mean) * inverse).astype(x.dtype) * scale + bias
    return (y, mean.astype(stash_type), inverse.astype(stash_type))[:outputs] if outputs > 1 else y


def batch_norm(x, scale, bias, mean, var, epsilon=1e-5, momentum=0.9, training_mode=False, outputs=1):
    others = (0, *range(2, x.ndim))
    center, spread = (x.mean(others), x.var(others)) if training_mode else (mean, var)
    y = np.moveaxis((np.moveaxis(x, 1, -1) - center) * (scale / np.sqrt(spread + epsilon)) + bias, -1, 1)
    running = (old * momentum + new * (1 - momentum) for old, new in ((mean, center), (var, spread)))
    return (y.astype(x.dtype), *running)[:outputs] if outputs > 1 else y.astype(x.dtype)


def windows(x, fill, kernel_shape, strides=1, dilations=1, pads=0, auto_pad="", ceil_mode=False):
    """A view with the dims batch, channels, positions and kernel."""
    rank, sizes = len(kernel_shape), np.array(x.shape[2:])
    strides, dilations = np.broadcast_to(strides, rank), np.broadcast_to(dilations, rank)
    spans, pads = (np.array(kernel_shape) - 1) * dilations + 1, np.broadcast_to(pads, 2 * rank).reshape(2, -1)
    if auto_pad.startswith("SAME"):
        both = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
        before = (both + (auto_pad == "SAME_LOWER")) // 2
        pads = np.array([before, both - before])
    x = np.pad(x, [(0, 0), (0, 0), *pads.T], constant_values=fill)
    if ceil_mode:
        last = np.minimum(-((spans - x.shape[2:]) // strides), (sizes + pads[0] - 1) // strides)
        extra = [(0, 0), (0, 0), *((0, max(n, 0)) for n in last * strides + spans - x.shape[2:])]
        x = np.pad(x, extra, constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    return view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def conv(x, w, bias=0, group=1, kernel_shape=None, **window):
    patches = np.split(windows(x, 0, w.shape[2:], **window), group, 1)
    axes = [1, *range(x.ndim, patches[0].ndim)], range(1, w.ndim)
    parts = [
        np.tensordot(part, filters, axes) for part, filters in zip(patches, np.split(w, group), strict=True)
    ]
    return np.moveaxis(np.concatenate(parts, -1) + bias, -1, 1)


def max_pool(x, storage_order=0, outputs=1, **window):
    view = windows(x, -inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, **window)
    if outputs == 1:
        return view.max(tuple(range(x.ndim, view.ndim)))
    places = np.arange(x.size).reshape(-1, math.prod(x.shape[2:]))
    places = np.stack([row.reshape(x.shape[2:], order="CF"[storage_order]) for row in places])
    flat = (*view.shape[: x.ndim], -1)
    view, places = view.reshape(flat), windows(places.reshape(x.shape), -1, **window).reshape(flat)
    return view.max(-1), np.take_along_axis(places, view.argmax(-1)[..., None], -1)[..., 0]


def average_pool(x, count_include_pad=False, **window):
    view = windows(x, 0, **window)
    # What ceil_mode adds counts as padding, as in ONNX's node cases. onnxruntime leaves it out.
    counts = windows(np.ones_like(x[:1, :1]), count_include_pad, **window)
    axes = tuple(range(x.ndim, view.ndim))
    return view.sum(axes) / counts.sum(axes)


def global_average_pool(x):
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


def reduce_sum(x, axes=(), keepdims=True, noop_with_empty_axes=False):
    axes = tuple(np.ravel(axes)) or (() if noop_with_empty_axes else None)
    return x.sum(axes, x.dtype, keepdims=keepdims)


def reduce_mean(x, **settings):
    sums = reduce_sum(x if x.dtype != np.float16 else x.astype(np.float32), **settings)
    return (sums / (x.size // max(sums.size, 1))).astype(x.dtype)


def shape_of(x, start=0, end=None):
    return np.array(x.shape[start:end], np.int64)


def reshape(x, shape, allowzero=False):
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def flatten(x, axis=1):
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x, axes=()):
    return x.squeeze(tuple(np.ravel(axes)) or None)


def unsqueeze(x, axes):
    return np.expand_dims(x, tuple(np.ravel(axes)))


def transpose(x, perm=None):
    return x.transpose(perm)


def expand(x, shape):
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def concat(*parts, axis):
    return np.concatenate(parts, axis)


def gather(x, indices, axis=0):
    return np.take(x, indices, axis)


def sliced(x, starts, ends, axes=None, steps=None):
    key = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(starts[index], -x.shape[axis])
        key[axis] = slice(start, ends[index], None if steps is None else steps[index])
    return x[tuple(key)]
