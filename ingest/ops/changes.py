"""The kinds of change between opsets. Each gives both the upgrade and the way back."""

from typing import Any, Literal

import numpy as np

from ingest.ir import OMITTED, DType
from ingest.ops.base import Draft, Inexpressible, OpsetChange
from ingest.ops.emitting import known_numbers, known_rank, scalar_like


class BecameInput(OpsetChange, frozen=True):
    """An attribute that is now the input at `index`."""

    name: str
    index: int
    form: Literal["list", "number", "vector of one"] = "list"
    dtype: DType | None = DType.INT64
    """None for that of the first input."""

    def upgrade(self, node: Draft) -> None:
        if self.name not in node.attributes:
            return
        if self.dtype is None:
            node.set_input(self.index, scalar_like(node, node.attributes.pop(self.name), node.input(0)))
            return
        if self.form == "vector of one":
            node.attributes[self.name] = [node.attributes[self.name]]
        node.move_to_input(self.name, self.index, self.dtype)

    def lower(self, node: Draft) -> None:
        if (value := node.input(self.index)) is OMITTED:
            return
        numbers = known_numbers(value, self.name)
        if self.dtype is not DType.INT64 and not all(map(_fits_float32, numbers)):
            raise Inexpressible(f"`{self.name}` must be a float32")
        if numbers:
            node.attributes[self.name] = numbers if self.form == "list" else numbers[0]
        node.set_input(self.index, OMITTED)


def _fits_float32(number: float) -> bool:
    with np.errstate(over="ignore"):
        return isinstance(number, float) and float(np.float32(number)) == number


class NewDefault(OpsetChange, frozen=True):
    """An attribute whose default was `old`, or that did not exist and was always `old`."""

    name: str
    old: Any
    new: Any

    def upgrade(self, node: Draft) -> None:
        node.attributes.setdefault(self.name, self.old)

    def lower(self, node: Draft) -> None:
        value = node.attributes.setdefault(self.name, self.new)
        if np.float32(value) == np.float32(self.old) if isinstance(value, float) else value == self.old:
            del node.attributes[self.name]


class NewNames(OpsetChange, frozen=True):
    """An attribute whose values were called otherwise."""

    name: str
    old_to_new: dict[str, str]

    def upgrade(self, node: Draft) -> None:
        self._rename(node, self.old_to_new)

    def lower(self, node: Draft) -> None:
        self._rename(node, {new: old for old, new in self.old_to_new.items()})

    def _rename(self, node: Draft, names: dict[str, str]) -> None:
        if isinstance(value := node.attributes.get(self.name), str):
            node.attributes[self.name] = names.get(value, value)


class NewValues(OpsetChange, frozen=True):
    """Values that an attribute could not have."""

    name: str
    values: tuple[str, ...]

    def lower(self, node: Draft) -> None:
        if (value := node.attributes.get(self.name)) in self.values:
            raise Inexpressible(f"`{self.name}` cannot be {value!r}")


class NegativeAxes(OpsetChange, frozen=True):
    """An attribute with axes of the first input, which could not count from the back."""

    name: str
    adds_axes: bool = False

    def lower(self, node: Draft) -> None:
        given = node.attributes.get(self.name, ())
        axes = given if isinstance(given, tuple) else (given,)
        if min(axes, default=0) < 0:
            rank = known_rank(node.input(0)) + len(axes) * self.adds_axes
            axes = tuple(axis % rank for axis in axes)
            node.attributes[self.name] = axes if isinstance(given, tuple) else axes[0]
