"""Convolutions and pools, over any number of spatial axes."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array, Ints, along, lowest, per_channel, widened
from ingest.codegen.numpy_module.kernels.movement import pad

PATCH_ELEMENTS = 1 << 20


class WindowAxis(NamedTuple):
    """How a window slides along one axis, and how far the axis is padded."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    positions: int

    def tap(self, index: int) -> slice:
        """The elements of the padded axis that one element of the kernel meets."""
        return slice(index * self.dilation, index * self.dilation + self.positions * self.stride, self.stride)

    @property
    def reach(self) -> int:
        """The size that all windows together cover."""
        return (self.positions - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def window_axes(
    sizes: Ints,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    may_overhang: bool = False,
) -> list[WindowAxis]:
    axes = []
    for i, (size, kernel) in enumerate(zip(sizes, kernel_shape, strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        before, after = pads[i :: len(sizes)] or (0, 0)
        span = (kernel - 1) * dilation + 1
        slack = size + before + after - span
        if auto_pad.startswith("SAME"):
            positions = -(-size // stride)
            both = max((positions - 1) * stride + span - size, 0)
            before = (both + (auto_pad == "SAME_LOWER")) // 2
            after = both - before
        elif ceil_mode:  # no window starts in the padding at the end
            positions = -(-min(slack + stride, size + before) // stride)
        else:  # onnxruntime's pools round toward zero
            positions = 1 + (-(-slack // stride) if may_overhang and slack < 0 else slack // stride)
        if positions < 0:
            raise ValueError(f"a window of {span} elements does not fit an axis of {size}")
        axes.append(WindowAxis(kernel, stride, dilation, before, after, positions))
    return axes


def padded_for_windows(x: Array, axes: list[WindowAxis], fill: Any) -> Array:
    """`x` with the padding that the windows reach."""
    ends = [max(axis.reach - axis.before - size, 0) for axis, size in zip(axes, x.shape[2:], strict=True)]
    return pad(x, [0, 0, *(axis.before for axis in axes), 0, 0, *ends], fill)


def patches(x: Array, axes: list[WindowAxis], fill: Any) -> Array:
    """A view with the axes batch, channels, the kernel's and the output's."""
    x = padded_for_windows(x, axes, fill)
    shape = (*x.shape[:2], *(axis.kernel for axis in axes), *(axis.positions for axis in axes))
    steps = [(axis.dilation * n, axis.stride * n) for axis, n in zip(axes, x.strides[2:], strict=True)]
    strides = (*x.strides[:2], *(within for within, _ in steps), *(between for _, between in steps))
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def conv(x: Array, w: Array, bias: Array = None, group: int = 1, **window: Any) -> Array:
    """Matrix products with the patches, of which only some rows are copied out at a time."""
    axes = window_axes(x.shape[2:], w.shape[2:], **window)
    view, (rows, *others) = patches(widened(x), axes, 0), [axis.positions for axis in axes]
    depth, row = math.prod(w.shape[1:]), math.prod(others)
    filters = widened(w).reshape(group, len(w) // group, depth)
    y = np.empty((len(x), *filters.shape[:2], rows * row), view.dtype)
    step = max(PATCH_ELEMENTS // max(group * depth * row, 1), 1)
    for sample, result in zip(view, y, strict=True):
        for start in range(0, rows, step):
            out = result[..., start * row : (start + step) * row]
            columns = np.ascontiguousarray(sample[along(x.ndim - 1, slice(start, start + step))])
            np.matmul(filters, columns.reshape(group, depth, out.shape[2]), out=out)
    return with_bias(y.reshape(len(x), len(w), rows, *others), bias, x.dtype)


def with_bias(y: Array, bias: Array, dtype: Any) -> Array:
    if bias is not None:
        y += per_channel(bias, y.ndim)
    return y.astype(dtype, copy=False)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    group: int = 1,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Array:
    """Each element of the kernel adds one matrix product to the output, which the pads then crop."""
    rank, sizes, ones = x.ndim - 2, x.shape[2:], (1,) * (x.ndim - 2)
    steps = zip(w.shape[2:], strides or ones, dilations or ones, sizes, strict=True)
    axes = [WindowAxis(kernel, stride, dilation, 0, 0, size) for kernel, stride, dilation, size in steps]
    channels, depth = group * w.shape[1], len(w) // group
    columns = np.ascontiguousarray(widened(x)).reshape(len(x), group, depth, math.prod(sizes))
    filters = np.moveaxis(widened(w).reshape(group, depth, w.shape[1], math.prod(w.shape[2:])), 3, 0).copy()
    y: Array = np.zeros((len(x), channels, *(max(axis.reach, 0) for axis in axes)), columns.dtype)
    for place, matrices in zip(np.ndindex(w.shape[2:]), filters, strict=True):
        product = matrices.mT * columns if depth == 1 else matrices.mT @ columns
        y[(..., *map(WindowAxis.tap, axes, place))] += product.reshape(len(x), channels, *sizes)
    fronts, backs = [0, 0], [0, 0]
    for i, axis in enumerate(axes):
        before, after = pads[i::rank] or (0, 0)
        full = axis.reach + (output_padding[i] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            both = full - (output_shape[i - rank] if output_shape else min(full, sizes[i] * axis.stride))
            before = (max(both, 0) + (auto_pad != "SAME_UPPER")) // 2
            after = both - before
        fronts.append(-before)
        backs.append(full - y.shape[2 + i] - after)
    return with_bias(pad(y, fronts + backs), bias, x.dtype)


def pooled(combine: Any, x: Array, axes: list[WindowAxis], fill: Any) -> Array:
    """One axis after the other, which takes fewer steps than the window has elements."""
    x = padded_for_windows(x, axes, fill)
    for index, axis in enumerate(axes, 2):
        x = functools.reduce(combine, [x[along(index, axis.tap(i))] for i in range(axis.kernel)])
    return x


def max_pool(x: Array, storage_order: int = 0, outputs: int = 1, **window: Any) -> Any:
    axes = window_axes(x.shape[2:], may_overhang=True, **window)
    y = pooled(np.maximum, x, axes, lowest(x.dtype))
    if outputs == 1:
        return y
    places = np.arange(x.size, dtype=np.int64).reshape(x.shape)
    if storage_order:
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    flat = (*x.shape[:2], math.prod(axis.kernel for axis in axes), *y.shape[2:])
    values, places = patches(x, axes, 0).reshape(flat), patches(places, axes, -1).reshape(flat)
    is_largest = ((values == y[:, :, None]) | (values != values)) & (places >= 0)
    return y, np.take_along_axis(places, is_largest.argmax(2, keepdims=True), 2)[:, :, 0]


def average_pool(x: Array, count_include_pad: bool = False, **window: Any) -> Array:
    axes = window_axes(x.shape[2:], may_overhang=True, **window)
    sums = pooled(np.add, widened(x), axes, 0)
    counted = np.ones((1, 1, *x.shape[2:]), sums.dtype)
    if count_include_pad:  # but not what `ceil_mode` adds, as in onnxruntime and PyTorch
        counted = pad(counted, [0, 0, *(a.before for a in axes), 0, 0, *(a.after for a in axes)], 1)
        axes = [axis._replace(before=0) for axis in axes]
    return (sums / np.maximum(pooled(np.add, counted, axes, 0), 1)).astype(x.dtype, copy=False)
