"""Operators that cut, join and pad tensors."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, Literal

import numpy as np

from ingest.ir import OMITTED, Dim, DType, dims
from ingest.ir.dtypes import Array
from ingest.ops import emitting
from ingest.ops.base import Draft, Inexpressible, Op, Param, SameDtype, Tensor
from ingest.ops.changes import BecameInput, NegativeAxes, NewDefault, NewValues
from ingest.ops.movement import Movement, as_size
from ingest.ops.rules import (
    INT64_MAX,
    common_dtype,
    normal_axes,
    normal_axis,
    replaced,
    require,
    require_kind,
    same_shape,
    unknown_shape,
)

__all__ = ["CenterCropPad", "Concat", "Pad", "Slice", "Split"]

_INT32_MAX = (1 << 31) - 1


class Concat(Op):
    axis_names = ("axis",)
    counts_output_axes = True
    opset_changes = (NewDefault(4, "axis", 1, None), NegativeAxes(11, "axis"))

    axis: int

    def infer(self, *inputs: Tensor) -> Tensor:
        dtype = common_dtype(*inputs)
        shapes = [tensor.dims for tensor in inputs if tensor.dims is not None]
        # onnxruntime does not hold an empty input to the shape of the others.
        binding = [shape for shape in shapes if 0 not in shape] or shapes
        if not binding:
            return Tensor(dtype)
        axis = normal_axis(self.axis, len(binding[0]))
        across = replaced(binding[0], axis, 1)
        for shape in binding[1:]:
            require(len(shape) == len(across), f"the ranks {len(across)} and {len(shape)} differ")
            across = same_shape(across, replaced(shape, axis, 1), "the dims off the axis") or across
        lengths = [shape[axis] for shape in shapes if len(shape) == len(across)]
        length = dims.total(lengths) if len(shapes) == len(inputs) else dims.unknown()
        return Tensor(dtype, replaced(across, axis, length))

    def fold(self, *inputs: Array) -> Array | None:
        others = {replaced(x.shape, self.axis) if -x.ndim <= self.axis < x.ndim else None for x in inputs}
        return np.concatenate(inputs, self.axis) if len(others) == 1 else None

    def elements(self, *inputs: Tensor) -> Array | None:
        return self.fold(*(tensor.symbolic() for tensor in inputs))


class Split(Movement):
    axis_names = ("axis",)
    opset_changes = (NegativeAxes(11, "axis"), BecameInput(13, "split", 1))

    axis: int = 0
    num_outputs: int | None = None

    def infer(self, x: Tensor, split: Param | None = None) -> Any:
        require_kind("i", split)
        length = x.shape[normal_axis(self.axis, x.rank)]
        if split is None:
            sizes = self._even(length)
        elif split.elements is None:
            return (x.with_shape(replaced(x.shape, self.axis, dims.unknown())) for _ in repeat(None))
        else:
            sizes = self._given(length, split.sizes())
        return tuple(x.with_shape(replaced(x.shape, self.axis, size)) for size in sizes)

    def _even(self, length: Dim) -> list[Dim]:
        count = self.num_outputs or 0
        require(count > 0, "it needs either sizes or a positive `num_outputs`")
        chunk = dims.ceil_divide(length, count)
        return [*[chunk] * (count - 1), as_size(length - chunk * (count - 1), "the last part")]

    @staticmethod
    def _given(length: Dim, sizes: Sequence[Dim | None]) -> list[Dim]:
        rest = length - dims.total(size for size in sizes if size is not None)
        if None not in sizes:
            require(not dims.differ(rest, 0), f"the sizes {list(sizes)} do not add up to {length}")
        missing = rest if sizes.count(None) == 1 else None
        return [as_size(missing if size is None else size, "a part") for size in sizes]

    def fold(self, x: Array, split: Array | None = None) -> tuple[Array, ...]:
        sizes = self._even(x.shape[self.axis]) if split is None else split.ravel().tolist()
        return tuple(np.split(x, np.cumsum(np.array(sizes[:-1], np.int64)), self.axis))

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        count = len(node.wanted)
        stated = node.attributes.get("num_outputs", count)
        require(stated == count, f"`num_outputs` is {stated}, but the node has {count} outputs")
        if node.opset < 2 and not node.input(1).is_omitted:
            node.set_input(1, emitting.emit(node, "Cast", node.input(1), to=DType.INT64))
        super().upgrade(node)
        if node.input(1).is_omitted or node.input(1).shape == (0,):
            del node.inputs[1:]
            node.attributes["num_outputs"] = count

    def lower(self, node: Draft) -> None:
        """Before opset 18, parts without sizes must be equal."""
        if node.opset < 18 and (count := node.attributes.pop("num_outputs", None)):
            x = node.inputs[0]
            length = dims.unknown() if x.shape is None else x.shape[normal_axis(self.axis, len(x.shape))]
            can_run = not dims.at_most(length + 1, dims.ceil_divide(length, count) * (count - 1))
            may_be_uneven = length % count != 0 and (node.source_opset >= 18 or isinstance(length, int))
            if may_be_uneven and can_run:
                raise Inexpressible("its parts may differ in size")
        super().lower(node)


def _position(index: Dim, length: Dim) -> Dim:
    """An index counted from the front, and perhaps out of range."""
    if isinstance(index, int) and not isinstance(length, int) and abs(index) >= _INT32_MAX:
        return length if index > 0 else -1
    return index + length * dims.less(index, 0)


def _span(length: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first index of a slice, and how many it takes."""
    first = dims.maximum(_position(start, length), 0)
    # onnxruntime reads these two as "all the way", also when it steps backwards.
    to_the_end = end in (_INT32_MAX, INT64_MAX)
    if step > 0:
        distance = (length if to_the_end else dims.minimum(_position(end, length), length)) - first
    else:
        first = dims.minimum(first, length - 1)
        distance = first - (-1 if to_the_end else dims.maximum(_position(end, length), -1))
    return first, dims.maximum(dims.ceil_divide(distance, abs(step)), 0)


