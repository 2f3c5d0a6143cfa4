"""Expansions of the operators that accumulate along an axis."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import (
    Table,
    around_axis,
    in_float32,
    known_number,
    like,
    padded_axis,
    repeated,
    reshaped,
)
from ingest.ir import Node
from ingest.ops.axes import from_front
from ingest.ops.emitting import known_rank
from ingest.ops.rules import INT64_MAX
from ingest.tracing.traced import Traced


def _delayed(x: Traced, axis: int, distance: Any, fill: float) -> Any:
    """`x` moved up along the axis, with `fill` in the places that become free."""
    padded = padded_axis(x, axis, distance, 0, like(x, fill))
    return ops.Slice()(padded, [0], [-distance], [axis])


def _by_doubling(x: Traced, axis: int, combine: Callable[[Any, Any], Any], neutral: float) -> Any:
    """In log2(n) passes, each of which doubles how many elements every result holds."""

    def step(distance: Any, y: Traced) -> Any:
        return reshaped(combine(y, _delayed(y, axis, distance, neutral)), x.shape)

    if isinstance(size := x.shape[axis], int):
        for power in range(max(size - 1, 0).bit_length()):
            x = step(1 << power, x)
        return x
    loop = ops.Loop(body=lambda _, going, distance, y: (2 * distance < size, 2 * distance, step(distance, y)))
    return loop(None, size > 1, 1, x)[1]


def _products(x: Any, axis: int) -> Any:
    """One after the other, since the product of a later run may overflow where no result does."""
    rows = np.moveaxis(x, axis, 0)
    ones = ops.Expand()(like(x, 1), ops.Shape(start=1)(rows))
    _, products = repeated(rows.shape[0], lambda trip, so_far: [so_far * rows[trip]] * 2, ones)
    return np.moveaxis(reshaped(products, rows.shape), 0, axis)


@in_float32
def accumulated(node: Node, x: Traced, axis: Traced) -> Any:
    """CumSum or CumProd."""
    op = cast(ops.CumSum | ops.CumProd, node.op)
    if (given := known_number(axis)) is None or x.value.rank is None:
        return ops.Reshape(allowzero=True)(_along(op, around_axis(x, axis)[0], 1), ops.Shape()(x))
    return _along(op, x, from_front(given, x.ndim))


def _along(op: ops.CumSum | ops.CumProd, x: Traced, axis: int) -> Any:
    is_sum = isinstance(op, ops.CumSum)

    def directed(y: Traced) -> Any:
        return ops.Slice()(y, [-1], [-INT64_MAX], [axis], [-1]) if op.reverse else y

    x = _delayed(directed(x), axis, 1, 0 if is_sum else 1) if op.exclusive else directed(x)
    return directed(_by_doubling(x, axis, ops.Add(), 0) if is_sum else _products(x, axis))


@in_float32
def log_cum_sum_exp(node: Node, x: Traced) -> Any:
    """ONNX's body is a Scan, with a trip for each element."""
    axis = from_front(cast(ops.LogCumSumExp, node.op).axis, known_rank(x.value))
    return _by_doubling(x, axis, np.logaddexp, -np.inf)


TABLE: Table = {ops.CumSum: accumulated, ops.CumProd: accumulated, ops.LogCumSumExp: log_cum_sum_exp}
