"""What a failed request means, when to try it again, and when to give up."""

import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from datetime import timedelta
from typing import Any, TypeVar

from ingest.cancellation import checkpoint, pause
from ingest.errors import Code, IngestError
from ingest.logs import log
from ingest.net.deadlines import Deadline, Timeout

_T = TypeVar("_T")
CONNECT_SECONDS, STALL_SECONDS = 10, 60
TRIES = 5
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 330.0  # the hub counts requests over five minutes
_NOTABLE_PAUSE = 10
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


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


class Backoff:
    """Counts the failures in a row of requests to one URL. `code` is that of the error after the last.

    Any `tries` beyond the usual number come first and have shorter pauses, so the total wait barely grows.
    With a `timeout`, it also gives up at its `deadline`, and then the code is `unavailable`.
    """

    def __init__(
        self, url: str, code: Code = Code.DOWNLOAD_FAILED, tries: int = TRIES, timeout: Timeout | None = None
    ) -> None:
        self.url = url
        self.code = code
        self.deadline = Deadline(url, timeout or Timeout(math.inf))
        self._tries = tries
        self.failures = 0

    def pause_after(self, fault: TransientError | StartOver) -> float:
        """The seconds until the next try. Raises if that was the last."""
        checkpoint()  # a request that was left must not begin an outage when it fails at last
        self.failures += 1
        if self.deadline.is_over():  # the client's own timeout may be the first to notice
            raise self.deadline.give_up() from None
        self.deadline.last_fault = str(fault)
        if self.deadline.is_probe:
            raise IngestError(Code.UNAVAILABLE, f"{self.url} is out of reach: {fault}") from None
        if self.failures >= self._tries or isinstance(fault, TriesSpent):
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
                    return
                except (TransientError, StartOver) as fault:
                    pause(self.pause_after(fault))

        with closing(self.deadline.watched(self.deadline.receiving(tries()))) as results:
            return next(results)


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
