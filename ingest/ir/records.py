"""The records of the JSON form. docs/formats.md specifies them."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Literal

import msgspec

from ingest.errors import ModelWarning
from ingest.ir.data import TensorData
from ingest.ir.graph import Metadata, ModelInfo, Notes

FORMAT = 1


class _Record(msgspec.Struct, omit_defaults=True, gc=False):
    pass


class TypeRecord(_Record):
    kind: str
    dtype: str | None = None
    shape: list[Any] | None = None
    element: TypeRecord | None = None
    length: Any = None
    name: tuple[str, str] | None = None


class TensorRecord(_Record, kw_only=True):
    stored: str | None = None
    dtype: str
    shape: tuple[int, ...]
    inline: bytes | None = None
    origins: list[tuple[str, int, Literal["", "codes", "scaled"]]] | None = None


class AttributeRecord(_Record):
    name: str
    kind: str
    value: msgspec.Raw


class OperatorRecord(_Record):
    type: str
    domain: str = ""
    opaque: bool = False
    attributes: list[AttributeRecord] = []


class ValueRecord(_Record):
    name: str
    type: int | None = None
    declared: int | None = None
    proven: int | None = None
    data: TensorRecord | None = None
    default: TensorRecord | None = None
    elements: list[Any] | None = None


class EarlierRecord(_Record):
    """An input of the source's node that is none of the IR's: a value of the graph, or else a constant."""

    value: int | None = None
    name: str = ""
    data: TensorRecord | None = None


class SpellingRecord(_Record):
    opset: int
    type: str
    attributes: list[AttributeRecord] = []
    shared: tuple[str, ...] = ()
    inputs: list[int | EarlierRecord] | None = None


class NodeRecord(_Record):
    op: int
    inputs: list[int | None]
    outputs: list[int | None]
    captures: list[int] = []
    name: str = ""
    function: str = ""
    spelling: int | None = None
    notes: Notes | None = None


class GraphRecord(_Record, kw_only=True):
    """Holds its own tables, so that a subgraph is encoded alike wherever it was built."""

    name: str
    doc: str = ""
    metadata: Metadata = ()
    port_notes: dict[str, Notes] = {}
    fault: str = ""
    types: list[TypeRecord]
    operators: list[OperatorRecord]
    spellings: list[SpellingRecord] = []
    values: list[ValueRecord]
    inputs: list[int]
    captures: list[int] = []
    outputs: list[int]
    nodes: list[NodeRecord]


class ModelRecord(_Record):
    format: int
    info: ModelInfo
    warnings: list[ModelWarning]
    passes: dict[str, int]
    graph: msgspec.Raw


class Document(msgspec.Struct):
    """The JSON form of a graph, with each stored tensor still in the place of its digest.

    The graph is encoded while the weights are being hashed, so the text is written last.
    """

    content: Any
    tensors: dict[str, TensorData]
    """The tensors that must be in the store, by key."""

    def bound(self, written: Callable[[TensorData], str | bytes] = attrgetter("digest")) -> bytes:
        """The finished JSON. `written` gives a stored tensor's digest, or a small watched one's bytes."""
        return msgspec.json.encode(self.content, enc_hook=written)


def with_keys(content: object) -> bytes:
    """The JSON of records, with the tensors' keys for their digests."""
    return msgspec.json.encode(content, enc_hook=attrgetter("key"))
