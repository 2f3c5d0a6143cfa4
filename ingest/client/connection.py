"""The connection to a running service: its requests, and what their failures mean."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from ingest.errors import Code, IngestError
from ingest.net.deadlines import DEFAULT_TIMEOUT, Timeout
from ingest.net.http import client_settings, explained, seconds_to_wait, unlogged
from ingest.net.retry import Backoff, TransientError, refusal

_T = TypeVar("_T")

_CHUNK_BYTES = 1 << 20
_PASSING_CODES = (Code.QUEUE_FULL, Code.UNAVAILABLE)


class ReportedError(msgspec.Struct):
    """An error as a service reports it."""

    code: str
    message: str


class _Failure(msgspec.Struct):
    error: ReportedError


class Busy(TransientError):
    """The service works, and asks for patience."""


def model_route(ref: str) -> str:
    """A name of dots alone would be taken for a step in the path."""
    return "/v1/models/" + (quote(ref, safe="@") if ref.strip(".") else "%2E" * len(ref))


class Connection:
    """Makes requests to a service. Every call blocks.

    `token` is by default that of ONNX_INGEST_TOKEN. No redirect is followed, so it goes nowhere else.
    """

    def __init__(self, url: str, token: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = Timeout(timeout)
        self.url = _checked(url)
        self._token = (os.environ.get("ONNX_INGEST_TOKEN", "") if token is None else token).strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise IngestError(Code.INVALID_OPTION, "the token may have only printable ASCII characters")
        self._lock = threading.Lock()
        self._client: httpx2.Client | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Connection, (self.url, self._token, self.timeout.seconds)

    def call(self, method: str, path: str, kind: type[_T], **arguments: Any) -> _T:
        """The JSON answer to a request that does no harm if it is repeated."""

        def attempt() -> _T:
            with self.request(method, path, **arguments) as response:
                return self.decoded(backoff.deadline.read(response.iter_bytes()), kind)

        return (backoff := self.backoff()).retry(attempt)

    def backoff(self) -> Backoff:
        return Backoff(self.url, Code.UNAVAILABLE, timeout=self.timeout)

    def decoded(self, text: bytes | str, kind: type[_T]) -> _T:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError:
            raise self.not_a_service() from None

    @contextmanager
    def request(self, method: str, path: str, **arguments: Any) -> Iterator[httpx2.Response]:
        """One try. It raises IngestError or TransientError, also while the body is read."""
        with explained(self.url):
            client = self._connected()
            with unlogged():
                response = client.send(
                    client.build_request(method, self.url + path, **arguments), stream=True
                )
            with closing(response):
                if not response.is_success:
                    raise self._failure(response, path)
                yield response

    def _connected(self) -> httpx2.Client:
        with self._lock:
            if self._client is None:
                self._client = httpx2.Client(**client_settings(self.timeout.seconds))
                weakref.finalize(self, self._client.close)
                if self._token:
                    self._client.headers["Authorization"] = f"Bearer {self._token}"
            return self._client

    def _failure(self, response: httpx2.Response, path: str) -> Exception:
        status, pause = response.status_code, seconds_to_wait(response.headers)
        if response.next_request is not None:
            origin = f"{(moved := response.next_request.url).scheme}://{moved.netloc.decode()}"
            return IngestError(
                Code.INVALID_URL, f"{self.url} redirects to {origin}: give the service's own URL"
            )
        try:
            error = self.error_of(
                msgspec.json.decode(next(response.iter_bytes(_CHUNK_BYTES), b""), type=_Failure).error
            )
        except msgspec.DecodeError:  # the answer of a proxy, or of some other server
            if status == 413:
                return IngestError(
                    Code.LIMIT_EXCEEDED, f"a proxy before {self.url} allows no body of this size"
                )
            return self.not_a_service() if status in (404, 405) else refusal(self.url, status, pause)
        if error.code is Code.UNAUTHORIZED:
            problem = "does not accept the token in" if self._token else "needs a token: set"
            return IngestError(error.code, f"{self.url} {problem} ONNX_INGEST_TOKEN")
        if error.code is Code.NOT_FOUND and path.startswith("/v1/storage/"):
            return self.not_a_service()
        if error.code in _PASSING_CODES:
            return (Busy if error.code is Code.QUEUE_FULL else TransientError)(error.message, pause)
        return error

    def error_of(self, problem: ReportedError) -> IngestError:
        """A newer service may have codes that this release lacks."""
        message = problem.message.replace("<registry>", self.url)
        if problem.code in set(Code):
            return IngestError(Code(problem.code), message)
        return IngestError(Code.UNSUPPORTED, f"{message} [{problem.code}]")

    def not_a_service(self) -> IngestError:
        problem = f"{self.url} is no service of onnx-ingest, or one too old to be a registry for clients"
        return IngestError(Code.NOT_A_REGISTRY, problem)


def _checked(url: str) -> str:
    try:
        address = httpx2.URL(url.strip())
        is_plain = address.host and 0 <= (address.port or 0) < 1 << 16
    except httpx2.InvalidURL:
        is_plain = False
    if not is_plain or address.userinfo or address.query or address.fragment:
        form = "https://host[:port][/path], and its token goes in ONNX_INGEST_TOKEN"
        raise IngestError(Code.INVALID_URL, f"the URL of a service has the form {form}")
    return str(address).rstrip("/?#")
