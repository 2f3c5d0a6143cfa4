"""The one form of the axes that an operator names in `Op.axis_names`: given, and counted from the front."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ingest.ir.dtypes import Array
from ingest.ir.operator import formal_inputs, per_class
from ingest.ops.base import Fact, NotKnown, Op


@per_class
def axis_inputs(cls: type[Op]) -> dict[str, int]:
    """The position of each of the class's `axis_names` that is an input. The others are attributes."""
    formals = enumerate(formal_inputs(cls))
    return {formal.name: index for index, formal in formals if formal.name in cls.axis_names}


def axis_attributes(op: Op) -> Iterator[str]:
    return (name for name in op.axis_names if name not in axis_inputs(type(op)))


def from_front(axis: int, rank: int) -> int:
    """An axis that is out of range stays: an operator may ignore it, as quantisation by one scale does."""
    return axis + rank if -rank <= axis < 0 else axis


def explicit_axes(op: Op, given: Array | None, inputs: Sequence[Fact]) -> Array | None:
    """The one form of the axes `given`, as far as the facts of the inputs decide it."""
    axes = given
    with suppress(NotKnown):
        if (given is None or not given.size) and (implied := op.implied_axes(*inputs)) is not None:
            axes = np.asarray(implied) if np.size(implied) else given
        if axes is not None and (axes < 0).any():
            rank = (op.infer(*inputs) if op.counts_output_axes else inputs[0]).rank  # type: ignore[union-attr]
            counted = [from_front(axis, rank) for axis in axes.ravel().tolist()]
            axes = np.array(counted, axes.dtype).reshape(axes.shape)
    return axes


def explicit_attribute(
    op: Op, given: int | tuple[int, ...] | None, inputs: Sequence[Fact]
) -> int | tuple[int, ...] | None:
    """`explicit_axes` for the value of an attribute."""
    axes = explicit_axes(op, None if given is None else np.array(given, np.int64), inputs)
    return None if axes is None else tuple(axes.tolist()) if axes.ndim else int(axes)
