"""Makes the manifest of a graph."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import msgspec

from ingest.ir import Graph, TensorData, Value
from ingest.ir.encode import encode_type
from ingest.ir.summary import summarize
from ingest.options import Options
from ingest.registry.history import GRAPH, RECIPE
from ingest.registry.manifest import Manifest, Port, Provenance, Weight, digest_of, version_digest
from ingest.version import VERSION


def provenance_of(graph: Graph, options: Options, origin: str, rebuilt_from: int | None) -> Provenance:
    info = graph.info
    chosen = msgspec.structs.replace(options, data_roots=tuple(map(_encodable, options.data_roots)))
    return Provenance(
        source=_encodable(origin),
        time=datetime.now(UTC),
        producer=f"{info.producer_name} {info.producer_version}".strip(),
        ir_version=info.ir_version,
        opsets=info.opsets,
        release=VERSION,
        options=msgspec.json.decode(msgspec.json.encode(chosen)),
        rebuilt_from=rebuilt_from,
    )


def _encodable(path: str) -> str:
    """A file's name need not be UTF-8, but JSON must be."""
    return path.encode(errors="backslashreplace").decode()


def describe(
    graph: Graph,
    name: str,
    documents: dict[str, bytes],
    *,
    provenance: Provenance,
    logical_bytes: int,
    arrays: list[str],
    address_of: Callable[[TensorData], str],
) -> Manifest:
    """The manifest, with 0 for the version's number, which only publishing settles."""
    summary = summarize(graph)
    graph_digest = digest_of(documents[GRAPH])
    recipe_digest = digest_of(documents[RECIPE]) if RECIPE in documents else None
    return Manifest(
        name=name,
        version=0,
        digest=version_digest(graph_digest, recipe_digest),
        graph_digest=graph_digest,
        recipe_digest=recipe_digest,
        logical_bytes=logical_bytes,
        provenance=provenance,
        inputs=_ports(graph.inputs),
        outputs=_ports(graph.outputs),
        operators=dict(sorted(summary.operators.items())),
        opaque=sorted(summary.opaque),
        values=summary.values,
        ranked=summary.ranked,
        resolved=summary.resolved,
        weights=[
            Weight(label, str(data.dtype), data.shape, data.nbytes, address_of(data.base))
            for label, data in summary.weights
        ],
        warnings=graph.warnings,
        passes=dict(sorted(graph.passes.items())),
        arrays=arrays,
    )


def _ports(values: Iterable[Value]) -> list[Port]:
    return [
        Port(
            value.name,
            str(value.type or "?"),
            msgspec.json.decode(msgspec.json.encode(value.type and encode_type(value.type))),
            value.default is not None,
        )
        for value in values
    ]
