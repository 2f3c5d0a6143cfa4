"""Where a pipeline's jobs run: in this machine's pool, on a Dask cluster, or in a service."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from ingest.errors import IngestError
from ingest.job.job import Job
from ingest.job.source import Source
from ingest.job.tasks import list_files
from ingest.processes.pool import Task, WorkerPool
from ingest.progress import OnProgress
from ingest.registry.outcome import Outcome


class Runner(ABC):
    """Takes jobs to their outcomes. A listener of None means that nobody wants to hear of progress."""

    jobs: int
    """How many run at once. It is read after `start`."""

    async def start(self) -> None:  # noqa: B027  (not every runner has something to start)
        pass

    async def aclose(self) -> None:  # noqa: B027
        """Called when no job is under way, also if `start` failed."""

    @abstractmethod
    async def run(self, job: Job, listener: OnProgress | None) -> Outcome:
        """Wait for a free place, then publish and label the model, or raise IngestError."""

    async def try_batch(
        self, jobs: Sequence[Job], listeners: Sequence[OnProgress | None]
    ) -> list[Outcome | IngestError | None]:
        """Run small jobs of one call together, if that is cheaper. Those that get None must be run alone."""
        return [None] * len(jobs)


async def source_to_send(job: Job, pool: WorkerPool) -> Source:
    """The job's source with all its data files. Finding those takes a scan, which is work for a worker."""
    async with pool.slots:
        return await pool.run(Task(partial(list_files, job), job.name, job.options.limits, job.operators))
