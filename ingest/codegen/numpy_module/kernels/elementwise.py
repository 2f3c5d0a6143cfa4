"""Kernels that compute each element on its own."""

import functools
import math
from typing import Any

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, along, widened


def maximum(*inputs: Array) -> Array:
    return functools.reduce(np.maximum, inputs)


def minimum(*inputs: Array) -> Array:
    return functools.reduce(np.minimum, inputs)


def divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def modulo(a: Array, b: Array, fmod: bool = False) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


def power(a: Array, b: Array) -> Array:
    if b.size == 1 and b.ndim <= a.ndim and b.item() in (2, 3):
        x = widened(a)
        return (x * x if b.item() == 2 else x * x * x).astype(a.dtype, copy=False)
    if a.dtype.kind == "f" or b.dtype.kind == "f":
        return np.power(a, b).astype(a.dtype, copy=False)
    # NumPy refuses a negative exponent for an integer. The result is a fraction, except for 1 and -1.
    whole = np.power(a, np.where(b < 0, b % 2, b), dtype=np.int64, casting="unsafe")
    return np.where((b < 0) & (np.abs(a) != 1), 0, whole).astype(a.dtype)


def clip(x: Array, min: Array = None, max: Array = None) -> Array:
    low, high = (None if one is None else np.asarray(one, x.dtype).reshape(()) for one in (min, max))
    return x if low is None and high is None else x.clip(low, high)


def relu(x: Array) -> Array:
    return np.clip(x, 0, np.inf) if x.dtype.kind == "f" else np.maximum(x, 0)  # `clip` is the faster


def sigmoid(x: Array) -> Array:
    return (1 / (1 + np.exp(-widened(x)))).astype(x.dtype, copy=False)


def erf(x: Array) -> Array:
    is_short = x.dtype in (np.float16, np.float32)
    return (erf_float32(widened(x)) if is_short else erf_float64(x)).astype(x.dtype, copy=False)


def erf_float32(x: Array) -> Array:
    """tanh of an odd polynomial, which is a minimax fit on [0, 4]. It is within 4 units in the last place."""
    x = np.clip(x, -4, 4)
    square = x * x
    y = square * 5.4216267e-09
    for factor in (2.7575537e-08, -4.7946005e-06, 8.459657e-05, -6.148382e-04, -1.9528819e-04, 0.10276987):
        y += factor
        y *= square
    y += 1.1283792
    y *= x
    return np.tanh(y)


def erf_float64(x: Array) -> Array:
    """Taylor's series around the nearest multiple of 1/64. Its terms follow Hermite's recurrence."""
    size = np.minimum(np.abs(x, dtype=np.float64), 6)
    index = np.rint(np.nan_to_num(size) * 64).astype(np.intp)
    centre = index / 64
    step = size - centre
    before, term, total = 0, step, step
    for n in range(1, 8):
        before, term = term, -2 * step / (n + 1) * (centre * term + (n - 1) / n * step * before)
        total = total + term
    table = np.array([math.erf(k / 64) for k in range(6 * 64 + 1)])
    return np.copysign(table[index] + 2 / math.sqrt(math.pi) * np.exp(-centre * centre) * total, x)


def cast(x: Array, to: Any) -> Array:
    if (x.dtype == object) == (to is object):
        return x.astype(to, copy=False)
    items = [as_text(item) if to is object else as_number(item, to) for item in x.flat]
    return np.array(items, to).reshape(x.shape)


def as_text(number: Any) -> str:
    """As onnxruntime writes it."""
    if number.dtype.kind != "f":
        return str(int(number))
    text = f"{float(number):.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def as_number(text: str, to: Any) -> Any:
    is_whole = np.dtype(to).kind in "iu" and text.strip().lstrip("+-").isdigit()
    return np.array(int(text) if is_whole else float(text)).astype(to)


def wrapped(x: Array, bits: int) -> Array:
    """The lowest bits of each byte, as an integer of that width."""
    return (x << (8 - bits)) >> (8 - bits)


def bit_cast(x: Array, to: Any) -> Array:
    return x.view(np.uint8) != 0 if to is np.bool else x.view(to)


def dequantize(
    x: Array, scale: Array, zero: Array = None, axis: int = 1, block_size: int = 0, output_dtype: Any = None
) -> Array:
    axis %= max(x.ndim, 1)
    blocks = x.astype(np.float32)
    if block_size and x.shape[axis] % block_size == 0:  # with an axis for each block, nothing is repeated
        blocks = blocks.reshape(
            *x.shape[:axis], x.shape[axis] // block_size, block_size, *x.shape[axis + 1 :]
        )

    def spread(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(())
        if blocks.ndim > x.ndim:
            return np.expand_dims(parameter, axis + 1)
        if block_size:
            return np.repeat(parameter, block_size, axis)[along(axis, slice(x.shape[axis]))]
        return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis))

    if zero is not None:
        blocks -= spread(zero).astype(np.float32)
    blocks *= spread(scale)
    return blocks.reshape(x.shape).astype(output_dtype or scale.dtype, copy=False)
