"""Expansions of the convolutions, and of Col2Im."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.interpolation import Pixels, taps_around
from ingest.expansions.named_activations import activation
from ingest.expansions.steps import (
    Table,
    as_standard,
    converted,
    reshaped,
    widened,
    with_rank,
    with_same_rank,
)
from ingest.expansions.windows import (
    Slide,
    along,
    at_least,
    convolved,
    is_static,
    padded,
    padded_for,
    sizes_in,
    slides_of,
)
from ingest.ir import Node
from ingest.ops import microsoft
from ingest.ops.rules import INT64_MAX
from ingest.ops.windows import window_axes
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.traced import Traced


def conv(columns: Callable[..., Any], node: Node, x: Traced, w: Traced, b: Traced | None) -> Any:
    """The weight times the input's columns, which are [batch, channels, taps, *output sizes]."""
    op = cast(ops.Conv, node.op)
    x, w = with_same_rank(x, w)
    slides = slides_of(op, x, op.kernel_shape or w.shape[2:])
    taps = columns(padded_for(x, slides), slides)
    return None if taps is None else _weighted(taps, w, b, op.group)


def _sliced_columns(x: Traced, slides: Sequence[Slide]) -> Any:
    if not is_static(*(slide.kernel for slide in slides)):
        return None
    if all(slide.kernel == 1 for slide in slides):  # there is nothing to join, so the taps need no axis
        for axis, slide in enumerate(slides, 2):
            (x,) = slide.slices(x, axis)
        return x
    x = x[:, :, None]
    for axis, slide in reversed([*enumerate(slides, 3)]):
        parts = slide.slices(x, axis)
        x = ops.Concat(axis=2)(parts) if parts[1:] else parts[0]
    return x


def gathered_columns(x: Traced, slides: Sequence[Slide]) -> Any:
    for axis, slide in reversed([*enumerate(slides, 2)]):
        x = slide.gathered(x, axis)
    return x.transpose(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2))


