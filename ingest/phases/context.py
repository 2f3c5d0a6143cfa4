"""What the phases know of the model as a whole."""

from __future__ import annotations

from typing import Any

import msgspec

from ingest.options import Options
from ingest.wire.proto import GraphProto, text
from ingest.wire.values import ValueReader

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The newest opsets that the operator classes were checked against."""


class Origin(msgspec.Struct, frozen=True, eq=False):
    """Where a node was written: in a local function, or, with an empty name, in the model's graph."""

    function: str
    opsets: dict[str, int]


class Inlined(msgspec.Struct, frozen=True, gc=False):
    """Where a node came from, in a model that had local functions, and where those of its subgraphs did."""

    origin: Origin
    subgraphs: list[list[Inlined]]


class Section(msgspec.Struct, frozen=True):
    """A graph as the source has it, with no calls of local functions left."""

    proto: GraphProto
    origin: Origin
    """The model's own."""
    inlined: list[Inlined] | None = None
    """One for each node, if the model had functions."""

    def __reduce__(self) -> tuple[Any, ...]:
        """protobuf's own pickle would import all of onnx."""
        return _parsed_section, (self.proto.SerializeToString(), self.origin, self.inlined)


def _parsed_section(content: bytes, origin: Origin, inlined: list[Inlined] | None) -> Section:
    return Section(GraphProto.FromString(content), origin, inlined)


class Context(msgspec.Struct, frozen=True):
    """The same for every subgraph, in whichever process it is built."""

    options: Options
    passes: frozenset[str]
    ir_version: int
    values: ValueReader
    symbols: frozenset[str] = frozenset()
    """The names of the inputs' dims."""


def plain_domain(domain: str | bytes) -> str:
    return "" if domain == "ai.onnx" else text(domain)
