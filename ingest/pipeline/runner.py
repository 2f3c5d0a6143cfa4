"""Where a pipeline's jobs run: by default in its own pool, with their versions published in groups."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

import anyio

from ingest.pipeline.events import Result
from ingest.pipeline.leases import Leases
from ingest.pipeline.orders import Order, Share, Written
from ingest.pipeline.publisher import GROUP_SIZE, Publisher
from ingest.processes.messages import Named
from ingest.processes.pool import Task, WorkerPool
from ingest.progress import BytesDone, OnProgress, Progress
from ingest.registry.registry import Registry
from ingest.sources.inputs import Bundle
from ingest.tasks import first_error

_WORK, _BUNDLE_WORK = "ingest.pipeline.work", "ingest.pipeline.bundle_work"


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
        self.pool = WorkerPool(jobs, preload=_WORK)
        self._leases = Leases()
        self._publisher = Publisher()
        self._unpublished = 0

    async def start(self) -> None:
        self.pool.start()

    async def aclose(self) -> None:
        await self.pool.aclose()

    async def run(self, order: Order, on_progress: OnProgress) -> Result:
        async with self._leases.behind(self.pool.slots, order.registry) as (staging, free_slot):
            if isinstance(bundle := order.input.form, Bundle):
                result = await self._run_bundle(order, bundle, staging.job, free_slot, on_progress)
            else:
                result = await self._call(
                    Named(_WORK, "ingest_model", (order, staging.job)), order, on_progress
                )
            if isinstance(result, Written):
                result = await self._publish(order.registry, result, free_slot)
        assert isinstance(result, Result)
        return result

    async def _call(self, call: Named, order: Order, on_progress: OnProgress) -> Any:
        listener = on_progress if order.progress else None
        return await self.pool.run(Task(call, order.name, order.options.limits, order.operators, listener))

    async def _run_bundle(
        self, order: Order, bundle: Bundle, lease: str, free_slot: Callable[[], None], on_progress: OnProgress
    ) -> Any:
        """It begins in the caller's slot. Of several shares, each waits for one, and a failure ends all."""
        started_ns, staged, done = time.time_ns(), {}, Counter[Share]()

        def work(function: str, *arguments: object) -> Named:
            return Named(_BUNDLE_WORK, function, (order, *arguments))

        async def stage(share: Share, slot: AbstractAsyncContextManager[object]) -> None:
            def on_share(progress: Progress) -> None:
                if isinstance(progress, BytesDone):
                    done[share] = min(progress.done, share.size)
                    progress = BytesDone(done.total(), total)
                on_progress(progress)

            async with slot:
                staged[share] = await self._call(work("stage_share", bundle, share, lease), order, on_share)
                if len(staged) == len(shares):
                    last = work("conclude", [staged[each] for each in shares], lease, started_ns)
                    results.append(await self._call(last, order, on_progress))

        shares: list[Share] = await self._call(work("divide", bundle, lease), order, on_progress)
        total, results = sum(share.size for share in shares), list[Any]()
        if len(shares) > 1:
            free_slot()
        with first_error():
            async with anyio.create_task_group() as tasks:
                for share in shares:
                    tasks.start_soon(stage, share, self.pool.slots if len(shares) > 1 else nullcontext())
        return results[0]

    async def _publish(self, registry: Registry, written: Written, free_slot: Callable[[], None]) -> Result:
        """Each unpublished version holds a descriptor, so workers stop when the disk falls far behind."""
        self._unpublished += 1
        try:
            more_to_come = False
            if self._unpublished <= most_under_way(self.jobs):
                more_to_come = self._leases.waiting[registry.url] > 0
                free_slot()
            return await self._publisher.publish(registry, written, more_to_come=more_to_come)
        finally:
            self._unpublished -= 1
