"""The service as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from anyio import to_thread
from fastapi import Depends, FastAPI

from ingest import AsyncRegistry
from ingest.tasks import background, entered_in_thread
from ingest.version import VERSION
from workers.bulk import make_pipeline
from workers.config import Settings
from workers.service import (
    browsing_routes,
    download_routes,
    job_routes,
    model_routes,
    operation_routes,
    storage_routes,
)
from workers.service.board import Board
from workers.service.changes import Changes
from workers.service.conditions import AnswerHead
from workers.service.context import Shared
from workers.service.description import json_content
from workers.service.guard import Guard, admit, admit_download
from workers.service.jobs import Jobs
from workers.service.messages import answer_errors
from workers.service.page import add_page
from workers.service.readers import Readers
from workers.service.schema import Failure
from workers.service.spool import Spool
from workers.service.watched import watching
from workers.service.webhooks import Webhook

__all__ = ["Service"]


class Service:
    """The HTTP service.

    `app` is the ASGI application, and works while `running` lasts. A server enters that as the app's
    lifespan. An application that mounts `app` enters it in its own.
    """

    def __init__(self, settings: Settings) -> None:
        settings.open_registry().backend.writable_repository("`serve`")
        self._settings = settings
        self._webhooks = [Webhook(each) for each in settings.service.webhooks]
        self.app = app = FastAPI(
            title="onnx-ingest",
            version=VERSION,
            lifespan=lambda _: self.running(),
            openapi_url=None,  # its own route would be open, and its pages load scripts from elsewhere
            generate_unique_id_function=lambda route: route.name,
        )
        app.state.guard, app.state.shared = Guard(settings), None
        app.add_middleware(AnswerHead)
        app.include_router(operation_routes.open_router)
        failure = {"description": "A failure", **json_content(Failure)}
        # A name matches any path, and a tensor's any end of one, so the order matters.
        for router, check in (
            (operation_routes.router, admit),
            (download_routes.router, admit_download),
            (browsing_routes.router, admit),
            (model_routes.router, admit),
            (job_routes.router, admit),
            (storage_routes.router, admit),
        ):
            app.include_router(router, dependencies=[Depends(check)], responses={"default": failure})
        add_page(app)
        answer_errors(app)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block interrupts the jobs under way, and the next start takes them up again."""
        settings = self._settings
        async with AsyncExitStack() as stack:
            pipeline = await stack.enter_async_context(make_pipeline(settings))
            board = Board(pipeline.registry.url)
            spool = await stack.enter_async_context(
                entered_in_thread(Spool(pipeline.registry.backend.scratch))
            )
            tasks = await stack.enter_async_context(background())
            for webhook in self._webhooks:
                await to_thread.run_sync(webhook.subscribe, pipeline.registry, board.metrics)
                tasks.start_soon(webhook.run)
            jobs = Jobs(settings.service, pipeline, spool, board, tasks)
            await jobs.resume()
            if folder := settings.service.watch:
                await stack.enter_async_context(watching(folder, settings, pipeline, board, jobs))
            self.app.state.shared = Shared(
                settings, AsyncRegistry(pipeline.registry), board, jobs, Readers(pipeline), Changes()
            )
            try:
                yield
            finally:
                self.drain()
                self.app.state.shared = None

    def drain(self) -> None:
        """Take no more jobs, and end the event streams, for which a server would wait when it stops."""
        if shared := self.app.state.shared:
            shared.board.close()
