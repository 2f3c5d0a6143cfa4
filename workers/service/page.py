"""The page's files, and Netron's from its own package. They hold no data, and so need no token."""

import re
from importlib.resources import files

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workers.service.roles import needs

_POLICY = "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
_VIEWER_POLICY = f"{_POLICY}; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class OwnOrigin:
    """Keeps whatever a browser shows of the service to the service's own origin."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)


@needs("nothing")
def _page() -> Response:
    return FileResponse(str(files("workers.service") / "static" / "index.html"))


@needs("nothing")
def _viewer() -> Response:
    """Netron sends telemetry only with a version, urges updates only with a date, and asks only once."""
    html = (files("netron") / "index.html").read_text("utf-8")
    html = re.sub(r'<meta name="(version|date)"[^>]*>', "", html)
    html = html.replace("<head>", '<head><script type="module" src="../static/viewer.js"></script>', 1)
    asked = "consent=unneeded; SameSite=Strict"  # with no path, it is for the viewer's folder alone
    return HTMLResponse(html, headers={"Content-Security-Policy": _VIEWER_POLICY, "Set-Cookie": asked})


def add_page(app: FastAPI) -> None:
    for path, endpoint in {"/": _page, "/viewer/index.html": _viewer}.items():
        app.add_api_route(path, endpoint, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=str(files("workers.service") / "static")))
    app.mount("/viewer", StaticFiles(directory=str(files("netron"))))
    app.add_middleware(OwnOrigin)
