"""What the kernels share."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
Ints: TypeAlias = Sequence[int]


def ints(given: Array | Ints | None) -> list[int]:
    """A parameter as a list, whether it is a literal or was computed."""
    return [] if given is None else np.asarray(given).ravel().tolist()


def widened(x: Array) -> Array:
    """float16 as float32, in which sums keep their precision and products have BLAS."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key) if axis >= 0 else (..., key, *[slice(None)] * (-1 - axis))


def per_channel(vector: Array, rank: int) -> Array:
    return vector.reshape(len(vector), *[1] * (rank - 2))


def lowest(dtype: Any) -> Any:
    return False if dtype.kind == "b" else -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
