"""Gives axes back the form in which the source wrote them, for an export at any opset.

A runtime's fusions match literal axes: one of onnxruntime's wants -1, and another wants 3.
"""

from __future__ import annotations

import msgspec
import numpy as np

from ingest.ir import OMITTED, DType, Node, Value
from ingest.ir.graph import Spelling
from ingest.ir.operator import attribute_fields, values_by_name
from ingest.ops import Draft, Op
from ingest.ops.axes import axis_inputs, explicit_attribute, explicit_axes
from ingest.phases.refinement import proven_facts


def restore_axes(node: Node, draft: Draft) -> None:
    """Edit the node's draft, but only to axes that are proven to mean what the node's own do.

    An attribute that the source did not write, as in a fused node, goes back to its default.
    """
    op, spelling = node.op, node.spelling
    if not isinstance(op, Op) or not op.axis_names:
        return
    written = values_by_name(spelling.attributes) if spelling else {}
    for name, _, default in attribute_fields(type(op)):
        if name in op.axis_names and (given := written.get(name, default)) is not msgspec.NODEFAULT:
            own = getattr(op, name)
            if given != own and _means(node, op, given, own):
                draft.attributes[name] = given
                if given == default:
                    del draft.attributes[name]
    for name, index in axis_inputs(type(op)).items():
        if spelling and node.input(index).is_constant:
            _restore_input(node, op, draft, index, _written_input(spelling, name, index, draft))


def _means(node: Node, op: Op, given: int | tuple[int, ...] | None, own: object) -> bool:
    unrefined = op if given is not None else op.replace(**dict.fromkeys(op.axis_names))
    return explicit_attribute(unrefined, given, proven_facts(op, node.inputs)) == own


def _written_input(spelling: Spelling, name: str, index: int, draft: Draft) -> Value:
    """What the source had for the input at `index`. In an old opset that was an attribute."""
    if (attribute := values_by_name(spelling.attributes).get(name)) is not None:
        return (
            draft.emit.constant(attribute, DType.INT64)
            if np.min(attribute, initial=0) < 0
            else draft.input(index)
        )
    if spelling.inputs is None:
        return draft.input(index)
    entry = spelling.inputs[index] if index < len(spelling.inputs) else OMITTED
    return draft.input(entry) if isinstance(entry, int) else entry


def _restore_input(node: Node, op: Op, draft: Draft, index: int, written: Value) -> None:
    own = node.inputs[index]
    if written is own or not (written is OMITTED or written.is_constant):
        return
    inputs = [*node.inputs[:index], written, *node.inputs[index + 1 :]]
    meant = explicit_axes(op, None if written is OMITTED else written.numpy(), proven_facts(op, inputs))
    if meant is not None and np.array_equal(meant, own.numpy()):
        draft.inputs[index] = written
        while draft.inputs[-1] is OMITTED:
            draft.inputs.pop()
