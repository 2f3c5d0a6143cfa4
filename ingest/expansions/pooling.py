"""Expansions of the pools. A window is a box, so it is reduced along one axis at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, computed_as, converted, like, reshaped, widened, with_rank
from ingest.expansions.windows import (
    Slide,
    along,
    at_least,
    convolved,
    is_static,
    padded,
    padded_for,
    sizes_in,
    sliced,
    slides_of,
    truncated,
)
from ingest.ir import DType, Node
from ingest.ops.windows import Pool
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.traced import Traced

_LARGEST_WEIGHT = 1 << 16
"""The most elements in the weight of a Conv that stands for a pool."""
_LARGEST_IMAGE = 1 << 12
_MOST_SLICES = 8
_MOST_OVERLAP = 32
"""A Gather copies an element for each window that holds it, so it takes this many times the memory."""

_Reduction: TypeAlias = type[ops.ReduceMax | ops.ReduceSum]
_Method: TypeAlias = Callable[[Traced, Sequence[Slide], _Reduction], Any]
"""Gives the maximum or the sum of each window, or None where it does not apply."""


def _slides(op: Any, x: Traced) -> tuple[list[Slide], list[Slide]]:
    """The paths with the pool's own pads, and with enough at the end for a last window that overhangs."""
    own = slides_of(op, x, op.kernel_shape)
    return own, own if op.pads_to_same else [slide._replace(after=_overhang(op, slide)) for slide in own]


def _overhang(op: Pool, slide: Slide) -> Any:
    """The pad at the end under which rounding down gives as many windows as the operator has."""
    if op.ceil_mode:  # no window starts in the padding at the end
        slide = slide._replace(after=min(slide.after + slide.stride - 1, slide.span - 1))
        return slide.after - slide.slack % slide.stride if is_static(slide.size) else slide.after
    if slide.stride == 1 or slide._replace(size=1).slack >= 0:
        return slide.after
    return slide.after + at_least(truncated(slide.slack, slide.stride) * slide.stride - slide.slack, 0)


def _padded(x: Traced, slides: Sequence[Slide], reduction: _Reduction) -> Any:
    lowest = -math.inf if x.value.dtype.is_float else np.iinfo(x.dtype).min
    return padded_for(x, slides, lowest if reduction is ops.ReduceMax else 0)


def _by_slices(x: Traced, slides: Sequence[Slide], reduction: _Reduction) -> Any:
    x = _padded(x, slides, reduction)
    for axis, slide in enumerate(slides, 2):
        x = _combined(x, axis, slide, ops.Max() if reduction is ops.ReduceMax else ops.Add())
    return x


