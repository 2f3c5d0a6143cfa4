"""Runs the service on uvicorn until a signal ends it."""

import gc
import signal
import socket
from collections.abc import Callable

import uvicorn

from ingest import Code, IngestError
from workers.config import Settings
from workers.service.app import Service
from workers.service.guard import is_loopback

_GRACE_SECONDS = 5


def check_address(settings: Settings) -> None:
    if not (settings.token or settings.service.tokens) and not is_loopback(host := settings.service.host):
        message = f"other machines could reach the service on {host!r}: set ONNX_INGEST_TOKEN"
        raise IngestError(Code.INVALID_OPTION, message)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise IngestError(
            Code.UNAVAILABLE, f"cannot listen on {host} port {port}: {error.strerror}"
        ) from None
    # asyncio sets this only on sockets of its own making, and without it a small answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def run_server(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """`on_ready` gets the service's URL."""
    check_address(settings)
    service = Service(settings)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.drain()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        service.app,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again before the service has closed
        signal.signal(number, server.handle_exit)
    host = settings.service.host
    with _listen(host, settings.service.port) as listener:
        async with service.running():
            gc.freeze()  # a full collection over all that was imported would hold up every request
            on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
            await server.serve([listener])
