"""Operators that only name a value. Neither outlives conversion, unless a graph output needs the name."""

from collections.abc import Sequence
from typing import Any

from ingest.ir import DType, SparseData, TensorData, Type, Value
from ingest.ir.dtypes import Array
from ingest.ops.base import Draft, Fact, Op, Tensor
from ingest.ops.catalog import configure
from ingest.ops.rules import require

__all__ = ["Constant", "Identity"]

_LITERALS = {"value_float": DType.FLOAT32, "value_int": DType.INT64, "value_string": DType.STRING}


class Constant(Op):
    value: TensorData | None = None
    sparse_value: SparseData | None = None
    value_float: float | None = None
    value_floats: tuple[float, ...] | None = None
    value_int: int | None = None
    value_ints: tuple[int, ...] | None = None
    value_string: str | None = None
    value_strings: tuple[str, ...] | None = None

    def infer(self) -> None:
        """Never asked: `upgrade` replaces the node."""

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value]:
        require(len(node.attributes) == 1 and not node.inputs, "it needs exactly one value and no input")
        ((name, value),) = node.attributes.items()
        if name not in ("value", "sparse_value") or not isinstance(value, TensorData):
            value = getattr(configure(cls, node.attributes), name)
        return [node.emit.constant(value, _LITERALS.get(name.removesuffix("s")))]


class Identity(Op):
    def infer(self, input: Tensor | Type) -> Fact:
        return input

    def elements(self, input: Any) -> Array | None:
        return input.symbolic() if isinstance(input, Tensor) else None
