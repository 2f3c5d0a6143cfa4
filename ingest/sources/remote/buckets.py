"""Objects in S3, Google Cloud Storage and Azure."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import anyio

from ingest.errors import Code, IngestError
from ingest.net.clouds import BucketClient, explained, list_objects
from ingest.net.resume import AsyncBody, Body
from ingest.net.retry import with_retries
from ingest.net.urls import BucketUrl
from ingest.sources.entries import Entry
from ingest.sources.naming import name_of_file, name_of_key
from ingest.sources.remote_files import (
    AllowUrl,
    ListedFile,
    RemoteFile,
    RemoteFolder,
    no_model,
    vet,
)
from ingest.sources.selection import Selection

if TYPE_CHECKING:
    from obstore import GetOptions

Connect: TypeAlias = Callable[[BucketUrl], BucketClient]

_CHUNK_BYTES = 1 << 20


class BucketFile(RemoteFile):
    """An object in a bucket."""

    has_lasting_version = True

    def __init__(self, client: BucketClient, place: BucketUrl, allow: AllowUrl | None) -> None:
        self.url = str(place)
        self._client, self._place, self._allow = client, place, allow

    def beside(self, location: str) -> Self:
        key = PurePosixPath(self._place.key).parent / location
        return type(self)(self._client, self._place._replace(key=str(key)), self._allow)

    @asynccontextmanager
    async def open(self, offset: int) -> AsyncIterator[AsyncBody]:
        vet(self.url, self._allow)
        options: GetOptions = {"range": {"offset": offset}} if offset else {}
        with explained(self.url):
            result = await self._client.single.get_async(self._place.key, options=options)
            size, version = result.meta["size"], result.meta["e_tag"]
        yield Body(self._chunks(result.stream(_CHUNK_BYTES)), offset, size, version)

    async def _chunks(self, stream: Any) -> AsyncIterator[bytes]:
        with explained(self.url):
            async for chunk in stream:
                yield bytes(chunk)

    async def version(self) -> str | None:
        vet(self.url, self._allow)
        with explained(self.url):
            return (await self._client.single.head_async(self._place.key))["e_tag"]


def _client_for(connect: Connect, place: BucketUrl, allow: AllowUrl | None) -> BucketClient:
    anyio.from_thread.run_sync(vet, str(place), allow)  # before credentials are looked for
    return connect(place._replace(key=""))


def _lazy_folder(connect: Connect, place: BucketUrl, allow: AllowUrl | None) -> RemoteFolder:
    """A prefix whose `files` are listed as they are read."""
    client, folder = _client_for(connect, place, allow), place.key.rstrip("/")
    prefix = place._replace(key=folder and f"{folder}/")
    files = (
        ListedFile(
            key.removeprefix(prefix.key), BucketFile(client, place._replace(key=key), allow), size, e_tag
        )
        for key, size, e_tag in list_objects(client, prefix)
    )
    source = str(prefix).rstrip("/")
    return RemoteFolder(source, source.rpartition("/")[2], source, files)


def _exists(file: RemoteFile) -> bool:
    try:
        anyio.from_thread.run(with_retries, file.url, file.version)
    except IngestError as error:  # any other failure is reported if the file is downloaded
        return error.code is not Code.NOT_FOUND
    return True


def bucket_folder(connect: Connect, place: BucketUrl, allow: AllowUrl | None) -> RemoteFolder:
    """All files below a prefix. This blocks, on a worker thread of an event loop."""
    folder = _lazy_folder(connect, place, allow)
    # In a listing, the marker of an empty folder looks like an empty file.
    return folder._replace(files=[member for member in folder.files if member.size or _exists(member.file)])


def bucket_entries(
    connect: Connect, url: str, selection: Selection, allow: AllowUrl | None
) -> Iterator[Entry]:
    """The models at a bucket's URL. This blocks, on a worker thread of an event loop."""
    place, is_folder, has_model = BucketUrl.parse(url), False, False
    try:
        if not place.key.lower().endswith(".onnx"):
            folder, paths = _lazy_folder(connect, place, allow), []
            for path, file, size, _ in folder.files:
                is_folder = True
                paths.append(path)
                if selection.wants(path):
                    has_model = True
                    yield Entry(file.url, name_of_key(path), file, size)
            selection.note_beside_models(folder.source, paths)
        if not is_folder and place.key.rpartition("/")[2]:
            file = BucketFile(_client_for(connect, place, allow), place, allow)
            yield Entry(file.url, name_of_file(PurePosixPath(place.key)), file)
        elif not has_model:
            raise no_model(url)
    except IngestError as error:
        yield Entry(url, "", error)
