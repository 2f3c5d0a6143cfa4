"""The `remap` pass: gives each node the one form that its proven types decide. docs/ir.md lists the forms.

It runs last, so it also covers the nodes that other passes make.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from ingest.ir import OMITTED, DType, MemoryData, Node, TensorData, Value
from ingest.ir.graph import Spelling
from ingest.ir.operator import per_class
from ingest.ops.axes import axis_attributes, axis_inputs, explicit_attribute, explicit_axes
from ingest.ops.base import Fact, InvalidNode, Op
from ingest.phases.inference import input_facts


class ConstantMaker(Protocol):
    """What refinement needs of the builder."""

    hint: str

    def constant(self, values: TensorData) -> Value: ...


class _Form(NamedTuple):
    """The refined operator, and by position the new contents of its constant or omitted inputs."""

    op: Op
    parameters: dict[int, MemoryData]


def refine_nodes(nodes: Sequence[Node], builder: ConstantMaker) -> int:
    """Give these nodes of one graph their one form, in place, and count those that changed.

    A node keeps its outputs and its spelling. `builder` makes the constants for new axes. Subgraphs are
    not entered.
    """
    classes = {cls for cls in {type(node.op) for node in nodes} if has_forms(cls)}
    # By the operator's identity, since == takes -0.0 for 0.0. Each entry keeps its operator alive.
    forms: dict[Hashable, tuple[Op, _Form | None]] = {}
    constants = _Constants(nodes, builder)
    changed = 0
    for node in [node for node in nodes if type(node.op) in classes]:
        op = node.op
        assert isinstance(op, Op)
        key: list[Hashable] = [value.proven or value.type for value in node.inputs]
        for index in axis_inputs(type(op)).values():
            axes = node.input(index)
            key.append((axes.data is not None and axes.elements) or axes)
        if (known := forms.get(entry := (id(op), *key))) is None:
            known = forms[entry] = op, _form(op, node.inputs)
        if (form := known[1]) is not None:
            _apply(form, node, constants)
            changed += 1
    return changed


def proven_facts(op: Op, inputs: Sequence[Value]) -> list[Fact]:
    """The arguments for the operator's rules, without what rests on the source's declarations."""
    return input_facts(op, [Value(value.name, value.proven) if value.proven else value for value in inputs])


@per_class
def has_forms(cls: type[Op]) -> bool:
    return issubclass(cls, Op) and bool(cls.axis_names or cls.refine is not Op.refine)


def _form(op: Op, inputs: Sequence[Value]) -> _Form | None:
    """None if the node has its form already."""
    try:
        facts = proven_facts(op, inputs)
        attributes = {name: explicit_attribute(op, getattr(op, name), facts) for name in axis_attributes(op)}
        refined = op.replace(**attributes).refine(*facts)
        parameters = {}
        for index in axis_inputs(type(op)).values():
            value = inputs[index] if index < len(inputs) else OMITTED
            if value is OMITTED or value.is_constant:
                given = None if value is OMITTED else value.numpy()
                axes = explicit_axes(op, given, facts)
                if axes is not None and (given is None or not np.array_equal(axes, given)):
                    parameters[index] = MemoryData.of(axes)
    except InvalidNode:  # a rewrite has shown that the node can never run
        return None
    return _Form(refined, parameters) if parameters or refined != op else None


def _apply(form: _Form, node: Node, constants: _Constants) -> None:
    spelling = node.spelling
    if form.parameters:
        spelling = spelling and _with_earlier_inputs(spelling, node, form)
        node.detach()
        node.inputs = node.inputs + [OMITTED] * (max(form.parameters) + 1 - len(node.inputs))
        for index, data in form.parameters.items():
            node.inputs[index] = constants.holding(data, node)
        node.attach()
    node.op = form.op
    node.spelling = spelling


def _with_earlier_inputs(spelling: Spelling, node: Node, form: _Form) -> Spelling:
    """`spelling` with the inputs that `form` is about to replace."""
    entries = range(len(node.inputs)) if spelling.inputs is None else spelling.inputs
    kept = [node.inputs[e] if isinstance(e, int) and e in form.parameters else e for e in entries]
    return replace(spelling, inputs=tuple(kept))


class _Constants:
    """Hands out constants for axes. One that the nodes already read is used again."""

    def __init__(self, nodes: Sequence[Node], builder: ConstantMaker) -> None:
        self._nodes = nodes
        self._builder = builder
        self._known: dict[Hashable, Value] = {}

    def holding(self, data: MemoryData, user: Node) -> Value:
        if not self._known:
            read = {value: None for node in self._nodes for value in node.inputs if value.data is not None}
            integers = (value for value in reversed(read) if value.dtype in (DType.INT64, DType.INT32))
            self._known = {(v.dtype, v.shape, v.elements): v for v in integers}
        key = data.dtype, data.shape, tuple(data.numpy().ravel().tolist())
        if key not in self._known:
            self._builder.hint = user.outputs[0].name
            self._known[key] = self._builder.constant(data)
        return self._known[key]
