"""Runs jobs in the service that a registry stands behind: it uploads each source, and waits for its job."""

from typing import cast

import anyio
from anyio import to_thread
from msgspec.structs import replace

from ingest.client.backend import ServiceBackend
from ingest.client.derive import RemoteDerivation
from ingest.client.service_job import ServiceJob
from ingest.client.upload import UNNAMED_SOURCE, Upload
from ingest.errors import Code, IngestError
from ingest.job.job import Job
from ingest.options import Options
from ingest.pipeline.runner import Runner, source_to_send
from ingest.processes.pool import WorkerPool
from ingest.progress import OnProgress, PhaseBegun
from ingest.registry.format.manifest import own_path
from ingest.registry.outcome import Outcome
from ingest.storage.parallel import Threads
from ingest.tasks import called_on_loop, cancellable_in_thread
from ingest.wire.files import lasting_stamps

_LOCAL_OPTIONS = ("data_roots", "limits")


def check_defaults(options: Options, compress: bool) -> None:
    """Refuse the options that would change a version, since a service ingests with its own."""
    default = Options()
    names = (name for name in Options.__struct_fields__ if name not in _LOCAL_OPTIONS)
    changed = (name for name in names if getattr(options, name) != getattr(default, name))
    if given := next(changed, "compress" if compress else None):
        problem = f"a service ingests with its own options, so `{given}` cannot be given here"
        raise IngestError(Code.INVALID_OPTION, f"{problem}: set it where the service runs")


class ServiceRunner(Runner):
    """The runner for a registry behind a service. `pool` only finds the files that a model names."""

    def __init__(self, pool: WorkerPool) -> None:
        self.jobs = pool.jobs
        self._pool = pool
        self._limit = anyio.Semaphore(2 * pool.jobs)  # so that some send while others wait for their jobs
        self._threads = Threads(2 * pool.jobs, "service-job")

    async def run(self, job: Job, listener: OnProgress | None) -> Outcome:
        report = called_on_loop(listener) if listener else lambda progress: None
        check_defaults(job.options, job.compress)
        backend = cast(ServiceBackend, job.registry.backend)
        async with self._limit:
            remote: ServiceJob
            if derivation := job.source.derivation:
                files = {}
                remote = RemoteDerivation(
                    backend.service, backend.repository, job.name, derivation, job.labels, report
                )
            else:
                if listener:
                    listener(PhaseBegun("scan"))
                source = await source_to_send(job, self._pool)
                files = {path or own_path(source.files): file for path, file in source.open_files().items()}
                remote = Upload(
                    backend.service,
                    backend.repository,
                    job.name,
                    files,
                    job.labels,
                    is_bundle=source.is_bundle,
                    on_progress=report,
                )
            try:
                outcome, labels = await cancellable_in_thread(remote.run, self._threads)
            except IngestError as error:  # the scheduler puts the source's own name in front
                message = error.message.removeprefix(f"{job.origin if derivation else UNNAMED_SOURCE}: ")
                raise IngestError(error.code, message.replace(UNNAMED_SOURCE, job.origin)) from None
            if labels:
                await to_thread.run_sync(
                    backend.add_labels, job.name, outcome.manifest.version, labels, job.policy
                )
        return replace(outcome, files=lasting_stamps(files.values()))
