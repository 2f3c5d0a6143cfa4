"""Reads a node again as its source wrote it, after an edit has changed the types that gave it its one form.

Softmax's axis -1 has become 1 for a matrix, and SAME has become the pads for one size. Neither holds for
another input. A node whose `op` a program has set has no spelling, and means what it prints.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ingest.ir import OMITTED, Node, Value
from ingest.ir.graph import Spelling
from ingest.ir.operator import Operator, values_by_name
from ingest.ops import catalog
from ingest.ops.base import Draft
from ingest.phases.annotations import attach
from ingest.phases.builder import Builder
from ingest.phases.refinement import refine_nodes


def own_spelling(node: Node) -> Spelling | None:
    """The node's spelling, unless that stands for several nodes: a program may have changed the others."""
    if (spelling := node.spelling) is None or (written := spelling.inputs) is None:
        return spelling
    values = [entry for entry in written if isinstance(entry, Value)]
    values += [value for index, value in enumerate(node.inputs) if index not in written]
    return spelling if all(value.is_constant or value is OMITTED for value in values) else None


def can_read_again(node: Node) -> bool:
    """Whether the source wrote this very operator, and not one that has become it, as a Gemm a Linear."""
    spelling = own_spelling(node)
    return spelling is not None and spelling.op_type == node.op.op_type and not node.op.subgraphs()


def read_again(
    node: Node, copies: Mapping[Value, Value], names: Sequence[str], builder: Builder, *, folds: bool
) -> Sequence[Value] | None:
    """Add what the source wrote for `node`, on the `copies` of its inputs.

    None if that is not known, or if it would end in another operator than the program saw.
    """
    if (spelling := node.spelling) is None or not can_read_again(node):
        return None
    if (cls := catalog.find(node.op.domain, spelling.op_type)) is None:
        return None
    given = values_by_name(spelling.attributes) | {name: getattr(node.op, name) for name in spelling.shared}
    entries = range(len(node.inputs)) if spelling.inputs is None else spelling.inputs
    inputs = [copies[node.inputs[entry] if isinstance(entry, int) else entry] for entry in entries]
    first, builder.hint = len(builder.nodes), next(filter(None, names), "value")
    draft = Draft(spelling.opset, given.copy(), inputs.copy(), [*map(bool, names)], builder)
    if (values := cls.upgrade(draft)) is None:
        op = catalog.configure(cls, draft.attributes)
        values = builder.place(op, draft.inputs, names, node.name, folds=folds)
    elif not _ends_in(node.op, values, builder.nodes[first:]):
        while len(builder.nodes) > first:  # an old Softmax does not become three nodes
            builder.nodes.pop().detach()
        return None
    if len(builder.nodes) > first and (made := builder.nodes[-1]).outputs == values:
        made.name, made.notes = node.name, node.notes
        for value, name in zip(values, names, strict=False):
            value.name = name or value.name
            builder.unnamed.discard(value)
        if draft.repeatable:
            attach(replace(spelling, inputs=None), made, inputs, values, given, was_replaced=False)
    refine_nodes(builder.nodes[first:], builder)
    return values


def _ends_in(op: Operator, values: Sequence[Value], steps: Sequence[Node]) -> bool:
    return bool(steps) and steps[-1].outputs == values and steps[-1].op.identity == op.identity
