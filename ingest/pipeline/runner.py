"""Where a pipeline's jobs run: by default in its own pool, with their versions published in groups."""

from collections.abc import Callable, Sequence
from typing import Protocol, cast

from msgspec.structs import replace

from ingest.errors import IngestError
from ingest.pipeline.bundle_runs import BundleRun
from ingest.pipeline.events import Result
from ingest.pipeline.head_start import WORK
from ingest.pipeline.orders import Order, Tried, Unpublished
from ingest.pipeline.publisher import GROUP_SIZE, Publisher
from ingest.pipeline.stagings import StagingPool
from ingest.processes.messages import Named
from ingest.processes.pool import WorkerPool
from ingest.processes.task import Task
from ingest.progress import OnProgress
from ingest.registry.registry import Registry
from ingest.sources.inputs import Bundle

_LOT_LIMIT_SECONDS = 5.0  # so that a model that hangs does not hold up the others of its lot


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
                [result] = await self._publish(order.registry, [result], free_slot)
                if isinstance(result, IngestError):
                    raise result
        assert isinstance(result, Result)
        return result

    async def run_lot(self, orders: Sequence[Order]) -> list[Tried]:
        """Try the small files of one call in one worker. Those that get a `Result` are done."""
        first = orders[0]
        limits = replace(first.options.limits, seconds=min(first.options.limits.seconds, _LOT_LIMIT_SECONDS))
        async with self._stagings.behind(self.pool.slots, first.registry) as (staging, free_slot):
            call = Named(WORK, "ingest_lot", (orders, staging.job))
            task = Task(call, f"{first.name} and others", limits, first.operators)
            lot = cast(list[Tried], await self.pool.run(task))
            if new := [tried for tried in lot if isinstance(tried.result, Unpublished)]:
                written = [cast(Unpublished, tried.result) for tried in new]
                results = await self._publish(first.registry, written, free_slot)
                for tried, result in zip(new, results, strict=True):
                    tried.result = result if isinstance(result, Result) else None
        return lot

    async def _publish(
        self, registry: Registry, written: Sequence[Unpublished], free_slot: Callable[[], None]
    ) -> list[Result | IngestError]:
        """Each job that waits here holds a descriptor, so workers stop when the disk falls far behind."""
        self._unpublished += 1
        try:
            more_to_come = False
            if self._unpublished <= most_under_way(self.jobs):
                more_to_come = self._stagings.waiting[registry.url] > 0
                free_slot()
            return await self._publisher.publish(registry, written, more_to_come=more_to_come)
        finally:
            self._unpublished -= 1
