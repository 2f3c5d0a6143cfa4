"""What a worker does for one model. Importing this loads all that the work needs."""

import time
from pathlib import Path

from ingest.errors import Code, IngestError
from ingest.ingestion.job import prepare_model
from ingest.ir import Graph
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.job import Job, Written
from ingest.processes.conversation import Conversation
from ingest.registry.manifest import Outcome
from ingest.sources.handover import load_graph
from ingest.sources.inputs import Input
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


def run_job(job: Job, lease: str, talk: Conversation) -> Result | Written:
    """The pipeline holds the `lease`, which an earlier job may have used."""
    registry, started_ns = job.registry, time.time_ns()
    registry.catalog.storage.leases.clear(lease)
    talk.on_phase("scan")
    source, files = _opened(job.input), None
    if isinstance(source, FileSource) and job.input.stamps is not None:
        files = _StampedFiles(source, job)
    outcome, pending = prepare_model(
        registry,
        source,
        job.name,
        job.options,
        origin=job.origin,
        job=lease,
        compress=job.compress,
        helpers=talk,
        on_phase=talk.on_phase,
        on_bytes=talk.on_bytes,
        files=files,
    )
    receipt = receipts.receipt_for(job, outcome, started_ns)
    if pending is not None:
        return Written(pending, _result(job, outcome), receipt)
    receipts.keep(registry, receipt, job.name, outcome.manifest.version)
    return _result(job, outcome)


def _result(job: Job, outcome: Outcome) -> Result:
    manifest = outcome.manifest
    weight_bytes = sum(weight.nbytes for weight in manifest.weights) if outcome.status == "published" else 0
    return Result(
        source=job.source,
        name=job.name,
        status=outcome.status,
        version=manifest.version,
        digest=manifest.digest,
        warnings=outcome.warnings,
        source_bytes=outcome.source_bytes,
        new_bytes=outcome.new_bytes,
        saved_bytes=max(0, weight_bytes - outcome.new_bytes),
        files=() if job.receipt is None or job.input.versions else tuple(outcome.files),
    )
