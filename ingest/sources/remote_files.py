"""A remote file of any kind, and how to read one through a connection that may fail."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple, Self, TypeAlias, TypeVar

import anyio
import msgspec

from ingest.errors import Code, IngestError
from ingest.storage.faults import Backoff, PassingFault, StartOver

_T = TypeVar("_T")

AllowUrl: TypeAlias = Callable[[str], bool]


class RemoteBody(msgspec.Struct, frozen=True):
    """The answer to one request for a remote file."""

    chunks: AsyncIterator[bytes]
    start: int
    """Where in the file the chunks begin: at the offset that was asked for, or before it."""
    size: int | None
    """The size of the whole file."""
    version: str | None
    """Differs whenever the content does. None if the server gives no such mark."""


class RemoteFile(ABC):
    """A file at a URL, which can be read from any offset."""

    url: str
    """Without any secret, and with the commit if there is one."""
    has_lasting_version = False
    """Whether equal `url` and version prove equal content in a later run too."""

    @abstractmethod
    def beside(self, location: str) -> Self:
        """The file at a relative path, which has been checked, from this one's folder."""

    @abstractmethod
    def open(self, offset: int) -> AbstractAsyncContextManager[RemoteBody]:
        """Raises IngestError, PassingFault, or StartOver if the file ends before `offset`."""

    async def version(self) -> str | None:
        async with self.open(0) as body:
            return body.version


class ListedFile(NamedTuple):
    """A file of a remote folder, with what the listing says of it."""

    path: str
    file: RemoteFile
    size: int | None
    version: str | None


class RemoteFolder(NamedTuple):
    """A hub's repository, a folder in one, or a bucket's prefix."""

    source: str
    """What results call it."""
    name: str
    origin: str
    """With the commit, if there is one."""
    files: Iterable[ListedFile]
    """All its files, at any depth."""


class RemoteBundle(msgspec.Struct, frozen=True):
    """A remote folder that is one model."""

    url: str
    """With the commit, if there is one."""
    files: tuple[str, ...]
    """The chosen files, by their paths in the folder."""
    listed: dict[str, ListedFile]
    """All that the folder has, since a part's data files are taken in any case."""


def no_model(url: str) -> IngestError:
    return IngestError(Code.NOT_FOUND, f"there is no model to take at {url}")


def vet(url: str, allow_url: AllowUrl | None) -> None:
    if allow_url is not None and not allow_url(url):
        raise IngestError(Code.URL_REFUSED, f"requests to {url} are not allowed")


async def with_retries(url: str, request: Callable[[], Awaitable[_T]]) -> _T:
    backoff = Backoff(url)
    while True:
        try:
            return await request()
        except PassingFault as fault:
            await anyio.sleep(backoff.pause_after(fault))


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
                told = PassingFault(reason, fault.retry_after) if self.done else fault
                await anyio.sleep(backoff.pause_after(told))


async def is_unchanged(model: RemoteFile | RemoteBundle, versions: dict[str, str]) -> bool:
    """Whether the files still have the versions that an earlier download gave."""
    if isinstance(model, RemoteBundle):
        return versions.items() <= {path: member.version for path, member in model.listed.items()}.items()
    with suppress(IngestError):  # downloading them reports it
        for location, version in versions.items():
            file = model.beside(location) if location else model
            if await with_retries(file.url, file.version) != version:
                return False
        return True
    return False
