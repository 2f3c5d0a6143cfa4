"""Runs jobs in this machine's pool of workers, and commits their drafts in this process."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import lru_cache, partial

import anyio
from msgspec.structs import replace

from ingest.errors import IngestError
from ingest.job.job import Job
from ingest.job.tasks import draft_batch, draft_job
from ingest.pipeline.committer import Committer
from ingest.pipeline.head_start import WORKER_IMPORTS
from ingest.pipeline.runner import Runner
from ingest.processes.pool import Task, WorkerPool
from ingest.progress import BytesDone, OnProgress, Progress
from ingest.registry.commit import Draft
from ingest.registry.outcome import Outcome
from ingest.registry.registry import Registry
from ingest.tasks import entered_in_thread

_BATCH_LIMIT_SECONDS = 5.0  # so that a model that hangs does not hold up the others of its batch
_MOST_UNCOMMITTED = 64  # so that workers go on while a commit is under way
_REGISTRIES_KEPT = 8  # on a Dask worker, one runner commits to the registries of all clients

_Commit = Callable[[Sequence[Draft]], Awaitable[list[Outcome | IngestError]]]


def most_under_way(jobs: int) -> int:
    """The limit on jobs that are running or waiting to commit. Each holds a lease, and so an open file."""
    return 2 * jobs + _MOST_UNCOMMITTED


class LocalRunner(Runner):
    """The runner that has a pool of `jobs` worker processes."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self.pool = WorkerPool(jobs, preload=WORKER_IMPORTS)
        self._under_way = anyio.Semaphore(most_under_way(jobs), fast_acquire=True)
        self._committer_of = lru_cache(_REGISTRIES_KEPT)(Committer)

    async def start(self) -> None:
        self.pool.start()

    async def aclose(self) -> None:
        await self.pool.aclose()

    async def run(self, job: Job, listener: OnProgress | None) -> Outcome:
        async with self._slot_and_lease(job.registry) as (lease, free_slot_and_commit):
            call = partial(draft_job, job, lease)
            task = Task(call, job.name, job.options.limits, job.operators, listener and _summing(listener))
            draft = await self.pool.run(task)
            [outcome] = await free_slot_and_commit([draft])
        if isinstance(outcome, IngestError):
            raise outcome
        return outcome

    async def try_batch(
        self, jobs: Sequence[Job], listeners: Sequence[OnProgress | None]
    ) -> list[Outcome | IngestError | None]:
        """Run the jobs in one worker under one lease. A job that gets None must be run again alone."""
        first = jobs[0]
        limits = replace(
            first.options.limits, seconds=min(first.options.limits.seconds, _BATCH_LIMIT_SECONDS)
        )
        async with self._slot_and_lease(first.registry) as (lease, free_slot_and_commit):
            call = partial(draft_batch, jobs, lease, any(listeners))
            made = await self.pool.run(Task(call, f"{first.name} and others", limits, first.operators))
            for index, (_, progress) in made.items():
                if listener := listeners[index]:
                    for step in progress:
                        listener(step)
            outcomes = await free_slot_and_commit([draft for draft, _ in made.values()])
        return [*map(dict(zip(made, outcomes, strict=True)).get, range(len(jobs)))]

    @asynccontextmanager
    async def _slot_and_lease(self, registry: Registry) -> AsyncIterator[tuple[str, _Commit]]:
        """Wait for a slot of the pool. Gives the id of a lease, and a commit that first frees the slot.

        This process holds the lease, so that it can delete the files of a worker that it has had to kill.
        """

        async def free_slot_and_commit(drafts: Sequence[Draft]) -> list[Outcome | IngestError]:
            slot.close()
            return await self._committer_of(repository).commit(drafts)

        repository = registry.backend.writable_repository("a worker")
        async with self._under_way:
            await self.pool.slots.acquire()
            with ExitStack() as slot:
                slot.callback(self.pool.slots.release)
                async with entered_in_thread(repository.lease()) as lease:
                    yield lease.id, free_slot_and_commit


def _summing(listener: OnProgress) -> OnProgress:
    """Tells `listener` of the bytes of all shares together."""
    done: dict[int, int] = {}

    def on_progress(progress: Progress) -> None:
        if isinstance(progress, BytesDone):
            done[progress.share] = progress.done
            progress = BytesDone(sum(done.values()), progress.total)
        listener(progress)

    return on_progress
