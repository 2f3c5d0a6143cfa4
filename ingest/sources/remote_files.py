"""Remote files, folders and bundles of any kind, and the download of one file."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple, Self, TypeAlias

import anyio
import msgspec

from ingest.errors import Code, IngestError
from ingest.net.resume import AsyncBody, ResumableRead
from ingest.net.retry import Backoff, TransientError, with_retries

AllowUrl: TypeAlias = Callable[[str], bool]


class RemoteFile(ABC):
    """A file at a URL, which can be read from any offset."""

    url: str
    """The URL without any secret, and with the commit if there is one."""
    has_lasting_version = False
    """Whether equal `url` and version prove equal content in a later run too."""

    @abstractmethod
    def beside(self, location: str) -> Self:
        """The file at a relative path, which has been checked, from this one's folder."""

    @abstractmethod
    def open(self, offset: int) -> AbstractAsyncContextManager[AsyncBody]:
        """Raises IngestError, TransientError, or StartOver if the file ends before `offset`."""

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
    """The URL that results show."""
    name: str
    origin: str
    """Its URL, with the commit, if there is one."""
    files: Iterable[ListedFile]
    """All its files, at any depth."""


class RemoteBundle(msgspec.Struct, frozen=True):
    """A remote folder that is one model."""

    url: str
    """The URL with the commit, if there is one."""
    files: tuple[str, ...]
    """The chosen files, by their paths in the folder."""
    listed: dict[str, ListedFile]
    """Every file of the folder, since a part's data files are fetched even if they were not chosen."""


def no_model(url: str) -> IngestError:
    return IngestError(Code.NOT_FOUND, f"there is no model to take at {url}")


def vet(url: str, allow_url: AllowUrl | None) -> None:
    if allow_url is not None and not allow_url(url):
        raise IngestError(Code.URL_REFUSED, f"requests to {url} are not allowed")


class Transfer(ResumableRead):
    """The download of one version of a file, over as many requests as it takes."""

    def __init__(self, file: RemoteFile) -> None:
        super().__init__(Backoff(file.url))
        self.file = file

    async def chunks(self) -> AsyncGenerator[bytes]:
        while True:
            try:
                async with self.file.open(self.done) as body:
                    self.begin(body)
                    async for chunk in body.chunks:
                        if fresh := self.take(chunk):
                            yield fresh
                self.end()
                return
            except TransientError as fault:
                await anyio.sleep(self.pause_after(fault))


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
