"""Runs what decodes a graph in other processes, where it cannot hold the server's GIL or memory."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request

from ingest import Pipeline
from workers.service import reader_tasks
from workers.service.downloads import Download, Label

_T = TypeVar("_T")

_MOST_QUERIES = 2
_MOST_ZOO_QUERIES = 2  # counted apart, since one may decode every graph of a zoo
_MOST_DOWNLOADS = 4  # counted apart, since a slow client keeps its process


class Readers:
    """Runs reads in the pipeline's workers, under its limits. A read does not queue behind jobs."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._worker = partial(pipeline.pool.worker, "", pipeline.options.limits)
        self._queries = anyio.Semaphore(_MOST_QUERIES)
        self._zoo_queries = anyio.Semaphore(_MOST_ZOO_QUERIES)
        self._downloads = anyio.Semaphore(_MOST_DOWNLOADS)

    async def ask(self, task: Callable[[], _T]) -> _T:
        """Call a function of `reader_tasks`."""
        async with self._queries, self._worker() as call:
            return await call(task)

    async def ask_about_zoo(self, task: Callable[[], _T], request: Request) -> _T:
        """Like `ask`, for a task that reads all models. It is dropped if its caller has left meanwhile."""
        async with self._zoo_queries:
            if await request.is_disconnected():
                raise ClientDisconnect
            async with self._worker() as call:
                return await call(task)

    @asynccontextmanager
    async def download(
        self, task: Callable[[], Download]
    ) -> AsyncIterator[tuple[Label, AsyncIterator[bytes]]]:
        """The process makes each chunk only when the last one has been taken."""
        async with self._downloads, self._worker() as call:

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := await call(reader_tasks.next_chunk):
                    yield chunk

            yield await call(partial(reader_tasks.begin_download, task)), chunks()
