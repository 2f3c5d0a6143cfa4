"""Softmax(Q @ Kt * scale + mask) @ V becomes Attention."""

from __future__ import annotations

import math
from collections.abc import Iterator

import msgspec

from ingest import ops
from ingest.ir import OMITTED, DType, Node, Shape, Value
from ingest.ops.coalesced import Scaling, chained, last_two_swapped
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import either_way, has_one_use, keeps_shape, made_by, scalar
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_MOST_SCALINGS = 4  # in a row


class Match(msgspec.Struct):
    """What has been passed on the way back from the last product."""

    nodes: list[Node] = []
    scalings: list[tuple[Scaling, float]] = []
    """The last one first."""

    def through(self, value: Value, kinds: type | tuple[type, ...]) -> Node | None:
        node = made_by(value, kinds)
        if node is not None:
            self.nodes.append(node)
        return node

    def unscaled(self, value: Value, times: Scaling, over: Scaling) -> Value:
        """`value` before it was multiplied and divided by positive constants."""
        for _ in range(_MOST_SCALINGS):
            node = made_by(value, (ops.Mul, ops.Div))
            if node is None or not has_one_use(value):
                break
            divides = isinstance(node.op, ops.Div)
            for x, factor in [(node.inputs[0], node.inputs[1])] if divides else either_way(node):
                if 0 < (number := scalar(factor) or 0) < math.inf and keeps_shape(node, x):
                    self.nodes.append(node)
                    self.scalings.append((over if divides else times, number))
                    value = x
                    break
            else:
                break
        return value


def before_nan_guard(weights: Value, match: Match) -> Value:
    """p, of Where(IsNaN(p), 0, p)."""
    guard = made_by(weights, ops.Where)
    if guard is None or scalar(guard.inputs[1]) != 0 or not keeps_shape(guard, guard.inputs[2]):
        return weights
    test = made_by(guard.inputs[0], ops.IsNaN)
    if test is None or test.inputs[0] is not guard.inputs[2]:
        return weights
    match.nodes += [guard, test]
    return guard.inputs[2]


def _maskings(logits: Value) -> Iterator[tuple[Value, Value, bool]]:
    """The ways to read `logits` as scores and a mask, and whether the mask marks what is left out."""
    if (node := made_by(logits, ops.Add)) is not None:
        yield from ((scores, mask, False) for scores, mask in either_way(node))
    elif (node := made_by(logits, ops.Where)) is not None:
        mask, chosen, other = node.inputs
        if scalar(other) == -math.inf:
            yield chosen, mask, False
        elif scalar(chosen) == -math.inf:
            yield other, mask, True
    else:
        yield logits, OMITTED, False


def aligned(mask: Value, scores: Shape, v: Value, editor: Editor) -> Value | None:
    """`mask` as Attention reads it, which pads a short last dim and puts the heads after the batch."""
    builder, keys = editor.builder, scores[-1:]
    if (mask.shape or ())[-1:] != keys:
        # The product with V leaves the mask no other lengths than the keys' and 1.
        if (v.shape or ())[-2:-1] != keys:
            return None
        mask = builder.add(ops.Expand(), mask, builder.add(ops.Shape(start=-2, end=-1), v))
    if len(scores) == 3 and (mask.shape or ())[:-2] not in ((), (1,)):
        mask = builder.add(ops.Unsqueeze(), mask, editor.vector([1]))
    return mask


def _fits_heads(q: Shape | None, turned_k: Shape | None, v: Shape | None) -> bool:
    """Whether the products broadcast nothing, other than one head of K and V to all of Q."""
    if q is None or turned_k is None or v is None or not len(q) == len(turned_k) == len(v):
        return False
    return len(q) in (3, 4) and turned_k[:-2] == v[:-2] and v[:-2] in (q[:-2], (q[0], 1))


