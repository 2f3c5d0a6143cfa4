"""(x - mean) / sqrt(variance + epsilon) * scale + bias and its kin become one operator."""

from __future__ import annotations

import math
from collections.abc import Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from ingest import ops
from ingest.ir import DType, MemoryData, Node, Shape, Value, dims
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.fusion.algebra import ROUNDING, product, work_between
from ingest.phases.simplify.fusion.statistics import Moment, deviating, inverse_deviation, is_mean_of, spread
from ingest.phases.simplify.matching import VIEWS, either_way, filling, has_one_use, made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_MOST_MADE_PARAMETERS = 1 << 16


class _Norm(msgspec.Struct, frozen=True):
    """A normalisation, as far as it has been read."""

    x: Value
    shape: Shape
    epsilon: float
    centred: bool
    channels: range
    """The axes along which the scale and the bias vary. Without `groups`, it normalises over them."""
    groups: int | None = None
    scale: Value | None = None
    bias: Value | None = None
    view: Node | None = None
    """The view of the result that gives it `shape`. It is applied to x instead."""
    narrow: Value | None = None
    """What x was cast from, if the result is cast back."""

    @property
    def sizes(self) -> list[int]:
        return [size for axis in self.channels if isinstance(size := self.shape[axis], int)]

    def fits(self, parameter: Value) -> bool:
        """Whether this has one entry for each channel."""
        rank, given = len(self.shape), parameter.shape
        wanted = tuple(size if axis in self.channels else 1 for axis, size in enumerate(self.shape))
        return given is not None and (1,) * (rank - len(given)) + given == wanted


def _of_moment(moment: Moment, epsilon: float) -> _Norm | None:
    shape = moment.x.shape or ()
    rank, long = len(shape), [axis for axis in moment.axes if shape[axis] != 1] or [moment.axes[-1]]
    groups = None
    if all(axis in long or shape[axis] == 1 for axis in range(long[0], rank)):
        channels = range(long[0], rank)
    elif moment.centred and rank > 3 and moment.axes == (*range(1, rank - 2), rank - 1):
        channels, groups = range(rank - 2, rank), shape[-2]  # Keras splits its last axis into the groups
    elif len(long) == 1:
        channels = range(long[0], long[0] + 1)
    else:
        return None
    norm = _Norm(moment.x, shape, epsilon, moment.centred, channels, groups)
    return norm if len(norm.sizes) == len(channels) and 0 not in norm.sizes else None


def _over_deviation(value: Value) -> tuple[_Norm, Moment, list[Value]] | None:
    """Reads a product that divides by a deviation, and gives its other factors too."""
    found = product(value)
    for factor, power in found.powers.items() if found.coefficient == 1 else ():
        if (inverse := inverse_deviation(factor, power)) is not None:
            others = [other for other in found.powers if other is not factor]
            norm = _of_moment(*inverse) if all(found.powers[other] == 1 for other in others) else None
            return None if norm is None else (norm, inverse[0], others)
    return None


def _with_scale(norm: _Norm, factors: list[Value]) -> _Norm | None:
    if not factors:
        return norm
    return replace(norm, scale=factors[0]) if len(factors) == 1 and norm.fits(factors[0]) else None


def _quotient(value: Value) -> _Norm | None:
    """(x - mean) / deviation, or x / root mean square."""
    if (found := _over_deviation(value)) is None:
        return None
    norm, moment, factors = found
    for factor in factors:
        if (deviating(factor, moment.axes) if norm.centred else factor) is norm.x:
            return _with_scale(norm, [other for other in factors if other is not factor])
    return None


