"""Makes the source of a variant: its parent's files, with the changed graphs exported in their place."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ingest.derivation import Derivation, KeptNode, Variant
from ingest.errors import Code, IngestError, naming
from ingest.export.files import onnx_rope, onnx_ropes
from ingest.export.rope import Rope
from ingest.export.writer import Locator
from ingest.ir import Graph
from ingest.job.graph_source import RopeFiles, reshape_views
from ingest.job.job import Job
from ingest.job.source import Source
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
from ingest.variants.samples import feeds_by_part
from ingest.variants.signature import with_new_signatures
from ingest.variants.weight_file import WeightFile
from ingest.wire.files import SourceFile


def variant_source(job: Job, derivation: Derivation, folder: Path, host: Host) -> Source:
    """Take the steps, and measure the error. What is in no registry is written to the new `folder`."""
    steps, parent = derivation.steps, job.registry.open(derivation.parent.ref)
    if parent.manifest.digest != derivation.parent.digest:
        raise IngestError(Code.SOURCE_CHANGED, f"{parent.manifest.ref} is no longer the version that it was")
    if steps.is_lossy and derivation.check:
        import_onnxruntime(NO_CHECK)
    with writing(folder.parent):
        folder.mkdir()
    file = WeightFile(folder)
    parts = parent.parts.values() if steps.part is None else [parent.part(steps.part)]
    graphs = {part.path if parent.manifest.is_bundle else OWN_LOCATION: part.graph for part in parts}
    old_inputs = {value.name for graph in graphs.values() for value in graph.inputs}
    with parent.fetching() if steps.part is None else parent.part(steps.part).fetching():
        changed = with_new_signatures(graphs, steps, parent.options.simplify, job.options.limits)
        graphs |= changed
        new_inputs = {value.name for graph in graphs.values() for value in graph.inputs}
        dropped = old_inputs - new_inputs - steps.rename.keys()
        feeds = feeds_by_part(derivation.samples, graphs, steps.rename, dropped)
        converted: dict[str, Converted] = {}
        for path, change in (
            _precision_changes(job, derivation, graphs, file, host) if steps.is_lossy else {}
        ).items():
            with host.working_on(path or parent.manifest.ref), naming(path):
                converted[path] = change.checked(feeds[path]) if derivation.check else change.unchecked()
            changed[path] = converted[path].graph
        with writing(folder):
            files = _files(parent, changed, RopeFiles(folder, in_place=file.file))
    on_samples = {bool(feeds[path]) for path in converted}
    return Source(
        files,
        tuple(parent.parts) if parent.manifest.is_bundle else (OWN_LOCATION,),
        is_private=True,
        variant=_record(derivation, parent, converted, on_samples),
    )


def _precision_changes(
    job: Job, derivation: Derivation, graphs: Mapping[str, Graph], file: WeightFile, host: Host
) -> dict[str, PrecisionChange]:
    """Those of the graphs that the lossy steps change. Each step must change some graph."""
    changes = {}
    for path, graph in graphs.items():
        with host.working_on(path or derivation.parent.ref), naming(path):
            changes[path] = PrecisionChange(
                graph, derivation.steps, file, job.options.limits, job.policy.max_opset, host.report
            )
    idle = {path: change.idle_steps() for path, change in changes.items()}
    for step, error in next(iter(idle.values())).items():
        if all(step in steps for steps in idle.values()):
            raise error
    asked = len([*filter(None, (derivation.steps.compute, derivation.steps.weights))])
    return {path: change for path, change in changes.items() if len(idle[path]) < asked}


def _files(parent: Model, graphs: Mapping[str, Graph], ropes: RopeFiles) -> dict[str, SourceFile]:
    """They declare no more types than the parent's did, so that a runtime picks the same fusions."""

    def written(graph: Graph, locate: Locator) -> Rope:
        return at_lowest_opset(graph, partial(onnx_rope, graph, locate, inferred_types=False))

    for graph in graphs.values():
        reshape_views(graph)
    if parent.manifest.is_bundle:
        files = bundle_files(
            parent.parts, parent.files, {path: partial(written, g) for path, g in graphs.items()}
        )
        return {path: ropes.file(each) if isinstance(each, Rope) else each for path, each in files.items()}
    graph = graphs[OWN_LOCATION]
    exported = at_lowest_opset(
        graph, lambda opset: onnx_ropes(graph, MODEL_PATH, opset=opset, inferred_types=False)
    )
    return {OWN_LOCATION if path == MODEL_PATH else path: ropes.file(rope) for path, rope in exported.items()}


def _record(
    derivation: Derivation, parent: Model, converted: Mapping[str, Converted], on_samples: set[bool]
) -> Variant:
    """`on_samples` tells, for the converted parts, whether they were measured on the caller's inputs."""
    reasons = [(path, each.unmeasured) for path, each in converted.items() if each.error is None]
    error, note = None, ""
    if reasons:
        path, reason = reasons[0]
        note = f"not measured, since {reason}" + (f" in {path}" if path and derivation.check else "")
    elif converted:
        error = max(each.error or 0.0 for each in converted.values())
        kinds = (kind for kind, is_given in (("given", True), ("generated", False)) if is_given in on_samples)
        note = f"on {' and '.join(kinds)} inputs"
    before = parent.manifest.provenance.variant
    inherited, rename = before.first_names if before else {}, derivation.steps.rename
    return Variant(
        parent=derivation.parent,
        steps=derivation.steps,
        error=error,
        note=note,
        kept=[
            KeptNode(kept.node, kept.precision, kept.weight, path or None)
            for path, each in converted.items()
            for kept in each.kept
        ],
        first_names={name: first for name, first in inherited.items() if name not in rename}
        | {new: inherited.get(old, old) for old, new in rename.items()},
    )
