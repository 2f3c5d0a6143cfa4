"""As much of Google Cloud Storage's XML API as a registry uses, in memory on loopback.

It shows what our client sends, and how it takes the documented answers. It is no evidence of what GCS does.
"""

import hashlib
import itertools
import threading
from datetime import UTC, datetime
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

import pytest

import ingest
from tests.support.buckets import BUCKET, running


class _Object(NamedTuple):
    content: bytes
    generation: str
    time: datetime
    cache_control: str

    @property
    def headers(self):
        return {
            "ETag": _tag(self.content),
            "x-goog-generation": self.generation,
            "Last-Modified": format_datetime(self.time, usegmt=True),
            "Cache-Control": self.cache_control,
        }


def _tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def _xml(name, *children, **fields):
    inner = "".join(f"<{field}>{escape(str(value))}</{field}>" for field, value in fields.items())
    return f"<{name}>{inner}{''.join(children)}</{name}>"


def _error(status, code):
    return status, {}, _xml("Error", Code=code)


class GcsMock(ThreadingHTTPServer):
    """Each operation returns a status, headers and a body."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.turn, self.tokens = threading.Lock(), set()
        self.is_throttled = lambda key: False
        """Asked when an object is about to be replaced. GCS allows that once a second."""
        self._objects, self._uploads, self._numbers = {}, {}, map(str, itertools.count(1))

    def respond(self, method, key, query, headers, body):
        cache_control = headers.get("Cache-Control", "public, max-age=3600")
        if not key:
            return self._list(query.get("prefix", ""), "delimiter" in query)
        if "uploads" in query:
            self._uploads[upload := next(self._numbers)] = cache_control, {}
            return 200, {}, _xml("InitiateMultipartUploadResult", UploadId=upload)
        if "uploadId" in query:
            return self._continue_upload(method, key, query, body)
        if method == "PUT":
            return self._put(key, body, cache_control, headers.get("x-goog-if-generation-match"))
        if key not in self._objects:
            return _error(404, "NoSuchKey")
        if method == "DELETE":
            del self._objects[key]
            return 204, {}, ""
        return self._get(self._objects[key], headers.get("Range"))

    def _put(self, key, content, cache_control, generation=None):
        old = self._objects.get(key)
        if old and self.is_throttled(key):
            return _error(429, "SlowDown")
        if generation not in (None, old.generation if old else "0"):
            return _error(412, "PreconditionFailed")
        self._objects[key] = new = _Object(content, next(self._numbers), datetime.now(UTC), cache_control)
        return 200, new.headers, ""

    def _continue_upload(self, method, key, query, body):
        cache_control, parts = self._uploads[query["uploadId"]]
        if method == "PUT":
            parts[int(query["partNumber"])] = body
            return 200, {"ETag": _tag(body)}, ""
        if method == "DELETE":
            return 204, {}, ""
        status, headers, error = self._put(key, b"".join(map(parts.get, sorted(parts))), cache_control)
        return status, headers, error or _xml("CompleteMultipartUploadResult", ETag=headers["ETag"])

    def _get(self, found, span):
        if span is None:
            return 200, found.headers, found.content
        first, last = span.removeprefix("bytes=").split("-")
        if not (part := found.content[int(first) : int(last) + 1 if last else None]):
            return _error(416, "InvalidRange")
        given = f"bytes {first}-{int(first) + len(part) - 1}/{len(found.content)}"
        return 206, {**found.headers, "Content-Range": given}, part

    def _list(self, prefix, is_shallow):
        objects, folders = [], {}
        for key in sorted(key for key in self._objects if key.startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if is_shallow and slash:
                folders[name] = _xml("CommonPrefixes", Prefix=f"{prefix}{name}/")
            else:
                content, _, time, _ = self._objects[key]
                fields = {"Size": len(content), "LastModified": time.isoformat(), "ETag": _tag(content)}
                objects.append(_xml("Contents", Key=key, **fields))
        return 200, {}, _xml("ListBucketResult", *objects, *folders.values())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        path, _, query = self.path.partition("?")
        key = unquote(path).removeprefix(f"/{BUCKET}").removeprefix("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.turn:
            self.server.tokens.add(self.headers["Authorization"])
            status, headers, content = self.server.respond(
                self.command, key, dict(parse_qsl(query, keep_blank_values=True)), self.headers, body
            )
        content = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gcs_mock(no_cloud_settings, monkeypatch):
    with running(server := GcsMock()) as address:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
        yield server
    assert server.tokens <= {None, "Bearer anonymous"}


@pytest.fixture
def in_gcs(gcs_mock):
    return ingest.Registry(f"gs://{BUCKET}/registry")
