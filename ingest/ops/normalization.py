"""Normalisations, the Softmax family and Dropout."""

from collections.abc import Sequence

import numpy as np

from ingest.ir import OMITTED, DType, Value
from ingest.ir.dtypes import Array
from ingest.ops import emitting
from ingest.ops.arithmetic import Add, Div, Mul, Sub
from ingest.ops.base import Draft, Emitter, Inexpressible, InvalidNode, Op, Param, SameDtype, Tensor
from ingest.ops.casting import CastLike
from ingest.ops.catalog import configure
from ingest.ops.changes import BecameInput, NewDefault
from ingest.ops.elementwise import Not, Reciprocal, Sqrt
from ingest.ops.emitting import scalar_like
from ingest.ops.logic import Less
from ingest.ops.reduction import ReduceMean
from ingest.ops.reshaping import Expand, Flatten, Reshape, Shape, Transpose
from ingest.ops.rules import normal_axis, require, same_dim, shaped

__all__ = [
    "LRN",
    "BatchNormalization",
    "Dropout",
    "GroupNormalization",
    "Hardmax",
    "InstanceNormalization",
    "LayerNormalization",
    "LogSoftmax",
    "LpNormalization",
    "MeanVarianceNormalization",
    "RMSNormalization",
    "Softmax",
]


def _reshaped(emit: Emitter, x: Value, *target: int) -> Value:
    return emit.add(Reshape(), x, emit.constant(target, DType.INT64))


def _shaped_like(emit: Emitter, x: Value, model: Value) -> Value:
    return emit.add(Reshape(allowzero=True), x, emit.add(Shape(), model))


def statistics(x: Tensor, axis: int, dtype: DType) -> Tensor:
    """What is left of `x` when the dims from `axis` on are reduced to 1."""
    if x.dims is None:
        return Tensor(dtype)
    axis = normal_axis(axis, x.rank)
    return Tensor(dtype, x.dims[:axis] + (1,) * (x.rank - axis))


class _AlongAxis(SameDtype):
    axis_names = ("axis",)

    axis: int = -1

    def infer(self, x: Tensor) -> Tensor:
        normal_axis(self.axis, x.rank)
        return x


def _is_last_in_effect(x: Value, axis: int) -> bool:
    """Whether only dims of 1 follow the axis."""
    if x.shape is None:
        return axis == -1
    return all(size == 1 for size in x.shape[normal_axis(axis, len(x.shape)) + 1 :])


class _SoftmaxFamily(_AlongAxis):
    """Before opset 13, all the dims from the axis on count as one."""

    opset_changes = (NewDefault(13, "axis", 1, -1),)

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        if node.opset >= 13:
            return None
        super().upgrade(node)
        x, axis = node.input(0), node.attributes["axis"]
        require(isinstance(axis, int), "axis must be an integer")
        if axis == -1 or _is_last_in_effect(x, axis):
            return None
        rows = node.emit.add(cls(), node.emit.add(Flatten(axis=axis), x))
        return [_shaped_like(node.emit, rows, x)]

    def lower(self, node: Draft) -> Sequence[Value] | None:
        emit, (x,) = node.emit, node.inputs
        if node.opset >= 13 or _is_last_in_effect(x, self.axis):
            return super().lower(node)
        order = list(range(emitting.known_rank(x)))
        order[self.axis], order[-1] = order[-1], order[self.axis]
        swap = Transpose(perm=tuple(order))
        return [emit.add(swap, emit.add(type(self)(), emit.add(swap, x)))]

    def shifted(self, x: Array) -> Array:
        shifted: Array = x.astype(np.float64) - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted


class Softmax(_SoftmaxFamily):
    def fold(self, x: Array) -> Array | None:
        if x.dtype.kind != "f" or not np.isfinite(x).all():
            return None
        powers = np.exp(self.shifted(x))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True))


class LogSoftmax(_SoftmaxFamily):
    def fold(self, x: Array) -> Array | None:
        if x.dtype.kind != "f" or not np.isfinite(x).all():
            return None
        shifted = self.shifted(x)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True)))


class Hardmax(_SoftmaxFamily): ...


