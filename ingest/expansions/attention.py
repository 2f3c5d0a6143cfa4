"""The expansion of a coalesced attention: the steps that the source had, so that it rounds alike."""

import math
from typing import Any, cast

from ingest import ops
from ingest.expansions.steps import Table, like
from ingest.ir import DType, Node, Value
from ingest.ops.coalesced import chained, last_two_swapped
from ingest.tracing.traced import Traced


def attention(node: Node, q: Traced, k: Traced, v: Traced, mask: Traced | None) -> Any:
    op = cast(ops.CoalescedAttention, node.op)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    product = ops.MatMul()(_scaled(op, q, "q"), _scaled(op, _turned(k.value), "k"))
    logits = _scaled(op, product, "s")
    if mask is not None:
        logits = _masked(logits, mask.value)
    if op.softmax_precision is None:
        weights = ops.Softmax()(logits)
    else:
        weights = ops.Cast(to=v.value.dtype)(ops.Softmax()(ops.Cast(to=op.softmax_precision)(logits)))
    if op.zeroes_nan:
        weights = ops.Where()(ops.IsNaN()(weights), like(v, 0), weights)
    return ops.MatMul()(weights, v)


def _scaled(op: ops.CoalescedAttention, x: Traced | Value, which: str) -> Any:
    for how, factor in zip(op.scalings, op.factors, strict=True):
        if how[0] == which:
            x = (ops.Mul() if how[1] == "*" else ops.Div())(x, factor)
    return x


def _for_each_head(shared: Traced, q: Traced) -> Any:
    """K or V with a head for each of Q's, unless a product broadcasts it so."""
    own, heads = (x.shape[1] if x.shape and x.rank == 4 else 1 for x in (shared.value, q.value))
    if own in (1, heads):
        return shared
    return ops.Gather(axis=1)(shared, [head * own // heads for head in range(heads)])


def _turned(k: Value) -> Any:
    perm = last_two_swapped(k.rank or 0)
    if k.producer is not None and isinstance(turn := k.producer.op, ops.Transpose):
        k, perm = k.producer.inputs[0], chained(turn.perm, perm)
    return k if perm == tuple(sorted(perm)) else ops.Transpose(perm=perm)(k)


def _earliest_form(mask: Value, rank: int | None) -> tuple[Value, bool]:
    """The first of the mask's forms that broadcasts to the scores, and whether that one is negated."""
    for kind in (ops.Unsqueeze, ops.Expand, ops.Not):
        node, shape = mask.producer, mask.shape or ()
        if node is None or not isinstance(node.op, kind) or (before := node.inputs[0].shape) is None:
            continue
        if kind is ops.Not:
            return node.inputs[0], True
        adds_heads = rank == 3 and len(shape) == 4 and before == shape[:1] + shape[2:]
        if adds_heads if kind is ops.Unsqueeze else before[:-1] == shape[:-1]:
            mask = node.inputs[0]
    return mask, False


def _without_heads(mask: Value) -> Any:
    """A constant is viewed anew, since a fold would leave a large one and its Squeeze."""
    if (data := mask.data) is not None:
        return data.reshaped(data.shape[:1] + data.shape[2:])
    return ops.Squeeze()(mask, [1])


def _masked(scores: Traced, given: Value) -> Any:
    earliest, is_negated = _earliest_form(given, scores.value.rank)
    mask = _without_heads(earliest) if (scores.value.rank, earliest.rank) == (3, 4) else earliest
    if given.dtype is not DType.BOOL:
        return ops.Add()(scores, mask)
    never = like(scores, -math.inf)
    return ops.Where()(mask, never, scores) if is_negated else ops.Where()(mask, scores, never)


TABLE: Table = {ops.CoalescedAttention: attention}
