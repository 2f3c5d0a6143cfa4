"""All that is particular to format 1, which release 0.1.0 wrote. docs/formats.md specifies it.

A version of that format is a folder. It is read as today's records, and healed or removed in place.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format.documents import digest_of, is_sealed, sealed, unsealed
from ingest.registry.format.identity import ir_digest
from ingest.registry.format.labels import Labels
from ingest.registry.format.manifest import File, Manifest, own_path
from ingest.registry.format.names import MODELS
from ingest.registry.format.recipe import FileRecipe, Recipe
from ingest.registry.format.records import Record, Tombstone, VersionObject
from ingest.storage.base import ObjectReader, Storage
from ingest.tensor_store.arrays import VALUES

_MANIFEST, _GRAPH, _RECIPE, _TOMBSTONE = "manifest.json", "graph.json", "recipe.json", "removed"
_RECEIPT = re.compile(rf"{MODELS}/.+/receipt\.json")
_IR_FIELDS = {
    "info": {
        "ir_version",
        "opsets",
        "producer_name",
        "producer_version",
        "domain",
        "model_version",
        "doc",
        "metadata",
    },
    "graph": {"name", "doc", "fault", "operators", "values", "inputs", "captures", "outputs", "nodes"},
    "node": {"op", "inputs", "outputs", "captures", "name", "function"},
    "value": {"name", "type", "data", "default", "elements"},
}
"""What the IR's JSON had in format 1. Later fields only annotate it, as does what the source `declared`."""


# Reading and removing


def read_head(storage: ObjectReader, key: str, name: str, number: int) -> Record | Tombstone | None:
    """The version in the folder `key`, if there is one. Raises ValueError if it is damaged."""
    if (text := storage.get(manifest_key(key))) is not None:
        manifest = unsealed(text, Manifest)
        return Record(manifest, manifest.arrays)
    if not (names := storage.names(key)):
        return None
    if _TOMBSTONE not in names:
        raise ValueError(f"its {_MANIFEST} is missing")
    with suppress(ValueError):  # 0.1.0 left the file empty
        return msgspec.json.decode(storage.get(f"{key}/{_TOMBSTONE}") or b"", type=Tombstone)
    return Tombstone(name, number)


def manifest_key(key: str) -> str:
    """The object that goes when the version in the folder `key` is removed."""
    return f"{key}/{_MANIFEST}"


def read_documents(storage: ObjectReader, key: str) -> list[bytes]:
    return [document for name in (_GRAPH, _RECIPE) if (document := storage.get(f"{key}/{name}"))]


def is_folder_of(storage: ObjectReader, key: str, manifest: Manifest) -> bool:
    """Whether both the version and its place `key` are of format 1."""
    return _has_old_digest(manifest) and storage.is_folder(key)


def heal(storage: Storage, key: str, sound: VersionObject) -> None:
    """Write the files of the version in the folder `key` again."""
    manifest, documents = sound.record.manifest, sound.by_digest()
    for name, digest in ((_GRAPH, manifest.graph_digest), (_RECIPE, manifest.recipe_digest)):
        if digest:
            storage.put(f"{key}/{name}", documents[digest])
    storage.put(manifest_key(key), sealed(manifest))


def bury(storage: Storage, key: str, tombstone: Tombstone) -> bool:
    """Remove the version in the folder `key`. False if there is no such folder."""
    if not storage.is_folder(key):
        return False
    try:
        storage.put(f"{key}/{_TOMBSTONE}", msgspec.json.encode(tombstone))
    except IngestError as error:
        if error.code is not Code.DISK_FULL:
            raise
        storage.delete(f"{key}/{_GRAPH}")  # for its inode
        storage.put(f"{key}/{_TOMBSTONE}", b"")
    for name in (_MANIFEST, _GRAPH, _RECIPE):
        storage.delete(f"{key}/{name}")
    return True


class _Labels(msgspec.Struct, forbid_unknown_fields=True):
    aliases: dict[str, int]
    tags: dict[int, dict[str, str]]


def decode_labels(text: bytes) -> Labels | None:
    """None if `text` is not of format 1. Raises ValueError if it is damaged."""
    if is_sealed(text):
        return None
    old = msgspec.json.decode(text, type=_Labels)
    return Labels(old.aliases, old.tags)


