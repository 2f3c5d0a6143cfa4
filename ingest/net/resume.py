"""Reads a file from start to end, and resumes it at the same offset when a connection breaks."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from ingest.cancellation import pause
from ingest.errors import Code, IngestError
from ingest.net.retry import Backoff, StartOver, TransientError

_Chunks = TypeVar("_Chunks", covariant=True)
_Chunk = TypeVar("_Chunk", bytes, memoryview)


class Body(NamedTuple, Generic[_Chunks]):
    """The response to one request for a file's bytes from some offset on."""

    chunks: _Chunks
    start: int
    """Where in the file the chunks begin: at the offset that was asked for, or before it."""
    size: int | None
    """The size of the whole file, if the server gives it."""
    version: str | None
    """Differs whenever the content does. A read resumes only within one version, and never with None.

    A caller that checks the bytes against a digest can give a constant.
    """


AsyncBody: TypeAlias = Body[AsyncIterator[bytes]]


class ResumableRead:
    """The state of one read, and the rules for resuming it. It does no I/O.

    A loop requests the bytes from `done` on, and calls `begin`, `take` for each chunk, and `end`. After a
    TransientError it sleeps for `pause_after` and repeats. StartOver means that the read cannot be resumed.
    """

    def __init__(self, backoff: Backoff) -> None:
        self.size: int | None = None
        self.version: str | None = None
        self.done = 0
        self._position = 0
        self._backoff = backoff

    def begin(self, body: Body[object]) -> None:
        if self.done and (body.version, body.size) != (self.version, self.size):
            raise StartOver(f"{self._backoff.url} changed during the download")
        self.version, self.size, self._position = body.version, body.size, body.start

    def take(self, chunk: _Chunk) -> _Chunk:
        """The part of a chunk that no earlier response has given. Progress resets the count of tries."""
        repeated = self.done - self._position
        self._position += len(chunk)
        if self._position > self.done:
            self.done, self._backoff.failures = self._position, 0
        return chunk[repeated:]

    def end(self) -> None:
        if self.size not in (None, self.done):
            raise TransientError("the body has the wrong length")

    def pause_after(self, fault: TransientError) -> float:
        """The seconds until the next request. Raises if there is to be none."""
        if self.done:
            reason = f"{fault}, after {self.done} of {self.size or 'an unknown number of'} bytes"
            if self.version is None or (self.size is not None and self.done >= self.size):
                raise StartOver(reason) from None
            fault = TransientError(reason, fault.retry_after)
        return self._backoff.pause_after(fault)


def read_resumably(
    open_at: Callable[[int], AbstractContextManager[Body[Iterable[_Chunk]] | None]], backoff: Backoff
) -> Iterator[_Chunk] | None:
    """An object's bytes, or None if there is no such object. This blocks, and so does the iterator.

    `open_at(offset)` makes one request, and gives None if there is no such object. It and its chunks raise
    TransientError or IngestError. The iterator raises only IngestError, also if the object goes or changes.
    """
    read, is_absent = ResumableRead(backoff), False

    def chunks() -> Iterator[_Chunk]:
        nonlocal is_absent
        try:
            while True:
                try:
                    with open_at(read.done) as body:
                        if body is None and read.done:
                            raise IngestError(Code.DAMAGED, f"{backoff.url} was removed during the download")
                        if body is None:
                            is_absent = True
                            return None
                        read.begin(body)
                        yield from filter(None, map(read.take, body.chunks))
                    return read.end()
                except TransientError as fault:
                    pause(read.pause_after(fault))
        except StartOver as fault:  # the caller has already used the earlier bytes
            raise IngestError(backoff.code, f"cannot resume {backoff.url}: {fault}") from None

    first = list(islice(rest := backoff.deadline.watched(backoff.deadline.receiving(chunks())), 1))
    return None if is_absent else chain(first, rest)
