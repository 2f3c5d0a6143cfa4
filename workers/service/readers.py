"""Runs what decodes a graph in other processes, where it cannot hold the server's GIL or memory."""

import pickle
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import anyio

from ingest.errors import IngestError
from ingest.processes import messages, operators
from ingest.processes.conversation import help_with
from ingest.processes.process import WorkerGone, WorkerProcess
from workers.service import reading
from workers.service.downloads import Download, Label

_T = TypeVar("_T")

_MOST_QUESTIONS = 2
_MOST_DOWNLOADS = 4  # counted apart, since a slow client keeps its process
_MOST_IDLE = 2
_BLOATED_BYTES = 512 << 20


class Readers:
    def __init__(self) -> None:
        self._idle: list[WorkerProcess] = []
        self._questions = anyio.Semaphore(_MOST_QUESTIONS)
        self._downloads = anyio.Semaphore(_MOST_DOWNLOADS)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def ask(self, task: Callable[[], _T]) -> _T:
        """Call a function of `reading`."""
        async with self._questions, self._reader() as call:
            answer: _T = await call(task)
        return answer

    @asynccontextmanager
    async def download(
        self, task: Callable[[], Download]
    ) -> AsyncIterator[tuple[Label, AsyncIterator[bytes]]]:
        """The process makes each chunk only when the last one has been taken."""
        async with self._downloads, self._reader() as call:

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := await call(reading.next_chunk):
                    yield chunk

            yield await call(partial(reading.begin_download, task)), chunks()

    @asynccontextmanager
    async def _reader(self) -> AsyncIterator[Callable[[Callable[[], Any]], Any]]:
        classes = await anyio.to_thread.run_sync(operators.packed)
        while self._idle and not self._idle[-1].resident_bytes():  # it died while it was idle
            await self._idle.pop().aclose()
        worker = self._idle.pop() if self._idle else WorkerProcess("ingest.pipeline.work")
        is_busy = False

        async def call(task: Callable[[], Any]) -> Any:
            nonlocal is_busy
            is_busy = True
            try:
                await worker.connect()
                worker.send(
                    messages.Request(pickle.dumps(partial(help_with, pickle.dumps(task))), classes, False)
                )
                while not isinstance(done := await worker.receive(), messages.Done):
                    pass
            except WorkerGone:
                raise await worker.crash("") from None
            is_busy = False
            if isinstance(done.value, IngestError):
                raise done.value
            assert isinstance(done.value, bytes)
            value, error = pickle.loads(done.value)
            if error is not None:
                raise error
            return value

        try:
            yield call
        finally:
            if is_busy or len(self._idle) >= _MOST_IDLE or worker.resident_bytes() > _BLOATED_BYTES:
                await worker.aclose()
            else:
                self._idle.append(worker)
