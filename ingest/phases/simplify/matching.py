"""Questions that rules ask about values."""

from __future__ import annotations

from collections.abc import Iterator

from ingest import ops
from ingest.ir import DType, Node, Value

_MOST_COMPARED_BYTES = 64 << 10

FLOATS = frozenset({DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, DType.FLOAT64})
"""The float types that runtimes compute in. The narrower ones only store."""


def made_by(value: Value, kinds: type | tuple[type, ...]) -> Node | None:
    """The producer of `value`, if its operator is of these kinds."""
    node = value.producer
    return node if node is not None and isinstance(node.op, kinds) else None


def has_one_use(value: Value) -> bool:
    return len(value.users) == 1 and not value.is_output


def either_way(node: Node) -> Iterator[tuple[Value, Value]]:
    """The two inputs of a commutative operator, in both orders."""
    a, b = node.inputs
    yield a, b
    yield b, a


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


def filling(value: Value) -> float | None:
    """The number that every element of `value` equals, if that is cheap to see."""
    data = value.data
    if data is None:
        if (node := value.producer) is None:
            return None
        if isinstance(node.op, ops.ConstantOfShape):
            if (data := node.op.value) is None:
                return 0
        elif not isinstance(node.op, ops.Expand) or (data := node.inputs[0].data) is None:
            return None
    if not is_number(data.dtype) or not 0 < data.nbytes <= _MOST_COMPARED_BYTES:
        return None
    width = data.dtype.bits // 8
    head = data.head(2 * width)
    if not head.endswith(head[:width]) or data.tobytes() != head[:width] * data.size:
        return None
    number: float = data.numpy().item(0)
    return number


def scalar(value: Value) -> float | None:
    """The number in a constant of one element."""
    return filling(value) if value.data is not None and value.data.size == 1 else None
