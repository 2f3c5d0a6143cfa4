"""The steps that the expansions of pools and convolutions share.

A size is an int if it is static, and else a traced scalar. NumPy's functions take both, so that what is
static becomes a constant.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ingest import ops
from ingest.expansions.steps import entries, like
from ingest.ops.rules import INT64_MAX
from ingest.ops.windows import Pool, Window, window_axes
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.symbolic import MOST_EVALUATED, weakened
from ingest.tracing.traced import Traced


class Slide(NamedTuple):
    """The window's path along one spatial axis. A tap is one of the window's elements."""

    size: Any
    kernel: Any
    stride: int
    dilation: int
    before: Any
    after: Any

    @property
    def span(self) -> Any:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> Any:
        """How far the window can move within the padded input."""
        return self.size + (self.before + self.after - self.span)

    @property
    def windows(self) -> Any:
        return (self.slack + self.stride) // self.stride

    def taps(self) -> Any:
        """The place of each tap of each window in the padded input, as [kernel, windows]."""
        return np.add(*self._terms())

    def gathered(self, x: Traced, axis: int) -> Any:
        """The padded `x`, with the axes [kernel, windows] in the place of one."""
        offsets, starts = self._terms()
        # Many places are added up by a node, so that the file does not hold them all.
        is_long = is_static(offsets, starts) and offsets.size * starts.size > MOST_EVALUATED
        return ops.Gather(axis=axis)(x, ops.Add()(offsets, starts) if is_long else offsets + starts)

    def _terms(self) -> tuple[Any, Any]:
        return positions(self.kernel)[:, None] * self.dilation, positions(self.windows) * self.stride

    def slices(self, x: Traced, axis: int) -> list[Any]:
        """Each tap of all windows of the padded `x`. The ends count from the back, so no size is read."""
        starts = range(0, self.span, self.dilation)
        return [sliced(x, axis, start, self.span - 1 - start, self.stride) for start in starts]


def slides_of(op: Any, x: Traced, kernel: Sequence[Any]) -> list[Slide]:
    """With the operator's explicit pads, or those that SAME implies."""
    axes = window_axes((1,) * len(kernel), op.strides, getattr(op, "dilations", None), op.pads)
    slides = [Slide(n, k, *axis[1:]) for n, k, axis in zip(x.shape[2:], kernel, axes, strict=True)]
    return [_same(op, slide) for slide in slides] if isinstance(op, Window) and op.pads_to_same else slides


def _same(op: Window, slide: Slide) -> Slide:
    """The dilation counts, as in ONNX's node cases. onnxruntime's pools leave it out."""
    total = slide.span - 1 - (0 if slide.stride == 1 else (slide.size + slide.stride - 1) % slide.stride)
    shared = total + (op.auto_pad == "SAME_LOWER")
    # A stride beyond the window leaves elements over. onnxruntime's pools skip half of them at the front,
    # and its convolutions half of all but one.
    if not isinstance(op, Pool) and not (is_static(slide.span) and slide.stride <= slide.span + 1):
        shared = at_least(shared, 0) - at_least(-1 - shared, 0)
    before = truncated(shared, 2)
    return slide._replace(before=before, after=total - before)


def truncated(a: Any, b: int) -> Any:
    """`a / b`, rounded toward zero."""
    return weakened(ops.Div()(a, b)) if isinstance(a, Traced) else int(a / b)


def at_least(size: Any, least: int) -> Any:
    return weakened(np.maximum(size, least))


def is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, Traced) for size in sizes)


def sizes_in(vector: Traced, count: int) -> list[Any]:
    return [size if is_static(size) else weakened(size) for size in entries(vector, count)]


def along(vector: Any, axis: int, rank: int) -> Any:
    """An array with axes of size 1 at its end, so that its last one broadcasts against `axis`."""
    return np.expand_dims(vector, tuple(range(axis + 1 - rank, 0)))


def sliced(x: Traced, axis: int, front: int, back: int, step: int = 1) -> Any:
    """`x` without so many elements at the front and the back of an axis."""
    is_whole = (front, back, step) == (0, 0, 1)
    return x if is_whole else ops.Slice()(x, [front], [-back or INT64_MAX], [axis], [step])


def padded(x: Traced, before: Sequence[Any], after: Sequence[Any], value: float = 0) -> Any:
    """`x` with these amounts around its last axes. A negative one crops."""
    zeros = [0] * (x.ndim - len(before))
    pads = [*zeros, *before, *zeros, *after]
    fill = like(x, value) if value else None
    if not is_static(*pads):
        return ops.Pad()(x, pads, fill)
    if max(pads) > 0:
        x = ops.Pad()(x, [max(pad, 0) for pad in pads], fill)
    for axis, (front, back) in enumerate(zip(before, after, strict=True), len(zeros)):
        x = sliced(x, axis, max(-front, 0), max(-back, 0))
    return x


def padded_for(x: Traced, slides: Sequence[Slide], value: float = 0) -> Any:
    return padded(x, [slide.before for slide in slides], [slide.after for slide in slides], value)


def convolved(x: Traced, w: Any, slides: Sequence[Slide], group: int) -> Any:
    """A Conv, behind a Pad if its attribute cannot hold the pads."""
    _, _, strides, dilations, before, after = zip(*slides, strict=True)
    conv = ops.Conv(strides=strides, dilations=dilations, group=group)
    if is_static(*before, *after) and min(before + after) >= 0:
        return conv.replace(pads=before + after)(x, w)
    return conv(padded_for(x, slides), w)
