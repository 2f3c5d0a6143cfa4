"""Ends a command's work at SIGINT or SIGTERM."""

import signal
from collections.abc import Awaitable, Callable

import anyio

from ingest.tasks import background


async def until_signal(work: Callable[[], Awaitable[None]]) -> int:
    """Do `work` until it ends or a signal cancels it. Returns the signal's number, or 0 if none came."""
    stopped_by = 0
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with background() as tasks:

            async def stop_on_signal() -> None:
                nonlocal stopped_by
                stopped_by = await anext(signals)
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop_on_signal)
            await work()
    return stopped_by
