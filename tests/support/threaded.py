"""Runs a server of the standard library beside a test."""

import threading
from contextlib import contextmanager


@contextmanager
def in_thread(server):
    """Give the server while it serves, and close it afterwards."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