def _key(turned: Value, match: Match, editor: Editor) -> Value | None:
    """K, of its transpose. None where an export would need one more node to transpose it back."""
    swap = last_two_swapped(turned.rank or 0)
    turn = turned.producer
    if turn is None or not isinstance(turn.op, ops.Transpose):
        is_lasting = not turned.is_constant and 1 not in (turned.shape or ())[-2:]
        return editor.builder.add(ops.Transpose(perm=swap), turned) if is_lasting else None
    match.nodes.append(turn)
    source, perm = match.unscaled(turn.inputs[0], "k*", "k/"), chained(turn.op.perm, swap)
    return source if perm == tuple(sorted(perm)) else editor.builder.add(ops.Transpose(perm=perm), source)


def operands(product: Node, v: Value, match: Match, editor: Editor) -> tuple[Value, Value] | None:
    """Q and K, of the first product."""
    turned, q = match.unscaled(product.inputs[1], "k*", "k/"), match.unscaled(product.inputs[0], "q*", "q/")
    k = _key(turned, match, editor) if _fits_heads(q.shape, turned.shape, v.shape) else None
    return None if k is None else (q, k)


def attention(op: ops.MatMul, node: Node, editor: Editor) -> Outcome:
    """The pattern, with constant scales on Q, K and the scores, in ranks 3 and 4."""
    (weights, v), outer = node.inputs, Match()
    probabilities = before_nan_guard(weights, outer)
    narrowing = outer.through(probabilities, ops.Cast)
    softmax = outer.through(narrowing.inputs[0] if narrowing else probabilities, ops.Softmax)
    if softmax is None or not isinstance(softmax.op, ops.Softmax) or not v.dtype.is_float:
        return None
    logits, precision = softmax.inputs[0], None
    if narrowing is not None:
        if (widening := outer.through(logits, ops.Cast)) is None:
            return None
        logits, precision = widening.inputs[0], logits.dtype
    if not logits.shape or logits.dtype is not v.dtype or softmax.op.axis not in (-1, len(logits.shape) - 1):
        return None
    for scores, mask, is_inverse in _maskings(logits):
        match = Match([*outer.nodes, *([] if mask is OMITTED else filter(None, [logits.producer]))])
        product = match.through(match.unscaled(scores, "s*", "s/"), ops.MatMul)
        if product is None or not scores.shape or scores.shape[:-1] != logits.shape[:-1]:
            continue
        if (found := operands(product, v, match, editor)) is None:
            continue
        q, k = found
        whole = coalesced(match, len(logits.shape), precision, probabilities is not weights)
        if whole is None or any(value.producer in match.nodes for value in (q, v, mask)):
            return None
        if _has_computed_scale(match, q, editor):
            whole = whole.replace(computed_scale=True)
        if mask is OMITTED:
            return Instead(whole, [q, k, v], match.nodes)
        lined_up = aligned(
            editor.builder.add(ops.Not(), mask) if is_inverse else mask, scores.shape, v, editor
        )
        return lined_up and Instead(whole, [q, k, v, lined_up], match.nodes)
    return None


def _has_computed_scale(match: Match, q: Value, editor: Editor) -> bool:
    """Whether a factor comes from a shape that a runtime cannot fold."""
    scalings = (node for node in match.nodes if isinstance(node.op, ops.Mul | ops.Div))
    factors = [value.data for node in scalings for value in node.inputs if value.data is not None]
    is_dynamic = not all(isinstance(size, int) for size in q.shape or ())
    return is_dynamic and not editor.builder.folder.from_shapes.isdisjoint(factors)


def coalesced(match: Match, rank: int, precision: DType | None, zeroes_nan: bool) -> ops.Op | None:
    scalings = match.scalings[::-1]
    scale = math.prod(1 / number if how.endswith("/") else number for how, number in scalings)
    if not 0 < scale < math.inf:
        return None
    heads = 1 if rank == 3 else None
    return ops.CoalescedAttention(
        scale=float(scale),
        q_num_heads=heads,
        kv_num_heads=heads,
        softmax_precision=precision,
        scalings=tuple(how for how, _ in scalings),
        factors=tuple(number for _, number in scalings),
        zeroes_nan=zeroes_nan,
    )


RULES = [Rule("attention", attention, ops.MatMul, Stage.COALESCE)]
