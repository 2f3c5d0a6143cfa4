"""Attention that the source spelled in plain operators, and that an export spells in the same ones."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from ingest.ir import DType, Value
from ingest.ops.arithmetic import Add, Div, Mul
from ingest.ops.attention import Attention
from ingest.ops.base import Draft, Emitter
from ingest.ops.casting import Cast
from ingest.ops.elementwise import IsNaN, Not
from ingest.ops.indexing import Gather
from ingest.ops.linalg import MatMul
from ingest.ops.logic import Equal, Where
from ingest.ops.normalization import Softmax
from ingest.ops.reshaping import Expand, Shape, Squeeze, Transpose, Unsqueeze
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

_ALMOST = 1 - 2**-8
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

    def lower(self, node: Draft) -> Sequence[Value]:
        q, k, v, *masks = node.inputs
        # A half-float mask rounds the scores of a hidden row away in one kernel, and not in another.
        if not self.as_standard or node.opset < _FIRST_STANDARD or any(m.dtype.bits == 16 for m in masks):
            return self.write_out(node)
        standard = Attention(
            scale=self.scale,
            q_num_heads=self.q_num_heads,
            kv_num_heads=self.kv_num_heads,
            softmax_precision=self.softmax_precision,
        )
        return [node.emit.add(standard, q, k, v, *(_for_onnxruntime(node.emit, mask, q) for mask in masks))]

    def write_out(self, node: Draft) -> Sequence[Value]:
        emit, (q, k, v, *mask) = node.emit, node.inputs
        k, v = _for_each_head(emit, k, q), _for_each_head(emit, v, q)
        product = emit.add(MatMul(), self._scaled(emit, q, "q"), self._scaled(emit, _turned(emit, k), "k"))
        logits = self._scaled(emit, product, "s")
        if mask:
            logits = _masked(emit, logits, *mask)
        if self.softmax_precision is None:
            weights = emit.add(Softmax(), logits)
        else:
            wide = emit.add(Softmax(), emit.add(Cast(to=self.softmax_precision), logits))
            weights = emit.add(Cast(to=v.dtype), wide)
        if self.zeroes_nan:
            weights = emit.add(Where(), emit.add(IsNaN(), weights), emit.constant(0, v.dtype), weights)
        return [emit.add(MatMul(), weights, v)]

    def _scaled(self, emit: Emitter, value: Value, which: str) -> Value:
        for how, factor in zip(self.scalings, self.factors, strict=True):
            if how[0] == which:
                value = emit.add(Mul() if how[1] == "*" else Div(), value, emit.constant(factor, value.dtype))
        return value


def _for_onnxruntime(emit: Emitter, mask: Value, q: Value) -> Value:
    """onnxruntime takes the lowest float for -inf, and wants a row of the mask for each query."""
    if (lowest := LOWEST.get(mask.dtype)) is not None:
        is_lowest = emit.add(Equal(), mask, emit.constant(lowest, mask.dtype))
        mask = emit.add(Where(), is_lowest, emit.constant(lowest * _ALMOST, mask.dtype), mask)
    if (mask.shape or ())[-2:-1] == (q.shape or ())[-2:-1]:
        return mask
    rows = emit.add(Concat(axis=0), emit.add(Shape(start=-2, end=-1), q), emit.constant([1], DType.INT64))
    return emit.add(Expand(), mask, rows)


def _for_each_head(emit: Emitter, shared: Value, q: Value) -> Value:
    """K or V with a head for each of Q's, unless a product broadcasts it so."""
    own, heads = (value.shape[1] if value.shape and value.rank == 4 else 1 for value in (shared, q))
    if own in (1, heads):
        return shared
    indices = [head * own // heads for head in range(heads)]
    return emit.add(Gather(axis=1), shared, emit.constant(indices, DType.INT64))


def _turned(emit: Emitter, k: Value) -> Value:
    perm = last_two_swapped(k.rank or 0)
    if k.producer is not None and isinstance(turn := k.producer.op, Transpose):
        k, perm = k.producer.inputs[0], chained(turn.perm, perm)
    return k if perm == tuple(sorted(perm)) else emit.add(Transpose(perm=perm), k)


def _mask_trail(mask: Value, rank: int | None) -> tuple[list[Value], bool]:
    """The mask's forms, back to the first that broadcasts to the scores, and whether that one is negated."""
    trail = [mask]
    for kind in (Unsqueeze, Expand, Not):
        node, shape = trail[-1].producer, trail[-1].shape or ()
        if node is None or not isinstance(node.op, kind) or (before := node.inputs[0].shape) is None:
            continue
        if kind is Not:
            return [*trail, node.inputs[0]], True
        adds_heads = rank == 3 and len(shape) == 4 and before == shape[:1] + shape[2:]
        if adds_heads if kind is Unsqueeze else before[:-1] == shape[:-1]:
            trail.append(node.inputs[0])
    return trail, False


def _masked(emit: Emitter, scores: Value, given: Value) -> Value:
    (*_, mask), is_negated = _mask_trail(given, scores.rank)
    if (scores.rank, mask.rank) == (3, 4) and (data := mask.data) is not None:
        mask = emit.constant(data.reshaped(data.shape[:1] + data.shape[2:]))
    elif (scores.rank, mask.rank) == (3, 4):
        mask = emit.add(Squeeze(), mask, emit.constant([1], DType.INT64))
    if mask.dtype is not DType.BOOL:
        return emit.add(Add(), scores, mask)
    never = emit.constant(-math.inf, scores.dtype)
    return emit.add(Where(), mask, never, scores) if is_negated else emit.add(Where(), mask, scores, never)