def _weighted(columns: Traced, w: Traced, b: Traced | None, group: int) -> Any:
    (filters, *rest), groups = w.shape, [group] * (group > 1)
    batch, sizes, depth = columns.shape[0], columns.shape[2 - w.ndim :], math.prod(rest)
    rows = reshaped(w, [*groups, filters // group, depth])
    product = ops.MatMul()(rows, reshaped(columns, [batch, *groups, depth, math.prod(sizes)]))
    return _biased(reshaped(product, [batch, filters, *sizes]), b)


def _biased(y: Traced, b: Traced | None) -> Any:
    return y if b is None else y + along(with_rank(b, 1), 1, y.ndim)


def conv_transpose(node: Node, x: Traced, w: Traced, b: Traced | None) -> Any:
    """A Conv with the mirrored kernel, whose result is then cropped.

    Where the stride divides the kernel, each phase of the output has its own part of the kernel, and gets its
    own channels. On any other axis, zeros go between the input's elements.
    """
    op = cast(ops.ConvTranspose, node.op)
    x, w = with_same_rank(x, w)
    given = slides_of(op.replace(auto_pad="NOTSET"), x, op.kernel_shape or w.shape[2:])
    slides, phases = [], []
    for axis, slide in enumerate(given, 2):
        divides = slide.dilation == 1 and is_static(slide.kernel) and slide.kernel % slide.stride == 0
        phases.append(slide.stride if divides else 1)
        slide = slide._replace(kernel=slide.kernel // phases[-1], stride=slide.stride // phases[-1])
        x = _spread(x, axis, slide.stride)
        slides.append(slide._replace(stride=1, before=slide.span - 1, after=slide.span - slide.stride))
    y = convolved(x, _mirrored(w, phases, op.group), slides, op.group)
    if max(phases) > 1:
        (batch, _, *sizes), filters, count = y.shape, w.shape[1] * op.group, len(phases)
        order = [axis for index in range(2, 2 + count) for axis in (index + count, index)]
        y = reshaped(y, [batch, filters, *phases, *sizes]).transpose(0, 1, *order)
        y = reshaped(y, [batch, filters, *(size * phase for size, phase in zip(sizes, phases, strict=True))])
    before, after = zip(*(_margins(op, slide, index) for index, slide in enumerate(given)), strict=True)
    return _biased(padded(y, before, after), b)


def _spread(x: Traced, axis: int, stride: int) -> Any:
    """`x` with `stride - 1` zeros after each element along an axis."""
    if stride == 1:
        return x
    shape, later = [*x.shape], [0] * (x.ndim - axis - 1)
    shape[axis] *= stride
    return reshaped(padded(ops.Unsqueeze()(x, [axis + 1]), [0, *later], [stride - 1, *later]), shape)


def _mirrored(w: Traced, phases: Sequence[int], group: int) -> Any:
    """ConvTranspose's weight as Conv's: [filters * phases, channels of a group, *kernel / phases]."""
    channels, filters, *kernel = w.shape
    taps = [size // phase for size, phase in zip(kernel, phases, strict=True)]
    split = [size for pair in zip(taps, phases, strict=True) for size in pair]
    w = reshaped(w, [group, channels // group, filters, *split])
    axes = [*range(3, w.ndim, 2)]
    if long := [axis for axis, size in zip(axes, taps, strict=True) if not is_static(size) or size > 1]:
        w = ops.Slice()(w, [-1] * len(long), [-INT64_MAX] * len(long), long, [-1] * len(long))
    w = w.transpose(0, 2, *range(4, w.ndim, 2), 1, *axes)
    return reshaped(w, [group * filters * math.prod(phases), channels // group, *taps])


def _margins(op: ops.ConvTranspose, slide: Slide, index: int) -> tuple[Any, Any]:
    """What is added to each end of an axis of the whole output. The pads take away."""
    extra = op.output_padding[index] if op.output_padding else 0
    if not op.output_shape and not op.pads_to_same:
        return -slide.before, extra - slide.after
    excess = slide.span + extra - slide.stride  # over `size * stride`
    if op.output_shape:
        excess += slide.size * slide.stride - op.output_shape[-len(op.strides or op.output_shape) :][index]
    crop = at_least(excess, 0)
    front = (crop + (op.auto_pad != "SAME_UPPER")) // 2
    return -front, extra + front - (excess if op.output_shape else crop)


def deform_conv(
    node: Node, x: Traced, w: Traced, offset: Traced, b: Traced | None, mask: Traced | None
) -> Any:
    """As `conv`, with columns that are interpolated at the moved taps."""
    op = cast(ops.DeformConv, node.op)
    x, w = with_same_rank(x, w)
    wide, offset = widened(x), with_rank(offset, x.ndim)
    (batch, channels, *sizes), kernel, windows = wide.shape, w.shape[2:], offset.shape[2:]
    images, count = batch * op.offset_group, len(sizes)
    moves = reshaped(widened(offset), [images, *kernel, count, *windows])
    axes = []
    for index, slide in enumerate(slides_of(op, wide, kernel)):
        others = tuple(axis for axis in range(2 * count) if axis % count != index)
        usual = np.expand_dims((slide.taps() - slide.before).astype(wide.dtype), others)
        axes.append(taps_around(ops.Gather(axis=1 + count)(moves, index) + usual, "linear"))
    pixels = Pixels.of(reshaped(wide, [images, channels // op.offset_group, *sizes]), zeros_outside=True)
    columns = pixels.interpolated(along(positions(images), 0, 1 + 2 * count), axes)
    if mask is not None:
        columns = columns * reshaped(widened(mask), [images, 1, *kernel, *windows])
    columns = reshaped(converted(columns, x.value.dtype), [batch, channels, *kernel, *windows])
    return _weighted(columns, w, b, op.group)


def col2im(node: Node, x: Traced, image_shape: Traced, block_shape: Traced) -> Any:
    """Axis by axis, each pixel gathers its tap from the few blocks that may cover it, and adds them up."""
    op = cast(ops.Col2Im, node.op)
    count = len(block_shape if is_static(block_shape.shape[0]) else image_shape)
    axes = window_axes((1,) * count, op.strides, op.dilations, op.pads)
    given = zip(sizes_in(image_shape, count), sizes_in(block_shape, count), axes, strict=True)
    slides = [Slide(size, kernel, *axis[1:]) for size, kernel, axis in given]
    kernel, windows = [slide.kernel for slide in slides], [slide.windows for slide in slides]
    x = with_rank(x, 3)
    leading = [x.shape[0], x.shape[1] // math.prod(kernel)]
    order = [axis for index in range(2, 2 + count) for axis in (index, index + count)]
    y = reshaped(widened(x), [*leading, *kernel, *windows]).transpose(0, 1, *order)
    y = reshaped(y, [*leading, *(a * b for a, b in zip(kernel, windows, strict=True))])
    y = padded(y, [1] * count, [0] * count)  # the zero that a pixel takes from a block that misses it
    for axis, slide in enumerate(slides, 2):
        places = positions(slide.size) + slide.before
        blocks = places // slide.stride - positions((slide.span - 1) // slide.stride + 1)[:, None]
        offsets = places - blocks * slide.stride
        covers = (blocks >= 0) & (blocks < slide.windows) & (offsets < slide.span)
        sources = offsets // slide.dilation * slide.windows + blocks + 1
        sources = sources * (covers & (offsets % slide.dilation == 0))
        y = ops.ReduceSum(keepdims=False)(ops.Gather(axis=axis)(y, sources), [axis])
    return converted(y, x.value.dtype)


def fused_conv(node: Node, x: Traced, w: Traced, b: Traced | None, z: Traced | None) -> Any:
    op = cast(microsoft.FusedConv, node.op)
    y, parameters = as_standard(ops.Conv, op)(x, w, b), iter(op.activation_params or ())
    y = y if z is None else y + z
    if op.activation == "Clip":
        return ops.Clip()(y, next(parameters, None), next(parameters, None))
    if op.activation == "HardSwish":
        return ops.HardSwish()(y)
    return activation(op.activation, parameters, parameters)(y) if op.activation else y


def channels_last(cls: Any, node: Node, *given: Any) -> Any:
    """NhwcConv or NhwcMaxPool between Transposes. The weight has its channels last too."""
    inputs = (np.moveaxis(v, -1, 1) if index < 2 else v for index, v in enumerate(given))
    return np.moveaxis(as_standard(cls, node.op)(*inputs), 1, -1)


TABLE: Table = {
    ops.Conv: (partial(conv, _sliced_columns), partial(conv, gathered_columns)),
    ops.ConvTranspose: conv_transpose,
    ops.DeformConv: deform_conv,
    ops.Col2Im: col2im,
    microsoft.FusedConv: fused_conv,
    microsoft.NhwcConv: partial(channels_last, ops.Conv),
    microsoft.NhwcMaxPool: partial(channels_last, ops.MaxPool),
}
