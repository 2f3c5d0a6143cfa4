"""Attention that the source spelled in plain operators, and that an export spells in the same ones."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from ingest.ir import DType, Value
from ingest.ops.attention import Attention
from ingest.ops.base import Draft, Emitter, Inexpressible
from ingest.ops.logic import Equal, Where
from ingest.ops.reshaping import Expand, Shape
from ingest.ops.slicing import Concat

__all__ = ["CoalescedAttention"]

Scaling: TypeAlias = Literal["q*", "q/", "k*", "k/", "s*", "s/"]
"""A multiplication or a division of Q, of K or of the scores."""

LOWEST = {
    DType.FLOAT16: -65504.0,
    DType.BFLOAT16: -(2 - 2**-7) * 2.0**127,
    DType.FLOAT32: -(2 - 2**-23) * 2.0**127,
}
"""The finite numbers that models mask with."""

ALMOST = 1 - 2**-8
_FIRST_STANDARD = 23


def chained(first: tuple[int, ...] | None, second: tuple[int, ...] | None) -> tuple[int, ...]:
    """The `perm` of one Transpose after another. One of them may be None, which reverses the axes."""
    reversal = tuple(reversed(range(len(first or second or ()))))
    return tuple((first or reversal)[axis] for axis in second or reversal)


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


class CoalescedAttention(Attention):
    """Q, K, V, the mask and `scale` mean what they do in Attention. The other fields keep an export exact."""

    op_type = "Attention"
    ir_only = True

    scalings: tuple[Scaling, ...] = ()
    factors: tuple[float, ...] = ()
    """With `scalings`, the steps that make up `scale`. Their order decides rounding and overflow."""
    zeroes_nan: bool = False
    """Whether a row that is masked with -inf throughout gives zeros, as in Attention, and not NaN."""
    as_standard: bool = False
    """Whether an export writes the standard operator where the opset has it, and not the steps."""
    computed_scale: bool = False
    """Whether the source computed a factor from a shape, so that a runtime did not take it for a constant."""

    def lower(self, node: Draft) -> Sequence[Value]:
        q, k, v, *masks = node.inputs
        # A half-float mask rounds the scores of a hidden row away in one kernel, and not in another.
        if not self.as_standard or node.opset < _FIRST_STANDARD or any(m.dtype.bits == 16 for m in masks):
            raise Inexpressible("the standard operator would round differently")
        standard = Attention(
            scale=self.scale,
            q_num_heads=self.q_num_heads,
            kv_num_heads=self.kv_num_heads,
            softmax_precision=self.softmax_precision,
        )
        return [node.emit.add(standard, q, k, v, *(_for_onnxruntime(node.emit, mask, q) for mask in masks))]


def _for_onnxruntime(emit: Emitter, mask: Value, q: Value) -> Value:
    """onnxruntime takes the lowest float for -inf, and wants a row of the mask for each query."""
    if (lowest := LOWEST.get(mask.dtype)) is not None:
        is_lowest = emit.add(Equal(), mask, emit.constant(lowest, mask.dtype))
        mask = emit.add(Where(), is_lowest, emit.constant(lowest * ALMOST, mask.dtype), mask)
    if (mask.shape or ())[-2:-1] == (q.shape or ())[-2:-1]:
        return mask
    rows = emit.add(Concat(axis=0), emit.add(Shape(start=-2, end=-1), q), emit.constant([1], DType.INT64))
    return emit.add(Expand(), mask, rows)