def listed_files(manifest: Manifest, recipes: Mapping[str, Recipe]) -> list[File]:
    """The files of any version. Format 1 has them only in its recipe, and their digests are left empty."""
    if manifest.files or manifest.recipe_digest is None:
        return manifest.files
    files = recipes[manifest.recipe_digest].files
    own = own_path({file.location for file in files})
    return [File(file.location or own, file.size, "", manifest.recipe_digest) for file in files]


# Upkeep


def lost_models(storage: ObjectReader, format_number: Callable[[], int | None]) -> IngestError | None:
    """Format 1 has no journal to tell of a loss, but it always has the folder of models."""
    if MODELS in storage.names("") or format_number() != 1 or not storage.names(VALUES):
        return None
    remedy = "restore it, or make it anew if the models are meant to be gone"
    return IngestError(Code.DAMAGED, f"{storage.url} has lost its folder `{MODELS}`: {remedy}")


def is_damaged_copy(key: str) -> bool:
    """Whether an object under `damaged/` is part of an array that 0.1.0 moved there, and not just a mark."""
    return "." in key.split("/")[1]


def is_private(key: str) -> bool:
    """Whether an object among the models has the paths of its writer's machine, and so is not for clients."""
    return _RECEIPT.fullmatch(key) is not None


# Comparing with today's versions


class _File(Protocol):
    size: int
    recipe: FileRecipe

    @property
    def digest(self) -> str: ...


class _Version(Protocol):
    manifest: Manifest

    @property
    def files(self) -> Mapping[str, _File]: ...

    def graph_json(self) -> bytes: ...


class Digests(NamedTuple):
    """The functions by which the IRs and the files of some versions can be compared."""

    of_ir: Callable[[bytes], str]
    of_file: Callable[[_File], str]


def digests_for(*manifests: Manifest) -> Digests:
    """Today's digests, unless a version is from format 1. No tensor has to be read for either kind."""
    if any(map(_has_old_digest, manifests)):
        return Digests(_common_ir_digest, lambda file: _recipe_digest(file.recipe))
    return Digests(ir_digest, lambda file: file.digest)


def is_same(old: _Version, new: _Version) -> bool:
    """Whether `old` is from format 1, whose digests cannot tell, and has the content of `new`."""
    if not _has_old_digest(old.manifest) or _has_old_digest(new.manifest):
        return False
    if new.manifest.is_bundle or new.manifest.operators != old.manifest.operators:
        return False
    with tolerating(Code.DAMAGED, Code.UNREADABLE, Code.UNKNOWN_MODEL):
        sizes = [(file.path, file.size) for file in new.manifest.files]
        return (
            sizes == [(path, file.size) for path, file in old.files.items()]
            and _common_ir_digest(new.graph_json()) == _common_ir_digest(old.graph_json())
            and all(file.digest == old.files[file.path].digest for file in new.manifest.files)
        )
    return False


def _has_old_digest(manifest: Manifest) -> bool:
    """Format 1's digest of a version covers other things than today's. A copy of the version keeps it."""
    return manifest.digest == digest_of(f"{manifest.graph_digest}\n{manifest.recipe_digest or ''}\n".encode())


def _common_ir_digest(graph_json: bytes) -> str:
    """The digest of as much of an IR as format 1 kept."""
    model = msgspec.json.decode(graph_json)
    common = [_only("info", model["info"]), _common_graph(model["graph"])]
    return digest_of(msgspec.json.encode(common, order="sorted"))


def _only(kind: str, record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key in _IR_FIELDS[kind]}


def _common_graph(graph: dict[str, Any]) -> dict[str, Any]:
    """Annotations add to the table of types, so a type stands here as itself, not as its index."""
    values = [_only("value", value) for value in graph["values"]]
    for value in values:
        if "type" in value:
            value["type"] = graph["types"][value["type"]]
    for attribute in (each for operator in graph["operators"] for each in operator.get("attributes", ())):
        if attribute["kind"] == "graph":
            attribute["value"] = _common_graph(attribute["value"])
        elif attribute["kind"] == "graphs":
            attribute["value"] = [*map(_common_graph, attribute["value"])]
    return _only("graph", graph) | {
        "values": values,
        "nodes": [_only("node", node) for node in graph["nodes"]],
    }


def _recipe_digest(recipe: FileRecipe) -> str:
    """Stands in for a file's digest, which format 1 lacks. Equal files may have different ones."""
    runs = [
        b"".join(segment.literal or b"" for segment in run) if is_literal else list(run)
        for is_literal, run in groupby(recipe.segments, lambda segment: segment.literal is not None)
    ]
    return digest_of(msgspec.json.encode(runs))