class Slice(Movement):
    axis_names = ("axes",)
    opset_changes = (
        NegativeAxes(10, "axes"),
        *(BecameInput(10, name, index) for index, name in enumerate(("starts", "ends", "axes"), 1)),
    )

    def infer(
        self, x: Tensor, starts: Param, ends: Param, axes: Param | None = None, steps: Param | None = None
    ) -> Tensor:
        require_kind("i", starts, ends, axes, steps)
        shape = list(x.shape)
        given = [tensor for tensor in (starts, ends, axes, steps) if tensor is not None]
        counts = {tensor.size for tensor in given} - {None}
        require(len(counts) < 2, "starts, ends, axes and steps differ in length")
        count = counts.pop() if counts else None
        require((count or 0) <= x.rank, f"{count} axes are too many for rank {x.rank}")
        if count is None or (chosen := range(count) if axes is None else axes.ints()) is None:
            return x.with_shape(unknown_shape(x.rank))
        columns = [
            (1,) * count if tensor is None else (None,) * count if tensor.size is None else tensor.sizes()
            for tensor in (starts, ends, steps)
        ]
        for axis, start, end, step in zip(_distinct(chosen, x.rank), *columns, strict=True):
            require(step != 0, "a step is 0")
            if start is not None and end is not None and isinstance(step, int):
                shape[axis] = _span(shape[axis], start, end, step)[1]
            elif shape[axis] != 0:
                shape[axis] = dims.unknown()
        return x.with_shape(shape)

    def fold(
        self, x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
    ) -> Array:
        chosen = np.arange(starts.size) if axes is None else axes
        strides = np.ones(starts.size, np.int64) if steps is None else steps
        index: list[Any] = [slice(None)] * x.ndim
        columns = (array.ravel().tolist() for array in (chosen, starts, ends, strides))
        for axis, start, end, step in zip(*columns, strict=True):
            first, count = _span(x.shape[axis], start, end, step)
            assert isinstance(first, int) and isinstance(count, int)
            stop = first + count * step
            index[axis] = slice(first, stop if stop >= 0 else None, step) if count else slice(0)
        return np.asarray(x[tuple(index)], x.dtype)

    def implied_axes(self, x: Tensor, starts: Tensor, *rest: Tensor | None) -> Array | None:
        """They must have the dtype of the starts."""
        return np.arange(len(starts.entries()), dtype=starts.dtype.numpy) if starts.dtype else None

    def lower(self, node: Draft) -> None:
        if node.opset < 10 and set(node.input(4).elements or ()) == {1}:
            del node.inputs[4]
        super().lower(node)


