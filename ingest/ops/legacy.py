"""Pieces of upgrades that several families need."""

import numpy as np

from ingest.ir import DType, MemoryData, Value
from ingest.ops import catalog
from ingest.ops.base import Draft
from ingest.ops.rules import require


def emit(node: Draft, name: str, *inputs: Value, **attributes: object) -> Value:
    """Add an operator by its name, since its family may itself import the caller's."""
    cls = catalog.find("", name)
    assert cls is not None
    return node.emit.add(catalog.configure(cls, attributes), *inputs)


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
