"""Expansions of bitwise operators."""

from functools import reduce
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, known_array, known_number
from ingest.ir import DType, Node
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced


def bitwise_not(node: Node, x: Traced) -> Any:
    return ~x.dtype.type(0) - x


def bitwise_or(node: Node, a: Traced, b: Traced) -> Any:
    """A sum of terms that share no bit, so that nothing is carried."""
    return a - (a & b) + b


def bitwise_xor(node: Node, a: Traced, b: Traced) -> Any:
    both = a & b
    return (a - both) + (b - both)


def bitwise_and(node: Node, a: Traced, b: Traced) -> Any:
    """A remainder if one side is a constant `2**n - 1`, and else the product of each pair of bits."""
    dtype = known_dtype(a.value)
    for x, other in ((a, b), (b, a)):
        mask = known_number(other, beside=x)
        if mask is not None and 0 <= mask < np.iinfo(dtype.numpy).max and mask & (mask + 1) == 0:
            return ops.Mod()(x, mask + 1)
    unsigned = DType.UINT64 if dtype.bits > 32 else DType.UINT32
    a, b = converted(a, unsigned), converted(b, unsigned)
    terms = ((a // 2**bit % 2) * (b // 2**bit % 2) * 2**bit for bit in range(dtype.bits))
    return converted(reduce(ops.Add(), terms), dtype)


def bit_shift(node: Node, x: Traced, count: Traced) -> Any:
    """A product with `2**count`, or the quotient. A count out of range leaves only the sign's bits."""
    dtype = known_dtype(x.value)
    unsigned = DType.of(np.dtype(f"uint{dtype.bits}"))
    if cast(ops.BitShift, node.op).direction == "LEFT":
        return converted(converted(x, unsigned) * _power_of_two(count, unsigned), dtype)
    if dtype is not unsigned:  # the complement of a negative number has zeros where its sign's bits go
        sign = -converted(x < 0, dtype)
        flip = 2 * sign + 1
        shifted = cast(ops.Op, node.op)(converted(x * flip + sign, unsigned), converted(count, unsigned))
        return converted(shifted, dtype) * flip + sign
    power = _power_of_two(count, unsigned)
    if isinstance(power, np.ndarray) and power.all():
        return ops.Div()(x, power)
    is_beyond = converted(count >= dtype.bits, dtype)
    return ops.Div()(x, is_beyond + power) * (1 - is_beyond)


def _power_of_two(count: Traced, unsigned: DType) -> Any:
    """`2**count`, or 0 for a count out of range."""
    bits = unsigned.bits
    powers = np.array([*(2**bit for bit in range(bits)), 0], unsigned.numpy)
    if (known := known_array(count)) is not None:
        return np.asarray(powers[np.minimum(known.astype(unsigned.numpy), bits)])
    return ops.Gather()(powers, converted(np.minimum(converted(count, unsigned), bits), DType.INT64))


TABLE: Table = {
    ops.BitwiseNot: bitwise_not,
    ops.BitwiseOr: bitwise_or,
    ops.BitwiseXor: bitwise_xor,
    ops.BitwiseAnd: bitwise_and,
    ops.BitShift: bit_shift,
}
