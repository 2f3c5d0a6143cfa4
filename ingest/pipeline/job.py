"""What a worker does for one model. Importing this loads all that the work needs."""

import time
from collections.abc import Callable
from pathlib import Path

from ingest.ir import Graph
from ingest.phases.subgraphs import Helpers
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.handover import load_graph
from ingest.pipeline.messages import Ingest, Input
from ingest.registry.ingestion import ingest_model
from ingest.registry.registry import Registry
from ingest.wire.sources import FileSource


def _opened(where: Input) -> FileSource | Graph:
    if where.form == "graph":
        return load_graph(Path(where.path))
    source = FileSource(Path(where.path), mapped=True)
    if where.form == "lone-file":
        source.folders = ()
    return source


def run_job(
    request: Ingest, helpers: Helpers, on_phase: Callable[[str], None], on_bytes: Callable[[int, int], None]
) -> Result:
    job, staging, started_ns = request.job, Path(request.staging), time.time_ns()
    on_phase("scan")
    outcome = ingest_model(
        Registry(job.registry),
        _opened(job.input),
        job.name,
        job.options,
        origin=job.origin,
        job=staging.name,
        compress=job.compress,
        helpers=helpers,
        on_phase=on_phase,
        on_bytes=on_bytes,
    )
    if job.receipt is not None:
        receipts.record(job, outcome, started_ns, staging)
    manifest = outcome.manifest
    weight_bytes = sum(weight.nbytes for weight in manifest.weights) if outcome.status == "published" else 0
    return Result(
        source=job.source,
        name=job.name,
        status=outcome.status,
        version=manifest.version,
        digest=manifest.digest,
        warnings=manifest.warnings,
        source_bytes=outcome.source_bytes,
        new_bytes=outcome.new_bytes,
        saved_bytes=max(0, weight_bytes - outcome.new_bytes),
        files=() if job.receipt is None else tuple(outcome.files),
    )
