"""Sends a download: whole, as a range, or as a dry run that only tells whether it would succeed."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated
from urllib.parse import quote

import msgspec
from anyio import fail_after
from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Send

from ingest import IngestError
from workers.logs import log
from workers.service import downloads
from workers.service.conditions import Conditions
from workers.service.context import Running
from workers.service.downloads import Download, Label
from workers.service.schema import DryRun, Problem

_JSON = "application/json"
_DRY_RUN = (
    "Read all of it, and give only its `name`, its `nbytes` and the `error` that would end it, as JSON."
)


async def _stack() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


_UntilSent = Annotated[AsyncExitStack, Depends(_stack)]


class _Attachment(StreamingResponse):
    stall_seconds: float | None = None

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with fail_after(self.stall_seconds):
                await send(message)

        try:
            await super().stream_response(send_in_time)
        except TimeoutError:
            log.warning("a download stalled (service.stall_seconds)")
        except IngestError as error:
            log.error(error.message, code=str(error.code))


class Responder:
    """Makes the answer to one request for a download."""

    def __init__(
        self,
        request: Request,
        shared: Running,
        stack: _UntilSent,
        dry_run: Annotated[bool, Query(description=_DRY_RUN)] = False,
    ) -> None:
        self._request, self._shared, self._stack, self._is_dry_run = request, shared, stack, dry_run

    def conditions(self, digest: str, *more: str) -> Conditions:
        """The request's preconditions, against an ETag made from `digest` and the request's parameters."""
        given = [*self._request.path_params.items(), *self._request.query_params.multi_items()]
        chosen = sorted((key, value) for key, value in given if key not in ("ref", "ticket"))
        return Conditions(self._request, digest, chosen, *more)

    async def from_reader(self, name: str, task: Callable[[], Download], asked: Conditions) -> Response:
        download = self._shared.readers.download(partial(downloads.narrowed, task, asked.wanted))
        response = await self._response(name, *await self._stack.enter_async_context(download), asked)
        # Others wait for its process.
        response.stall_seconds = self._shared.settings.service.stall_seconds
        return response

    async def from_thread(self, name: str, task: Callable[[], Download], asked: Conditions) -> Response:
        download = await self._shared.registry.run(downloads.narrowed, task, asked.wanted)
        return await self._response(
            name, download.label, self._shared.registry.stream(download.chunks), asked
        )

    async def _response(
        self, name: str, label: Label, chunks: AsyncIterator[bytes], asked: Conditions
    ) -> _Attachment:
        """Damage in the first chunk is answered as an error. Later, it cuts the body short of its length."""
        if (part := label.part) is not None and not part:
            headers = {**asked.headers, "Content-Range": f"bytes */{label.size}"}
            raise HTTPException(416, f"the content has {label.size} bytes", headers)
        first, file = await anext(chunks, b""), name.replace("/", "_") + label.suffix
        if self._is_dry_run:
            return _Attachment(self._dry_run(DryRun(file, label.size), chunks), media_type=_JSON)

        async def body() -> AsyncIterator[bytes]:
            yield first
            async for chunk in chunks:
                yield chunk

        # curl reads only the first of the two.
        names = f"filename=\"{quote(file, safe='@')}\"; filename*=UTF-8''{quote(file)}"
        headers = {
            **asked.headers,
            "Content-Length": str(len(part) if part else label.size),
            "Content-Disposition": f"attachment; {names}",
        }
        if part:
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{label.size}"
        return _Attachment(body(), 206 if part else 200, headers, label.media_type)

    async def _dry_run(self, outcome: DryRun, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            async for _ in chunks:
                yield b" "  # JSON allows it, and a proxy ends a silent connection
        except IngestError as error:
            outcome.error = Problem.of(error).hiding(self._shared.registry.url)
        yield msgspec.json.encode(outcome)
