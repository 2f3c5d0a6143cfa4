"""What a failed request means, when to try it again, and when to give up."""

import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

from ingest.cancellation import checkpoint, from_own_thread, pause
from ingest.errors import Code, IngestError
from ingest.logs import log

_T = TypeVar("_T")
CONNECT_SECONDS, STALL_SECONDS = 10, 60
TRIES = 5
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 330.0  # the hub counts requests over five minutes
_NOTABLE_PAUSE = 10
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_OUTAGE_SECONDS = 1
"""After a timeout: for how long a server counts as down, and how long a request to it then gets."""
_GRACE_SECONDS = 0.5
"""How long a request may still take once its caller is cancelled, so that a change and its clean-up end."""

_probe_seconds: ContextVar[float | None] = ContextVar("probe_seconds", default=None)


class TransientError(Exception):
    """A failure that may not recur on another try. Its text holds no secret."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class TriesSpent(TransientError):
    """A failure of a request that obstore has already retried, and that is therefore not tried again."""


class StartOver(Exception):
    """A download cannot be resumed, because the rest may not belong to the bytes that have arrived."""


def refusal(url: str, status: int, retry_after: float = 0) -> Exception:
    """The exception for an HTTP status that is not a success."""
    if status in _PASSING_STATUSES:
        return TransientError(f"the server answers {status}", retry_after)
    if status in (404, 410):
        return IngestError(Code.NOT_FOUND, f"there is nothing at {url} (status {status})")
    if status in (401, 403):
        return denied(url, f"check the address and the credentials (status {status})")
    if status == 407:
        remedy = "put it in HTTPS_PROXY or HTTP_PROXY, as http://user:password@host:port"
        return IngestError(Code.ACCESS_DENIED, f"the proxy wants a login for {url} (status 407): {remedy}")
    return IngestError(Code.DOWNLOAD_FAILED, f"the server answers {status} for {url}")


def denied(url: str, cause: str) -> IngestError:
    return IngestError(Code.ACCESS_DENIED, f"access to {url} is denied: {cause}")


class Patience:
    """The `timeout` of the requests to one bucket or service, and what they have learnt of an outage."""

    def __init__(self, seconds: float = STALL_SECONDS) -> None:
        self.seconds = seconds
        self.last_progress = self.down_until = -math.inf


@contextmanager
def probing(seconds: float) -> Iterator[None]:
    """Each request of the block gets one try of at most so many seconds, since the caller will ask again."""
    mark = _probe_seconds.set(seconds)
    try:
        yield
    finally:
        _probe_seconds.reset(mark)


class Backoff:
    """Counts the failures in a row of requests to one URL. `code` is that of the error after the last.

    Any `tries` beyond the usual number come first and have shorter pauses, so the total wait barely grows.
    With `patience`, it also gives up after so long without progress, and then the code is `unavailable`.
    """

    def __init__(
        self,
        url: str,
        code: Code = Code.DOWNLOAD_FAILED,
        tries: int = TRIES,
        patience: Patience | None = None,
    ) -> None:
        self.url = url
        self.code = code
        self.failures = 0
        self.extra_seconds = 0.0
        """Added to the timeout, for a server that is known to work in silence for so long."""
        self._patience = patience or Patience(math.inf)
        self._since = time.monotonic()
        self._last_fault = "it does not answer"
        # Or a call would wait out the timeout again for each request that it has left, and for its clean-up.
        self._is_down = self._since < self._patience.down_until
        brief = _OUTAGE_SECONDS if self._is_down else _probe_seconds.get()
        self._tries = 1 if brief else tries
        self._seconds = min(self._patience.seconds, brief or math.inf)

    def note_progress(self) -> None:
        """The time without progress starts anew."""
        self._since = self._patience.last_progress = time.monotonic()
        self._seconds = self._patience.seconds

    def receiving(self, chunks: Iterable[_T]) -> Iterator[_T]:
        """The chunks or pages of an answer, each of which is progress."""
        self.note_progress()
        for chunk in chunks:
            self.note_progress()
            yield chunk

    def sending(self, chunks: Iterable[_T]) -> Iterator[_T]:
        """The chunks of a request, each of which is progress. The time to make one is not the server's."""
        try:
            self._since = math.inf
            for chunk in chunks:
                self._since = time.monotonic()
                yield chunk
                self._since = math.inf
        finally:
            self._since = time.monotonic()

    def _check_time(self) -> None:
        now, patience = time.monotonic(), self._patience
        if now - self._since < self._seconds + self.extra_seconds:
            return
        if (self._is_down or self._seconds == patience.seconds) and patience.last_progress <= self._since:
            patience.down_until = now + _OUTAGE_SECONDS
        seconds = patience.seconds if self._is_down else self._seconds
        problem = f"{self.url} has made no progress for {seconds:g} s (the timeout): {self._last_fault}"
        raise IngestError(Code.UNAVAILABLE, problem) from None

    def pause_after(self, fault: TransientError | StartOver) -> float:
        """The seconds until the next try. Raises if that was the last."""
        self.failures += 1
        self._last_fault = str(fault)
        self._check_time()
        if self.failures >= self._tries or isinstance(fault, TriesSpent):
            if self._tries == 1:
                raise IngestError(Code.UNAVAILABLE, f"{self.url} is out of reach: {fault}") from None
            raise IngestError(self.code, f"{self.url} failed in {self._tries} tries: {fault}") from None
        doublings = self.failures - 1 - (self._tries - TRIES)
        seconds = _FIRST_PAUSE * 2.0**doublings * random.uniform(0.5, 1)
        if isinstance(fault, TransientError):
            seconds = min(max(seconds, fault.retry_after), _LONGEST_PAUSE)
        level = logging.WARNING if seconds > _NOTABLE_PAUSE else logging.INFO
        log.log(level, "retrying", url=self.url, reason=str(fault), seconds=round(seconds, 1))
        return seconds

    def retry(self, attempt: Callable[[], _T]) -> _T:
        """Call `attempt` until it raises neither TransientError nor StartOver. This blocks."""

        def tries() -> Iterator[_T]:
            while True:
                try:
                    yield attempt()
                    return self.note_progress()
                except (TransientError, StartOver) as fault:
                    pause(self.pause_after(fault))

        [result] = self.watched(tries())
        return result

    def watched(self, results: Iterator[_T]) -> Iterator[_T]:
        """The results of requests, until the time is up or the caller is cancelled.

        A client's own timeout would start anew with each try, and nothing can interrupt its calls.
        """
        began = time.monotonic()

        def while_waiting() -> None:
            if time.monotonic() - began > _GRACE_SECONDS:
                checkpoint()
            self._check_time()

        with closing(from_own_thread(results, while_waiting)) as taken:
            for result in taken:
                yield result
                self._since = max(self._since, time.monotonic())  # the caller may have taken long over it


async def with_retries(url: str, attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Await `attempt` until it raises no TransientError."""
    import anyio  # a program that only reads a registry never loads it

    backoff = Backoff(url)
    while True:
        try:
            return await attempt()
        except TransientError as fault:
            await anyio.sleep(backoff.pause_after(fault))


def obstore_retry_config(tries: int) -> Any:
    """The `retry_config` with which obstore tries a request `tries` times, with pauses like ours."""
    first = timedelta(seconds=_FIRST_PAUSE)
    return {"max_retries": tries - 1, "backoff": {"init_backoff": first, "max_backoff": 8 * first}}
