"""Expansions of GridSample and AffineGrid. A grid names its axes from the last to the first."""

from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.interpolation import RADIUS, Pixels, Taps, taps_around
from ingest.expansions.steps import Table, converted, widened, with_rank, with_same_rank
from ingest.expansions.windows import along, at_least, sizes_in
from ingest.ir import Node
from ingest.ops.base import Inexpressible
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.traced import Traced


def grid_sample(node: Node, x: Traced, grid: Traced) -> Any:
    """Each tap is padded on its own, after the interpolation has chosen it."""
    op = cast(ops.GridSample, node.op)
    x, grid = with_same_rank(x, grid)
    wide = x if op.mode == "nearest" else widened(x)
    if op.mode != "nearest" and not x.value.dtype.is_float:
        raise Inexpressible("ONNX does not say how to round interpolated integers")
    grid = widened(grid) if op.mode == "nearest" else converted(grid, wide.value.dtype)
    axes = [
        _taps(op, ops.Gather(axis=-1)(grid, x.ndim - 1 - axis), x.shape[axis]) for axis in range(2, x.ndim)
    ]
    pixels = Pixels.of(wide, zeros_outside=op.padding_mode == "zeros")
    return converted(pixels.interpolated(along(positions(x.shape[0]), 0, x.ndim - 1), axes), x.value.dtype)


def _taps(op: ops.GridSample, normalised: Traced, size: Any) -> Taps:
    coordinates = (normalised + 1) / 2 * (size - 1) if op.align_corners else ((normalised + 1) * size - 1) / 2
    if op.mode == "nearest":
        taps = Taps(np.rint(coordinates)[None])
    else:
        if op.padding_mode != "reflection":  # nothing changes further out, but infinity has no weights
            coordinates = np.clip(coordinates, -1 - RADIUS[op.mode], size + RADIUS[op.mode])
        taps = taps_around(coordinates, op.mode)
    if op.padding_mode != "reflection":
        return taps
    period = at_least(2 * size - 2 * op.align_corners, 1)
    phase = taps.places - np.floor(taps.places / period) * period
    return taps._replace(places=np.minimum(phase, period - (not op.align_corners) - phase))


def affine_grid(node: Node, theta: Traced, size: Traced) -> Any:
    """The translation plus each axis's coordinates times its column. ONNX's body fails for a batch of 1."""
    op = cast(ops.AffineGrid, node.op)
    theta, size = with_rank(theta, 3), with_rank(size, 1)
    count = len(size) - 2 if isinstance(size.shape[0], int) else len(theta[0])
    columns: Any = np.expand_dims(widened(theta), tuple(range(1, count + 1)))
    grid = columns[..., count]
    for axis, length in enumerate(sizes_in(size, count + 2)[2:], 1):
        index = positions(length).astype(grid.dtype)
        if op.align_corners:  # as in onnxruntime, a lone pixel is at 1
            coordinates = 1 - 2 * (length - 1 - index) / at_least(length - 1, 1)
        else:
            coordinates = (2 * index + 1) / length - 1
        grid = grid + columns[..., count - axis] * along(coordinates, axis, grid.ndim)
    return converted(grid, theta.value.dtype)


TABLE: Table = {ops.GridSample: grid_sample, ops.AffineGrid: affine_grid}