def _combined(x: Traced, axis: int, slide: Slide, combine: ops.Op) -> Any:
    """The taps of each window. A long one is halved by combining neighbours, so that it takes few nodes."""
    kernel, gap = slide.kernel, slide.dilation
    if kernel <= _MOST_SLICES:
        return reduce(combine, slide.slices(x, axis))
    front = sliced(x, axis, 0, gap)
    if kernel % 2:
        last_tap = sliced(x, axis, slide.span - 1, 0, slide.stride)
        return combine(_combined(front, axis, slide._replace(kernel=kernel - 1), combine), last_tap)
    pairs = combine(front, sliced(x, axis, gap, 0))
    return _combined(pairs, axis, slide._replace(kernel=kernel // 2, dilation=2 * gap), combine)


def _by_reduction(x: Traced, slides: Sequence[Slide], reduction: _Reduction) -> Any:
    """The taps get an axis of their own: from a Reshape if the windows tile the input, else from a Gather."""
    x = _padded(x, slides, reduction)
    for axis, slide in enumerate(slides, 2):
        is_solid = is_static(slide.size) and slide.span == slide.kernel
        if slide.kernel == 1:
            (x,) = slide.slices(x, axis)
        elif is_solid and slide.slack == 0:
            x = reduction()(x, [axis])
        elif is_solid and slide.stride == slide.kernel and slide.slack % slide.stride == 0:
            tiles = reshaped(x, [*x.shape[:axis], slide.windows, slide.kernel, *x.shape[axis + 1 :]])
            x = reduction(keepdims=False)(tiles, [axis + 1])
        elif slide.kernel > _MOST_OVERLAP * slide.stride:
            return None
        else:
            x = reduction(keepdims=False)(slide.gathered(x, axis), [axis])
    return x


def _by_conv(x: Traced, slides: Sequence[Slide], _: _Reduction, weight: float = 1) -> Any:
    """The sums as a depthwise Conv, unless its weight would be large, or as large as an image."""
    shape = (channels := x.shape[1], 1, *(slide.kernel for slide in slides))
    if not is_static(channels) or not 0 < math.prod(shape) <= _LARGEST_WEIGHT:
        return None
    if x.value.dtype is DType.FLOAT64 or all(is_static(slide.size) and not slide.slack for slide in slides):
        return None
    spares = [*map(_spare_windows, slides)]
    longer = [s._replace(after=s.after + spare * s.stride) for s, spare in zip(slides, spares, strict=True)]
    sums = convolved(x, np.full(shape, weight, x.dtype), longer, channels)
    return padded(sums, [0] * len(slides), [-spare for spare in spares])


def _spare_windows(slide: Slide) -> int:
    """How many more it takes for one to fit at any size. A pool may have no window, and a Conv may not."""
    room = slide.size if is_static(slide.size) else 1
    room += sum(pad for pad in (slide.before, slide.after) if is_static(pad))
    return max(math.ceil((slide.span - room) / slide.stride), 0)


def max_pool(method: _Method, node: Node, x: Traced) -> Any:
    op = cast(ops.MaxPool, node.op)
    if _gives_indices(node):
        return None
    x = with_rank(x, len(op.kernel_shape) + 2)
    return method(x, _slides(op, x)[1], ops.ReduceMax)


def _gives_indices(node: Node) -> bool:
    return any(value.is_used for value in node.outputs[1:])


def max_pool_of_bytes(node: Node, x: Traced) -> Any:
    takes_bytes = x.value.dtype in (DType.INT8, DType.UINT8) and len(node.outputs) == 1
    return computed_as(DType.FLOAT32, node.op, x) if takes_bytes else None


def max_pool_with_indices(node: Node, x: Traced) -> Any:
    """The last axis goes first, so that of equal elements the first in row-major order wins."""
    op = cast(ops.MaxPool, node.op)
    if not _gives_indices(node):
        return None
    x = with_rank(x, len(op.kernel_shape) + 2)
    (batch, channels, *sizes), indices = x.shape, None
    for axis, slide in reversed([*enumerate(_slides(op, x)[1], 2)]):
        # A tap in the padding repeats the nearest one of its window that is not.
        taps, last = slide.taps() - slide.before, slide.size - 1
        taps = np.minimum(np.maximum(taps, taps % slide.dilation), last - (last - taps) % slide.dilation)
        taps = np.maximum(taps, 0)
        best = ops.ArgMax(axis=axis, keepdims=False)(ops.Gather(axis=axis)(x, taps))
        places = ops.Gather()(
            taps.T.ravel(), best + along(positions(slide.windows) * slide.kernel, axis, x.ndim)
        )
        pick = ops.GatherElements(axis=axis)
        offsets = places * math.prod(sizes[: axis - 2] if op.storage_order else sizes[axis - 1 :])
        x, indices = pick(x, places), offsets if indices is None else offsets + pick(indices, places)
    planes = positions(batch)[:, None] * channels + positions(channels)
    return x, indices + along(planes * math.prod(sizes), 1, x.ndim)


def average_pool(method: _Method, node: Node, x: Traced) -> Any:
    op = cast(ops.AveragePool, node.op)
    wide = widened(with_rank(x, len(op.kernel_shape) + 2))
    own, slides = _slides(op, wide)
    counts = [_counts(*pair, op.count_include_pad) for pair in zip(own, slides, strict=True)]
    share = 1 / math.prod(count for count in counts if isinstance(count, int))
    if method is _by_conv:
        method, share = partial(_by_conv, weight=share), 1
    if (mean := method(wide, slides, ops.ReduceSum)) is None:
        return None
    mean = mean if share == 1 else mean * share
    for axis, count in enumerate(counts, 2):
        if not isinstance(count, int):
            divisor = along(np.maximum(count.astype(mean.dtype), 1), axis, mean.ndim)
            # A short list may lack Div, but onnxruntime can break a product with a computed 1 / n.
            mean = mean * (1 / divisor) if is_static(divisor) else mean / divisor
    return converted(mean, x.value.dtype)


def _counts(own: Slide, slide: Slide, includes_pads: bool) -> Any:
    """How many taps of each window an average divides by. It is an int if all count."""
    start, after = (0, own.after) if includes_pads else (own.before, 0)
    if is_static(start, slide.after) and start <= 0 and slide.after <= after:
        return slide.kernel
    starts = positions(slide.windows) * slide.stride

    def taps_before(place: Any) -> Any:
        distances = np.clip(place - starts, 0, slide.span)
        return distances if slide.dilation == 1 else (distances + (slide.dilation - 1)) // slide.dilation

    return taps_before(own.before + own.size + after) - taps_before(start)


def lp_pool(method: _Method, node: Node, x: Traced) -> Any:
    op = cast(ops.LpPool, node.op)
    x = with_rank(x, len(op.kernel_shape) + 2)
    return _norm(x, op.p, lambda powers: method(powers, _slides(op, x)[1], ops.ReduceSum))


def _norm(x: Traced, p: int, total: Callable[[Traced], Any]) -> Any:
    wide = widened(x)
    if (sums := total(wide * wide if p == 2 else abs(wide) if p == 1 else abs(wide) ** p)) is None:
        return None
    return converted(sums if p == 1 else sums ** (1 / p), x.value.dtype)


def _over_all_space(reduction: Callable[..., ops.Op], x: Traced) -> Any:
    axes = ops.Range()(2, ops.Size()(ops.Shape()(x)), 1) if x.value.rank is None else [*range(2, x.ndim)]
    return x if x.value.rank == 2 else reduction()(x, axes)


def global_average_pool(node: Node, x: Traced) -> Any:
    return _over_all_space(ops.ReduceMean, x)


def global_max_pool(node: Node, x: Traced) -> Any:
    return _over_all_space(ops.ReduceMax, x)


def global_lp_pool(node: Node, x: Traced) -> Any:
    return _norm(x, cast(ops.GlobalLpPool, node.op).p, partial(_over_all_space, ops.ReduceSum))


def one_window(pool: Callable[..., ops.Op], node: Node, x: Traced) -> Any:
    """A global pool as a plain one, whose kernel is the input's static size."""
    kernel = (x.value.shape or ())[2:]
    fits = 0 < len(kernel) <= 3 and all(isinstance(size, int) and size for size in kernel)
    return pool(kernel_shape=kernel)(x) if fits else None


def global_average_by_conv(node: Node, x: Traced) -> Any:
    """Each channel is an image of its own, so the weight is only as large as one, which must be small."""
    kernel = x.shape[2:]
    fits = 0 < len(kernel) <= 3 and is_static(*kernel) and 0 < math.prod(kernel) <= _LARGEST_IMAGE
    if not fits or x.value.dtype is not DType.FLOAT32:
        return None
    weight = np.full((1, 1, *kernel), 1 / math.prod(kernel), np.float32)
    return reshaped(ops.Conv()(reshaped(x, [-1, 1, *kernel]), weight), [*x.shape[:2], *[1] * len(kernel)])


def max_unpool(node: Node, x: Traced, indices: Traced, output_shape: Traced | None) -> Any:
    """The indices are places in the flattened output."""
    op = cast(ops.MaxUnpool, node.op)
    x = with_rank(x, len(op.kernel_shape) + 2)
    if output_shape is None:
        slides = slides_of(op, x, op.kernel_shape)
        shape = [*x.shape[:2], *((s.size - 1) * s.stride + s.span - s.before - s.after for s in slides)]
    else:
        shape = sizes_in(output_shape, x.ndim)
    zeros = ops.Expand()(like(x, 0), [math.prod(shape)])
    return reshaped(ops.ScatterElements()(zeros, indices.ravel(), x.ravel()), shape)


_SUMS = (_by_conv, _by_reduction, _by_slices)

TABLE: Table = {
    ops.MaxPool: (
        max_pool_of_bytes,
        partial(max_pool, _by_reduction),
        partial(max_pool, _by_slices),
        max_pool_with_indices,
    ),
    ops.AveragePool: tuple(partial(average_pool, method) for method in _SUMS),
    ops.LpPool: tuple(partial(lp_pool, method) for method in _SUMS),
    ops.GlobalAveragePool: (
        global_average_pool,
        partial(one_window, ops.AveragePool),
        global_average_by_conv,
    ),
    ops.GlobalMaxPool: (global_max_pool, partial(one_window, ops.MaxPool)),
    ops.GlobalLpPool: global_lp_pool,
    ops.MaxUnpool: max_unpool,
}
