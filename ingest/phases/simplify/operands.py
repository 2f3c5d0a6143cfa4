"""Operands that make no difference, and operators that make none the second time."""

from __future__ import annotations

from ingest import ops
from ingest.ir import Node, Value
from ingest.ops.movement import Movement
from ingest.ops.rules import broadcast_shapes
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import VIEWS, either_way, filling, keeps_shape, made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule

_NEUTRAL_ON_EITHER_SIDE: dict[type, int] = {
    ops.Add: 0,
    ops.Mul: 1,
    ops.And: 1,
    ops.Or: 0,
    ops.Xor: 0,
    ops.BitwiseOr: 0,
    ops.BitwiseXor: 0,
}
_NEUTRAL: dict[type, int] = {**_NEUTRAL_ON_EITHER_SIDE, ops.Sub: 0, ops.Div: 1, ops.Pow: 1, ops.BitShift: 0}
_SEES_SIGN_OF_ZERO = (ops.Div, ops.Reciprocal, ops.Pow, ops.BitCast)
_KEEPS_SIGN_OF_ZERO = (
    *(Movement, *VIEWS, ops.Concat, ops.Identity, ops.Where, ops.Cast, ops.CastLike),
    *(ops.Mul, ops.Neg, ops.Sqrt),
)
_MOST_FOLLOWED_USERS = 32
_ROUNDING = (ops.Floor, ops.Ceil, ops.Round)
_BROADCASTING = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Min, ops.Max, ops.Where),
    *(ops.And, ops.Or, ops.Xor, ops.Equal, ops.Less, ops.LessOrEqual, ops.Greater, ops.GreaterOrEqual),
)
_SUMS = (ops.Add, ops.Sub)
_MOST_OPERANDS = 3


def _beside_neutral(op: ops.Op, node: Node) -> Value | None:
    """The operand whose partner is the operator's neutral element, and does not widen it."""
    pairs = either_way(node) if type(op) in _NEUTRAL_ON_EITHER_SIDE else [(node.inputs[0], node.inputs[1])]
    for x, other in pairs:
        if filling(other) == _NEUTRAL.get(type(op), ()) and (other.rank == 0 or keeps_shape(node, x)):
            return x
    return None


def _may_unsign_zero(op: ops.Op, node: Node) -> bool:
    return isinstance(op, _SUMS) and not node.outputs[0].dtype.is_integer


def neutral_operand(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """x * 1 = x / 1 = x ** 1 = x, x + 0 = x - 0 = x for integers, and likewise in logic."""
    return None if _may_unsign_zero(op, node) else _beside_neutral(op, node)


def _sign_of_zero_may_show(value: Value) -> bool:
    """Whether a user nearby, or a subgraph, could turn the sign of a zero into more than that."""
    values, followed = [value], 0
    while values:
        for user in values.pop().users:
            followed += 1
            if (
                followed > _MOST_FOLLOWED_USERS
                or user.op.subgraphs()
                or isinstance(user.op, _SEES_SIGN_OF_ZERO)
            ):
                return True
            if isinstance(user.op, _KEEPS_SIGN_OF_ZERO):
                values += user.outputs
    return False


def float_zero(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """x + 0.0 = x - 0.0 = x, but for the sign of a zero. It stays for a user that could tell."""
    if not _may_unsign_zero(op, node) or (x := _beside_neutral(op, node)) is None:
        return None
    return None if _sign_of_zero_may_show(node.outputs[0]) else x


def settled_choice(op: ops.Where, node: Node, editor: Editor) -> Outcome:
    """Where(true, x, y) = Where(false, y, x) = Where(c, x, x) = x, unless the others widen x."""
    condition, x, y = node.inputs
    if (holds := 1 if x is y else filling(condition)) is not None and keeps_shape(node, x if holds else y):
        return x if holds else y
    negation = made_by(condition, ops.Not)
    return None if negation is None else Instead(op, [negation.inputs[0], y, x])


def needless_expand(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """f(Expand(x), y) = f(x, y) where f broadcasts x and y to the same shape anyway."""
    for index, value in enumerate(node.inputs[:_MOST_OPERANDS]):
        if (expand := made_by(value, ops.Expand)) is not None:
            inputs = [*node.inputs[:index], expand.inputs[0], *node.inputs[index + 1 :]]
            shapes = [operand.shape for operand in inputs if operand.shape is not None]
            if len(shapes) == len(inputs) and broadcast_shapes(*shapes) == node.outputs[0].shape:
                return Instead(op, inputs)
    return None


def twice(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """f(f(x)) = f(x), and a whole number needs no rounding."""
    x = node.inputs[0]
    inner = made_by(x, _ROUNDING if isinstance(op, _ROUNDING) else type(op))
    return x if inner is not None and inner.inputs[1:] == node.inputs[1:] else None


def undone(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """f(f(x)) = x."""
    inner = made_by(node.inputs[0], type(op))
    return None if inner is None else inner.inputs[0]


def with_itself(op: ops.Op, node: Node, editor: Editor) -> Value | None:
    """f(x, x) = x."""
    x = node.inputs[0]
    return x if all(value is x for value in node.inputs) else None


RULES = [
    Rule("neutral", neutral_operand, tuple(_NEUTRAL)),
    Rule("add-zero", float_zero, _SUMS),
    Rule("neutral", settled_choice, ops.Where),
    Rule("broadcast", needless_expand, _BROADCASTING),
    Rule("idempotent", twice, (ops.Relu, ops.Abs, ops.Sign, ops.Clip, *_ROUNDING)),
    Rule("idempotent", undone, (ops.Neg, ops.Not, ops.BitwiseNot)),
    Rule("idempotent", with_itself, (ops.Min, ops.Max, ops.And, ops.Or, ops.BitwiseAnd, ops.BitwiseOr)),
]
