"""Partial evaluation of what other rewrites have made constant. Inference has done the rest."""

from __future__ import annotations

import math
from functools import partial

from ingest import ops
from ingest.ir import OMITTED, Graph, Node, TensorType, Value
from ingest.phases.folding import only_moves
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import scalar
from ingest.phases.simplify.rule import Outcome, Rule

_MOST_PARTS = 64  # each of a weight's users looks at all the others


def constant_inputs(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """A pure node of constants is a constant, if the budget allows."""
    for value in node.inputs:
        if value.data is None and value is not OMITTED:
            return None
    if op.subgraphs() or isinstance(op, ops.Identity):
        return None
    builder = editor.builder
    inferred = builder.infer(op, node.inputs, len(node.outputs))
    folded = builder.folder.fold(op, node.inputs, inferred, partial(_is_freed, editor))
    if folded is None:
        return None
    return [Value.constant(old.name, data) for old, data in zip(node.outputs, folded[1], strict=True)]


def _is_freed(editor: Editor, weight: Value) -> bool:
    """Whether the weight's users can all be folded, and together hold no more of it than there is."""
    if weight.is_output or weight in editor.captures or len(weight.users) > _MOST_PARTS:
        return False
    whole, held = _elements(weight), 0.0
    for user in weight.users:
        moves = isinstance(user.op, ops.Op) and (user.op.views_input or only_moves(user.op))
        if not moves or not all(value.is_constant or value is OMITTED for value in user.inputs):
            return False
        held += min(whole, sum(map(_elements, user.outputs)))
    return held <= whole


def _elements(value: Value) -> float:
    shape = value.type.static_shape if isinstance(value.type, TensorType) else None
    return math.inf if shape is None else math.prod(shape)


def known_branch(op: ops.If, node: Node, editor: Editor) -> Outcome:
    """If(true, a, b) = a, and If(false, a, b) = b."""
    if (condition := scalar(node.inputs[0])) is None:
        return None
    taken = op.then_branch if condition else op.else_branch
    outer = next(values for graph, values in node.bindings() if graph is taken)
    return None if taken.fault else _copied(taken, [*outer], editor)[: len(node.outputs)]


def _copied(branch: Graph, outer: list[Value], editor: Editor) -> list[Value]:
    """The outputs of a copy of `branch` in the graph around it."""
    builder = editor.builder
    nodes = branch.nodes  # opens a sealed graph, which gives it new captures
    copies = {OMITTED: OMITTED, **dict(zip(branch.captures, outer, strict=True))}
    for value in branch.values():
        if value not in copies:
            name = builder.names.claim(value.name)
            copy = copies[value] = Value.constant(name, value.data) if value.data else Value(name, value.type)
            copy.declared, copy.is_unread = value.declared, value.is_unread
            if not value.dtype.is_float:  # a graph from another process has no others
                copy.elements = value.elements
    for node in nodes:
        inputs, outputs, captures = (
            [copies[value] for value in values] for values in (node.inputs, node.outputs, node.captures)
        )
        builder.nodes.append(made := Node(node.op, inputs, outputs, captures, node.name, node.function))
        made.notes, made.spelling = node.notes, node.spelling
    return [copies[value] for value in branch.outputs]


RULES = [
    Rule("known-branch", known_branch, ops.If),
    Rule("fold", constant_inputs, ops.Op, needs_constant=True),
]
