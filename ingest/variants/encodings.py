"""The forms in which a variant stores a weight, and the arithmetic that turns a weight into them.

A weight is read once from start to end, or for some channels twice, in pieces that threads encode.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from ingest.buffers import WINDOW_BYTES, regrouped
from ingest.check.comparison import finite_peak
from ingest.ir import DType, TensorData
from ingest.ir.dtypes import Array

_PIECE_BYTES = 2 << 20
_TILE_ELEMENTS = 1 << 18  # it stays in the cache. With smaller ones, threads mostly wait for the GIL
_HALF_RANGE = (2.0**-14, 65504.0)  # the normal numbers
_SMALLEST_SCALE = {DType.FLOAT16: 2.0**-24, DType.FLOAT32: 1e-30}
_PEAKS = {DType.FLOAT16: (2.0**-10, 6e4), DType.FLOAT32: (1e-20, 1e37)}
"""By the dtype of the scales, the largest magnitudes of the weights that they can serve."""
_INT4_STEPS = (14.8, 15.6)
"""Into how many steps a block's range may be divided. Past 15, its ends are clipped."""

StaticShape: TypeAlias = tuple[int, ...]


class Encoded(NamedTuple):
    """What one piece of a weight has become."""

    tensors: list[bytes]
    """The next bytes of each of the encoding's tensors."""
    peak: float
    """The piece's largest magnitude, for `holds`."""


Task: TypeAlias = Callable[[], Encoded]


class Half(msgspec.Struct, frozen=True):
    """Each element rounded to float16."""

    def __str__(self) -> str:
        return "float16"

    def tensors(self, shape: StaticShape) -> list[tuple[DType, StaticShape]]:
        return [(DType.FLOAT16, shape)]

    def holds(self, peak: float) -> bool:
        return not peak or _HALF_RANGE[0] <= peak <= _HALF_RANGE[1]

    def tasks(self, data: TensorData) -> Iterator[Task]:
        return (partial(self._encoded, piece) for piece in _pieces(data, 1))

    @np.errstate(over="ignore")
    def _encoded(self, piece: Array) -> Encoded:
        return Encoded([piece.astype(np.float16).tobytes()], finite_peak(piece))


HALF = Half()


