"""The pool's end of one worker process."""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import subprocess
from contextlib import suppress
from typing import Any

import anyio
import psutil

from ingest.errors import Code, IngestError
from ingest.logs import log
from ingest.processes import messages
from ingest.processes.launch import launch
from ingest.tasks import clean_up_in_thread

_OUTPUT_KEPT = 1 << 14


class WorkerGone(Exception):
    """The worker's channel has closed."""


class WorkerProcess:
    """One worker process, as the pool starts, addresses, measures and ends it."""

    def __init__(self, preload: str) -> None:
        self._writer: asyncio.StreamWriter | None = None
        self._announced = 0
        self._is_loaded = False
        self._process, self._socket, self._output = launched = launch(preload)
        self.release = launched.release

    async def connect(self) -> None:
        """Wait until the worker can take a request. After a cancelled call, another may follow."""
        if self._writer is None:
            self.release()
            with anyio.CancelScope(shield=True):
                self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        if not self._is_loaded:
            self._is_loaded = isinstance(await self.receive(), messages.Loaded)

    def send(self, message: object) -> None:
        """A worker that has died takes nothing, and `receive` reports it."""
        assert self._writer is not None, "connect first"
        self._writer.write(messages.frame(message))

    async def receive(self) -> Any:
        """The next message, after logging any records before it. Cancelling the call loses nothing."""
        while isinstance(message := await self._read(), messages.Logged):
            log.log(message.level, message.event, **message.fields)
        return message

    async def _read(self) -> Any:
        try:
            if not self._announced:
                [self._announced] = messages.HEADER.unpack(
                    await self._reader.readexactly(messages.HEADER.size)
                )
            body = await self._reader.readexactly(self._announced)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerGone from None
        self._announced = 0
        return pickle.loads(body)

    def resident_bytes(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0

    async def output(self) -> str:
        """The end of what the process has printed during its latest task."""
        import aiofiles  # most runs never get here

        async with aiofiles.open(self._output.fileno(), "rb", closefd=False) as file:
            await file.seek(max(0, await file.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            return (await file.read()).decode(errors="replace")

    def kill(self) -> None:
        self._process.kill()

    async def crash(self, name: str) -> IngestError:
        """Why the worker went while it had the model `name`."""
        with suppress(subprocess.TimeoutExpired):  # the channel closes a moment before the process ends
            await anyio.to_thread.run_sync(self._process.wait, 5)
        status = self._process.returncode or 0
        if status == -signal.SIGBUS:
            return IngestError(Code.SOURCE_CHANGED, "a file was cut short while it was being read")
        cause = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"
        if status == -signal.SIGKILL:
            cause += ", perhaps for lack of memory"
        log.error("worker crashed", model=name, cause=cause, traceback=await self.output())
        return IngestError(Code.WORKER_CRASHED, f"the worker process {cause}")

    async def aclose(self) -> None:
        """Returns once the process can write nothing more."""
        self.kill()
        if self._writer is None:
            self._socket.close()
        else:
            self._writer.transport.abort()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._output.close()
        await clean_up_in_thread(self._process.wait)
