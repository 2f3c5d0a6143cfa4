"""What the operators that only move elements about have in common."""

from typing import Any, ClassVar

import numpy as np

from ingest.ir import Dim, Expr, dims
from ingest.ir.dtypes import Array
from ingest.ops.base import NotKnown, SameDtype, Tensor
from ingest.ops.rules import require


class Movement(SameDtype):
    """An operator whose `fold` never looks at the data, and so moves symbolic elements as well."""

    data_inputs: ClassVar[tuple[int, ...]] = (0,)

    def elements(self, *inputs: Tensor | None) -> Any:
        if not any(tensor and tensor.elements for i, tensor in enumerate(inputs) if i in self.data_inputs):
            return None
        arrays = [
            tensor and (tensor.symbolic() if index in self.data_inputs else known_array(tensor))
            for index, tensor in enumerate(inputs)
        ]
        return self.fold(*arrays)


def known_ints(tensor: Tensor) -> tuple[int, ...]:
    """The elements of an integer tensor. Leaves the rule unless all are known."""
    if (known := tensor.ints()) is None:
        raise NotKnown
    return known


def known_array(tensor: Tensor) -> Array:
    return np.array(known_ints(tensor), np.int64).reshape(tensor.type.static_shape or ())


def as_size(entry: object, what: str) -> Dim:
    """An element as a dim: a new one if it is not known."""
    if not isinstance(entry, int | Expr):
        return dims.unknown()
    require(not dims.at_most(entry, -1), f"{what} must not be negative, but is {entry}")
    return entry
