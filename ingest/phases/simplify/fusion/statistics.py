"""Means and variances, as exporters write them."""

from __future__ import annotations

import math

import msgspec

from ingest import ops
from ingest.ir import Node, Shape, Value, dims
from ingest.phases.simplify.fusion.algebra import is_about, product
from ingest.phases.simplify.matching import either_way, filling, ints, made_by, scalar, unviewed

_AVERAGING = (ops.ReduceMean, ops.GlobalAveragePool)
_SUMMING = (ops.ReduceSum, ops.ReduceSumSquare)


class Moment(msgspec.Struct, frozen=True):
    """The mean of `x ** power` over `axes`. If it is `centred`, x has had its own mean taken off."""

    x: Value
    axes: tuple[int, ...]
    power: int
    centred: bool = False

    def lines_up(self, value: Value) -> bool:
        """Whether `value`, which has this moment's elements in their order, broadcasts them back to x."""
        shape, given = self.x.shape or (), value.shape
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))
        if given is None or len(given) != len(kept):
            return False
        # A lone dim must be the same, however it is written.
        return given == kept or (_long_axes(given) == _long_axes(kept) and len(_long_axes(kept)) == 1)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _axes(reduction: Node) -> tuple[int, ...] | None:
    rank = reduction.inputs[0].rank
    given = (
        range(2, rank or 0) if isinstance(reduction.op, ops.GlobalAveragePool) else ints(reduction.input(1))
    )
    return tuple(sorted({axis % rank for axis in given})) if given and rank else None


def _is_ones(value: Value, like: Value) -> bool:
    return filling(unviewed(value)) == 1 and value.shape == like.shape


def _unguarded(value: Value) -> Value:
    """a / b, of Keras' Where(b == 0, 0, a / b). Its b is a count, which is 0 only where x is empty."""
    guard = made_by(value, ops.Where)
    test = guard and made_by(guard.inputs[0], ops.Equal)
    quotient = guard and made_by(guard.inputs[2], ops.Div)
    if guard is None or test is None or quotient is None or scalar(guard.inputs[1]) != 0:
        return value
    is_count = test.inputs[0] is quotient.inputs[1] and made_by(test.inputs[0], ops.ReduceSum)
    return guard.inputs[2] if is_count and scalar(test.inputs[1]) == 0 else value


def _mean(value: Value) -> Moment | None:
    found = product(_unguarded(unviewed(value)))
    above, below = ([v for v, power in found.powers.items() if power == sign] for sign in (1, -1))
    if len(above) != 1 or len(below) > 1 or len(found.powers) > 1 + len(below):
        return None
    reduction = made_by(unviewed(above[0]), (*_AVERAGING, *_SUMMING))
    if reduction is None or (axes := _axes(reduction)) is None:
        return None
    terms, share = reduction.inputs[0], found.coefficient
    count = 1 if isinstance(reduction.op, _AVERAGING) else dims.product((terms.shape or ())[a] for a in axes)
    for divisor in below:
        counter = made_by(divisor, ops.ReduceSum)
        if divisor.shape != above[0].shape:
            return None
        if number := filling(divisor):
            share /= number
        elif counter and count != 1 and _axes(counter) == axes and _is_ones(counter.inputs[0], terms):
            count = 1
        else:
            return None
    if not isinstance(count, int) or not is_about(share * count, 1, value.dtype):
        return None
    if isinstance(reduction.op, ops.ReduceSumSquare):
        return Moment(terms, axes, 2)
    if (weighing := made_by(terms, ops.Mul)) is not None:
        terms = next((x for x, weights in either_way(weighing) if _is_ones(weights, x)), terms)
    return Moment(terms, axes, 1)


def is_mean_of(value: Value, x: Value, axes: tuple[int, ...]) -> bool:
    return _mean(value) == Moment(x, axes, 1)


def deviating(value: Value, axes: tuple[int, ...]) -> Value | None:
    """x, of x - mean(x)."""
    if (difference := made_by(value, ops.Sub)) is None:
        return None
    x, mean = difference.inputs
    return x if is_mean_of(mean, x, axes) and Moment(x, axes, 1).lines_up(mean) else None


def _mean_square(value: Value) -> Moment | None:
    if (found := _mean(value)) is None or found.power == 2:
        return found
    base = product(found.x).sole(2)
    return Moment(base, found.axes, 2) if base is not None and base.shape == found.x.shape else None


def spread(value: Value) -> Moment | None:
    """`value` as a mean square, or as a variance."""
    value = unviewed(value)
    if (floor := made_by(value, ops.Max)) is not None and len(floor.inputs) == 2:
        value = next((x for x, zero in either_way(floor) if scalar(zero) == 0), value)
    if (difference := made_by(value, ops.Sub)) is not None:  # mean(x * x) - mean(x) ** 2
        squares, square = difference.inputs
        found, mean = _mean_square(squares), product(square).sole(2)
        if found is None or mean is None or squares.shape is None or squares.shape != square.shape:
            return None
        return Moment(found.x, found.axes, 2, centred=True) if is_mean_of(mean, found.x, found.axes) else None
    if (found := _mean_square(value)) is None or (difference := made_by(found.x, ops.Sub)) is None:
        return found
    if (x := deviating(found.x, found.axes)) is not None:
        return Moment(x, found.axes, 2, centred=True)
    # Written out again with a scale, onnxruntime would take even mean - x for a LayerNormalization.
    return None if any(made_by(operand, ops.ReduceMean) for operand in difference.inputs) else found


def inverse_deviation(value: Value, power: int) -> tuple[Moment, float] | None:
    """The spread and the epsilon, if this power of `value` is 1 / sqrt(spread + epsilon)."""
    if (root := made_by(value, (ops.Sqrt, ops.Pow))) is None:
        return None
    if power * (0.5 if isinstance(root.op, ops.Sqrt) else scalar(root.inputs[1]) or 0) != -0.5:
        return None
    shifted = made_by(root.inputs[0], ops.Add)
    readings = [(x, scalar(e)) for x, e in either_way(shifted)] if shifted else [(root.inputs[0], 0.0)]
    for under, epsilon in readings:
        if epsilon is not None and 0 <= epsilon < math.inf and (found := spread(under)) is not None:
            return (found, epsilon) if found.lines_up(under) else None
    return None
