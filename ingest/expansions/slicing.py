"""Expansions of the operators that cut and pad tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, computed_as, converted, entries, gathered, like, reshaped, size_of
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_numbers, known_rank
from ingest.ops.rules import INT64_MAX
from ingest.tracing.numpy_api.arguments import is_at_least, known
from ingest.tracing.numpy_api.creation import positions
from ingest.tracing.numpy_api.joining import mirrored
from ingest.tracing.replacements import Rewrite
from ingest.tracing.symbolic import length
from ingest.tracing.traced import Traced

_TO_THE_END = (INT64_MAX, 2**31 - 1)
"""The ends that onnxruntime reads as "all the way", also when it steps backwards."""


def split(node: Node, x: Traced, sizes: Traced | None) -> Any:
    """A Split by count as one with sizes, and that as Slices."""
    axis, count = cast(ops.Split, node.op).axis, len(node.outputs)
    if sizes is None:
        whole = size_of(x, [axis])
        chunk = ops.Div()(ops.Add()(whole, [count - 1]), [count])
        last = ops.Sub()(whole, ops.Mul()(chunk, [count - 1]))
        return ops.Split(axis=axis)(x, ops.Concat(axis=0)(*[chunk] * (count - 1), last), outputs=count)
    if count == 1:  # such a Split only checks the size, so a Gather out of range must fail in its place
        excess = ops.Abs()(ops.Sub()(size_of(x, [axis]), sizes))
        return ops.Slice()(x, [0], ops.Gather()(sizes, excess), [axis])
    parts, start = [], [0]
    for index in range(count):
        end = ops.Add()(start, ops.Gather()(sizes, [index]))
        parts.append(ops.Slice()(x, start, end, [axis]))
        start = end
    return parts


def _clamped(index: Any, size: Any, low: int, high: Any) -> Any:
    """A bound of a Slice, counted from the front and held to this range."""
    if not isinstance(index, int):
        index = index + size * (index < 0)
    elif index < 0:
        index = index + size
    elif index == 0 == low and high is size:
        return 0
    return _as_int(np.minimum(np.maximum(index, low), high))


def _as_int(number: Any) -> Any:
    """An integer scalar as an int, if it is known."""
    return value if isinstance(value := known(number), int) else number


def _spans(x: Traced, starts: Traced, ends: Traced, *rest: Traced | None) -> Iterator[tuple[Any, ...]]:
    """For each axis of a Slice: the axis, and the start, the end and the step of the range that it takes."""
    firsts, (axes, steps) = entries(starts), (*rest, None, None)[:2]
    chosen = range(len(firsts)) if axes is None else known_numbers(axes.value, "axes")
    strides = [1] * len(firsts) if steps is None else known_numbers(steps.value, "steps")
    for axis, start, end, step in zip(chosen, firsts, entries(ends, len(firsts)), strides, strict=True):
        size, is_open = length(x, axis), known(end) in _TO_THE_END
        if step > 0:
            last = size if is_open else _clamped(end, size, 0, size)
            yield axis, _clamped(start, size, 0, size), last, step
        else:
            last = -1 if is_open else _clamped(end, size, -1, size - 1)
            yield axis, _clamped(start, size, 0, size - 1), last, step


def slice_by_split(node: Node, x: Traced, *bounds: Any) -> Any:
    for axis, start, end, step in _spans(x, *bounds):
        if step != 1:
            return None
        end = _as_int(np.maximum(start, end))
        before = [] if known(start) == 0 else [start]
        after = [] if known(rest := length(x, axis) - end) == 0 else [rest]
        if before or after:
            x = ops.Split(axis=axis)(x, [*before, end - start, *after])[len(before)]
    return x


def slice_by_gather(node: Node, x: Traced, *bounds: Any) -> Any:
    for axis, start, end, step in _spans(x, *bounds):
        if isinstance(start, int) and isinstance(end, int):
            places = np.array(range(start, end, step), np.int64)
        elif step > 0:
            places = ops.Range()(start, end, step)
        else:  # onnxruntime fuses a Gather of a Range into a Slice, to which an end of -1 is the last element
            places = start - ops.Range()(0, start - end, -step)
        x = gathered(x, places, axis)
    return x


def pad(node: Node, x: Traced, pads: Traced, value: Traced | None, axes: Traced | None) -> Any:
    """A Pad with axes as one without, and one of booleans in int32."""
    op = cast(ops.Pad, node.op)
    if axes is None:
        return computed_as(DType.INT32, op, x, pads, value) if x.value.dtype is DType.BOOL else None
    places = ops.Unsqueeze()(converted(axes, DType.INT64), [1])
    pairs = ops.Transpose(perm=(1, 0))(ops.Reshape()(pads, [2, -1]))
    spread = ops.ScatterND()(np.zeros((known_rank(x.value), 2), np.int64), places, pairs)
    return op(x, ops.Reshape()(ops.Transpose(perm=(1, 0))(spread), [-1]), value)


def pad_with_known_axes(
    node: Node, x: Traced, pads: Traced, value: Traced | None, axes: Traced | None
) -> Any:
    if axes is None:
        return None
    return cast(ops.Pad, node.op)(x, _of_all_axes(x, pads, known_numbers(axes.value, "axes")), value)


def _of_all_axes(x: Traced, pads: Traced, axes: Sequence[int]) -> Any:
    """The pads of these axes, with 0 for the others."""
    rank = known_rank(x.value)
    given = [axis % rank for axis in axes]
    if given != [*range(rank)]:
        count = len(given)
        places = np.full((2, rank), 2 * count)  # an axis that is not given takes the 0 that is appended
        places[:, given] = np.arange(2 * count).reshape(2, count)
        pads = ops.Gather()(ops.Concat(axis=0)(pads, [0]), places.ravel())
    return pads


def _cropped(x: Traced, axis: int, before: Any, after: Any) -> Any:
    """`x` without what those of the two pads that are negative take away."""
    if is_at_least(before, 0) and is_at_least(after, 0):
        return x
    if isinstance(after, int):
        end = after if after < 0 else INT64_MAX
    else:
        end = length(x, axis) + np.minimum(after, 0)
    return ops.Slice()(x, [np.maximum(-before, 0)], [end], [axis])


def _pad_by(lengthen: Callable[..., Any]) -> Rewrite:
    """An expansion of Pad that takes one axis after the other.

    As in onnxruntime, a margin is made from the cropped data, and a constant one may itself be cropped.
    """

    def padded(node: Node, x: Traced, pads: Traced, value: Traced | None, axes: Traced | None) -> Any:
        if axes is not None:
            return None
        if x.value.dtype is DType.BFLOAT16:  # which onnxruntime pads, but cannot expand
            return computed_as(DType.FLOAT32, node.op, x, pads, value)
        rank, mode = known_rank(x.value), cast(ops.Pad, node.op).mode
        amounts = entries(pads, 2 * rank)
        fill = like(x, "" if x.value.dtype is DType.STRING else 0) if value is None else reshaped(value, [])
        for axis, (before, after) in enumerate(zip(amounts, amounts[rank:], strict=False)):
            x = x if mode == "constant" else _cropped(x, axis, before, after)
            widths = [
                width if is_at_least(width, 0) else _as_int(np.maximum(width, 0)) for width in (before, after)
            ]
            x = x if [*map(known, widths)] == [0, 0] else lengthen(x, axis, *widths, mode, fill)
            x = _cropped(x, axis, before, after) if mode == "constant" else x
        return x

    return padded


def _with_margins(x: Traced, axis: int, before: Any, after: Any, mode: str, fill: Any) -> Any:
    """`x` joined with its two margins, which are filled, or are cut out of it."""

    def margin(width: Any, is_after: bool) -> Any:
        if mode == "constant":
            return ops.Expand()(fill, [width if at == axis else length(x, at) for at in range(x.ndim)])
        if mode == "edge":
            edge = ops.Slice()(x, *(([-1], [INT64_MAX]) if is_after else ([0], [1])), [axis])
            return ops.Tile()(edge, [width if at == axis else 1 for at in range(x.ndim)])
        # onnxruntime refuses to reflect further, so only a static size can call for it.
        size = length(x, axis)
        if mode == "reflect" and not is_at_least(width - size, 0):
            return ops.Slice()(x, *(([-2], [-2 - width]) if is_after else ([width], [0])), [axis], [-1])
        if mode == "wrap" and isinstance(width, int) and is_at_least(size - width, 0):
            return ops.Slice()(x, *(([0], [width]) if is_after else ([-width], [INT64_MAX])), [axis])
        raise Inexpressible("its pads may be longer than the data")

    first = [] if known(before) == 0 else [margin(before, False)]
    last = [] if known(after) == 0 else [margin(after, True)]
    return ops.Concat(axis=axis)(*first, x, *last)


def _by_gather(x: Traced, axis: int, before: Any, after: Any, mode: str, fill: Any) -> Any:
    """Each element of the padded axis is taken from its source, which for a constant is one added slab."""
    size = length(x, axis)
    places = positions(size + after, -before)
    if mode == "constant":
        x = _with_margins(x, axis, 0, 1, mode, fill)
        places = np.minimum(np.maximum(places, -1), size)
    elif mode == "edge":
        places = np.minimum(np.maximum(places, 0), size - 1)
    else:
        places = ops.Mod()(places, size) if mode == "wrap" else mirrored(places, size, mode)
    return gathered(x, places, axis)


def center_crop_pad(node: Node, x: Traced, shape: Traced) -> Any:
    given = cast(ops.CenterCropPad, node.op).axes
    axes = [*(range(known_rank(x.value)) if given is None else given)]
    target = converted(shape, DType.INT64)
    excess = size_of(x, axes) - target
    start, missing = ops.Div()(ops.Max()(excess, 0), 2), ops.Max()(-excess, 0)
    if not (excess.value.is_constant and (excess.value.numpy() <= 0).all()):
        x = ops.Slice()(x, start, start + target, axes)
    if missing.value.is_constant and not missing.value.numpy().any():
        return x
    before = ops.Div()(missing, 2)
    pads = ops.Concat(axis=0)(before, missing - before)
    # With `axes`, onnxruntime's optimiser would move a Transpose past the Pad wrongly.
    return (
        ops.Pad()(x, pads, None, axes) if x.value.rank is None else ops.Pad()(x, _of_all_axes(x, pads, axes))
    )


TABLE: Table = {
    ops.Split: split,
    ops.Slice: (slice_by_split, slice_by_gather),
    ops.Pad: (pad_with_known_axes, pad, _pad_by(_with_margins), _pad_by(_by_gather)),
    ops.CenterCropPad: center_crop_pad,
}
