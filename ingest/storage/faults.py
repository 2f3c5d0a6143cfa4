"""What a failed request means, and when to try it again."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ingest.errors import Code, IngestError

log = logging.getLogger("ingest")

_T = TypeVar("_T")
CONNECT_SECONDS, STALL_SECONDS = 10, 60
TRIES = 5
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 330.0  # the hub counts requests over five minutes
_NOTABLE_PAUSE = 10
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class PassingFault(Exception):
    """A failure that another try may not meet. Its text holds no secret."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class StartOver(Exception):
    """What has arrived may not fit what would follow."""


def refusal(url: str, status: int, retry_after: float = 0) -> Exception:
    """What an HTTP status that brings no content means."""
    if status in _PASSING_STATUSES:
        return PassingFault(f"the server answers {status}", retry_after)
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
    """Counts the failures in a row of requests to one URL. `code` is that of the error after the last."""

    def __init__(self, url: str, code: Code = Code.DOWNLOAD_FAILED) -> None:
        self._url = url
        self._code = code
        self.failures = 0

    def pause_after(self, fault: PassingFault | StartOver) -> float:
        """The seconds until the next try. Raises if that was the last."""
        self.failures += 1
        if self.failures >= TRIES:
            raise IngestError(self._code, f"{self._url} failed in {TRIES} tries: {fault}") from None
        seconds: float = _FIRST_PAUSE * 2 ** (self.failures - 1) * random.uniform(0.5, 1)
        if isinstance(fault, PassingFault):
            seconds = min(max(seconds, fault.retry_after), _LONGEST_PAUSE)
        level = logging.WARNING if seconds > _NOTABLE_PAUSE else logging.INFO
        log.log(
            level, "retrying", extra={"url": self._url, "reason": str(fault), "seconds": round(seconds, 1)}
        )
        return seconds

    def retry(self, attempt: Callable[[], _T]) -> _T:
        """Call `attempt` until it meets no passing fault. This blocks."""
        while True:
            try:
                return attempt()
            except (PassingFault, StartOver) as fault:
                time.sleep(self.pause_after(fault))
