"""An S3 server on loopback, and a proxy that misbehaves in front of it.

The server is MinIO if the variable TEST_MINIO names its program, and else moto.
"""

import http.client
import logging
import os
import random
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import boto3
import pytest

import ingest
from tests.support.running import PATIENCE, wait_until
from tests.support.threaded import in_thread

KEY, SECRET, BUCKET = "tester", "not-a-secret", "models"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def s3_variables(address):
    names = {"ENDPOINT_URL": f"http://{address}", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    return {f"AWS_{name}": value for name, value in {**names, "REGION": "us-east-1"}.items()}


@contextmanager
def minio(program, folder, address=None):
    """With the `address` and the `folder` of an earlier one, that one is back."""

    def is_ready():
        with suppress(OSError):
            (connection := http.client.HTTPConnection(address)).request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    address = address or f"127.0.0.1:{free_port()}"
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    variables = {"HOME": str(folder), **{f"MINIO_{name}": value for name, value in settings.items()}}
    command = [program, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_ready)
            yield address
        finally:
            server.kill()


@contextmanager
def running(server):
    with in_thread(server):
        yield f"127.0.0.1:{server.server_port}"


def moto():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app, turn = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, start_response):
        """moto tests a condition and writes in two steps."""
        with turn:
            return list(app(environ, start_response))

    return running(make_server("127.0.0.1", 0, one_at_a_time, threaded=True))


def make_bucket(address):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    boto3.Session(**keys).client("s3", endpoint_url=f"http://{address}").create_bucket(Bucket=BUCKET)


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    program = os.environ.get("TEST_MINIO")
    with minio(program, tmp_path_factory.mktemp("minio")) if program else moto() as address:
        make_bucket(address)
        yield address


class Proxy(ThreadingHTTPServer):
    """`before` and `after` get a request's method and key, and may return a status, "drop" or "cut"."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        self.upstream, self.requests, self.ignored_condition = upstream, [], ""
        self.before = self.after = lambda method, key: None

    def handle_error(self, request, client_address):
        """Its clients are killed on purpose."""

    @contextmanager
    def hanging(self, is_held=lambda method, key: True):
        """Such requests get no answer during the block. Gives those that have come."""
        held, ended = [], threading.Event()

        def before(method, key):
            if is_held(method, key) and not ended.is_set():
                held.append((method, key))
                ended.wait(PATIENCE)
                return "drop"
            return None

        self.before = before
        try:
            yield held
        finally:
            ended.set()

    def be_unreliable(self, share, seed=0):
        rng = random.Random(seed)

        def before(method, key):
            time.sleep(0.05 * (rng.random() < share))
            return 503 if rng.random() < share else None

        self.before = before
        self.after = lambda method, key: rng.choice(["drop", "cut", 503]) if rng.random() < share else None


class _Forwarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, key = self.server, unquote(self.path)
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, key))
        if not (fault := "drop" if len(body) < size else proxy.before(self.command, key)):
            upstream = http.client.HTTPConnection(proxy.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            content = (answer := upstream.getresponse()).read()
            upstream.close()
            if answer.status == 412 and proxy.ignored_condition in self.headers:
                answer.status, content = 200, b""
                answer.headers["ETag"] = '"0"'
            fault = proxy.after(self.command, key)
        self.close_connection = bool(fault)
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault != "drop":
            self.send_response_only(answer.status)
            length = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
            for name, value in [*answer.getheaders(), ("Content-Length ", length)]:
                if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                    self.send_header(name.strip(), value)
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture
def proxy(s3_server, no_cloud_settings, monkeypatch, tmp_path):
    """S3 clients that are made during the test go through it, and get a cache of their own."""
    with running(server := Proxy(s3_server)) as address:
        for name, value in {**s3_variables(address), "XDG_CACHE_HOME": tmp_path / "cache"}.items():
            monkeypatch.setenv(name, str(value))
        yield server


def new_url():
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/registry"


@pytest.fixture
def in_bucket(proxy):
    return ingest.Registry(new_url())


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def anywhere(request, tmp_path):
    """A registry of each kind."""
    if request.param == "folder":
        return ingest.Registry(tmp_path / "registry")
    return request.getfixturevalue("in_bucket")
