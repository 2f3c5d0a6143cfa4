"""A relay on loopback that delays each HTTP request, as the way to a distant server would.

Linux moves the bytes, so the relay takes almost no processor time from those that are measured.
"""

import fcntl
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_PIPE_BYTES = 1 << 20


def _pump(source: socket.socket, sink: socket.socket, before_piece: Callable[[], None]) -> None:
    out, into = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while left := os.splice(source.fileno(), into, _PIPE_BYTES):
            before_piece()
            while left:
                left -= os.splice(out, sink.fileno(), left)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


@contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """The address of a relay to `address`, which is `host:port`."""
    host, _, port = address.partition(":")

    class Connection(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            (is_answered := threading.Event()).set()

            def delay_a_new_request() -> None:
                if is_answered.is_set():  # a connection has one request at a time
                    is_answered.clear()
                    time.sleep(seconds)

            with socket.create_connection((host, int(port))) as server:
                answers = threading.Thread(target=_pump, args=(server, self.request, is_answered.set))
                answers.start()
                _pump(self.request, server, delay_a_new_request)
                answers.join()

    class Relay(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

    with Relay(("127.0.0.1", 0), Connection) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()
