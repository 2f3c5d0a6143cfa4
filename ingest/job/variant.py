"""Makes the files of a variant: its parent's, with the changed graphs exported in their place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ingest.derivation import Derivation
from ingest.errors import Code, IngestError, naming
from ingest.export.files import onnx_rope, onnx_ropes
from ingest.export.rope import Rope
from ingest.export.writer import Locator
from ingest.ir import Graph
from ingest.job.graph_source import RopeFiles, reshape_views
from ingest.job.job import Job
from ingest.job.source import Source
from ingest.options import Dialect
from ingest.phases.passes import PASSES
from ingest.processes.host import Host
from ingest.registry.exports import bundle_files
from ingest.registry.format.manifest import MODEL_PATH
from ingest.registry.format.recipe import OWN_LOCATION
from ingest.registry.model import Model
from ingest.runtime import import_onnxruntime
from ingest.storage.files import writing
from ingest.variants.meter import NO_CHECK
from ingest.variants.opsets import at_lowest_opset
from ingest.variants.precision import Converted, PrecisionChange
from ingest.variants.record import variant_record
from ingest.variants.samples import feeds_by_part
from ingest.variants.signature import Signatures
from ingest.variants.weight_file import WeightFile
from ingest.wire.files import SourceFile


def with_variant_files(job: Job, derivation: Derivation, folder: Path, host: Host) -> Job:
    """The job that ingests the variant. What is in no registry is written to the new `folder`."""
    steps, parent = derivation.steps, job.registry.open(derivation.parent.ref)
    if parent.manifest.digest != derivation.parent.digest:
        raise IngestError(Code.SOURCE_CHANGED, f"{parent.manifest.ref} is no longer the version that it was")
    if steps.is_lossy and derivation.check:
        import_onnxruntime(NO_CHECK)
    with writing(folder.parent):
        folder.mkdir()
    file, old = WeightFile(folder), parent.options
    # The parent's IR has its dims fixed and a user's passes run, which need not bear repeating.
    options = replace(
        job.options,
        simplify=old.simplify,
        enable=tuple(name for name in old.enable if name in PASSES),
        disable=tuple(name for name in old.disable if name in PASSES),
        dims={},
    )
    # A lone model's graph has the empty path, which messages leave out.
    every = parent.parts if parent.manifest.is_bundle else {OWN_LOCATION: parent.part()}
    chosen = None if steps.part is None else parent.part(steps.part).path
    with parent.fetching():
        graphs = {path: part.graph for path, part in every.items() if chosen in (None, part.path)}
        signatures = Signatures(graphs, steps, options)
        converted = _converted(job, derivation, signatures, file, host) if steps.is_lossy else {}
        changed = signatures.changed | {path: each.graph for path, each in converted.items()}
        if old.dims or old.enable != options.enable:  # so the other parts' files would give other IRs
            changed = {path: part.graph for path, part in every.items()} | changed
        with writing(folder):
            files = _files(parent, changed, RopeFiles(folder, in_place=file.file))
    record = variant_record(derivation, parent.manifest.provenance.variant, signatures, converted)
    source = Source(files, tuple(every), is_private=True, variant=record)
    return replace(job, source=source, options=options, inherited_tags=parent.tags)


def _converted(
    job: Job, derivation: Derivation, signatures: Signatures, file: WeightFile, host: Host
) -> dict[str, Converted]:
    """The graphs that the lossy steps change, by path. Each step must change some graph."""

    @contextmanager
    def working_on(path: str) -> Iterator[None]:
        with host.working_on(path) if path else nullcontext(), naming(path):
            yield

    feeds, changes = feeds_by_part(derivation.samples, signatures, file), {}
    for path, graph in signatures.graphs.items():
        with working_on(path):
            changes[path] = PrecisionChange(
                graph, derivation.steps, file, job.options.limits, job.policy.max_opset, host.report
            )
    first, *others = changes.values()
    for flag, refusal in first.refusals.items():
        if all(flag in other.refusals for other in others):
            raise refusal
    converted = {}
    for path, change in changes.items():
        if not change.is_idle:
            with working_on(path):
                converted[path] = change.checked(feeds[path]) if derivation.check else change.unchecked()
    return converted


def _files(parent: Model, graphs: Mapping[str, Graph], ropes: RopeFiles) -> dict[str, SourceFile]:
    """All of the variant's files, given the graphs that take the place of the parent's.

    A graph declares no more types than its source did, so that a runtime picks the same fusions.
    """

    def written(graph: Graph, locate: Locator) -> Rope:
        return at_lowest_opset(
            graph, lambda opset: onnx_rope(graph, locate, Dialect(opset), inferred_types=False)
        )

    for graph in graphs.values():
        reshape_views(graph)
    if parent.manifest.is_bundle:
        writers = {path: partial(written, graph) for path, graph in graphs.items()}
        files = bundle_files(parent.parts, parent.files, writers)
        return {path: ropes.file(each) if isinstance(each, Rope) else each for path, each in files.items()}
    graph = graphs[OWN_LOCATION]
    exported = at_lowest_opset(
        graph, lambda opset: onnx_ropes(graph, MODEL_PATH, dialect=Dialect(opset), inferred_types=False)
    )
    return {OWN_LOCATION if path == MODEL_PATH else path: ropes.file(rope) for path, rope in exported.items()}
