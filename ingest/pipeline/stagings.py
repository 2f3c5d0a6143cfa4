"""The staging folders of a pool's jobs."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import anyio

from ingest.registry.registry import Registry
from ingest.storage.leases import Staging
from ingest.tasks import entered_in_thread


class StagingPool:
    """The stagings of a pool's jobs.

    Making and removing a folder is dear beside a small model, so jobs leave theirs to those that wait.
    """

    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()
        """The jobs that wait for a slot, by their registry's URL."""
        self._spare: dict[str, list[tuple[Staging, AsyncExitStack]]] = defaultdict(list)

    @asynccontextmanager
    async def behind(
        self, slots: anyio.Semaphore, registry: Registry
    ) -> AsyncIterator[tuple[Staging, Callable[[], None]]]:
        """Wait for one of `slots`. Gives a folder in `registry`, and a way to free the slot early."""
        spare = self._spare[registry.url]
        try:
            self.waiting[registry.url] += 1
            try:
                await slots.acquire()
            finally:
                self.waiting[registry.url] -= 1
            with ExitStack() as slot:
                slot.callback(slots.release)
                staging, stack = spare.pop() if spare else await self._new(registry)
                async with stack:
                    yield staging, slot.close
                    spare.append((staging, stack.pop_all()))  # a job that failed may have left files
        finally:
            if not self.waiting[registry.url]:
                async with AsyncExitStack() as unwanted:
                    while spare:
                        unwanted.push_async_exit(spare.pop()[1])

    async def _new(self, registry: Registry) -> tuple[Staging, AsyncExitStack]:
        stack = AsyncExitStack()
        return await stack.enter_async_context(entered_in_thread(registry.staging())), stack
