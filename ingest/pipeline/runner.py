"""Where a pipeline's jobs run: by default in its own pool, with their versions published in groups."""

from collections.abc import Callable
from typing import Protocol

from ingest.pipeline.bundle_runs import BundleRun
from ingest.pipeline.events import Result
from ingest.pipeline.head_start import WORK
from ingest.pipeline.orders import Order, Unpublished
from ingest.pipeline.publisher import GROUP_SIZE, Publisher
from ingest.pipeline.stagings import StagingPool
from ingest.processes.messages import Named
from ingest.processes.pool import WorkerPool
from ingest.progress import OnProgress
from ingest.registry.registry import Registry
from ingest.sources.inputs import Bundle


class Runner(Protocol):
    """Where a pipeline's jobs run."""

    jobs: int
    """How many run at once. It is read after `start`."""

    async def start(self) -> None: ...

    async def run(self, order: Order, on_progress: OnProgress) -> Result:
        """Wait for a free place and ingest the model, or raise IngestError."""

    async def aclose(self) -> None:
        """Called when no `run` is under way, also if `start` failed."""


def most_under_way(jobs: int) -> int:
    """Enough models that one group can gather while another is being published."""
    return 2 * (jobs + GROUP_SIZE)


class LocalRunner:
    """The `Runner` that has a pool of this machine's processes."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self.pool = WorkerPool(jobs, preload=WORK)
        self._stagings = StagingPool()
        self._publisher = Publisher()
        self._unpublished = 0

    async def start(self) -> None:
        self.pool.start()

    async def aclose(self) -> None:
        await self.pool.aclose()

    async def run(self, order: Order, on_progress: OnProgress) -> Result:
        async with self._stagings.behind(self.pool.slots, order.registry) as (staging, free_slot):
            result: object
            if isinstance(bundle := order.input.form, Bundle):
                result = await BundleRun(self.pool, order, bundle, staging.job, on_progress).run(free_slot)
            else:
                call = Named(WORK, "ingest_model", (order, staging.job))
                result = await self.pool.run(order.task(call, on_progress))
            if isinstance(result, Unpublished):
                result = await self._publish(order.registry, result, free_slot)
        assert isinstance(result, Result)
        return result

    async def _publish(
        self, registry: Registry, written: Unpublished, free_slot: Callable[[], None]
    ) -> Result:
        """Each unpublished version holds a descriptor, so workers stop when the disk falls far behind."""
        self._unpublished += 1
        try:
            more_to_come = False
            if self._unpublished <= most_under_way(self.jobs):
                more_to_come = self._stagings.waiting[registry.url] > 0
                free_slot()
            return await self._publisher.publish(registry, written, more_to_come=more_to_come)
        finally:
            self._unpublished -= 1
