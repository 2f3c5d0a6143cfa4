"""Questions about a whole zoo hold up no other read."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest
from starlette.requests import ClientDisconnect, Request

import ingest
from tests.support.running import PATIENCE
from workers.service.readers import Readers


@asynccontextmanager
async def worker(name, limits):
    """Awaits its task, so that the test decides when one ends."""
    yield lambda task: task()


def request(message):
    async def receive():
        return {"type": message}

    return Request({"type": "http"}, receive)


async def test_zoo_queries_wait_apart_and_an_abandoned_one_is_dropped():
    readers = Readers(SimpleNamespace(pool=SimpleNamespace(worker=worker), options=ingest.Options()))
    over, begun = anyio.Event(), []

    async def slow():
        begun.append("zoo")
        await over.wait()

    async def quick():
        begun.append("query")

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(readers.ask_about_zoo, slow, request("http.request"))
            await anyio.wait_all_tasks_blocked()
            await readers.ask(quick)
            over.set()
        with pytest.raises(ClientDisconnect):
            await readers.ask_about_zoo(slow, request("http.disconnect"))
    assert begun == ["zoo", "zoo", "query", "zoo"]
