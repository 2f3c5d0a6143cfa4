"""Sees one bundle through the pool, whose workers do the steps of `bundle_work`."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import anyio

from ingest.errors import IngestError
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order, Share, Unpublished
from ingest.processes.messages import Named
from ingest.processes.pool import WorkerPool
from ingest.progress import BytesDone, OnProgress, Progress
from ingest.sources.inputs import Bundle
from ingest.sources.selection import is_onnx
from ingest.tasks import first_error


class BundleRun:
    """One bundle on its way through the pool: divided into shares, staged side by side, and concluded."""

    def __init__(
        self, pool: WorkerPool, order: Order, bundle: Bundle, lease: str, on_progress: OnProgress
    ) -> None:
        self._pool, self._order, self._bundle, self._lease = pool, order, bundle, lease
        self._on_progress = on_progress
        self._started_ns = time.time_ns()
        self._shares: list[Share] = []
        self._staged: dict[Share, object] = {}
        self._bytes: Counter[Share] = Counter()
        self._result: Result | Unpublished

    async def run(self, free_slot: Callable[[], None]) -> Result | Unpublished:
        """Begins in the caller's slot. Of several shares, each waits for a slot, and a failure ends all."""
        parts = list(filter(is_onnx, self._bundle.files))
        named: dict[str, list[str]] = {
            part: await self._call("data_paths", part, parts=(part,)) if parts[1:] else [] for part in parts
        }
        self._shares = await self._call("divide", named, self._lease)
        if is_divided := len(self._shares) > 1:
            free_slot()
        with first_error():
            async with anyio.create_task_group() as tasks:
                for share in self._shares:
                    tasks.start_soon(self._stage, share, self._pool.slots if is_divided else nullcontext())
        return self._result

    async def _stage(self, share: Share, slot: AbstractAsyncContextManager[object]) -> None:
        def on_progress(progress: Progress) -> None:
            if isinstance(progress, BytesDone):
                self._bytes[share] = min(progress.done, share.size)
                progress = BytesDone(self._bytes.total(), sum(each.size for each in self._shares))
            self._on_progress(progress)

        async with slot:
            self._staged[share] = await self._call(
                "stage_share", share, self._lease, parts=share.parts, on_progress=on_progress
            )
            if len(self._staged) == len(self._shares):  # in this slot, or it would wait behind other models
                staged = [self._staged[each] for each in self._shares]
                self._result = await self._call("conclude", staged, self._lease, self._started_ns)

    async def _call(
        self,
        step: str,
        *arguments: object,
        parts: tuple[str, ...] = (),
        on_progress: OnProgress | None = None,
    ) -> Any:
        """A worker that crashes or passes a limit cannot name its part, so `parts` are named for it."""
        call = Named("ingest.pipeline.bundle_work", step, (self._order, self._bundle, *arguments))
        try:
            return await self._pool.run(self._order.task(call, on_progress or self._on_progress))
        except IngestError as error:
            is_named = error.message.startswith(self._bundle.files) or self._bundle.folder in error.message
            if is_named or not parts:
                raise
            raise IngestError(error.code, f"{' or '.join(parts)}: {error.message}") from None