class LpNormalization(_AlongAxis):
    p: int = 2


class BatchNormalization(Op):
    epsilon: float = 1e-5
    momentum: float = 0.9
    training_mode: bool = False

    def infer(
        self, x: Tensor, scale: Tensor, b: Tensor, input_mean: Tensor, input_var: Tensor
    ) -> tuple[Tensor, ...]:
        (channels,) = shaped(scale, "scale", 1)
        if x.dims is not None and x.rank > 1:
            channels = same_dim(x.dims[1], channels, "the channels of the input and the scale")
        return x, input_mean.with_shape([channels]), input_var.with_shape([channels])

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Before opset 14, a node trains if it has more than one output."""
        node.repeatable = not any(node.wanted[1:])
        if node.opset >= 14:
            return None
        node.attributes.pop("is_test", None)
        per_activation = not node.attributes.pop("spatial", 1) and node.input(1).rank != 1
        trains = node.attributes["training_mode"] = any(node.wanted[1:])
        if not trains and not per_activation:
            return None
        require(len(node.inputs) == 5, f"it takes 5 inputs, not {len(node.inputs)}")
        emit, op, inputs = node.emit, configure(cls, node.attributes), node.inputs
        if per_activation:
            inputs = [emit.add(Flatten(), inputs[0]), *(_reshaped(emit, given, -1) for given in inputs[1:])]
        outputs = emit.add_many(op, inputs, 3 if trains else 1)
        if any(node.wanted[3:]):
            outputs += _saved_statistics(node, inputs[0])
        if per_activation:
            outputs = [_shaped_like(emit, y, node.input(min(index, 1))) for index, y in enumerate(outputs)]
        return (outputs + [OMITTED] * len(node.wanted))[: len(node.wanted)]

    def lower(self, node: Draft) -> Sequence[Value] | None:
        """A node that trains must name all its outputs, used or not."""
        if not self.training_mode:
            return None
        # onnxruntime updates the running statistics in place, so they share no constant with another input.
        for index in (3, 4):
            if (data := node.inputs[index].data) is not None:
                node.inputs[index] = node.emit.constant(data)
        node.wanted = [True] * (3 if node.opset >= 14 else 5)
        if node.opset < 14:
            del node.attributes["training_mode"]
        return None


def _saved_statistics(node: Draft, x: Value) -> list[Value]:
    """A batch's mean per channel and, as in onnxruntime, its inverse standard deviation."""
    emit, epsilon = node.emit, node.attributes.get("epsilon", 1e-5)
    x, axes = _reshaped(emit, x, 0, 0, -1), emit.constant([0, 2], DType.INT64)
    mean = emit.add(ReduceMean(), x, axes)
    centred = emit.add(Sub(), x, mean)
    variance = emit.add(ReduceMean(keepdims=False), emit.add(Mul(), centred, centred), axes)
    padded = emit.add(Add(), variance, scalar_like(node, epsilon, x))
    return [_reshaped(emit, mean, -1), emit.add(Reciprocal(), emit.add(Sqrt(), padded))]


class InstanceNormalization(SameDtype):
    epsilon: float = 1e-5

    def infer(self, x: Tensor, scale: Tensor, b: Tensor) -> Tensor:
        require(x.rank >= 2, f"the input needs rank 2 or more, not {x.rank}")
        same_dim(x.shape[1], shaped(scale, "scale", 1)[0], "the channels of the input and the scale")
        return x


