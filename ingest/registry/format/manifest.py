"""What a version says of itself. docs/formats.md specifies it."""

import getpass
import os
import posixpath
from collections.abc import Container
from datetime import datetime
from typing import Any

import msgspec

from ingest.derivation import Variant
from ingest.errors import ModelWarning
from ingest.plain import Plain

MODEL_PATH = "model.onnx"
"""The path of a lone model's own file, whose name is no part of its content."""


class Port(Plain, msgspec.Struct, frozen=True):
    """An input or an output of the model."""

    name: str
    type: str
    """The type as text, such as `float32[batch, 3]`."""
    structure: dict[str, Any] | None
    """The type as the IR's JSON form has it. None if it is not known."""
    has_default: bool = False


class Weight(Plain, msgspec.Struct, frozen=True, gc=False):
    """A constant or an input's default that is in the store."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    digest: str
    """The stored tensor that has its bytes, perhaps under another shape."""


class Provenance(Plain, msgspec.Struct, frozen=True, kw_only=True):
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
    actor: str | None = None
    """Who published it, if that is known."""
    variant: Variant | None = None
    """How `derive` made it, if it did."""


class File(Plain, msgspec.Struct, frozen=True, gc=False):
    """One of a version's source files."""

    path: str
    size: int
    digest: str
    """The BLAKE3 hash of its bytes."""
    recipe: str
    """The digest of the recipe that has it."""


class Description(Plain, msgspec.Struct, frozen=True, kw_only=True):
    """An IR in brief."""

    graph_digest: str
    inputs: list[Port]
    outputs: list[Port]
    operators: dict[str, int]
    """The number of nodes by operator, those in subgraphs included."""
    opaque: list[str]
    """The operators that have no typed form."""
    values: int
    """The nodes' outputs that are, or may be, tensors."""
    ranked: int
    """The values with a known dtype and rank."""
    resolved: int
    """The values whose every dim follows from the inputs' dims."""
    weights: list[Weight]
    warnings: list[ModelWarning]
    passes: dict[str, int]
    parameters: int | None = None
    """A version of 0.2.0 or earlier may lack it, and lacks the fields below. `Registry.list` fills all in."""
    bytes_by_dtype: dict[str, int] | None = None
    """The bytes of the distinct weights, the small ones too."""
    source_operators: list[str] = []
    """The operators of the ONNX file, which passes may have folded or merged."""
    special_kinds: list[str] = []
    """The special kinds among the IR's operators, such as Conv2d, which `operators` counts as Conv."""

    @property
    def nodes(self) -> int:
        return sum(self.operators.values())

    @property
    def dtype(self) -> str | None:
        """The dtype that most of the weights' bytes have. None without weights or `bytes_by_dtype`."""
        by_dtype = self.bytes_by_dtype or {}
        return max(by_dtype, key=by_dtype.__getitem__, default=None)


class PartManifest(Description, frozen=True, kw_only=True):
    """One ONNX file of a bundle."""

    producer: str
    ir_version: int
    opsets: dict[str, int]
    data_files: list[str]
    """The paths of its external data within the bundle."""


class Manifest(Description, frozen=True, kw_only=True):
    """A version. That of a bundle describes its parts together, and has ports only if there is one part."""

    name: str
    version: int
    digest: str
    """Covers the source's content and the IR, but not the warnings or the counts of passes."""
    recipe_digest: str | None
    """None if the version has no source files, as one that 0.2.0 or earlier made from a Graph."""
    logical_bytes: int
    """The size of the source files, or else of the graph and its tensors."""
    provenance: Provenance
    arrays: list[str]
    """Every stored tensor that a graph or a recipe names."""
    files: list[File] = []
    """The oldest versions list none, though `Model.files` has them."""
    parts: dict[str, PartManifest] = {}
    """By path. A lone model has none."""

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def is_bundle(self) -> bool:
        return bool(self.parts)


def own_path(locations: Container[str]) -> str:
    """The path of a lone model's file, beside data files with these locations."""
    path = MODEL_PATH
    while path in locations:
        path = f"_{path}"
    return path


def path_in_bundle(part: str, location: str) -> str | None:
    """The path of a data file that `part` names, unless it lies outside the bundle."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(part), location))
    return None if path.partition("/")[0] in ("", "..") else path


def is_plain_path(path: str) -> bool:
    """Whether a manifest can hold this as a file's path, and an export can write it."""
    is_text = path == path.encode(errors="replace").decode() and "\0" not in path
    return is_text and not path.startswith("/") and path == posixpath.normpath(path)


def local_user() -> str:
    """The actor, unless a caller names another."""
    try:
        return encodable(getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def encodable(text: str) -> str:
    """A name from the system need not be UTF-8, but JSON must be."""
    return text.encode(errors="backslashreplace").decode()
