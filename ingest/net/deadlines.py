"""How long a caller waits for a bucket or a service."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from ingest.cancellation import checkpoint, from_own_thread, is_cancelled, shielded
from ingest.errors import Code, IngestError

_T = TypeVar("_T")

DEFAULT_TIMEOUT = 60
_OUTAGE_SECONDS = 1
_CLEAN_UP_SECONDS = 2

_probe_seconds = ContextVar("probe_seconds", default=math.inf)


class Timeout:
    """The seconds that the requests to one server may go without progress.

    A request that times out begins an outage, which ends with any answer, or after a second with no request.
    A request that starts in an outage gets one second. Otherwise a call would wait out the timeout again for
    each request that it has left, and for its clean-up. A server that answers only some requests can still
    hold a call for two timeouts.
    """

    def __init__(self, seconds: float = DEFAULT_TIMEOUT) -> None:
        self.seconds = seconds
        self.outage_until: float | None = None


@contextmanager
def probing(seconds: float) -> Iterator[None]:
    """Each request of the block gets one try of at most so many seconds, and is not retried."""
    mark = _probe_seconds.set(seconds)
    try:
        yield
    finally:
        _probe_seconds.reset(mark)


@contextmanager
def cleaning_up() -> Iterator[None]:
    """The block's failure is ignored. It runs after a cancellation too, but then does not wait for long."""
    seconds = _CLEAN_UP_SECONDS if is_cancelled() else _probe_seconds.get()
    with suppress(IngestError), shielded(), probing(seconds):
        yield


class Deadline:
    """The clock of one request to `url`, over all its tries. Progress starts it anew."""

    def __init__(self, url: str, timeout: Timeout) -> None:
        self.extra_seconds = 0.0
        """Added to the timeout, for a server that is known to work in silence for so long."""
        self.last_fault = "it does not answer"
        self._url, self._timeout = url, timeout
        self._probe_seconds = _probe_seconds.get()
        self._since = time.monotonic()
        self._began_in_outage = self._since < (timeout.outage_until or -math.inf)

    @property
    def is_probe(self) -> bool:
        return self._probe_seconds < math.inf

    def note_answer(self) -> None:
        self._since, self._began_in_outage, self._timeout.outage_until = time.monotonic(), False, None

    def receiving(self, chunks: Iterable[_T]) -> Iterator[_T]:
        """The chunks or pages of an answer, each of which is progress."""
        for chunk in chunks:
            self.note_answer()
            yield chunk

    def read(self, chunks: Iterable[bytes | memoryview]) -> bytes:
        """The joined chunks of an answer, each of which is progress."""
        return b"".join(self.receiving(chunks))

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

    def is_over(self) -> bool:
        seconds = min(
            self._timeout.seconds, self._probe_seconds, _OUTAGE_SECONDS if self._in_outage else math.inf
        )
        return time.monotonic() - self._since >= seconds + self.extra_seconds

    @property
    def _in_outage(self) -> bool:
        return self._began_in_outage and self._timeout.outage_until is not None

    def give_up(self) -> IngestError:
        """The error once the time is over."""
        seconds = min(self._timeout.seconds, self._probe_seconds)
        problem = f"has made no progress for {seconds:g} s: {self.last_fault}"
        if self._in_outage:
            problem = f"still does not answer within a second, after a timeout of {self._timeout.seconds:g} s"
        if not self.is_probe:
            self._timeout.outage_until = time.monotonic() + _OUTAGE_SECONDS
        return IngestError(Code.UNAVAILABLE, f"{self._url} {problem}")

    def watched(self, results: Iterator[_T]) -> Generator[_T, None, None]:
        """Takes `results` on another thread, and raises once the time is over or the caller is cancelled.

        A client's own timeout would start anew with each try, and nothing can interrupt its calls.
        """

        def while_waiting() -> None:
            checkpoint()
            if self.is_over():
                raise self.give_up()

        checkpoint()
        with closing(from_own_thread(results, while_waiting)) as taken:
            for result in taken:
                yield result
                checkpoint()
                self._since = time.monotonic()  # the caller may have taken long over the result
