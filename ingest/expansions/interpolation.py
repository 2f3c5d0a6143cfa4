"""Reads images between their pixels, for the operators that resample."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ingest import ops
from ingest.expansions.steps import reshaped
from ingest.expansions.windows import along, padded
from ingest.tracing.traced import Traced

RADIUS = {"linear": 1, "cubic": 2}
"""The distance in pixels at which each filter reaches 0."""


class Taps(NamedTuple):
    """The pixels that coordinates along one axis draw on. A new first axis counts those of each."""

    places: Any
    """Whole numbers in the coordinates' float dtype. They may lie outside the image."""
    weights: Any = None
    """None for one tap that is taken as it is."""


def taps_around(coordinates: Any, mode: str, a: float = -0.75) -> Taps:
    """Those of the linear or the cubic filter."""
    below = np.floor(coordinates)
    offsets = along(np.arange(1 - RADIUS[mode], 1 + RADIUS[mode], dtype=below.dtype), 0, below.ndim + 1)
    distances = abs(coordinates - below - offsets)
    return Taps(below + offsets, filter_weights(distances, mode, a))


def filter_weights(d: Any, mode: str, a: float) -> Any:
    """The weights at distances within the filter's radius. The cubic one is Keys's, with the slope `a`."""
    if mode == "linear":
        return 1 - d
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))


def clamped(places: Any, low: int, high: Any) -> Any:
    """Whole floats as indices from `low` to `high`. NaN gives `low`, so that no Gather fails on it."""
    return np.where(places > low, np.minimum(places, high), low).astype(np.int64)


class Pixels(NamedTuple):
    """A batch of images as a table with a row of channels for each pixel, which one Gather reads."""

    table: Traced
    sizes: Sequence[Any]
    margin: int
    """The width of the frame of zeros around each image. With none, its edge repeats."""

    @classmethod
    def of(cls, x: Traced, zeros_outside: bool = False) -> "Pixels":
        margin, (batch, channels, *sizes) = int(zeros_outside), x.shape
        x = padded(x, [margin] * len(sizes), [margin] * len(sizes))
        return cls(reshaped(np.moveaxis(x, 1, -1), [batch * math.prod(x.shape[2:]), channels]), sizes, margin)

    def interpolated(self, image: Any, axes: Sequence[Taps]) -> Any:
        """The values as [first, channels, *others], for coordinates that are [first, *others]."""
        total = ops.ReduceSum(keepdims=False)(self.terms(image, axes), [*range(len(axes))])
        return np.moveaxis(total, -1, 1)

    def terms(self, image: Any, axes: Sequence[Taps]) -> Any:
        """Each tap times its weight, as [*taps of each axis, *coordinates, channels]."""
        rows, weights = image, []
        for index, (size, taps) in enumerate(zip(self.sizes, axes, strict=True)):
            others = tuple(axis for axis in range(len(axes)) if axis != index)
            places = taps.places + self.margin if self.margin else taps.places
            places = np.expand_dims(clamped(places, 0, size + (2 * self.margin - 1)), others)
            rows = rows * (size + 2 * self.margin) + places
            if taps.weights is not None:
                weights.append(np.expand_dims(taps.weights, (*others, -1)))
        values = ops.Gather()(self.table, rows)
        return values * reduce(operator.mul, weights) if weights else values
