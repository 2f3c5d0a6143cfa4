"""Makes the manifest of a graph, and of several together."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ingest.errors import ModelWarning
from ingest.ir import Graph, TensorData, Value
from ingest.ir.data import small_identity
from ingest.ir.encode import encode_type
from ingest.ir.summary import summarize
from ingest.job.job import Job
from ingest.registry.facts import Facts, Inventory, counted_fields
from ingest.registry.format.documents import digest_of
from ingest.registry.format.manifest import (
    Description,
    PartManifest,
    Port,
    Provenance,
    Weight,
    encodable,
    local_user,
)
from ingest.version import VERSION


class Sketch(NamedTuple):
    """A part's manifest whose weights still have their keys in place of digests."""

    part: PartManifest
    inventory: Inventory

    def facts(
        self, path: str, digests: Mapping[str, str], written: Callable[[TensorData], str | bytes]
    ) -> Facts:
        """`digests` are those of the stored tensors by key, and `written` gives any one's digest or bytes."""

        def identity(tensor: TensorData | str) -> str:
            if isinstance(tensor, str):  # in a subgraph that another worker has built, it may be a key
                return digests.get(tensor, tensor)
            content = written(tensor.base)
            return content if isinstance(content, str) else small_identity(tensor.dtype, content)

        return self.inventory.facts(path, identity)

    def described(
        self, graph_digest: str, data_files: list[str], digests: Mapping[str, str], facts: Facts
    ) -> PartManifest:
        """The final manifest."""
        weights = [replace(weight, digest=digests[weight.digest]) for weight in self.part.weights]
        counted = counted_fields([facts])
        return replace(
            self.part, graph_digest=graph_digest, data_files=data_files, weights=weights, **counted
        )


def sketch_of(graph: Graph, source_operators: set[str]) -> Sketch:
    summary, info = summarize(graph), graph.info
    part = PartManifest(
        graph_digest="",
        inputs=_ports(graph.inputs),
        outputs=_ports(graph.outputs),
        operators=dict(sorted(summary.operators.items())),
        opaque=sorted(summary.opaque),
        values=summary.values,
        ranked=summary.ranked,
        resolved=summary.resolved,
        weights=[
            Weight(label, str(data.dtype), data.shape, data.nbytes, data.base.key)
            for label, data in summary.weights
        ],
        warnings=graph.warnings,
        passes=dict(sorted(graph.passes.items())),
        producer=f"{info.producer_name} {info.producer_version}".strip(),
        ir_version=info.ir_version,
        opsets=info.opsets,
        data_files=[],
    )
    return Sketch(part, Inventory.of(graph, source_operators))


def combined_fields(parts: Mapping[str, PartManifest], facts: Iterable[Facts]) -> dict[str, Any]:
    """What a version's manifest says of its parts together. With several, it has no inputs or outputs."""
    each = list(parts.values())
    if len(each) == 1:
        return {field: getattr(each[0], field) for field in Description.__struct_fields__}
    return counted_fields(facts) | {
        "graph_digest": digest_of("".join(f"{part.graph_digest}\n" for part in each).encode()),
        "inputs": [],
        "outputs": [],
        "operators": _summed(part.operators for part in each),
        "opaque": sorted({name for part in each for name in part.opaque}),
        "values": sum(part.values for part in each),
        "ranked": sum(part.ranked for part in each),
        "resolved": sum(part.resolved for part in each),
        "weights": [weight for part in each for weight in part.weights],
        "warnings": [
            ModelWarning(warning.code, f"{path}: {warning.message}")
            for path, part in parts.items()
            for warning in part.warnings
        ],
        "passes": _summed(part.passes for part in each),
    }


def _summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(sum(map(Counter, counts), Counter[str]()).items()))


def provenance_of(job: Job, parts: list[PartManifest]) -> Provenance:
    """The provenance of a version. If its parts differ, it has every producer and the highest versions."""
    chosen = replace(job.options, data_roots=tuple(map(encodable, job.options.data_roots)))
    domains = dict.fromkeys(domain for part in parts for domain in part.opsets)
    return Provenance(
        source=encodable(job.origin),
        time=datetime.now(UTC),
        producer=", ".join(dict.fromkeys(part.producer for part in parts if part.producer)),
        ir_version=max(part.ir_version for part in parts),
        opsets={
            domain: max(part.opsets[domain] for part in parts if domain in part.opsets) for domain in domains
        },
        release=VERSION,
        options=msgspec.json.decode(msgspec.json.encode(chosen)),
        rebuilt_from=job.rebuilt_from,
        actor=job.actor or local_user(),
        variant=job.source.variant,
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
