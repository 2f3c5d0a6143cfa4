"""The staging folders of a pool's jobs."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from ingest.pipeline.tasks import entered_in_thread
from ingest.registry.registry import Registry
from ingest.registry.staging import Staging


class Leases:
    """Making and removing a folder is dear beside a small model, so a job hands its own to one that waits."""

    def __init__(self) -> None:
        self._registries: dict[str, Registry] = {}  # kept, since a new one sweeps the staging area first
        self._waiting: Counter[str] = Counter()
        self._spare: dict[str, list[tuple[Staging, AsyncExitStack]]] = defaultdict(list)

    @asynccontextmanager
    async def behind(self, slots: anyio.Semaphore, registry: str) -> AsyncIterator[Staging]:
        """Wait for one of `slots`, and hold it together with a folder in `registry`."""
        spare = self._spare[registry]
        try:
            self._waiting[registry] += 1
            try:
                await slots.acquire()
            finally:
                self._waiting[registry] -= 1
            try:
                staging, stack = spare.pop() if spare else await self._new(registry)
                async with stack:
                    yield staging
                    spare.append((staging, stack.pop_all()))  # a job that failed may have left files
            finally:
                slots.release()
        finally:
            async with AsyncExitStack() as unwanted:
                while len(spare) > self._waiting[registry]:
                    unwanted.push_async_exit(spare.pop()[1])

    async def _new(self, registry: str) -> tuple[Staging, AsyncExitStack]:
        known, stack = self._registries.setdefault(registry, Registry(registry)), AsyncExitStack()
        return await stack.enter_async_context(entered_in_thread(Staging(known))), stack
