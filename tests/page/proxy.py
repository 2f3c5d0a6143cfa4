"""A reverse proxy that, like nginx, takes all of an upload before it passes any on."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from tests.support.threaded import in_thread


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = proxy.client.build_request(
            self.command, self.path, headers=self.headers.items(), content=body
        )
        if self.command == "PUT":
            proxy.upload = request
            proxy.has_upload.set()
            self.rfile.read()  # until the browser hangs up
            return
        with suppress(OSError, httpx2.HTTPError):
            answer = proxy.client.send(request, stream=True)
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            for chunk in answer.iter_raw():
                self.wfile.write(chunk)

    do_GET = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


class _Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client = httpx2.Client(base_url=upstream, timeout=None, trust_env=False)
        self.has_upload = threading.Event()

    def pass_on(self):
        """Send the upload that it holds, and give the service's answer."""
        return self.client.send(self.upload)


def buffering(upstream):
    return in_thread(_Proxy(upstream))
