"""What a version says of itself. docs/formats.md specifies it."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from blake3 import blake3

from ingest.errors import ModelWarning
from ingest.wire.stamp import Stamp

_OPENING = b'{"checksum":"%s",'
_OPENING_BYTES = len(_OPENING % bytes(64))


class Port(msgspec.Struct, frozen=True):
    """An input or an output of the model."""

    name: str
    type: str
    """As text, such as `float32[batch, 3]`."""
    structure: dict[str, Any] | None
    """As the IR's JSON form has it. None if it is not known."""
    has_default: bool = False


class Weight(msgspec.Struct, frozen=True, gc=False):
    """A constant or an input's default that is in the store."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    digest: str
    """The stored array that holds its bytes, perhaps under another shape."""


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """Where a version came from. None of it counts toward the digest."""

    source: str
    time: datetime
    producer: str
    ir_version: int
    opsets: dict[str, int]
    release: str
    """The release of onnx-ingest that made the IR."""
    options: dict[str, Any]
    rebuilt_from: int | None = None


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    version: int
    digest: str
    """Covers the source's content and the IR."""
    graph_digest: str
    recipe_digest: str | None
    """None if the model was given as a graph, and so has no source files."""
    logical_bytes: int
    """The size of the source files, or else of the graph and its tensors."""
    provenance: Provenance
    inputs: list[Port]
    outputs: list[Port]
    operators: dict[str, int]
    """The number of nodes by operator, those in subgraphs included."""
    opaque: list[str]
    """The operators that have no typed form."""
    values: int
    """The nodes' outputs that are, or may be, tensors."""
    ranked: int
    """Those with a known dtype and rank."""
    resolved: int
    """Those whose every dim follows from the inputs' dims."""
    weights: list[Weight]
    warnings: list[ModelWarning]
    passes: dict[str, int]
    arrays: list[str]
    """Every stored array that the graph or the recipe needs."""

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def nodes(self) -> int:
        return sum(self.operators.values())


class Outcome(msgspec.Struct, frozen=True):
    """How an ingestion ended."""

    status: Literal["published", "unchanged"]
    manifest: Manifest
    source_bytes: int
    new_bytes: int
    """What it added to the store."""
    files: dict[str, Stamp]
    """Every file that was read, by absolute path."""


def digest_of(content: bytes) -> str:
    return blake3(content).hexdigest()


def version_digest(graph_digest: str, recipe_digest: str | None) -> str:
    return digest_of(f"{graph_digest}\n{recipe_digest or ''}\n".encode())


def encode_manifest(manifest: Manifest) -> bytes:
    """JSON that opens with a checksum of the rest, since `gc` deletes on a manifest's word."""
    rest = msgspec.json.encode(manifest)[1:]
    return _OPENING % digest_of(rest).encode() + rest


def decode_manifest(text: bytes) -> Manifest:
    """Raises ValueError if `text` is damaged."""
    if not text.startswith(_OPENING % digest_of(text[_OPENING_BYTES:]).encode()):
        raise ValueError("it does not match its checksum")
    return msgspec.json.decode(text, type=Manifest)
