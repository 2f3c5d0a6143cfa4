"""Kernels that draw random numbers, each from its node's generator."""

from typing import Any

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, Ints


def random_normal(
    x: Array = None, *, rng: Any, shape: Ints = (), dtype: Any = None, mean: float = 0, scale: float = 1
) -> Array:
    like = np.broadcast_to(np.float32(0), shape) if x is None else x
    return (rng.standard_normal(like.shape) * scale + mean).astype(dtype or like.dtype)


def random_uniform(
    x: Array = None, *, rng: Any, shape: Ints = (), dtype: Any = None, low: float = 0, high: float = 1
) -> Array:
    like = np.broadcast_to(np.float32(0), shape) if x is None else x
    y = (rng.random(like.shape) * (high - low) + low).astype(dtype or like.dtype)
    return np.where(y == high, y.dtype.type(low), y)  # rounding may reach the end that is left out


def bernoulli(x: Array, *, rng: Any, dtype: Any = None) -> Array:
    """1 with the probability `x`, as the specification says. ONNX's function body gives the opposite."""
    return (rng.random(x.shape) < x).astype(dtype or x.dtype)


def multinomial(x: Array, *, rng: Any, dtype: Any = np.int32, sample_size: int = 1) -> Array:
    """Each row of `x` has the logarithms of its classes' weights."""
    sums = np.exp(x.astype(np.float64) - x.max(1, keepdims=True)).cumsum(1)
    drawn = [np.searchsorted(row, rng.random(sample_size) * row[-1], "right") for row in sums]
    return np.array(drawn, dtype).reshape(len(x), sample_size)


def dropout(x: Array, *, rng: Any, ratio: Array = 0.5, training_mode: Array = False, outputs: int = 1) -> Any:
    y, kept = x, np.broadcast_to(True, x.shape)
    if training_mode:
        share = np.asarray(ratio).item()
        kept = rng.random(x.shape) >= share
        y = x * kept / (1 - share)
    return y if outputs == 1 else (y, kept)
