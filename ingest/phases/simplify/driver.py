"""Applies the rules to a fixed point, and checks types, outside uses and purity for all of them."""

from __future__ import annotations

from functools import cache
from itertools import compress
from operator import attrgetter

from ingest import ops
from ingest.ir import OMITTED, DType, Graph, Node, TensorData, TensorType, Type, Value, dims
from ingest.ir.watching import ask
from ingest.phases.builder import Builder
from ingest.phases.finalization import drop_dead_nodes
from ingest.phases.simplify import (
    attention,
    chains,
    convolutions,
    duplicates,
    evaluation,
    fusion,
    linear,
    no_ops,
    operands,
    views,
)
from ingest.phases.simplify.constants import first_equals
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

RULES = [
    rule
    for module in (
        no_ops,
        evaluation,
        operands,
        views,
        chains,
        duplicates,
        attention,
        fusion,
        linear,
        convolutions,
    )
    for rule in module.RULES
]

_STEPS_PER_EDGE = 64  # far above what the rules need: it makes linear time a guarantee
_op_of = attrgetter("op")
_NO_OBSTACLES = (ops.Cast, ops.DequantizeLinear, ops.Dropout, ops.Identity, ops.If)
"""The nodes that onnxruntime removes or merges as the passes do."""


def simplify(graph: Graph, builder: Builder) -> None:
    """Rewrite `graph` itself. Its subgraphs are finished, and stay as they are."""
    if "dead-code" in builder.passes and (dropped := drop_dead_nodes(graph)):
        builder.counts["dead-code"] += dropped
    editor = Editor(graph, builder)
    steps = _STEPS_PER_EDGE * sum([len(node.inputs) + len(node.outputs) for node in graph.nodes])
    for stage in Stage:
        if stage is Stage.SIMPLIFY and "equal-constants" in builder.passes:
            _merge_constants(graph, editor)
        _run(stage, editor, steps)
    editor.finish()


class _Index(dict[tuple[type, bool, bool], tuple[Rule, ...]]):
    """The rules that may hold for a node: by its class, `needs_elements` and `needs_constant`."""

    def __init__(self, rules: list[Rule]) -> None:
        self._rules = rules

    def __missing__(self, key: tuple[type, bool, bool]) -> tuple[Rule, ...]:
        cls, has_elements, has_constant = key
        found = (
            rule
            for rule in self._rules
            if issubclass(cls, rule.roots)
            and (rule.sees_impure or getattr(cls, "pure", False))
            and (has_elements or not rule.needs_elements)
            and (has_constant or not rule.needs_constant)
        )
        return self.setdefault(key, tuple(found))


@cache
def _index(passes: frozenset[str], first: int, last: int) -> _Index:
    return _Index([rule for rule in RULES if rule.name in passes and first <= rule.stage <= last])


def _run(stage: Stage, editor: Editor, steps: int) -> None:
    builder, places, queue, queued = editor.builder, editor.places, editor.queue, editor.queued
    joining, active = _index(builder.passes, stage, stage), _index(builder.passes, 0, stage)
    classes = [*map(type, map(_op_of, places))]
    roots = {cls for cls in set(classes) if joining[cls, True, True]}
    starts = sorted(compress(places, map(roots.__contains__, classes)), key=places.__getitem__)
    queue.extendleft(reversed(starts))  # not as `queued`: the earlier rules have had their look at these
    while queue and steps > 0:
        node, index = queue.popleft(), joining
        if node in queued:
            queued.remove(node)
            index = active
        if node not in places:
            continue
        op, inputs, outputs = node.op, node.inputs, node.outputs
        steps -= len(inputs) + len(outputs)
        first = outputs[0] if outputs else OMITTED
        if not first.users and not any(value.is_used for value in outputs):
            if "dead-code" in builder.passes:
                editor.remove(node)
            continue
        builder.hint, builder.function = first.name or outputs[-1].name, node.function
        for rule in index[type(op), first.elements is not None, not inputs or inputs[0].producer is None]:
            try:
                outcome = rule.apply(op, node, editor)
                if outcome is not None and _commit(node, outcome, editor):
                    builder.counts[rule.name] += 1
                    break
            except ops.InvalidNode:
                pass  # the new nodes show what the old ones hid: this graph can never run
            if builder.nodes:
                editor.discard()


