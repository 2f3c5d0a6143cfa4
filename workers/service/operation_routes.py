"""The routes about the service itself."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ingest import Code, IngestError
from workers.service.context import Running
from workers.service.description import describe, gives, streams
from workers.service.messages import reply
from workers.service.schema import Health

open_router = APIRouter(tags=["operation"])
router = APIRouter(tags=["operation"])


@open_router.get("/healthz", **gives(Health))
async def get_health() -> Response:
    """The process answers. This needs no token."""
    return reply(Health("ok"))


@router.get("/readyz", **gives(Health))
def get_readiness(parts: Running) -> Response:
    """The service takes jobs, and the registry is there. Otherwise 503."""
    try:
        parts.registry.check()
    except IngestError as error:
        raise IngestError(Code.UNAVAILABLE, error.message) from None
    parts.board.check_open()
    return reply(Health("ready"))


@router.get("/metrics", **streams("text/plain"))
async def get_metrics(parts: Running) -> Response:
    """In Prometheus' text format."""
    return Response(generate_latest(parts.board.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
def get_description(request: Request) -> Response:
    return reply(describe(request))
