"""A file server on loopback that can be told to misbehave, and that can play a model hub."""

import hashlib
import ssl
import subprocess
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from tests.support.running import PATIENCE
from tests.support.threaded import in_thread


class Request(NamedTuple):
    path: str
    query: str
    headers: dict
    body: bytes


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.file, site = unquote(path), self.server
        headers = {key.lower(): value for key, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        site.requests.append(Request(self.file, query, headers, body))
        with suppress(ConnectionError):
            site.script[self.file].pop(0)(self) if site.script[self.file] else self.serve()

    do_CONNECT = do_PUT = do_POST = do_DELETE = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def serve(self, *, cut=None, midway=lambda: None):
        """The file, or only its first `cut` bytes. `midway` is called when half of it has been sent."""
        site = self.server
        if (content := site.files.get(self.file)) is None:
            return self.answer(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if site.ranges else 0
        if start and start >= len(content):
            return self.answer(416)
        headers = {"Content-Length": len(content) - start}
        if site.tags:
            headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        body = content[start:cut]
        self.answer(206 if start else 200, headers, body[: len(body) // 2])
        midway()
        return self.wfile.write(body[len(body) // 2 :])


class Site(ThreadingHTTPServer):
    ranges = tags = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests = {}, []
        self.script = defaultdict(list)
        """By path, what to do for the next requests instead of serving the file."""
        self.go = threading.Event()

    def put(self, folder, lead="/"):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.files |= {lead + str(path.relative_to(folder)): path.read_bytes() for path in files}

    def asked(self, path):
        return [request for request in self.requests if request.path == path]

    def stalled(self, handler):
        handler.serve(midway=lambda: self.go.wait(PATIENCE))


def status(code, **headers):
    return lambda handler: handler.answer(code, {key.replace("_", "-"): v for key, v in headers.items()})


def cut(size):
    return lambda handler: handler.serve(cut=size)


def private_tls(folder):
    """The context for a site on loopback, and the path of the certificate that its clients must trust."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=store"
    names = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(
        [*f"{request} {names}".split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    return context, certificate


@contextmanager
def serving(tls=None):
    site = Site()
    if tls:
        site.socket = tls.wrap_socket(site.socket, server_side=True)
        site.url = site.url.replace("http", "https")
    with in_thread(site):
        try:
            yield site
        finally:
            site.go.set()
