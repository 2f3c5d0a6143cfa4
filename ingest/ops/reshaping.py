"""Operators that read a shape, or give the same elements another."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from ingest.ir import Dim, DType, Expr, Value, dims
from ingest.ir.dtypes import Array
from ingest.ops import emitting
from ingest.ops.base import Draft, Inexpressible, NotKnown, Op, Param, SameDtype, Tensor
from ingest.ops.changes import BecameInput, NegativeAxes
from ingest.ops.movement import Movement, as_size
from ingest.ops.rules import broadcast_shapes, normal_axes, require, require_kind, shaped, unknown_shape

__all__ = ["Expand", "Flatten", "Reshape", "Shape", "Size", "Squeeze", "Tile", "Transpose", "Unsqueeze"]


class Shape(Op):
    start: int = 0
    end: int | None = None

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(DType.INT64, (dims.unknown() if x.dims is None else len(self.elements(x)),))

    def elements(self, x: Tensor) -> list[Dim]:
        return list(x.shape[self.start : self.end])

    def refine(self, x: Tensor) -> Op:
        if x.dims is None:
            return self
        start, end, _ = slice(self.start, self.end).indices(x.rank)
        return self.replace(start=start, end=max(start, end))

    def lower(self, node: Draft) -> None:
        if self.end == node.inputs[0].rank:  # which opsets before 15 cannot say, and fusions do not expect
            node.attributes.pop("end", None)


class Size(Op):
    def infer(self, x: Tensor) -> Tensor:
        return Tensor(DType.INT64, ())

    def elements(self, x: Tensor) -> list[Dim]:
        return [dims.product(x.shape)]


class _View(SameDtype):
    views_input = True

    def elements(self, x: Tensor, *_: Tensor | None) -> Any:
        return None if x.elements is None else list(x.elements)


def _remaining(source: Sequence[Dim], others: Sequence[Dim]) -> Dim:
    """The size that, with `others`, holds as many elements as `source`."""
    left, divisors = list(source), []
    for size in others:
        if size in left:
            left.remove(size)
        else:
            divisors.append(size)
    return dims.product(left) // dims.product(divisors)


class Reshape(_View):
    opset_changes = (BecameInput(5, "shape", 1),)

    allowzero: bool = False

    def infer(self, x: Tensor, shape: Param) -> Tensor:
        require_kind("i", shape)
        target = [self._meant(entry, axis, x) for axis, entry in enumerate(shape.sizes())]
        require(target.count(-1) < 2, "the target shape has more than one -1")
        known = [size for size in target if size is not None and size != -1]
        missing: Dim | None = None
        if x.dims is not None:
            self._check_count(x, target, known)
            # Beside a dim of 0, a -1 is an error, but an entry that is not known may be anything.
            determined = -1 in target or all(dims.at_most(1, size) for size in known)
            if len(known) == len(target) - 1 and determined and 0 not in known:
                missing = _remaining(x.dims, known)
        return x.with_shape(as_size(missing if size in (None, -1) else size, "a dim") for size in target)

    def _meant(self, entry: Dim | None, axis: int, x: Tensor) -> Dim | None:
        if entry == 0 and not self.allowzero:
            if x.dims is None:
                return None
            require(axis < x.rank, f"the 0 at {axis} in the target shape has no dim to copy")
            return x.dims[axis]
        if entry is None or isinstance(entry, int):
            require(entry is None or entry >= -1, f"the target shape has a dim of {entry}")
            return entry
        return None if entry.high < 0 or not self._is_literal(entry, axis, x) else entry

    def _is_literal(self, entry: Expr, axis: int, x: Tensor) -> bool:
        """Whether a computed entry is the size that results. Data may make it a -1, or a 0 that copies."""
        if dims.is_resolved(entry) or dims.at_most(1, entry):
            return True
        if not dims.at_most(0, entry) and entry not in (x.dims or ()):
            return False
        if self.allowzero or x.dims is None:
            return self.allowzero
        return axis >= x.rank or dims.is_zero_with(x.dims[axis], entry)

    @staticmethod
    def _check_count(x: Tensor, target: list[Dim | None], known: list[Dim]) -> None:
        if x.size is None or None in target or not isinstance(count := dims.product(known), int):
            return
        fits = x.size % count == 0 if -1 in target and count else x.size == count
        require(fits, f"the shape {list(x.shape)} cannot become {target}")

    def lower(self, node: Draft) -> None:
        if node.opset >= 14 or not node.attributes.pop("allowzero", False):
            return
        x, target = node.inputs
        pairs = zip_longest(target.elements or [None], (x.shape or ())[: len(target.elements or ())])
        if target.shape != (0,) and not all(_copies_no_other_size(*pair) for pair in pairs):
            raise Inexpressible("it has no `allowzero` there")


def _copies_no_other_size(entry: object, size: Dim | None) -> bool:
    """Whether an entry of a target means the same if a 0 there copies `size`."""
    if not isinstance(entry, int | Expr):
        return False
    return dims.differ(entry, 0) or (size is not None and dims.is_zero_with(size, entry))


class Flatten(_View):
    axis_names = ("axis",)
    opset_changes = (NegativeAxes(11, "axis"),)

    axis: int = 1

    def infer(self, x: Tensor) -> Tensor:
        require(abs(self.axis) <= x.rank, f"axis {self.axis} is out of range for rank {x.rank}")
        return x.with_shape((dims.product(x.shape[: self.axis]), dims.product(x.shape[self.axis :])))

    def unranked(self, x: Tensor) -> Tensor:
        return x.with_shape((dims.unknown() if self.axis else 1, dims.unknown()))


class Squeeze(_View):
    axis_names = ("axes",)
    opset_changes = (NegativeAxes(11, "axes"), BecameInput(13, "axes", 1))

    def infer(self, x: Tensor, axes: Param | None = None) -> Tensor:
        require_kind("i", axes)
        possible = [axis for axis, size in enumerate(x.shape) if not dims.differ(size, 1)]
        if axes is None or axes.size == 0:
            if any(x.shape[axis] != 1 for axis in possible):
                raise NotKnown
            dropped = possible
        elif (given := axes.ints()) is not None:
            dropped = normal_axes(given, x.rank)
            for axis in dropped:
                require(axis in possible, f"axis {axis} has the size {x.shape[axis]}, not 1")
        elif (count := len(axes.entries())) == len(possible):
            dropped = possible
        else:
            require(count <= x.rank, f"{count} axes are too many for rank {x.rank}")
            return x.with_shape(unknown_shape(x.rank - count))
        return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in dropped)

    def implied_axes(self, x: Tensor, axes: Tensor | None = None) -> list[int] | None:
        is_decided = all(size == 1 or dims.differ(size, 1) for size in x.shape)
        return [axis for axis, size in enumerate(x.shape) if size == 1] if is_decided else None


class Unsqueeze(_View):
    axis_names = ("axes",)
    counts_output_axes = True
    opset_changes = (NegativeAxes(11, "axes", adds_axes=True), BecameInput(13, "axes", 1))

    def infer(self, x: Tensor, axes: Param) -> Tensor:
        require_kind("i", axes)
        rank = x.rank + len(axes.entries())
        if (given := axes.ints()) is None:
            return x.with_shape((1,) * rank if x.size == 1 else unknown_shape(rank))
        added = set(normal_axes(given, rank))
        require(len(added) == len(given), f"the axes {list(given)} name one axis twice")
        sizes = iter(x.shape)
        return x.with_shape(1 if axis in added else next(sizes) for axis in range(rank))


class Transpose(Movement):
    perm: tuple[int, ...] | None = None

    def infer(self, x: Tensor) -> Tensor:
        if not self.perm:
            return x.with_shape(reversed(x.shape))
        shape = shaped(x, "the input", len(self.perm))
        require(sorted(self.perm) == list(range(len(shape))), f"{list(self.perm)} is no permutation")
        return x.with_shape(shape[axis] for axis in self.perm)

    def fold(self, x: Array) -> Array:
        return x.transpose(self.perm or None)

    def refine(self, x: Tensor) -> Op:
        return self if self.perm or x.dims is None else self.replace(perm=tuple(reversed(range(x.rank))))

    def lower(self, node: Draft) -> None:
        if self.perm == ():  # a scalar's
            del node.attributes["perm"]


class Expand(Movement):
    def infer(self, x: Tensor, shape: Param) -> Tensor:
        require_kind("i", shape)
        target = shape.sizes()
        own = ((1,) * len(target) + x.shape)[x.rank :]
        sizes = [
            size if entry is None and dims.differ(size, 1) else as_size(entry, "a dim")
            for size, entry in zip(own, target, strict=True)
        ]
        return x.with_shape(broadcast_shapes(x.shape, tuple(sizes)))

    def fold(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel().tolist())))


class Tile(Movement):
    def infer(self, x: Tensor, repeats: Param) -> Tensor:
        require_kind("i", repeats)
        counts = (None,) * x.rank if repeats.size is None else repeats.sizes()
        shape = shaped(x, "the input", len(counts))
        return x.with_shape(size * as_size(n, "a repeat") for size, n in zip(shape, counts, strict=True))

    def fold(self, x: Array, repeats: Array) -> Array:
        return np.tile(x, repeats.ravel().tolist())

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Before opset 6, the inputs were one count and its axis, in the data's dtype."""
        if node.opset < 6 and len(node.inputs) == 3:
            x, vector = node.inputs[0], node.emit.constant([1], DType.INT64)
            count, axis = (
                emitting.emit(node, "Reshape", emitting.emit(node, "Cast", value, to=DType.INT64), vector)
                for value in node.inputs[1:]
            )
            once = emitting.ones(node, emitting.rank_vector(node, x))
            node.inputs = [x, emitting.emit(node, "ScatterElements", once, axis, count)]
        return None
