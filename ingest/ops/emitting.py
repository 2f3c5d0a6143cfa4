"""What upgrades and lowerings build with."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ingest.ir import OMITTED, DType, MemoryData, Value
from ingest.ops import catalog
from ingest.ops.base import Draft, Inexpressible
from ingest.ops.rules import require

Operand: TypeAlias = Value | int | Sequence[int]
"""A value, or the contents of an int64 constant."""


def emit(node: Draft, name: str, /, *inputs: Operand, **attributes: object) -> Value:
    """Add an operator by its name, since its family may itself import the caller's."""
    cls = catalog.find("", name)
    assert cls is not None
    values = [x if isinstance(x, Value) else node.emit.constant(x, DType.INT64) for x in inputs]
    return node.emit.add(catalog.configure(cls, attributes), *values)


def known_numbers(value: Value, name: str) -> tuple[Any, ...]:
    if value.is_constant:
        return tuple(value.numpy().ravel().tolist())
    if value.elements is None or not all(type(entry) is int for entry in value.elements):
        raise Inexpressible(f"`{name}` must be constant")
    return value.elements


def known_rank(value: Value) -> int:
    if value.rank is None:
        raise Inexpressible("the rank of its input must be known")
    return value.rank


def known_dtype(value: Value) -> DType:
    if not value.dtype:
        raise Inexpressible("the dtype of its input must be known")
    return value.dtype


def cast(node: Draft, value: Value, dtype: DType) -> Value:
    return value if value is OMITTED or value.dtype is dtype else emit(node, "Cast", value, to=dtype)


def scalar_like(node: Draft, number: float, like: Value) -> Value:
    """A float attribute as a scalar of another value's dtype."""
    require(isinstance(number, int | float), "an attribute that must be a number is not")
    if not like.dtype.is_float:
        return emit(node, "CastLike", node.emit.constant(number, DType.FLOAT32), like)
    with np.errstate(over="ignore"):
        return node.emit.constant(np.array(number, np.float32).astype(like.dtype.numpy))


def rank_vector(node: Draft, value: Value) -> Value:
    return emit(node, "Shape", emit(node, "Shape", value))


def ones(node: Draft, count: Value) -> Value:
    return emit(node, "ConstantOfShape", count, value=MemoryData.of([1], DType.INT64))


def aligned_at(node: Draft, axis: int) -> Value:
    """The second input with trailing 1s, so that it broadcasts against the first from `axis` on."""
    a, b = node.input(0), node.input(1)
    if b.rank == 0:
        return b
    if a.rank is not None and b.rank is not None:
        end = a.rank - axis if axis >= 0 else -axis
        axes = range(b.rank, min(end, a.rank))
        return emit(node, "Unsqueeze", b, node.emit.constant(axes, DType.INT64)) if axes else b
    reach = node.emit.constant([-axis], DType.INT64)
    if axis >= 0:
        reach = emit(node, "Add", rank_vector(node, a), reach)
    missing = emit(node, "Sub", reach, rank_vector(node, b))
    trailing = ones(node, emit(node, "Max", missing, node.emit.constant([0], DType.INT64)))
    target = emit(node, "Concat", emit(node, "Shape", b), trailing, axis=0)
    return emit(node, "Reshape", b, target, allowzero=True)
