"""HEAD, preconditions and ranges, as RFC 9110 defines them."""

import re

import anyio
from blake3 import blake3
from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ONE_RANGE = re.compile(r"bytes=[ \t]*(?=.*[0-9])([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)
_TAG = re.compile(r'(?:W/)?"[^"]*"')


class AnswerHead:
    """Middleware that answers HEAD with the headers of a GET, and then ends the route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "HEAD":
            return await self._app(scope, receive, send)

        async def send_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                await send(message)
                await send({"type": "http.response.body"})
            elif message.get("more_body"):
                route.cancel()
                await anyio.lowlevel.checkpoint()

        headers = [header for header in scope["headers"] if header[0] != b"range"]  # only a GET has ranges
        with anyio.CancelScope() as route:
            await self._app({**scope, "method": "GET", "headers": headers}, receive, send_headers)
        return None


class Conditions:
    """What a request asks of a representation whose bytes follow from `identity`.

    Making one raises the answer 304 or 412, if that is due. A version has no date, so dates never match.
    """

    def __init__(self, request: Request, *identity: object) -> None:
        tag = f'"{blake3(repr(identity).encode()).hexdigest(16)}"'
        # A cache must ask again each time, since a name or an alias can move.
        self.headers = {"ETag": tag, "Accept-Ranges": "bytes", "Cache-Control": "no-cache"}
        if (required := _tags(request, "If-Match")) is not None and not required & {"*", tag}:
            raise HTTPException(412, "the content is not that which If-Match names", self.headers)
        if (_tags(request, "If-None-Match") or set()) & {"*", tag, f"W/{tag}"}:
            raise HTTPException(304, headers=self.headers)
        is_current = request.headers.get("If-Range", tag) == tag
        self.wanted = _one_range(request.headers.get("Range", "")) if is_current else None
        """The bytes to send, or None for all."""


def _tags(request: Request, header: str) -> set[str] | None:
    if not (lines := request.headers.getlist(header)):
        return None
    return {"*"} if lines == ["*"] else set(_TAG.findall(",".join(lines)))


def _one_range(header: str) -> slice | None:
    """The whole is a valid answer to several ranges, or to a malformed one."""
    if not (found := _ONE_RANGE.fullmatch(header)):
        return None
    first, last = found.groups()
    if not first:
        return slice(-int(last), None) if int(last) else slice(0, 0)
    if last and int(last) < int(first):
        return None
    return slice(int(first), int(last) + 1 if last else None)