class Quantized(msgspec.Struct, frozen=True):
    """Codes, scales and zero points, as DequantizeLinear takes them with this `axis` and `block`."""

    dtype: DType
    axis: int
    block: int
    """0 for a scale for each channel along `axis`."""
    scale_dtype: DType
    for_products: bool = False
    """Whether it is for MatMulInteger: its zero points are 0, and no pair of codes adds up to over 128.

    Without VNNI, x86 adds the products of two neighbouring codes in 16 bits, which would otherwise saturate.
    """

    def __str__(self) -> str:
        return f"int{self.dtype.bits}"

    def tensors(self, shape: StaticShape) -> list[tuple[DType, StaticShape]]:
        before, length, after = shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]
        scales = (*before, math.ceil(length / self.block), *after) if self.block else (length,)
        return [(self.dtype, shape), (self.scale_dtype, scales), (self.dtype, scales)]

    def holds(self, peak: float) -> bool:
        lowest, highest = _PEAKS[self.scale_dtype]
        return not peak or lowest <= peak <= highest

    def tasks(self, data: TensorData) -> Iterator[Task]:
        outer, length = math.prod(data.shape[: self.axis]), data.shape[self.axis]
        inner = math.prod(data.shape[self.axis + 1 :])
        if self.block:
            return self._block_tasks(data, outer, length, inner, self.block)
        if outer == 1:  # each channel is one run of elements, and so a block
            return self._block_tasks(data, length, inner, 1, inner)
        return self._channel_tasks(data, length, inner)

    def _block_tasks(
        self, data: TensorData, outer: int, length: int, inner: int, block: int
    ) -> Iterator[Task]:
        # A piece must not end within a block, or within a byte of 4-bit codes.
        ends_short = outer > 1 and length % block != 0
        unit = (length if ends_short else block) * inner * (1 + inner % 2)
        for piece in _pieces(data, unit):
            shape = (-1, length, inner) if ends_short else (1, -1, inner)
            task = partial(self._encoded_blocks, piece.reshape(shape), block)
            # Pieces of very long rows are encoded one at a time, so that few are in memory.
            yield task if piece.nbytes <= WINDOW_BYTES else partial(Encoded, *task())
            del piece, task

    @np.errstate(all="ignore")  # a weight that is not finite shows in its peak
    def _encoded_blocks(self, piece: Array, block: int) -> Encoded:
        """`piece` has three axes, and blocks along the second."""
        outer, length, inner = piece.shape
        if length % block:
            piece = np.pad(piece, [(0, 0), (0, -length % block), (0, 0)])
        blocks = piece.reshape(-1, block, inner)
        codes = np.empty(blocks.shape, np.uint8)
        scales, zeros = np.empty((2, len(blocks), inner), np.float32)
        columns = max(1, _TILE_ELEMENTS // block)
        rows, peak = max(1, columns // inner), 0.0
        for row in range(0, len(blocks), rows):
            for column in range(0, inner, columns):
                down, across = slice(row, row + rows), slice(column, column + columns)
                # With each block as a column, NumPy's loops run along the long axis.
                turned = blocks[down, :, across].swapaxes(0, 1)
                tile = np.ascontiguousarray(turned, np.float32).reshape(block, -1)
                low, high = self._range(tile)
                scale, zero = self._grid(low, high)
                if self.dtype.bits == 4:
                    scale = self._stored_scale(scale * _best_factor(tile / scale, zero))
                codes[down, :, across] = self._codes(tile, scale, zero).reshape(turned.shape).swapaxes(0, 1)
                scales[down, across] = scale.reshape(turned.shape[1:])
                zeros[down, across] = zero.reshape(turned.shape[1:])
                peak = max(peak, _peak(low, high))
        codes = codes.reshape(outer, -1, inner)[:, :length]
        return Encoded([self._packed(codes), *self._grid_bytes(scales, zeros)], peak)

    def _channel_tasks(self, data: TensorData, channels: int, inner: int) -> Iterator[Task]:
        """For channels that run through the whole weight, whose ranges take a read of their own."""
        low, high = np.zeros((2, channels, 1), np.float32)
        with np.errstate(all="ignore"):
            for piece in _pieces(data, 2 * channels * inner):
                least, most = self._range(piece.reshape(-1, channels, inner).astype(np.float32, copy=False))
                low = np.minimum(low, least.min(1, keepdims=True))
                high = np.maximum(high, most.max(1, keepdims=True))
            scale, zero = self._grid(low, high)
            grid = Encoded([b"", *self._grid_bytes(scale, zero)], _peak(low, high))
        yield lambda: grid

        @np.errstate(all="ignore")
        def encoded(piece: Array) -> Encoded:
            codes = self._codes(
                piece.reshape(-1, channels, inner).astype(np.float32, copy=False), scale, zero
            )
            return Encoded([self._packed(codes), b"", b""], 0)

        yield from (partial(encoded, piece) for piece in _pieces(data, channels * inner))

    @property
    def _top(self) -> int:
        return (1 << self.dtype.bits) - 1

    def _range(self, rows: Array) -> tuple[Array, Array]:
        """What the codes of each column must span."""
        low, high = rows.min(0, initial=0), rows.max(0, initial=0)
        if not self.for_products:
            return low, high
        pairs = rows[:-1:2] + rows[1::2]
        return np.minimum(low, pairs.min(0, initial=0)), np.maximum(high, pairs.max(0, initial=0))

    def _grid(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The scales and the unsigned zero points with which the codes span these ranges around 0."""
        if self.for_products:
            return self._stored_scale(np.maximum(high, -low) / (self._top // 2)), np.full_like(
                low, self._top // 2 + 1
            )
        scale = self._stored_scale((high - low) / self._top)
        return scale, np.minimum(np.rint(-low / scale), self._top)

    def _stored_scale(self, scale: Array) -> Array:
        """Codes are rounded against the scale as a runtime will have it."""
        positive = np.maximum(scale, _SMALLEST_SCALE[self.scale_dtype])
        return positive.astype(self.scale_dtype.numpy, copy=False).astype(np.float32, copy=False)

    def _codes(self, weights: Array, scale: Array, zero: Array) -> Array:
        steps = weights / scale
        steps += zero
        codes: Array = np.rint(steps, out=steps).clip(0, self._top, out=steps).astype(np.uint8)
        return codes

    def _grid_bytes(self, scale: Array, zero: Array) -> list[bytes]:
        return [scale.astype(self.scale_dtype.numpy).tobytes(), self._packed(zero.astype(np.uint8))]

    def _packed(self, codes: Array) -> bytes:
        """Unsigned codes as the bytes of `dtype`. Flipping the top bit moves them into the signed range."""
        flat = codes.ravel() ^ (1 << (self.dtype.bits - 1))
        if self.dtype.bits == 8:
            return flat.tobytes()
        pairs: Array = (np.append(flat, np.uint8(0)) if len(flat) % 2 else flat).view("<u2")
        return bytes((pairs | pairs >> 4).astype(np.uint8))


Encoding: TypeAlias = Half | Quantized


def _pieces(data: TensorData, unit: int) -> Iterator[Array]:
    """The elements in order, in whole multiples of `unit` but for the last piece."""
    unit_bytes = unit * data.dtype.bits // 8
    pieces = regrouped(data.chunks(), unit_bytes * max(1, _PIECE_BYTES // unit_bytes))
    return map(partial(np.frombuffer, dtype=data.dtype.numpy), pieces)


def _peak(low: Array, high: Array) -> float:
    """The largest magnitude, which is infinite if an element is not finite: no code stands for that."""
    peak = float(np.maximum(high.max(), -low.min()))
    return math.inf if math.isnan(peak) else peak


def _best_factor(steps: Array, zero: Array) -> Array:
    """For each column of 4-bit `steps`, the factor on its scale that gives the least squared error.

    Each candidate is rounded, and then fitted to its codes. Large weights count for more, as they do in a
    model's outputs.
    """
    importance = steps * steps
    importance += importance.mean(0)
    lowest, highest = -zero, 15 - zero
    best, best_gain = np.ones_like(zero), np.zeros_like(zero)
    codes, weighted = np.empty((2, *steps.shape), np.float32)
    for count in _INT4_STEPS:
        np.rint(np.multiply(steps, count / 15, out=codes), out=codes)
        np.minimum(np.maximum(codes, lowest, out=codes), highest, out=codes)
        np.multiply(codes, importance, out=weighted)
        overlap, norm = np.einsum("ij,ij->j", weighted, steps), np.einsum("ij,ij->j", weighted, codes)
        factor = overlap / norm
        is_better = (gain := factor * overlap) > best_gain  # false for a block of zeros
        best, best_gain = np.where(is_better, factor, best), np.where(is_better, gain, best_gain)
    return best
