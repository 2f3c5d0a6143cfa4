"""A remote file of any kind, and how to read one through a connection that may fail."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Self, TypeAlias, TypeVar

import anyio
import msgspec

from ingest.errors import Code, IngestError

log = logging.getLogger("ingest")

_T = TypeVar("_T")

AllowUrl: TypeAlias = Callable[[str], bool]

CONNECT_SECONDS, STALL_SECONDS = 10, 60
_TRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class PassingFault(Exception):
    """A failure that another try may not meet. Its text holds no secret."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class StartOver(Exception):
    """What has arrived may not fit what would follow."""


class Body(msgspec.Struct, frozen=True):
    chunks: AsyncIterator[bytes]
    start: int
    """Where in the file the chunks begin: at the offset that was asked for, or before it."""
    size: int | None
    """Of the whole file."""
    version: str | None
    """Differs whenever the content does. None if the server gives no such mark."""


class RemoteFile(ABC):
    url: str
    """Without any secret, and with the commit if there is one."""
    has_lasting_version = False
    """Whether equal `url` and version prove equal content in a later run too."""

    @abstractmethod
    def beside(self, location: str) -> Self:
        """The file at a relative path, which has been checked, from this one's folder."""

    @abstractmethod
    def open(self, offset: int) -> AbstractAsyncContextManager[Body]:
        """Raises IngestError, PassingFault, or StartOver if the file ends before `offset`."""

    async def version(self) -> str | None:
        async with self.open(0) as body:
            return body.version


def vet(url: str, allow_url: AllowUrl | None) -> None:
    if allow_url is not None and not allow_url(url):
        raise IngestError(Code.URL_REFUSED, f"requests to {url} are not allowed")


def refusal(url: str, status: int, retry_after: float = 0) -> Exception:
    """What an HTTP status that brings no content means."""
    if status in _PASSING_STATUSES:
        return PassingFault(f"the server answers {status}", retry_after)
    if status in (404, 410):
        return IngestError(Code.NOT_FOUND, f"there is nothing at {url} (status {status})")
    if status in (401, 403):
        problem = f"access to {url} is denied (status {status}): check the address and the credentials"
        return IngestError(Code.ACCESS_DENIED, problem)
    return IngestError(Code.DOWNLOAD_FAILED, f"cannot download {url}: the server answers {status}")


class Backoff:
    def __init__(self, url: str) -> None:
        self._url = url
        self.failures = 0

    async def after(self, fault: PassingFault | StartOver) -> None:
        """Wait for the next try, or raise if that was the last."""
        self.failures += 1
        if self.failures >= _TRIES:
            problem = f"cannot download {self._url} in {_TRIES} tries: {fault}"
            raise IngestError(Code.DOWNLOAD_FAILED, problem) from None
        seconds = _FIRST_PAUSE * 2 ** (self.failures - 1) * random.uniform(0.5, 1)
        if isinstance(fault, PassingFault):
            seconds = min(max(seconds, fault.retry_after), _LONGEST_PAUSE)
        log.info("retrying", extra={"url": self._url, "reason": str(fault), "seconds": round(seconds, 1)})
        await anyio.sleep(seconds)


async def with_retries(url: str, request: Callable[[], Awaitable[_T]]) -> _T:
    backoff = Backoff(url)
    while True:
        try:
            return await request()
        except PassingFault as fault:
            await backoff.after(fault)


class Transfer:
    """One version of a file from start to end, over as many requests as that takes."""

    def __init__(self, file: RemoteFile) -> None:
        self.file = file
        self.size: int | None = None
        self.version: str | None = None
        self.done = 0

    async def chunks(self) -> AsyncGenerator[bytes]:
        backoff = Backoff(self.file.url)
        while True:
            try:
                async with self.file.open(self.done) as body:
                    if self.done and (body.version, body.size) != (self.version, self.size):
                        raise StartOver(f"{self.file.url} changed during the download")
                    self.version, self.size, position = body.version, body.size, body.start
                    async for chunk in body.chunks:
                        position += len(chunk)
                        if (fresh := position - self.done) > 0:
                            self.done, backoff.failures = position, 0
                            yield chunk[-fresh:]
                if self.size is None or self.done == self.size:
                    return
                raise PassingFault("the body has the wrong length")
            except PassingFault as fault:
                reason = f"{fault}, after {self.done} of {self.size or 'an unknown number of'} bytes"
                if self.done and (self.version is None or self.done >= (self.size or self.done + 1)):
                    raise StartOver(reason) from None
                await backoff.after(PassingFault(reason, fault.retry_after) if self.done else fault)


async def is_unchanged(model: RemoteFile, versions: dict[str, str]) -> bool:
    """Whether the files still have the versions that an earlier download gave."""
    with suppress(IngestError):  # downloading them reports it
        for location, version in versions.items():
            file = model.beside(location) if location else model
            if await with_retries(file.url, file.version) != version:
                return False
        return True
    return False
