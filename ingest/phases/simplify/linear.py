"""Products with a constant matrix become Linear."""

from __future__ import annotations

from ingest import ops
from ingest.ir import OMITTED, Node, Value
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import FLOATS, either_way, has_one_use, made_by
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_IN_OUT, _OUT_IN = ops.Linear(layout="in_out"), ops.Linear(layout="out_in")


def _is_weight(value: Value) -> bool:
    return value.data is not None and len(value.data.shape) == 2 and 0 not in value.data.shape


def _is_bias(value: Value, op: ops.Op, weight: Value) -> bool:
    features = weight.shape and weight.shape[0 if op is _OUT_IN else 1]
    return value.is_constant and value.shape == (features,)


def as_linear(op: object, node: Node, editor: Editor) -> Instead | None:
    """MatMul(x, W), MatMul(x, Transpose(W)) and a Gemm that does no more, for a constant W."""
    x, weight, bias = node.inputs[0], node.inputs[1], node.input(2)
    if isinstance(op, ops.Gemm):
        linear = _OUT_IN if op.transB else _IN_OUT
        is_plain = op.alpha == 1 and not op.transA and x.rank is not None and weight.dtype in FLOATS
        has_bias = op.beta == 1 and _is_weight(weight) and _is_bias(bias, linear, weight)
        fits = is_plain and _is_weight(weight) and (bias is OMITTED or has_bias)
        return Instead(linear, node.inputs) if fits else None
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
