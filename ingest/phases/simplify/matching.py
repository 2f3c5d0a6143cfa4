"""Questions that rules ask about values."""

from __future__ import annotations

from typing import cast

import numpy as np

from ingest import ops
from ingest.ir import OMITTED, DType, Node, TensorData, Value
from ingest.ir.watching import ask

_MOST_COMPARED_BYTES = 64 << 10
_MOST_VIEWS = 3

VIEWS = (ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze)
FLOATS = frozenset({DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, DType.FLOAT64})
"""The float types that runtimes compute in. The narrower ones only store."""


def made_by(value: Value, kinds: type | tuple[type, ...]) -> Node | None:
    """The producer of `value`, if its operator is of these kinds."""
    node = value.producer
    return node if node is not None and isinstance(node.op, kinds) else None


def unviewed(value: Value) -> Value:
    """The value before a few views, which has the same elements in the same order."""
    for _ in range(_MOST_VIEWS):
        if (view := made_by(value, VIEWS)) is not None:
            value = view.inputs[0]
    return value


def has_one_use(value: Value) -> bool:
    return len(value.users) == 1 and not value.is_output


def either_way(node: Node) -> tuple[tuple[Value, Value], ...]:
    """The two inputs of a commutative operator, in both orders."""
    a, b = node.inputs
    return (a, b), (b, a)


def keeps_shape(node: Node, value: Value) -> bool:
    """Whether the node's first output is sure to have the shape of `value`."""
    shape = value.shape
    return shape is not None and shape == node.outputs[0].shape


def ints(value: Value) -> tuple[int, ...] | None:
    """The elements of a small constant of integers."""
    if value.data is None or not value.dtype.is_integer:
        return None
    return value.elements  # type: ignore[return-value]


def is_number(dtype: DType) -> bool:
    """Whether this is a boolean, integer or float type that runtimes compute in."""
    return dtype in FLOATS or dtype is DType.BOOL or (dtype.is_integer and dtype.is_native)


_NUMBERS = frozenset(filter(is_number, DType))


def filling(value: Value) -> float | None:
    """The number that every element of `value` equals, if that is cheap to see."""
    data = value.data
    if data is None:
        if (node := value.producer) is None:
            return None
        if isinstance(node.op, ops.ConstantOfShape):
            if (data := node.op.value) is None:
                return 0
        elif not isinstance(node.op, ops.Expand) or (data := (value := node.inputs[0]).data) is None:
            return None
    if value.is_unread or data.dtype not in _NUMBERS or not 0 < data.nbytes <= _MOST_COMPARED_BYTES:
        return None
    if (element := ask(_repeated_element, data)) is None:
        return None
    number: float = np.frombuffer(element, data.dtype.numpy).item()
    return number


def _repeated_element(data: TensorData) -> bytes | None:
    width = data.dtype.bits // 8
    head = data.head(2 * width)
    element = head[:width]
    return element if head.endswith(element) and data.tobytes() == element * data.size else None


def scalar(value: Value) -> float | None:
    """The number in a constant of one element."""
    return filling(value) if value.data is not None and value.data.size == 1 else None


def slice_cuts(node: Node) -> dict[int, tuple[int, int, int]] | None:
    """The start, end and step on each axis of a Slice whose parameters are known."""
    rank = node.inputs[0].rank
    given = [value.elements for value in node.inputs[1:] if value is not OMITTED]
    if not rank or not all(entries is not None and all(type(n) is int for n in entries) for entries in given):
        return None
    starts, ends, axes, steps = (cast(tuple[int, ...], node.input(n).elements) for n in range(1, 5))
    cuts = zip(starts, ends, steps or (1,) * len(starts), strict=True)
    return {axis % rank: cut for axis, cut in zip(axes or range(len(starts)), cuts, strict=True)}
