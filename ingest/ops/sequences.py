"""Operators on sequences of tensors."""

from functools import reduce

from ingest.ir import Dim, DType, SequenceType, TensorType, dims
from ingest.ops.base import Draft, Op, Param, Tensor
from ingest.ops.operands import given_size
from ingest.ops.rules import common_dtype, normal_axis, replaced, require, require_rank

__all__ = [
    "ConcatFromSequence",
    "SequenceAt",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SequenceLength",
    "SplitToSequence",
]


def _member(sequence: SequenceType) -> Tensor:
    """Any one element. A dim that is not resolved may be another in each."""
    if not isinstance(sequence.element, TensorType):
        return Tensor(DType.UNDEFINED)
    element = sequence.element.map_dims(lambda dim: dim if dims.is_resolved(dim) else dims.unknown())
    return Tensor(element.dtype, element.shape)


def _either(a: Tensor, b: Tensor) -> Tensor:
    dtype = common_dtype(a, b)
    if a.dims is None or b.dims is None or a.rank != b.rank:
        return Tensor(dtype)
    return Tensor(dtype, tuple(m if m == n else dims.unknown() for m, n in zip(a.dims, b.dims, strict=True)))


def _longer(sequence: SequenceType, change: int) -> Dim | None:
    return None if sequence.length is None else sequence.length + change


class SequenceEmpty(Op):
    dtype: DType | None = None

    def infer(self) -> SequenceType:
        return SequenceType(TensorType(self.dtype or DType.FLOAT32), 0)


class SequenceConstruct(Op):
    def infer(self, *inputs: Tensor) -> SequenceType:
        return SequenceType(reduce(_either, inputs).type, len(inputs))


class SequenceInsert(Op):
    def infer(self, sequence: SequenceType, tensor: Tensor, position: Param | None = None) -> SequenceType:
        element = tensor if sequence.length == 0 else _either(_member(sequence), tensor)
        return SequenceType(element.type, _longer(sequence, 1))


class SequenceErase(Op):
    def infer(self, sequence: SequenceType, position: Param | None = None) -> SequenceType:
        # An empty sequence is no fault here: it may be the first guess at what a loop carries.
        return SequenceType(sequence.element, None if sequence.length == 0 else _longer(sequence, -1))


class SequenceAt(Op):
    def infer(self, sequence: SequenceType, position: Param) -> Tensor:
        return _member(sequence)


class SequenceLength(Op):
    def infer(self, sequence: SequenceType) -> Tensor:
        return Tensor(DType.INT64, ())

    def elements(self, sequence: SequenceType) -> list[Dim | None]:
        return [sequence.length]


class ConcatFromSequence(Op):
    axis_names = ("axis",)
    counts_output_axes = True

    axis: int
    new_axis: bool = False

    def infer(self, sequence: SequenceType) -> Tensor:
        element = _member(sequence)
        if element.dims is None:
            return element
        count = dims.unknown() if sequence.length is None else sequence.length
        axis = normal_axis(self.axis, element.rank + self.new_axis)
        if self.new_axis:
            return element.with_shape((*element.dims[:axis], count, *element.dims[axis:]))
        size = element.dims[axis]
        return element.with_shape(
            replaced(element.dims, axis, count * size if dims.is_resolved(size) else dims.unknown())
        )


class SplitToSequence(Op):
    axis_names = ("axis",)

    axis: int = 0
    keepdims: bool = True

    def infer(self, x: Tensor, split: Param | None = None) -> SequenceType:
        size = x.shape[normal_axis(self.axis, x.rank)]
        if split is None:
            return SequenceType(x.with_shape(replaced(x.shape, self.axis, *[1] * self.keepdims)).type, size)
        require_rank(split, "split", 0, 1)
        piece: Dim = dims.unknown()
        count: Dim | None = None
        if split.dims == ():
            step = given_size(split, "split")
            require(step != 0, "split must be positive")
            count = dims.ceil_divide(size, step)
            piece = step if size % step == 0 else size if count == 1 else piece
        elif split.dims is not None:
            count = split.dims[0]
            pieces = set(split.sizes() if split.elements else ())
            if len(pieces) == 1 and (only := pieces.pop()) is not None:
                piece = only
        # With a scalar split, onnxruntime obeys keepdims and the specification does not.
        ranked = self.keepdims or split.dims
        return SequenceType(x.with_shape(replaced(x.shape, self.axis, piece) if ranked else None).type, count)

    def unranked(self, x: Tensor, split: Tensor | None = None) -> SequenceType:
        return SequenceType(TensorType(x.dtype))

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        # PyTorch's `unbind` counts on onnxruntime's reading, which leaving the split out says plainly.
        split = node.input(1)
        if node.attributes.get("keepdims") == 0 and split.shape == () and split.elements == (1,):
            del node.inputs[1]
