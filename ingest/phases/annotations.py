"""What the IR keeps only so that an export can give it back: the source's spellings, docs and metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ingest.ir import OMITTED, Attribute, Graph, Node, Value
from ingest.ir.graph import Absorbed, Metadata, Notes, Spelling
from ingest.ir.operator import per_class
from ingest.ops.base import Op
from ingest.wire.proto import GraphProto, ModelProto, NodeProto, ValueInfoProto, text

_LONGEST_REPEATED = 64


def metadata_of(proto: ModelProto | GraphProto | NodeProto | ValueInfoProto) -> Metadata:
    return tuple([(text(entry.key), text(entry.value)) for entry in proto.metadata_props[:]])


def notes_of(proto: NodeProto | ValueInfoProto) -> Notes | None:
    has_notes = proto.doc_string or proto.metadata_props
    return Notes(text(proto.doc_string), metadata_of(proto)) if has_notes else None


def annotate(graph: Graph, section: GraphProto) -> None:
    graph.doc, graph.metadata = text(section.doc_string), metadata_of(section)
    ports = (*section.input, *section.output)
    graph.port_notes = {text(port.name): notes for port in ports if (notes := notes_of(port))}


def own_notes(node: Node) -> Notes | None:
    """The node's notes for the nodes that replace it: without those that it has absorbed."""
    notes = node.notes
    return Notes(notes.doc, notes.metadata) if notes and (notes.doc or notes.metadata) else None


def with_absorbed(notes: Notes | None, nodes: Sequence[Node]) -> Notes:
    """The notes of a node that takes over the work of `nodes`."""
    absorbed = [Absorbed(node.op.op_type, node.name, node.outputs[0].name, node.notes) for node in nodes]
    return replace(notes or Notes(), absorbed=(*absorbed, *(notes.absorbed if notes else ())))


@per_class
def _is_converted(cls: type[Op]) -> bool:
    """Whether the class has other forms than the one that the source wrote."""
    bases = cls.__mro__[: cls.__mro__.index(Op)]
    converting = {"opset_changes", "upgrade", "axis_names", "refine", "lower"}
    return any(vars(base).keys() & converting for base in bases)


def spelling_of(cls: type[Op], opset: int, attributes: Sequence[Attribute]) -> Spelling | None:
    """How the source wrote a node. None if there is only one way, or if a user's class decides it."""
    if not (cls.__module__.startswith("ingest.") if _is_converted(cls) else attributes):
        return None
    shared = tuple(attribute.name for attribute in attributes if _is_heavy(attribute))
    return Spelling(opset, cls.__name__, tuple(a for a in attributes if a.name not in shared), shared)


def _is_heavy(attribute: Attribute) -> bool:
    is_long = isinstance(attribute.value, tuple) and len(attribute.value) > _LONGEST_REPEATED
    return is_long or attribute.kind.startswith("graph")


def attach(
    spelling: Spelling,
    node: Node,
    inputs: list[Value],
    outputs: Sequence[Value],
    given: Mapping[str, Any],
    was_replaced: bool,
) -> None:
    """Give `spelling` to the last node of an upgrade, if that has all the outputs of the source's.

    The source's inputs stay valid, since no pass changes what a value means.
    """
    if node.outputs != outputs:
        return
    for name in spelling.shared:
        is_list = isinstance(given[name], tuple)
        if was_replaced or (is_list and getattr(node.op, name, None) != given[name]):
            return
    if node.inputs != inputs:
        places = {value: index for index, value in enumerate(node.inputs) if value is not OMITTED}
        spelling = replace(spelling, inputs=tuple([places.get(value, value) for value in inputs]))
    node.spelling = spelling
