"""What makes two versions the same: their files and their IRs, not how they were made or where they lie."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import msgspec

from ingest.registry.documents import digest_of
from ingest.registry.manifest import File
from ingest.registry.recipe import FileRecipe

_FIRST_FIELDS = {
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


class _Ir(msgspec.Struct):
    info: msgspec.Raw
    graph: msgspec.Raw


def ir_digest(graph_json: bytes) -> str:
    """The digest of an IR, without its warnings and its counts of passes."""
    model = msgspec.json.decode(graph_json, type=_Ir)
    return digest_of(b"%b\n%b\n" % (model.info, model.graph))


def version_digest(files: Iterable[File], irs: Mapping[str, str], *, is_bundle: bool) -> str:
    """`irs` has the `ir_digest` of each part, by path."""
    contents = sorted((file.path, file.digest) for file in files)
    return digest_of(msgspec.json.encode([is_bundle, contents, sorted(irs.items())]))


def common_ir_digest(graph_json: bytes) -> str:
    """The digest of as much of an IR as format 1 kept, so that its versions compare with today's."""
    model = msgspec.json.decode(graph_json)
    common = [_only("info", model["info"]), _common_graph(model["graph"])]
    return digest_of(msgspec.json.encode(common, order="sorted"))


def _only(kind: str, record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key in _FIRST_FIELDS[kind]}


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


def recipe_digest(recipe: FileRecipe) -> str:
    """Stands in for a file's digest, which format 1 lacks. Equal files may have different ones."""
    runs = [
        b"".join(segment.literal or b"" for segment in run) if is_literal else list(run)
        for is_literal, run in groupby(recipe.segments, lambda segment: segment.literal is not None)
    ]
    return digest_of(msgspec.json.encode(runs))
