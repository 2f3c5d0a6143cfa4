"""x times a gate of x becomes Gelu, Swish or HardSwish."""

from __future__ import annotations

import math

import numpy as np

from ingest import ops
from ingest.ir import Node, Value
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.fusion.algebra import (
    ROUNDING,
    Polynomial,
    is_about,
    is_polynomial,
    polynomial,
    product,
    work_between,
)
from ingest.phases.simplify.matching import made_by, scalar
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_SLOPE = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS: dict[type, tuple[ops.Gelu, Polynomial]] = {
    ops.Erf: (ops.Gelu(), {1: math.sqrt(0.5)}),
    ops.Tanh: (ops.Gelu(approximate="tanh"), {1: _SLOPE, 3: 0.044715 * _SLOPE}),
}


def _gelu(x: Value, gate: Node, factor: float) -> ops.Op | None:
    """(1 + erf(x / sqrt(2))) / 2, or its approximation by tanh."""
    for term in gate.inputs if isinstance(gate.op, ops.Add) else ():
        for curved in product(term).powers:
            if (curve := curved.producer) is None or type(curve.op) not in _GELU_ARGUMENTS:
                continue
            gelu, argument = _GELU_ARGUMENTS[type(curve.op)]
            is_halved = is_polynomial(gate.outputs[0], curved, {0: 0.5, 1: 0.5}, factor)
            return gelu if is_halved and is_polynomial(curve.inputs[0], x, argument) else None
    return None


def _swish(x: Value, gate: Node, factor: float) -> ops.Op | None:
    """sigmoid(alpha * x)."""
    argument = polynomial(gate.inputs[0], x) if isinstance(gate.op, ops.Sigmoid) and factor == 1 else None
    if argument is None or argument.keys() != {1} or not abs(argument[1]) < 1e30:
        return None
    return ops.Swish(alpha=float(np.float32(argument[1])))


def _hard_swish(x: Value, gate: Node, factor: float) -> ops.Op | None:
    """clip(x / 6 + 1 / 2, 0, 1), also as clip(x + 3, 0, 6) / 6."""
    op, source = gate.op, gate.inputs[0]
    if isinstance(op, ops.HardSigmoid):
        holds = source is x and factor == 1 and op.beta == 0.5 and is_about(op.alpha, 1 / 6, x.dtype)
    else:
        holds = (
            isinstance(op, ops.Clip)
            and scalar(gate.input(1)) == 0
            and factor > 0
            and is_about(factor * (scalar(gate.input(2)) or 0), 1, x.dtype)
            and is_polynomial(source, x, {0: 0.5, 1: 1 / 6}, factor)
        )
    return ops.HardSwish() if holds else None


def gated(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """The factors may come in any order, and the constants must be the operator's."""
    (y,) = node.outputs
    if y.dtype not in ROUNDING or [*(found := product(y)).powers.values()] != [1, 1]:
        return None
    for x, gate_value in (tuple(found.powers), tuple(found.powers)[::-1]):
        gate = made_by(gate_value, (ops.Add, ops.Sigmoid, ops.HardSigmoid, ops.Clip))
        if gate is None or x.dtype is not y.dtype or x.rank != y.rank:
            continue
        for read in (_gelu, _swish, _hard_swish):
            if (fused := read(x, gate, found.coefficient)) is None:
                continue
            absorbed = work_between(x, node)
            constants = [value for step in (*absorbed, node) for value in step.inputs if value.is_constant]
            may_widen = x.rank is None and any(value.rank for value in constants)
            return None if may_widen else Instead(fused, [x], absorbed)
    return None


RULES = [Rule("fuse", gated, (ops.Mul, ops.Div), Stage.COALESCE)]