def _distributed(node: Node) -> _Norm | None:
    """TensorFlow's x * k + (bias - mean * k), where k is scale / deviation."""
    for scaled, offset in either_way(node):
        bias, sign = None, -1
        if (difference := made_by(offset, ops.Sub)) is not None:
            (bias, offset), sign = difference.inputs, 1
        first, second = made_by(scaled, ops.Mul), made_by(offset, ops.Mul)
        for x, k in either_way(first) if first and second else ():
            mean = next((mean for mean, same in either_way(second or node) if same is k), None)
            if mean is not None and sign < 0:
                mean = negation.inputs[0] if (negation := made_by(mean, ops.Neg)) else None
            if mean is None or (found := _over_deviation(k)) is None:
                continue
            norm, moment, factors = found
            is_own = (
                norm.centred and norm.x is x and is_mean_of(mean, x, moment.axes) and moment.lines_up(mean)
            )
            if is_own and (bias is None or norm.fits(bias)):
                return _with_scale(replace(norm, bias=bias), factors)
    return None


def _is_plain(node: Node) -> bool:
    return filling(node.inputs[1]) == 1 and filling(node.inputs[2]) == 0


def _by_own_statistics(op: ops.BatchNormalization, node: Node) -> _Norm | None:
    """Keras makes a channel of each row, and hands BatchNormalization that row's mean and variance."""
    x, _, _, mean, variance = node.inputs
    axes = (0, *range(2, x.rank or 0))
    moment = Moment(x, axes, 2, centred=True)
    is_own = (
        not op.training_mode and _is_plain(node) and is_mean_of(mean, x, axes) and spread(variance) == moment
    )
    return _of_moment(moment, op.epsilon) if is_own else None


def _core(value: Value) -> _Norm | None:
    node = value.producer
    match node and node.op:
        case ops.Mul() | ops.Div():
            norm = _quotient(value)
        case ops.Add() if node:
            norm = _distributed(node)
        case ops.BatchNormalization() as op if node:
            norm = _by_own_statistics(op, node)
        case _:
            return None
    return norm if norm and norm.x.rank == value.rank and norm.x.dtype is value.dtype else None


def _bare(value: Value, read: Callable[[Value], _Norm | None]) -> _Norm | None:
    norm = read(value) if has_one_use(value) else None
    return norm if norm and norm.scale is None and norm.bias is None else None


def _reshaped(value: Value) -> _Norm | None:
    """A view that keeps the rows or the groups whole may as well come first."""
    if (view := made_by(value, VIEWS)) is None or not (shape := value.shape):
        return _core(value)
    instance = made_by(view.inputs[0], ops.InstanceNormalization)
    if instance is not None and isinstance(op := instance.op, ops.InstanceNormalization):
        x = instance.inputs[0]
        if (
            not isinstance(view.op, ops.Reshape)
            or min(x.rank or 0, len(shape)) < 2
            or not _is_plain(instance)
        ):
            return None
        batch, groups, *_ = x.shape or ()
        is_grouped = isinstance(groups, int) and isinstance(shape[1], int) and groups and shape[1]
        if not is_grouped or shape[1] % groups or shape[0] != batch:
            return None
        return _Norm(x, shape, op.epsilon, True, range(1, 2), groups, view=view)
    norm = _bare(view.inputs[0], _core)
    if norm is None or norm.groups or norm.channels.stop < len(norm.shape):
        return None
    for axis in reversed(range(len(shape))):
        if dims.product(shape[axis:]) == math.prod(norm.sizes):
            return replace(norm, shape=shape, channels=range(axis, len(shape)), view=view)
    return None


def _narrowed(value: Value) -> _Norm | None:
    """The operators widen half floats themselves."""
    if (narrowing := made_by(value, ops.Cast)) is None:
        return _reshaped(value)
    norm = _bare(narrowing.inputs[0], _core)
    widening = norm and made_by(norm.x, ops.Cast)
    if not norm or not widening or (narrow := widening.inputs[0]).dtype is not value.dtype:
        return None
    if value.dtype.bits != 16 or norm.x.dtype not in (DType.FLOAT32, DType.FLOAT64):
        return None
    if not norm.centred and (x := deviating(narrow, tuple(norm.channels))) is not None:
        return replace(norm, x=x, centred=True)  # PyTorch widens only once the mean is off
    return replace(norm, narrow=narrow)