def _commit(node: Node, outcome: Outcome, editor: Editor) -> bool:
    if isinstance(outcome, Instead):
        if outcome.absorbs and not _is_enclosed(node, outcome, editor):
            return False
        inferred = editor.builder.infer(outcome.op, outcome.inputs, len(node.outputs))
        for old, new in zip(node.outputs, inferred, strict=True):
            if _conflict(old.type, new.type):
                return False
        for old, new in zip(node.outputs, inferred, strict=True):
            if new.settled and old is not OMITTED:
                editor.note_gain(old, new.type, new.elements)
        editor.admit(node)
        editor.rewire(node, outcome.op, outcome.inputs, outcome.absorbs)
        return True
    values = outcome if isinstance(outcome, list) else [outcome or OMITTED]
    values += [OMITTED] * (len(node.outputs) - len(values))
    if not all(map(_can_stand_for, values, node.outputs)) or _prevents_lossy_fusion(node, values[0]):
        return False
    if editor.builder.nodes:
        editor.admit(node)
    editor.replace(node, values)
    return True


def _prevents_lossy_fusion(node: Node, new: Value) -> bool:
    """Whether the node is all that parts a DequantizeLinear from a node that onnxruntime would fuse it with.

    It would round the other operand of a weight's product to int8, and make one quantisation of two.
    """
    source = made_by(new, ops.DequantizeLinear)
    if source is None or isinstance(node.op, _NO_OBSTACLES):
        return False
    users = node.outputs[0].users
    if source.inputs[0].is_constant:
        return any(isinstance(user.op, ops.MatMul | ops.Gemm) for user in users)
    grids = {
        (each.input(1).elements, each.input(2).elements)
        for each in (source, *(user for user in users if isinstance(user.op, ops.QuantizeLinear)))
    }
    return len(grids) > 1


def _is_enclosed(node: Node, outcome: Instead, editor: Editor) -> bool:
    """Whether the absorbed nodes are pure, and serve only each other and the node."""
    inside = {node, *outcome.absorbs, *editor.builder.nodes}
    for absorbed in outcome.absorbs:
        for value in absorbed.outputs:
            if not absorbed.op.pure or value.is_output or any(user not in inside for user in value.users):
                return False
    return True


def _conflict(old: Type | None, new: Type | None) -> bool:
    """Whether no value can have both types."""
    if old == new or old is None or new is None:
        return False
    if not isinstance(old, TensorType) or not isinstance(new, TensorType):
        return type(old) is not type(new)
    if old.dtype and new.dtype and old.dtype != new.dtype:
        return True
    if old.shape is None or new.shape is None:
        return False
    return old.rank != new.rank or any(map(dims.differ, old.shape, new.shape))


def _can_stand_for(new: Value, old: Value) -> bool:
    """Whether the types match, and that of `new` tells no less."""
    if not old.is_used:
        return True
    if new is OMITTED:
        return False
    if old.type == new.type or old.type is None:
        return True
    if new.type is None or _conflict(old.type, new.type) or (old.dtype and not new.dtype):
        return False
    before, after = [*old.type.dims()], [*new.type.dims()]
    if len(before) != len(after) or (old.rank == 0) != (new.rank == 0):
        return isinstance(old.type, TensorType) and old.shape is None
    return all(
        isinstance(b, int) or not (isinstance(a, int) or (dims.is_resolved(a) and not dims.is_resolved(b)))
        for a, b in zip(before, after, strict=True)
    )


def _merge_constants(graph: Graph, editor: Editor) -> None:
    apart = set(graph.captures)
    used = {}
    for node in editor.places:
        if isinstance(node.op, ops.BatchNormalization) and node.op.training_mode:
            apart.update(node.inputs[3:])  # onnxruntime updates the statistics in place
        for value in (*node.inputs, *node.captures) if node.captures else node.inputs:
            if value.data is not None:
                used[value] = value.data
    for value in apart:
        used.pop(value, None)
    weights = [value for value, data in used.items() if data.dtype is not DType.INT64 and not value.is_unread]
    places = ask(first_equals, *map(used.__getitem__, weights))
    firsts = dict(zip(weights, map(weights.__getitem__, places), strict=True))
    by_handle: dict[TensorData, Value] = {}
    firsts |= {value: by_handle.setdefault(data, value) for value, data in used.items() if value.is_unread}
    for value, data in used.items():
        if (first := firsts.get(value) or editor.sizes.first_like(value, data)) is not value:
            editor.redirect(value, first)
            editor.builder.counts["equal-constants"] += 1
