"""Operators that ONNX dropped and onnxruntime still runs. None outlives conversion."""

from collections.abc import Sequence
from typing import Any

from ingest.ir import DType, Value
from ingest.ops.base import Draft, Op
from ingest.ops.catalog import configure
from ingest.ops.emitting import emit, scalar_like
from ingest.ops.rules import INT64_MAX, require


class Dropped(Op):
    """A dropped operator. It is not in the catalog, so a user's class or a function may have its name."""

    def replacement(self, node: Draft, x: Value) -> Value:
        raise NotImplementedError

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value]:
        op: Any = configure(cls, node.attributes)
        require(len(node.inputs) == 1, f"it takes 1 input, not {len(node.inputs)}")
        return [op.replacement(node, node.inputs[0])]


def _times(node: Draft, x: Value, factor: float) -> Value:
    return emit(node, "Mul", x, scalar_like(node, factor, x))


class Scale(Dropped):
    scale: float = 1.0

    def replacement(self, node: Draft, x: Value) -> Value:
        return _times(node, x, self.scale)


class Affine(Dropped):
    alpha: float = 1.0
    beta: float = 0.0

    def replacement(self, node: Draft, x: Value) -> Value:
        return emit(node, "Add", _times(node, x, self.alpha), scalar_like(node, self.beta, x))


class ScaledTanh(Dropped):
    alpha: float
    beta: float

    def replacement(self, node: Draft, x: Value) -> Value:
        return _times(node, emit(node, "Tanh", _times(node, x, self.beta)), self.alpha)


class ParametricSoftplus(Dropped):
    alpha: float
    beta: float

    def replacement(self, node: Draft, x: Value) -> Value:
        return _times(node, emit(node, "Softplus", _times(node, x, self.beta)), self.alpha)


class ImageScaler(Dropped):
    scale: float = 1.0
    bias: tuple[float, ...] = ()

    def replacement(self, node: Draft, x: Value) -> Value:
        scaled = _times(node, x, self.scale)
        if not self.bias:
            return scaled
        bias = node.emit.constant([[[entry]] for entry in self.bias], DType.FLOAT32)
        return emit(
            node, "Add", scaled, bias if x.dtype is DType.FLOAT32 else emit(node, "CastLike", bias, x)
        )


class Crop(Dropped):
    border: tuple[int, ...]
    """Left, top, right and bottom."""
    scale: tuple[int, ...] = ()
    """The height and the width of the result, in place of the last two borders."""

    def replacement(self, node: Draft, x: Value) -> Value:
        require(
            len(self.border) == 4 and len(self.scale) in (0, 2), "it needs 4 borders, and 2 sizes or none"
        )
        left, top, right, bottom = self.border
        ends = (
            [top + self.scale[0], left + self.scale[1]]
            if self.scale
            else [-bottom or INT64_MAX, -right or INT64_MAX]
        )
        return emit(node, "Slice", x, [top, left], ends, [2, 3])


class DynamicSlice(Dropped):
    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value]:
        return [emit(node, "Slice", *node.inputs, **node.attributes)]


DROPPED: dict[str, type[Op]] = {cls.__name__: cls for cls in Dropped.__subclasses__()}
