"""Attention in the forms that the standard operator matches only up to rounding, and with grouped heads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ingest import ops
from ingest.ir import Dim, DType, Expr, Node, Value, dims
from ingest.ops.coalesced import LOWEST
from ingest.phases.simplify.attention import Match, aligned, before_nan_guard, coalesced, operands
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.fusion.algebra import ROUNDING
from ingest.phases.simplify.matching import VIEWS, either_way, made_by, scalar
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_MOST_STEPS = 5
_HIDING = -9999.0  # a key with such a logit gets no weight beside one that is not masked
_DROWNING = -1e9  # a score makes no difference to it, unless that is large itself
_ABSORBING = -1e30  # no score does


class _Masking(NamedTuple):
    """One step between the scores and the Softmax."""

    how: Literal["add", "keep", "drop", "floor"]
    mask: Value
    dtype: DType
    fill: float = 0.0


def _steps_back(node: Node) -> Iterator[tuple[Value, _Masking | None]]:
    """The ways to read a node as something done to earlier logits."""
    dtype = node.outputs[0].dtype
    if isinstance(node.op, ops.Cast):
        yield node.inputs[0], None
    elif isinstance(node.op, ops.Add):
        yield from ((logits, _Masking("add", mask, dtype)) for logits, mask in either_way(node))
    elif isinstance(node.op, ops.Where):
        mask, chosen, other = node.inputs
        if (fill := scalar(other) or 0) <= _HIDING:
            yield chosen, _Masking("keep", mask, dtype, fill)
        elif (fill := scalar(chosen) or 0) <= _HIDING:
            yield other, _Masking("drop", mask, dtype, fill)
    elif isinstance(node.op, ops.Max) and len(node.inputs) == 2:
        floors = ((x, floor) for x, floor in either_way(node) if scalar(floor) == LOWEST[dtype])
        yield from ((logits, _Masking("floor", floor, dtype)) for logits, floor in floors)


def _readings(logits: Value, steps: int = _MOST_STEPS) -> Iterator[tuple[Value, list[Node], list[_Masking]]]:
    """The values that may be the scores, with the nodes and the maskings after them."""
    if logits.dtype not in ROUNDING:
        return
    yield logits, [], []
    if not steps or (node := logits.producer) is None:
        return
    for earlier, masking in _steps_back(node):
        for scores, nodes, maskings in _readings(earlier, steps - 1):
            yield scores, [*nodes, node], [*maskings, masking] if masking else maskings


def _is_additive(maskings: list[_Masking]) -> bool:
    """Whether adding the fills does what choosing them did.

    Beside an added mask, a row may have only masked keys of both kinds. Then the scores under the fill count.
    """
    fills = [step for step in maskings if step.how in ("keep", "drop")]
    if (maskings and maskings[0].how == "floor") or not all(step.mask.rank for step in fills):
        return False
    return len(fills) == len(maskings) or all(
        step.fill <= max(_DROWNING, LOWEST[step.dtype]) for step in fills
    )


def _is_unwidened(size: Dim, result: Dim) -> bool:
    """Whether broadcasting has left a size alone. Only a 1 is widened, and min(n, 128) is 1 only if n is."""
    parts = size.args if isinstance(size, Expr) and size.kind == "min" and size != result else (size,)
    return result in parts and all(part == result or dims.at_most(2, part) for part in parts)


def _cast(value: Value, dtype: DType, editor: Editor) -> Value:
    return value if value.dtype is dtype else editor.builder.add(ops.Cast(to=dtype), value)


def _one_mask(maskings: list[_Masking], dtype: DType, editor: Editor) -> Value:
    """What the maskings make of scores of 0."""
    builder, combined = editor.builder, None
    for how, mask, _, fill in maskings:
        if how in ("keep", "drop"):
            choices = [combined or builder.constant(0, dtype), builder.constant(fill, dtype)]
            combined = builder.add(ops.Where(), mask, *(choices if how == "keep" else choices[::-1]))
        else:
            mask = _cast(mask, dtype, editor)
            combined = (
                builder.add(ops.Add() if how == "add" else ops.Max(), combined, mask) if combined else mask
            )
    assert combined is not None
    return combined


def _blanked(q: Value, maskings: list[_Masking], editor: Editor) -> Value:
    """Q with zeros in each row whose scores are all filled over, so that they count as little as before."""
    builder, kept = editor.builder, None
    fills = [step for step in maskings if step.how in ("keep", "drop")]
    if all(step.fill <= _ABSORBING for step in fills):
        return q
    for step in fills:
        keeps = step.mask if step.how == "keep" else builder.add(ops.Not(), step.mask)
        kept = builder.add(ops.And(), kept, keeps) if kept else keeps
    assert kept is not None
    return builder.add(
        ops.Mul(), q, builder.add(ops.ReduceMax(), _cast(kept, q.dtype, editor), editor.vector([-1]))
    )


def _uncast(value: Value, match: Match) -> Value:
    cast = made_by(value, ops.Cast)
    if cast is None or cast.inputs[0].dtype not in ROUNDING:
        return value
    match.nodes.append(cast)
    return cast.inputs[0]


def attention(op: ops.MatMul, node: Node, editor: Editor) -> Outcome:
    """The pattern with several masks, with a finite fill, or with casts anywhere after the first product."""
    (weights, v), outer = node.inputs, Match()
    guarded = _uncast(weights, outer)
    probabilities = before_nan_guard(guarded, outer)
    softmax = outer.through(_uncast(probabilities, outer), ops.Softmax)
    if softmax is None or not isinstance(softmax.op, ops.Softmax) or v.dtype not in ROUNDING:
        return None
    logits = softmax.inputs[0]
    if not logits.shape or softmax.op.axis not in (-1, len(logits.shape) - 1):
        return None
    for scores, nodes, maskings in _readings(logits):
        match = Match([*outer.nodes, *nodes])
        raw = match.unscaled(_uncast(match.unscaled(scores, "s*", "s/"), match), "s*", "s/")
        product = match.through(raw, ops.MatMul)
        if product is None or not scores.shape or scores.rank != logits.rank:
            continue
        if not all(map(_is_unwidened, scores.shape[:-1], logits.shape)):
            continue
        if not _is_additive(maskings) or (found := operands(product, v, match, editor)) is None:
            continue
        is_uniform = all(dtype is v.dtype for dtype in (raw.dtype, *(step.dtype for step in maskings)))
        dtype = v.dtype if is_uniform else DType.FLOAT32  # a wide mask may not fit the narrow type
        precision = logits.dtype if logits.dtype is DType.FLOAT32 is not dtype else None
        fused = coalesced(match, len(logits.shape), precision, probabilities is not guarded)
        used = (*found, v, *(step.mask for step in maskings))
        if fused is None or any(value.producer in match.nodes for value in used):
            return None
        q, k, wide_v = (_cast(value, dtype, editor) for value in (*found, v))
        inputs = [_blanked(q, maskings, editor), k, wide_v]
        if maskings:
            if (mask := aligned(_one_mask(maskings, dtype, editor), scores.shape, v, editor)) is None:
                return None
            inputs.append(mask)
        fused = fused.replace(as_standard=True)
        if dtype is v.dtype:
            return Instead(fused, inputs, match.nodes)
        return Instead(ops.Cast(to=v.dtype), [editor.builder.add(fused, *inputs)], match.nodes)
    return None


def _unrepeated(value: Value, editor: Editor) -> Value | None:
    """[batch, heads, ...] of a value that has each of those heads several times in a row."""
    if len(shape := value.shape or ()) != 4 or not isinstance(shape[1], int):
        return None
    view = made_by(value, VIEWS)
    if (repeat := made_by(view.inputs[0] if view else value, (ops.Expand, ops.Tile))) is None:
        return None
    source, result = repeat.inputs[0], repeat.outputs[0].shape or ()
    if view is None:
        return source if source.shape == (shape[0], 1, *shape[2:]) else None
    if len(result) != 5 or source.shape != (shape[0], result[1], 1, *shape[2:]):
        return None
    if not isinstance(result[1], int) or not result[1] or (result[0], *result[3:]) != (shape[0], *shape[2:]):
        return None
    if result[1] * result[2] != shape[1]:
        return None
    if (padding := made_by(source, VIEWS)) and padding.inputs[0].shape == (shape[0], result[1], *shape[2:]):
        return padding.inputs[0]
    return editor.builder.add(ops.Squeeze(), source, editor.vector([2]))


def grouped_heads(op: ops.Attention, node: Node, editor: Editor) -> Outcome:
    """Attention shares each head of K and V among a group of Q's by itself."""
    q, k, v, *rest = node.inputs
    if (
        len(rest) > 1
        or len(node.outputs) > 1
        or op.kv_num_heads
        or not isinstance((q.shape or (0, None))[1], int)
    ):
        return None
    keys, values = _unrepeated(k, editor), _unrepeated(v, editor)
    if keys is None or values is None or (keys.shape or ())[1] != (values.shape or ())[1]:
        return None
    return Instead(op.replace(as_standard=True) if op.ir_only else op, [q, keys, values, *rest])


RULES = [
    Rule("fuse", attention, ops.MatMul, Stage.COALESCE),
    Rule("fuse", grouped_heads, ops.Attention, Stage.COALESCE),
]
