"""Products with a constant matrix become Linear."""

from __future__ import annotations

from ingest import ops
from ingest.ir import OMITTED, Node, Value
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import either_way, has_one_use, made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_IN_OUT, _OUT_IN = ops.Linear(layout="in_out"), ops.Linear(layout="out_in")


def _is_weight(value: Value) -> bool:
    return value.data is not None and len(value.data.shape) == 2 and 0 not in value.data.shape


def _is_bias(value: Value, op: ops.Op, weight: Value, leading: tuple[int, ...] = ()) -> bool:
    features = weight.shape and weight.shape[0 if op is _OUT_IN else 1]
    return value.is_constant and value.shape == (*leading, features)


def _plain_gemm(op: ops.Gemm, node: Node, editor: Editor) -> Instead | None:
    x, weight, bias = node.inputs[0], node.inputs[1], node.input(2)
    if op.alpha != 1 or op.transA or x.rank is None or not weight.dtype.is_float or not _is_weight(weight):
        return None
    linear = _OUT_IN if op.transB else _IN_OUT
    if bias is OMITTED or (op.beta == 1 and _is_bias(bias, linear, weight)):
        return Instead(linear, node.inputs)
    if op.beta == 1 and bias.data is not None and _is_bias(bias, linear, weight, leading=(1,)):
        return Instead(linear, [x, weight, editor.builder.constant(bias.data.reshaped(bias.data.shape[1:]))])
    return None


def as_linear(op: object, node: Node, editor: Editor) -> Instead | None:
    """MatMul(x, W), MatMul(x, Transpose(W)) and a Gemm that does no more, for a constant W."""
    if isinstance(op, ops.Gemm):
        return _plain_gemm(op, node, editor)
    x, weight = node.inputs
    if _is_weight(weight):
        return Instead(_IN_OUT, node.inputs)
    turn = weight.producer
    if turn is None or turn.op not in (ops.Transpose(), ops.Transpose(perm=(1, 0))):
        return None
    is_own = _is_weight(turn.inputs[0]) and has_one_use(weight) and x is not weight
    return Instead(_OUT_IN, [x, turn.inputs[0]], absorbs=[turn]) if is_own else None


def with_bias(op: ops.Add, node: Node, editor: Editor) -> Outcome:
    """Such a product plus a constant of shape [N]."""
    for product, bias in either_way(node):
        inner = made_by(product, (ops.MatMul, ops.Gemm))
        if inner is None or len(inner.inputs) > 2 or (linear := as_linear(inner.op, inner, editor)) is None:
            continue
        if _is_bias(bias, linear.op, linear.inputs[1]):
            return Instead(linear.op, [*linear.inputs, bias], absorbs=[inner, *linear.absorbs])
    return None


RULES = [
    Rule("linear", with_bias, ops.Add, Stage.COALESCE),
    Rule("linear", as_linear, (ops.MatMul, ops.Gemm), Stage.LAST),
]
