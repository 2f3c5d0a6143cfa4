"""Standard input as a source."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio

_READ_BYTES = 1 << 20


async def standard_input() -> AsyncIterator[bytes]:
    while True:
        # Waits on the event loop, where Ctrl-C can end it. A regular file cannot be polled, and never waits.
        with suppress(PermissionError):
            await anyio.wait_readable(0)
        if not (chunk := await anyio.to_thread.run_sync(os.read, 0, _READ_BYTES)):
            return
        yield chunk