def _scaled(value: Value) -> _Norm | None:
    if (norm := _narrowed(value)) is not None or (node := made_by(value, ops.Mul)) is None:
        return norm
    for inner, scale in either_way(node):
        if (norm := _bare(inner, _narrowed)) is not None and norm.fits(scale):
            return replace(norm, scale=scale)
    return None


def _shifted(value: Value) -> _Norm | None:
    if value.dtype not in ROUNDING:
        return None
    if (norm := _scaled(value)) is not None or (node := made_by(value, ops.Add)) is None:
        return norm
    for inner, bias in either_way(node):
        norm = _scaled(inner) if has_one_use(inner) else None
        if norm is not None and norm.centred and norm.bias is None and norm.fits(bias):
            return replace(norm, bias=bias)
    return None


def _input(norm: _Norm, editor: Editor) -> Value:
    x, view = norm.narrow or norm.x, norm.view
    if view is None or not isinstance(view.op, ops.Op):
        return x
    if (earlier := made_by(x, VIEWS)) is not None and earlier.inputs[0].shape == norm.shape:
        return earlier.inputs[0]
    return editor.builder.add(view.op, x, *view.inputs[1:])


def _written(norm: _Norm, dtype: DType, editor: Editor) -> tuple[ops.Op, list[Value]]:
    """The last node of the fused form. Channels are moved to where the operator wants them."""
    builder, x, rank = editor.builder, _input(norm, editor), len(norm.shape)
    is_trailing = norm.channels.stop == rank
    sizes = [math.prod(norm.sizes)] if norm.groups else norm.sizes

    def parameter(given: Value | None, default: int) -> Value:
        if given is None:
            neutral = MemoryData.of(np.full(sizes, default), dtype)
            neutral.origins = ()  # it holds no parameters
            return builder.constant(neutral)
        return (
            given if given.shape == tuple(sizes) else builder.add(ops.Reshape(), given, editor.vector(sizes))
        )

    def around(op: ops.Op, x: Value, perm: tuple[int, ...]) -> tuple[ops.Op, list[Value]]:
        moved = builder.add(op, builder.add(ops.Transpose(perm=perm), x), *parameters)
        return ops.Transpose(perm=tuple(map(perm.index, range(len(perm))))), [moved]

    parameters = [parameter(norm.scale, 1), *([parameter(norm.bias, 0)] if norm.bias or norm.groups else [])]
    op: ops.Op
    if norm.groups:
        op = ops.GroupNormalization(num_groups=norm.groups, epsilon=norm.epsilon)
        if norm.view is not None:
            return op, [x, *parameters]
        kept = [0] * (rank - 2)
        merged = builder.add(ops.Reshape(), x, editor.vector([*kept, *sizes]))
        back, inputs = around(op, merged, (0, rank - 2, *range(1, rank - 2)))
        return ops.Reshape(), [builder.add(back, *inputs), editor.vector([*kept, *norm.sizes])]
    kind = ops.LayerNormalization if norm.centred else ops.RMSNormalization
    op = kind(axis=-len(norm.channels), epsilon=norm.epsilon)
    if is_trailing:
        return op, [x, *parameters]
    return around(op, x, (*(axis for axis in range(rank) if axis not in norm.channels), *norm.channels))


def normalization(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """The longest such pattern, over channels of a static size."""
    y = node.outputs[0]
    if (norm := _shifted(y)) is None:
        return None
    if has_one_use(y) and (longer := _shifted(next(iter(y.users)).outputs[0])) and longer.x is norm.x:
        return None
    given = [value for value in (norm.scale, norm.bias) if value is not None]
    if len(given) < 1 + bool(norm.groups) and math.prod(norm.sizes) > _MOST_MADE_PARAMETERS:
        return None
    absorbed = work_between(norm.x, node, *given)
    return Instead(*_written(norm, y.dtype, editor), absorbed)


_ROOTS = (ops.Mul, ops.Div, ops.Add, ops.Cast, ops.BatchNormalization, *VIEWS)
RULES = [Rule("fuse", normalization, _ROOTS, Stage.COALESCE)]
