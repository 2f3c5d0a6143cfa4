"""Operators that make a tensor from a few numbers."""

import math
from typing import Any

import numpy as np

from ingest.ir import Dim, DType, Expr, TensorData, dims
from ingest.ir.dtypes import Array
from ingest.ir.types import Element, Ratio
from ingest.ops import emitting, entries
from ingest.ops.base import Draft, Op, Param, Tensor
from ingest.ops.movement import as_size, known_ints
from ingest.ops.rules import common_dtype, normal_axis, require, require_kind, shaped

__all__ = ["ConstantOfShape", "EyeLike", "OneHot", "Range"]


def _scalar(tensor: Tensor, name: str) -> Element:
    require(tensor.size in (None, 1), f"{name} must have one element, not {tensor.size}")
    return tensor.elements[0] if tensor.elements else None


class ConstantOfShape(Op):
    value: TensorData | None = None

    def infer(self, shape: Param) -> Tensor:
        require_kind("i", shape)
        return self.unranked(shape).with_shape(as_size(size, "a dim") for size in shape.sizes())

    def unranked(self, shape: Tensor) -> Tensor:
        require(self.value is None or self.value.size == 1, "`value` must have one element")
        return Tensor(DType.FLOAT32 if self.value is None else self.value.dtype)

    def fold(self, shape: Array) -> Array:
        fill = np.float32(0) if self.value is None else self.value.numpy().reshape(())
        return np.full(shape.ravel().tolist(), fill)

    def elements(self, shape: Tensor) -> list[Element]:
        filled = self.fold(np.array(known_ints(shape), np.int64))
        return list((filled.astype(int) if filled.dtype == bool else filled).ravel().tolist())


def _float_count(start: float, limit: float, delta: float, dtype: DType) -> int | None:
    """The length of a range of floats, unless it depends on the precision in which it is worked out."""
    narrow = np.float64 if dtype is DType.FLOAT64 else np.float32
    with np.errstate(all="ignore"):
        distance = narrow(limit) - narrow(start)
        steps = ((limit - start) / delta, float(distance) / delta)
    counts = {max(math.ceil(count), 0) if math.isfinite(count) else None for count in steps}
    return counts.pop() if len(counts) == 1 else None


def _range_count(start: Element, limit: Element, delta: Element, dtype: DType) -> Dim | None:
    if isinstance(start, float) and isinstance(limit, float) and isinstance(delta, float):
        return _float_count(start, limit, delta, dtype)
    if dtype.is_float:
        distance = entries.exact(entries.aligned(lambda a, b: b - a, start, limit))
    else:
        distance = (
            (limit - start, 1) if isinstance(start, int | Expr) and isinstance(limit, int | Expr) else None
        )
    if distance is None or (step := entries.exact(delta)) is None:
        return None
    span, stride = distance[0] * step[1], step[0] * distance[1]
    if dims.at_most(stride, 0):
        span, stride = -span, -stride
    return dims.maximum(dims.ceil_divide(span, stride), 0) if dims.at_most(0, stride) else None


class Range(Op):
    stash_type: DType = DType.FLOAT32

    def infer(self, start: Param, limit: Param, delta: Param) -> Tensor:
        require_kind("if", start, limit, delta)
        dtype = common_dtype(start, limit, delta)
        step = _scalar(delta, "delta")
        require(step != 0, "delta is 0")
        count = _range_count(_scalar(start, "start"), _scalar(limit, "limit"), step, dtype)
        return Tensor(dtype, (as_size(count, "the length"),))

    def fold(self, start: Array, limit: Array, delta: Array) -> Array | None:
        count = _range_count(start.item(), limit.item(), delta.item(), DType.of(start.dtype))
        if not isinstance(count, int):
            return None
        first, step = start.reshape(()), delta.reshape(())
        values: Array = first + np.arange(count).astype(start.dtype) * step
        if start.dtype.kind == "f" and np.any(values[:-1] + step != values[1:]):
            return None  # ONNX multiplies the step and onnxruntime adds it up
        return values

    def elements(self, start: Tensor, limit: Tensor, delta: Tensor) -> Any:
        first, step = start.sizes()[0], delta.sizes()[0]
        count = self.infer(start, limit, delta).size
        if first is None or step is None or count is None or not start.dtype.is_integer:
            return None
        return [first + index * step for index in range(count)]

    def lower(self, node: Draft) -> None:
        """ONNX asks for scalars, though exporters and its own body of AffineGrid pass vectors of one."""
        node.inputs = [emitting.emit(node, "Squeeze", v) if v.rank else v for v in node.inputs]
        super().lower(node)


class EyeLike(Op):
    dtype: DType | None = None
    k: int = 0

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(self.dtype or x.dtype, shaped(x, "the input", 2))

    def fold(self, x: Array) -> Array:
        rows, columns = np.ogrid[: x.shape[0], : x.shape[1]]
        return np.asarray(columns - rows == self.k)


class OneHot(Op):
    axis_names = ("axis",)
    counts_output_axes = True

    axis: int = -1

    def infer(self, indices: Tensor, depth: Param, values: Param) -> Tensor:
        require_kind("iuf", indices, depth)
        require(values.size in (None, 2), f"values must have two elements, not {values.size}")
        count = _scalar(depth, "depth")
        if isinstance(count, float):
            count = int(count) if math.isfinite(count) else None
        elif isinstance(count, Ratio):
            count = entries.rounded(count, dims.truncate_divide)
        axis = normal_axis(self.axis, indices.rank + 1)
        return values.with_shape((*indices.shape[:axis], as_size(count, "depth"), *indices.shape[axis:]))

    def unranked(self, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
        return Tensor(values.dtype)

    def fold(self, indices: Array, depth: Array, values: Array) -> Any:
        if np.any(indices != np.trunc(indices)):
            return None
        classes = np.arange(count := int(depth.item()))
        hot = (indices[..., None] == classes) | (indices[..., None] == classes - count)
        off, on = values.ravel()
        return np.moveaxis(np.where(hot, on, off), -1, self.axis)
