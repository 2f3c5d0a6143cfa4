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
from ingest.ops.linalg import MatMul
from ingest.ops.logic import Where
from ingest.ops.normalization import Softmax
from ingest.ops.reshaping import Transpose

__all__ = ["CoalescedAttention"]

Scaling: TypeAlias = Literal["q*", "q/", "k*", "k/", "s*", "s/"]
"""A multiplication or a division of Q, of K or of the scores."""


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

    def looks_through(self, inputs: Sequence[Value]) -> list[Value]:
        pairs = zip(inputs[1::2], (Transpose, Not), strict=False)
        return [value for value, kind in pairs if value.producer and isinstance(value.producer.op, kind)]

    def lower(self, node: Draft) -> Sequence[Value]:
        emit, (q, k, v, *mask) = node.emit, node.inputs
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


def _turned(emit: Emitter, k: Value) -> Value:
    perm = last_two_swapped(k.rank or 0)
    if k.producer is not None and isinstance(turn := k.producer.op, Transpose):
        k, perm = k.producer.inputs[0], chained(turn.perm, perm)
    return k if perm == tuple(sorted(perm)) else emit.add(Transpose(perm=perm), k)


def _masked(emit: Emitter, scores: Value, mask: Value) -> Value:
    if mask.dtype is not DType.BOOL:
        return emit.add(Add(), scores, mask)
    never = emit.constant(-math.inf, scores.dtype)
    if mask.producer is not None:
        return emit.add(Where(), mask.producer.inputs[0], never, scores)
    return emit.add(Where(), mask, scores, never)
