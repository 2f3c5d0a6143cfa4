"""Resize, and its forerunner Upsample."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from ingest.ir import OMITTED, Dim, DType, Shape, Value, dims
from ingest.ir.graph import MOST_ELEMENTS
from ingest.ir.types import Element
from ingest.ops import emitting
from ingest.ops.arithmetic import Max, Min
from ingest.ops.base import Draft, NotKnown, Op, Param, SameDtype, Tensor
from ingest.ops.catalog import configure
from ingest.ops.changes import BecameInput, NewValues
from ingest.ops.operands import given_shape
from ingest.ops.rules import normal_axes, require, unknown_shape

__all__ = ["Resize", "Upsample"]

_FINEST_FRACTION = 8
_HIDDEN_ERROR = Fraction(1, 2**25)
_SCALES = BecameInput(9, "scales", 1, dtype=DType.FLOAT32)


def _scaled(size: Dim, scale: Element) -> Dim:
    """`size * scale` rounded down, where runtimes multiply in float32.

    For a symbolic size, that is exact arithmetic under a power of two or a whole number of eighths,
    for results of up to two million. Any other scale needs a size that it divides: see `_scaled_multiple`.
    """
    if not isinstance(scale, int | float):
        return dims.unknown()
    require(0 < scale < math.inf, "scales must be positive")
    if isinstance(size, int):
        product = float(np.float32(size)) * scale
        require(product < 2**63, "the scaled size is too large")
        return size if scale == 1 else int(np.float32(product))
    numerator, denominator = scale.as_integer_ratio()
    exact = numerator == 1 or denominator <= _FINEST_FRACTION
    return size * numerator // denominator if exact else _scaled_multiple(size, Fraction(scale))


def _scaled_multiple(size: Dim, scale: Fraction) -> Dim:
    """A size such as `600 * n` under a scale such as 1/300, whose own rounding the product hides.

    The product is a whole number k times `1 + error`. Short of k by less than k / 2**25, it rounds up to k in
    float32. Beyond k by less than a half, it stays below k + 1, where sizes and k are at most 2**24.
    """
    factor = dims.content(size)
    if whole := round(factor * scale):
        error = factor * scale / whole - 1
        if error > -_HIDDEN_ERROR and error * min(scale, Fraction(1)) < _HIDDEN_ERROR:
            return size // factor * whole
    return dims.unknown()


class Resize(SameDtype):
    axis_names = ("axes",)
    opset_changes = (NewValues(19, "coordinate_transformation_mode", ("half_pixel_symmetric",)),)

    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
        "tf_half_pixel_for_nn",
    ] = "half_pixel"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor"
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    axes: tuple[int, ...] | None = None
    antialias: bool = False
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0

    def infer(
        self, x: Tensor, roi: Param | None = None, scales: Param | None = None, sizes: Param | None = None
    ) -> Tensor:
        # An empty tensor stands for an omitted one.
        given = [tensor for tensor in (scales, sizes) if tensor is not None and tensor.size != 0]
        require(given, "it needs scales or sizes")
        known = next((tensor for tensor in reversed(given) if tensor.size), given[0])
        if x.dims is None and (self.axes or known.size is None or known.size > MOST_ELEMENTS):
            raise NotKnown
        shape = unknown_shape(known.size or 0) if x.dims is None else x.dims
        axes = normal_axes(self.axes, len(shape)) if self.axes else range(len(shape))
        old = tuple(shape[axis] for axis in axes)
        if known is sizes:
            new = self._fitted(old, given_shape(known, "sizes", len(old)))
        else:
            require(known.size in (None, len(old)), f"scales must have {len(old)} elements, not {known.size}")
            new = tuple(map(_scaled, old, known.elements or [None] * len(old)))
        changed = dict(zip(axes, new, strict=True))
        return x.with_shape(changed.get(axis, size) for axis, size in enumerate(shape))

    def implied_axes(self, x: Tensor, *rest: Tensor | None) -> range:
        return range(x.rank)

    def _fitted(self, old: Shape, wanted: Shape) -> Shape:
        if self.keep_aspect_ratio_policy == "stretch":
            return wanted
        pairs = [
            (a, b)
            for a, b in zip(old, wanted, strict=True)
            if isinstance(a, int) and isinstance(b, int) and a
        ]
        if not pairs or len(pairs) < len(old):
            return unknown_shape(len(old))
        choose = min if self.keep_aspect_ratio_policy == "not_larger" else max
        scale = choose(np.float32(b) / np.float32(a) for a, b in pairs)
        return tuple(math.floor(float(scale * np.float32(a)) + 0.5) for a, _ in pairs)

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        if node.opset < 11:
            return [_first_resize(node, may_shrink=True)]
        node.inputs[1:] = [OMITTED if value.shape == (0,) else value for value in node.inputs[1:]]
        return None

    def lower(self, node: Draft) -> None:
        super().lower(node)
        if node.opset < 18 and node.input(3) is OMITTED:
            node.attributes.pop("keep_aspect_ratio_policy", None)
        if node.opset < 18 and node.attributes.pop("axes", None):
            self._name_all_axes(node)
        if node.opset < 11:
            self._as_first_resize(node)
        elif node.opset < 13:  # an empty tensor stands for an omitted one
            for index in (1, 2):
                if node.input(index) is OMITTED:
                    node.set_input(index, node.emit.constant([], DType.FLOAT32))

    def _name_all_axes(self, node: Draft) -> None:
        x, axes = node.inputs[0], self.axes or ()
        rank = emitting.known_rank(x)
        places = [axis % rank for axis in axes]
        for index, given in enumerate(node.inputs[1:], 1):
            if given is OMITTED:
                continue
            if index == 3:
                plain = emitting.emit(node, "Shape", x)
            else:
                plain = node.emit.constant(
                    [0] * rank * (index == 1) + [1] * rank, emitting.known_dtype(given)
                )
            ends = [place + rank for place in places] if index == 1 else []
            node.inputs[index] = emitting.emit(node, "ScatterElements", plain, places + ends, given)

    def _as_first_resize(self, node: Draft) -> None:
        """Only a source of so old an opset is exported at it, so this node came from `_first_resize`."""
        node.attributes = {"mode": self.mode}
        node.inputs = [node.inputs[0], node.input(2)]
        if node.opset < 10:
            node.op_type = "Upsample"
        if node.opset < 9:
            _SCALES.lower(node)


def _first_resize(node: Draft, may_shrink: bool) -> Value:
    """Before opset 11, the nearest pixel lies below on an axis that grows, and above on one that shrinks."""
    emit, x, scales = node.emit, node.input(0), node.input(1)
    op = configure(Resize, node.attributes).replace(coordinate_transformation_mode="asymmetric")
    if node.attributes.get("mode", "nearest") != "nearest":
        return emit.add(op, x, OMITTED, scales)
    grow, shrink = op.replace(nearest_mode="floor"), op.replace(nearest_mode="ceil")
    factors = [factor for factor in scales.elements or () if isinstance(factor, int | float)]
    known = bool(factors) and len(factors) == len(scales.elements or ())
    if not may_shrink or (known and min(factors) >= 1):
        return emit.add(grow, x, OMITTED, scales)
    if known and max(factors) <= 1:
        return emit.add(shrink, x, OMITTED, scales)
    one = emit.constant(1, DType.FLOAT32)
    smaller = emit.add(shrink, x, OMITTED, emit.add(Min(), scales, one))
    return emit.add(grow, smaller, OMITTED, emit.add(Max(), scales, one))


class Upsample(Op):
    """Deprecated: it becomes Resize."""

    mode: str = "nearest"

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value]:
        attributes = node.attributes
        if node.opset < 7:
            require(
                {"height_scale", "width_scale"} <= attributes.keys(), "it needs height_scale and width_scale"
            )
            attributes["scales"] = (1, 1, attributes.pop("height_scale"), attributes.pop("width_scale"))
        if attributes.get("mode") == "bilinear":
            attributes["mode"] = "linear"
        _SCALES.upgrade(node)
        return [_first_resize(node, may_shrink=False)]
