"""Matrix products, normalisations and attention."""

import math
from typing import Any

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, per_channel, widened


def matmul(a: Array, b: Array) -> Array:
    if a.dtype == np.float16:
        return matmul(widened(a), widened(b)).astype(np.float16)
    if a.ndim > 2 and b.ndim == 2:  # one large product is faster than one for each matrix of `a`
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


def linear(x: Array, weight: Array, bias: Array = None, layout: str = "in_out") -> Array:
    y = matmul(widened(x), widened(weight if layout == "in_out" else weight.T))
    if bias is not None:
        y += bias
    return y.astype(x.dtype, copy=False)


def matmul_integer(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    """With BLAS, and still exact: a sum of 256 products of bytes fits the 24 bits of a float32."""
    a, b = a.astype(np.float32), b.astype(np.float32)
    if a_zero is not None:
        a -= a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero
    if b_zero is not None:
        b -= b_zero
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"MatMulInteger cannot multiply the shapes {a.shape} and {b.shape}")
    parts = (slice(start, start + 256) for start in range(0, max(a.shape[-1], 1), 256))
    return sum(matmul(a[..., p], b[p] if b.ndim == 1 else b[..., p, :]).astype(np.int32) for p in parts)


def softmax(x: Array, axis: int = -1) -> Array:
    y = widened(x) - x.max(axis, keepdims=True, initial=-np.inf)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y.astype(x.dtype, copy=False)


def log_softmax(x: Array, axis: int = -1) -> Array:
    """The largest power, which is 1, stays out of the sum, where it would round the small ones away."""
    y = widened(x) - x.max(axis, keepdims=True, initial=-np.inf)
    is_top = y == 0
    rest = np.where(is_top, 0, np.exp(y)).sum(axis, keepdims=True)
    y -= np.log1p(rest + (is_top.sum(axis, y.dtype, keepdims=True) - 1))
    return y.astype(x.dtype, copy=False)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *,
    scale: float,
    softmax_precision: Any = None,
    zeroes_nan: bool = False,
) -> Array:
    """The axes are batch, heads unless the rank is 3, positions and features."""
    scores = by_shared_heads(widened(q) * scale, widened(k).mT)
    if mask is not None:
        mask = mask[:, 0] if mask.ndim > scores.ndim else mask
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    weights = softmax(scores.astype(softmax_precision or scores.dtype, copy=False))
    if zeroes_nan:
        weights[np.isnan(weights)] = 0
    return by_shared_heads(weights.astype(scores.dtype, copy=False), widened(v)).astype(v.dtype, copy=False)


def by_shared_heads(a: Array, b: Array) -> Array:
    """`a @ b`, where each head of `b` may serve several of `a` in a row."""
    if a.ndim != 4 or b.ndim != 4 or not 0 < b.shape[1] < a.shape[1]:
        return a @ b
    batch, heads, rows, columns = a.shape
    y = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, columns) @ b
    return y.reshape(len(y), heads, rows, b.shape[3])


def layer_norm(
    x: Array,
    scale: Array,
    bias: Array = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Any = np.float32,
    outputs: int = 1,
) -> Any:
    axes, wide = tuple(range(axis % x.ndim, x.ndim)), x.astype(np.result_type(x, stash_type, np.float32))
    count = math.prod(x.shape[axis:])
    mean = wide.sum(axes, keepdims=True) / count
    wide -= mean
    inverse = 1 / np.sqrt((wide * wide).sum(axes, keepdims=True) / count + epsilon)
    wide *= inverse
    wide *= scale
    if bias is not None:
        wide += bias
    y = wide.astype(x.dtype, copy=False)
    return y if outputs == 1 else (y, mean.astype(stash_type), inverse.astype(stash_type))[:outputs]


def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    outputs: int = 1,
) -> Any:
    wide = widened(x if x.ndim > 1 else x[:, None])
    others = (0, *range(2, x.ndim))
    centre, spread = (wide.mean(others), wide.var(others)) if training_mode else (mean, widened(variance))
    y = (wide - per_channel(centre, x.ndim)) * per_channel(scale / np.sqrt(spread + epsilon), x.ndim)
    y += per_channel(bias, x.ndim)
    y = y.astype(x.dtype, copy=False).reshape(x.shape)
    pairs = (mean, centre), (variance, spread)
    running = ((old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs)
    return y if outputs == 1 else (y, *running)[:outputs]
