"""What the phases know of the model as a whole."""

import msgspec

from ingest.options import Options
from ingest.wire.proto import text
from ingest.wire.values import ValueReader

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The newest opsets that the operator classes were checked against."""


class Origin(msgspec.Struct, frozen=True):
    """Where a node was written: in a local function, or, with an empty name, in the model's graph."""

    function: str
    opsets: dict[str, int]


class Context(msgspec.Struct, frozen=True):
    """The same for every subgraph, in whichever process it is built."""

    options: Options
    passes: frozenset[str]
    ir_version: int
    origins: list[Origin]
    """The model's own first. An inlined node holds the index of its origin as its `overload`."""
    values: ValueReader
    symbols: frozenset[str] = frozenset()
    """The names of the inputs' dims."""


def plain_domain(domain: str | bytes) -> str:
    return "" if domain == "ai.onnx" else text(domain)
