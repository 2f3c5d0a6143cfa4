"""A relay on loopback that counts bytes, breaks connections, and can play a load balancer."""

import itertools
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.threaded import in_thread


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        relay.clients.append(self.request)
        with suppress(OSError), socket.create_connection(next(relay.turns)) as upstream:
            threading.Thread(target=self._pump, args=(self.request, upstream, "up"), daemon=True).start()
            self._pump(upstream, self.request, "down")

    def _pump(self, source, sink, way):
        relay = self.server
        with suppress(OSError):
            while data := source.recv(1 << 16):
                relay.moved[way] += len(data)
                if relay.breaks and relay.breaks[0](way, data):
                    relay.breaks.pop(0)
                    break
                sink.sendall(relay.alter(way, data))
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    """Each connection goes to the next of the servers."""

    daemon_threads = True

    def __init__(self, urls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.turns = itertools.cycle([("127.0.0.1", urlsplit(url).port) for url in urls])
        self.moved = {"up": 0, "down": 0}
        self.clients = []
        self.breaks = []
        """The first is asked about each piece, with its way. If it says so, that ends the connection."""
        self.alter = lambda way, data: data
        """Gives what to pass on in place of each piece."""

    def hang_up(self):
        while self.clients:
            with suppress(OSError):
                self.clients.pop().shutdown(socket.SHUT_RDWR)

    def break_after(self, way, count):
        self.breaks.append(lambda now, _: now == way and self.moved[way] > count)

    def break_at(self, text):
        """Lose the answer that holds this text."""
        self.breaks.append(lambda way, data: way == "down" and text in data)


def relaying(*urls):
    return in_thread(Relay(urls))
