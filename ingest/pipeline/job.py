"""What a worker does for one model. Importing this loads all that the work needs."""

import time
from collections.abc import Callable
from pathlib import Path

from ingest.errors import Code, IngestError
from ingest.ir import Graph
from ingest.phases.subgraphs import Helpers
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.handover import load_graph
from ingest.pipeline.messages import Ingest, Input, Job
from ingest.registry.ingestion import ingest_model
from ingest.registry.registry import Registry
from ingest.wire.external import DataFiles
from ingest.wire.sources import FileSource, Source


class _StampedFiles(DataFiles):
    """Refuses files that changed while the job was waiting for a worker."""

    def __init__(self, model: FileSource, job: Job) -> None:
        super().__init__(model, job.options.data_roots)
        self._stamps = job.input.stamps or frozenset()
        self._check(model)

    def find(self, location: str) -> Source:
        self._check(found := super().find(location))
        return found

    def _check(self, file: Source) -> None:
        if isinstance(file, FileSource) and file.stamp not in self._stamps:
            raise IngestError(Code.SOURCE_CHANGED, f"{file.path} changed before it was read")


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
    source, files = _opened(job.input), None
    if isinstance(source, FileSource) and job.input.stamps is not None:
        files = _StampedFiles(source, job)
    outcome = ingest_model(
        Registry(job.registry),
        source,
        job.name,
        job.options,
        origin=job.origin,
        job=staging.name,
        compress=job.compress,
        helpers=helpers,
        on_phase=on_phase,
        on_bytes=on_bytes,
        files=files,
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
        files=() if job.receipt is None or job.input.versions else tuple(outcome.files),
    )
