"""The routes about the service itself."""

import anyio
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ingest import Code, IngestError
from workers.service.context import Running
from workers.service.description import describe, gives, streams
from workers.service.guard import Admitted
from workers.service.messages import reply
from workers.service.roles import needs
from workers.service.schema import Caller, Health

_THREAD_SECONDS = 3

open_router = APIRouter(tags=["operation"])
router = APIRouter(tags=["operation"])


@open_router.get("/healthz", **gives(Health))
@needs("nothing")
async def get_health() -> Response:
    """The process answers, and has a thread for a request. This needs no token."""
    with anyio.move_on_after(_THREAD_SECONDS) as wait:
        await anyio.to_thread.run_sync(int)
    if wait.cancelled_caught:
        raise IngestError(Code.UNAVAILABLE, f"no thread came free for a request in {_THREAD_SECONDS} s")
    return reply(Health("ok"))


@router.get("/readyz", **gives(Health))
@needs("read")
async def get_readiness(shared: Running) -> Response:
    """The service takes jobs, and the registry is there. Otherwise 503."""
    try:
        await shared.registry.check()
    except IngestError as error:
        raise IngestError(Code.UNAVAILABLE, error.message) from None
    shared.board.check_open()
    return reply(Health("ready"))


@router.get("/v1/whoami", **gives(Caller))
@needs("read")
async def get_caller(caller: Admitted) -> Response:
    """The name and the role of the request's token."""
    return reply(caller)


@router.get("/metrics", **streams("text/plain"))
@needs("read")
async def get_metrics(shared: Running) -> Response:
    """In Prometheus' text format."""
    return Response(generate_latest(shared.board.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
@needs("read")
def get_description(request: Request) -> Response:
    return reply(describe(request))
