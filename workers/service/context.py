"""What a route can ask for."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from ingest import AsyncRegistry, Code, IngestError
from workers.config import Settings
from workers.service.board import Board
from workers.service.changes import Changes
from workers.service.jobs import Jobs
from workers.service.readers import Readers


@dataclass(frozen=True)
class Shared:
    """The state that the routes of a running service share."""

    settings: Settings
    registry: AsyncRegistry
    board: Board
    jobs: Jobs
    readers: Readers
    changes: Changes


async def _shared(request: Request) -> Shared:
    shared: Shared | None = request.app.state.shared
    if shared is None:
        raise IngestError(Code.UNAVAILABLE, "the service is not running")
    return shared


Running = Annotated[Shared, Depends(_shared)]
