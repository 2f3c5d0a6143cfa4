"""Reads a node again as its source wrote it, after an edit has changed the types that gave it its one form.

Softmax's axis -1 has become 1 for a matrix, and SAME has become the pads for one size. Neither holds for
another input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ingest.ir import OMITTED, Node, Value
from ingest.ir.graph import Spelling
from ingest.ir.operator import values_by_name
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


def read_again(
    node: Node, copies: Mapping[Value, Value], names: Sequence[str], builder: Builder
) -> Sequence[Value] | None:
    """Add what the source wrote for `node`, on the `copies` of its inputs. None if that is not known."""
    if (spelling := own_spelling(node)) is None or node.op.subgraphs():
        return None
    if (cls := catalog.find(node.op.domain, spelling.op_type)) is None:
        return None
    given = values_by_name(spelling.attributes) | {name: getattr(node.op, name) for name in spelling.shared}
    entries = range(len(node.inputs)) if spelling.inputs is None else spelling.inputs
    inputs = [copies[node.inputs[entry] if isinstance(entry, int) else entry] for entry in entries]
    first, builder.hint = len(builder.nodes), next(filter(None, names), "value")
    draft = Draft(spelling.opset, given.copy(), inputs.copy(), [*map(bool, names)], builder)
    if cls.upgrade(draft) is not None:  # it would be other operators than the one that the program saw
        while len(builder.nodes) > first:
            builder.nodes.pop().detach()
        return None
    values = builder.place(
        catalog.configure(cls, draft.attributes), draft.inputs, names, node.name, folds=False
    )
    made = builder.nodes[-1]
    made.notes = node.notes
    if draft.repeatable:
        attach(replace(spelling, inputs=None), made, inputs, values, given, was_replaced=False)
    refine_nodes(builder.nodes[first:], builder)
    return values
