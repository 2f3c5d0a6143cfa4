"""What a route can ask for."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ingest.errors import Code, IngestError
from ingest.registry import Registry
from workers.config import Settings
from workers.service.board import Board
from workers.service.jobs import Jobs
from workers.service.readers import Readers

_bearer = HTTPBearer(auto_error=False, description="The service's token, if it has one.")


@dataclass(frozen=True)
class Parts:
    """Those of a running service."""

    settings: Settings
    registry: Registry
    board: Board
    jobs: Jobs
    readers: Readers


async def admit(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    request.app.state.guard.check(request, given.credentials if given else None)


async def _parts(request: Request) -> Parts:
    parts: Parts | None = request.app.state.parts
    if parts is None:
        raise IngestError(Code.UNAVAILABLE, "the service is not running")
    return parts


Running = Annotated[Parts, Depends(_parts)]
