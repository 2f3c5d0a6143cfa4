"""Counts a model's nodes in its bytes, where they take a small part of the memory that parsed ones do."""

from contextlib import suppress

from ingest.options import Limits
from ingest.wire.framing import DELIMITED, FIXED32, FIXED64, VARINT, read_varint

_NODE_TAGS = (
    b"\x0a\x3a\x8a\xba"  # the first byte of a node in a graph or a function, however its tag is padded
)
_ATTRIBUTE_TAG = 5 << 3 | DELIMITED
_FIXED_LENGTHS = {FIXED32: 4, FIXED64: 8}
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_LIST_FIELDS = (7, 8, 9)  # an attribute with one of these is no graph, and may have millions of them


def check_node_count(skeleton: bytes, limits: Limits) -> None:
    """Refuse a model with too many nodes in all its graphs and functions together."""
    if len(skeleton) <= limits.nodes or sum(map(skeleton.count, _NODE_TAGS)) <= limits.nodes:
        return
    count, most = 0, limits.nodes
    pending = [("model", 0, len(skeleton))]
    with suppress(IndexError, ValueError):  # protobuf's parser says what is wrong
        while pending and count <= most:
            kind, position, end = pending.pop()
            children = _CHILDREN[kind]
            while position < end and count <= most:
                tag, start, position = _field(skeleton, position)
                if kind == "attribute" and tag >> 3 in _LIST_FIELDS:
                    break
                if tag & 7 != DELIMITED or (child := children.get(tag >> 3)) is None or position > end:
                    continue
                count += child == "node"
                if child != "node" or skeleton.find(_ATTRIBUTE_TAG, start, position) >= 0:
                    pending += [(kind, position, end), (child, start, position)]
                    break
    limits.check("nodes", count, "the number of nodes")


def _field(content: bytes, position: int) -> tuple[int, int, int]:
    """The tag of the field at `position`, where its body starts, and its end."""
    tag = content[position]
    if tag & 0x87 == DELIMITED and (length := content[position + 1]) < 0x80:
        return tag, position + 2, position + 2 + length
    tag, start = read_varint(content, position)
    if tag & 7 == DELIMITED:
        length, start = read_varint(content, start)
        return tag, start, start + length
    end = read_varint(content, start)[1] if tag & 7 == VARINT else start + _FIXED_LENGTHS.get(tag & 7, 0)
    return tag, start, end