class GroupNormalization(SameDtype):
    num_groups: int
    epsilon: float = 1e-5
    stash_type: DType = DType.FLOAT32

    def infer(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        require(self.num_groups > 0, "num_groups must be positive")
        require(x.rank >= 2, f"the input needs rank 2 or more, not {x.rank}")
        return x

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Before opset 21, the scale and the bias have an entry per group, not per channel."""
        if node.opset >= 21:
            return None
        emit, groups = node.emit, node.attributes.get("num_groups")
        if not isinstance(groups, int) or groups <= 0:
            raise InvalidNode("num_groups must be positive")
        channels = emit.add(Shape(start=1, end=2), node.input(0))
        members = emit.add(Div(), channels, emit.constant([groups], DType.INT64))
        for index in (1, 2):
            spread = emit.add(Expand(), _reshaped(emit, node.input(index), groups, 1), members)
            node.set_input(index, emit.add(Reshape(), spread, channels))
        return None


class OverTrailingAxes(Op):
    """A normalisation over all the dims from `axis` on."""

    axis_names = ("axis",)

    axis: int = -1
    epsilon: float = 1e-5
    stash_type: DType = DType.FLOAT32


class LayerNormalization(OverTrailingAxes):
    def infer(self, x: Tensor, scale: Tensor, b: Tensor | None = None) -> tuple[Tensor, ...]:
        reduced = statistics(x, self.axis, self.stash_type)
        return x, reduced, reduced

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Before opset 17 it is onnxruntime's, whose output has the dtype of the scale."""
        given = [node.input(0).dtype, dtype := node.input(1).dtype]
        if node.opset >= 17 or given[0] is dtype or not all(given):
            return None
        wide = DType.FLOAT64 if DType.FLOAT64 in given else DType.FLOAT32
        inputs = [emitting.cast(node, value, wide) for value in node.inputs]
        y, *rest = node.emit.add_many(configure(cls, node.attributes), inputs, len(node.wanted))
        return [emitting.cast(node, y, dtype), *rest]


class RMSNormalization(OverTrailingAxes):
    def infer(self, x: Tensor, scale: Tensor) -> Tensor:
        if x.dims is not None:
            normal_axis(self.axis, x.rank)
        return x.with_dtype(scale.dtype)


class MeanVarianceNormalization(SameDtype):
    axis_names = ("axes",)

    axes: tuple[int, ...] = (0, 2, 3)
    epsilon: float = 1e-9

    def infer(self, x: Tensor) -> Tensor:
        return x

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Before opset 9 it had two flags, which onnxruntime reads so."""
        if node.opset >= 9:
            return None
        if node.attributes.pop("across_channels", 0):
            node.attributes["axes"] = (0, 1, 2, 3)
        if node.attributes.pop("normalize_variance", 1):
            return None
        mean = emitting.emit(node, "ReduceMean", node.input(0), node.attributes.get("axes", (0, 2, 3)))
        return [node.emit.add(Sub(), node.input(0), mean)]

    def lower(self, node: Draft) -> None:
        node.attributes["axes"] = self.axes  # onnx's checker does not find the default


class LRN(SameDtype):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def infer(self, x: Tensor) -> Tensor:
        require(self.size > 0, "size must be positive")
        return x


class Dropout(Op):
    pure = False  # whether it trains is an input
    opset_changes = (BecameInput(12, "ratio", 1, "number", DType.FLOAT32),)

    seed: int | None = None

    def infer(
        self, data: Tensor, ratio: Param | None = None, training_mode: Param | None = None
    ) -> tuple[Tensor, Tensor]:
        return data, data.with_dtype(DType.BOOL)

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        if node.opset >= 12:
            return None
        emit, trains = node.emit, node.opset < 7 and not node.attributes.pop("is_test", 0)
        super().upgrade(node)
        if trains:
            node.set_input(2, emit.constant(True, DType.BOOL))
        if not any(node.wanted[1:]):
            return None
        output, mask = emit.add_many(configure(cls, node.attributes), node.inputs, 2)
        if not trains:
            mask = emit.add(Not(), mask)  # these versions leave the mask unfilled: zeros, in onnxruntime
        return [output, emit.add(CastLike(), mask, output) if node.opset < 10 else mask]

    def lower(self, node: Draft) -> Sequence[Value] | None:
        if node.opset >= 12:
            return None
        emit, x, ratio, trains = node.emit, node.inputs[0], node.input(1), node.input(2)
        if trains is not OMITTED and any(emitting.known_numbers(trains, "training_mode")):
            raise Inexpressible("it cannot train")
        if any(node.wanted[1:]):
            return [emit.add(self, x), emit.add(Not(), emit.add(Less(), x, x))]
        node.attributes = {}
        node.inputs = [x, ratio] if ratio.is_constant and ratio.dtype is DType.FLOAT32 else [x]
        return super().lower(node)