def _distinct(axes: Sequence[int], rank: int) -> list[int]:
    normal = normal_axes(axes, rank)
    require(len(set(normal)) == len(normal), f"the axes {list(axes)} name one axis twice")
    return normal


class Pad(Movement):
    axis_names = ("axes",)
    data_inputs = (0, 2)
    opset_changes = (
        BecameInput(11, "pads", 1),
        BecameInput(11, "value", 2, "number", None),
        NewValues(19, "mode", ("wrap",)),
    )

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"

    def infer(
        self, x: Tensor, pads: Param, constant_value: Param | None = None, axes: Param | None = None
    ) -> Tensor:
        require_kind("i", pads, axes)
        if x.dims is None and axes is None:
            return x.with_shape(unknown_shape(len(pads.entries()) // 2))
        shape = list(x.shape)
        if (chosen := range(x.rank) if axes is None else axes.ints()) is None:
            return x.with_shape(unknown_shape(x.rank))
        count = len(chosen)
        require(pads.size in (None, 2 * count), f"it needs {2 * count} pads, not {pads.size}")
        amounts = (None,) * 2 * count if pads.elements is None else pads.sizes()
        normal = normal_axes(chosen, x.rank)
        for axis, before, after in zip(normal, amounts[:count], amounts[count:], strict=True):
            if before is None or after is None or normal.count(axis) > 1:
                shape[axis] = dims.unknown()
            else:
                shape[axis] = as_size(shape[axis] + before + after, "a padded dim")
        return x.with_shape(shape)

    def fold(
        self, x: Array, pads: Array, constant_value: Array | None = None, axes: Array | None = None
    ) -> Array | None:
        widths = np.zeros((x.ndim, 2), np.int64)
        widths[slice(None) if axes is None else axes.ravel()] = pads.reshape(2, -1).T
        sizes, cuts, widths = np.array(x.shape, np.int64), np.maximum(-widths, 0), np.maximum(widths, 0)
        if x.ndim == 0 or np.any(cuts.sum(1) > sizes):
            return None
        if self.mode != "constant":
            # Runtimes disagree on cropping first, and on pads longer than the data.
            return None if cuts.any() or np.any(widths.max(1) >= sizes) else np.pad(x, widths, self.mode)
        if constant_value is not None and constant_value.size != 1:
            return None
        kept = x[tuple(map(slice, cuts[:, 0], sizes - cuts[:, 1]))]
        fill = 0 if constant_value is None else constant_value.reshape(())
        padded = np.full(widths.sum(1) + kept.shape, fill, x.dtype)
        padded[tuple(map(slice, widths[:, 0], widths[:, 0] + kept.shape))] = kept
        return padded

    def implied_axes(
        self, x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None
    ) -> range | None:
        return range(x.rank) if axes is None else None

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        attributes = node.attributes
        if node.opset < 2 and "paddings" in attributes:
            attributes["pads"] = attributes.pop("paddings")
        is_needless = (
            str(attributes.get("value")) == "0.0" or attributes.get("mode", "constant") != "constant"
        )
        if node.opset < 11 and is_needless:
            attributes.pop("value", None)
        super().upgrade(node)

    def lower(self, node: Draft) -> None:
        if (rank := node.inputs[0].rank) and node.input(3).elements == tuple(range(rank)):
            del node.inputs[3]  # onnxruntime fuses only a Pad without axes
        if node.opset < 18 and node.input(3) is not OMITTED:
            raise Inexpressible("it has no `axes` there")
        super().lower(node)


class CenterCropPad(SameDtype):
    axis_names = ("axes",)

    axes: tuple[int, ...] | None = None

    def infer(self, x: Tensor, shape: Param) -> Tensor:
        if x.dims is None and self.axes is None:
            return x.with_shape(as_size(size, "a dim") for size in shape.sizes())
        axes = range(x.rank) if self.axes is None else normal_axes(self.axes, x.rank)
        require(shape.size in (None, len(axes)), f"it needs {len(axes)} sizes, not {shape.size}")
        sizes = dict(zip(axes, shape.elements or repeat(None), strict=False))
        return x.with_shape(as_size(sizes.get(axis, size), "a dim") for axis, size in enumerate(x.shape))

    def implied_axes(self, x: Tensor, shape: Tensor) -> range | None:
        return range(x.rank) if self.axes is None else None
