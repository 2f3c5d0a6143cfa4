"""Objects in S3, and in the stores that speak its protocol."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, Self

import anyio
from obstore import exceptions
from obstore.store import S3Store

from ingest.errors import Code, IngestError
from ingest.sources.entries import Entry
from ingest.sources.folders import Selection
from ingest.sources.naming import name_of_file, name_of_key
from ingest.sources.remote.files import (
    CONNECT_SECONDS,
    STALL_SECONDS,
    AllowUrl,
    Body,
    PassingFault,
    RemoteFile,
    StartOver,
    refusal,
    vet,
    with_retries,
)

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

_URL = re.compile(r"(?i:s3)://(?P<bucket>\w[\w.-]*)(?:/(?P<key>[^?]*))?", re.ASCII)
_PAGE = 1000
_CHUNK_BYTES = 1 << 20
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def make_store(bucket: str) -> S3Store:
    """This blocks."""
    settings = _profile_settings()
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        settings["endpoint"] = endpoint
    return S3Store(
        bucket,
        client_options={
            "allow_http": settings.get("endpoint", "").startswith("http://"),
            "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
            "read_timeout": timedelta(seconds=STALL_SECONDS),
            "timeout": timedelta(days=7),  # it covers the whole body
        },
        retry_config={"max_retries": 0},
        **settings,
    )


def _profile_settings() -> dict[str, Any]:
    """obstore knows the variables and the roles of AWS, but not its profiles."""
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _PROFILE_FILES.items())
    is_settled = os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE") == "true"
    if is_settled or not any(map(os.path.exists, files)):
        return {}
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        return {"credential_provider": Boto3CredentialProvider(ttl=timedelta(minutes=10))}
    except (BotoCoreError, ClientError, ValueError) as error:
        problem = f"the AWS profile gives no credentials ({type(error).__name__})"
        raise IngestError(Code.ACCESS_DENIED, problem) from None


@contextmanager
def _own_words(url: str) -> Iterator[None]:
    """obstore's messages quote the server's answer, which can repeat a key or a token."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError):
        raise refusal(url, 404) from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
        raise refusal(url, 403) from None
    except (exceptions.InvalidPathError, ValueError):
        problem = f"{url} has a key with an empty part, a dot as a part, or a control character"
        raise IngestError(Code.INVALID_URL, problem) from None
    except exceptions.BaseError as error:
        raise _meaning(url, str(error)) from None


def _meaning(url: str, message: str) -> Exception:
    if "redirect" in message.partition("\n")[0] or "AuthorizationHeaderMalformed" in message:
        return IngestError(Code.DOWNLOAD_FAILED, f"{url} is in another region: set AWS_REGION")
    if "/latest/api/token" in message:
        remedy = "set AWS_ACCESS_KEY_ID or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a public bucket"
        return IngestError(Code.ACCESS_DENIED, f"there are no credentials for {url}: {remedy}")
    if status := re.search(r"status code: ([0-9]{3})", message):
        return StartOver(f"{url} has shrunk") if status[1] == "416" else refusal(url, int(status[1]))
    return PassingFault("the connection failed")


class S3File(RemoteFile):
    has_lasting_version = True

    def __init__(self, store: S3Store, bucket: str, key: str, allow: AllowUrl | None) -> None:
        self.url = f"s3://{bucket}/{key}"
        self._store, self._bucket, self._key, self._allow = store, bucket, key, allow

    def beside(self, location: str) -> Self:
        key = PurePosixPath(self._key).parent / location
        return type(self)(self._store, self._bucket, str(key), self._allow)

    @asynccontextmanager
    async def open(self, offset: int) -> AsyncIterator[Body]:
        vet(self.url, self._allow)
        options: GetOptions = {"range": {"offset": offset}} if offset else {}
        with _own_words(self.url):
            result = await self._store.get_async(self._key, options=options)
            size, version = result.meta["size"], result.meta["e_tag"]
        yield Body(self._chunks(result.stream(_CHUNK_BYTES)), offset, size, version)

    async def _chunks(self, stream: Any) -> AsyncIterator[bytes]:
        with _own_words(self.url):
            async for chunk in stream:
                yield bytes(chunk)

    async def version(self) -> str | None:
        vet(self.url, self._allow)
        with _own_words(self.url):
            return (await self._store.head_async(self._key))["e_tag"]


class _Listing:
    """The objects below a prefix. After a fault it lists anew, since obstore mangles a key as an offset."""

    def __init__(self, store: S3Store, url: str, lead: str) -> None:
        self._store, self._url, self._lead = store, url, lead
        self._pages: Any = None
        self.last = ""

    async def next_page(self) -> list[ObjectMeta]:
        pages, self._pages, passed = self._pages, None, ""
        with _own_words(self._url):
            if pages is None:
                pages, passed = self._store.list(self._lead or None, chunk_size=_PAGE), self.last
            async for page in pages:
                if fresh := [found for found in page if found["path"] > passed]:
                    self._pages, self.last = pages, fresh[-1]["path"]
                    return fresh
        return []


def s3_entries(
    store_of: Callable[[str], S3Store], url: str, selection: Selection, allow: AllowUrl | None
) -> Iterator[Entry]:
    """This blocks, on a worker thread of an event loop."""
    if (parts := _URL.fullmatch(url)) is None:
        raise IngestError(Code.INVALID_URL, "the URL does not have the form s3://bucket[/prefix]")
    bucket, key = parts["bucket"], (parts["key"] or "").lstrip("/")
    lead = key and key.rstrip("/") + "/"

    try:
        anyio.from_thread.run_sync(vet, f"s3://{bucket}/{key}", allow)  # before credentials are looked for
        listing, is_empty = _Listing(store := store_of(bucket), url, lead), True
        while not key.lower().endswith(".onnx"):
            if not (objects := anyio.from_thread.run(with_retries, url, listing.next_page)):
                break
            for found in objects:
                if selection.wants(relative := found["path"].removeprefix(lead)):
                    is_empty, file = False, S3File(store, bucket, found["path"], allow)
                    yield Entry(file.url, name_of_key(relative), file, found["size"])
        if not listing.last and key != lead:
            file = S3File(store, bucket, key, allow)
            yield Entry(file.url, name_of_file(PurePosixPath(key)), file)
        elif is_empty:
            raise IngestError(Code.NOT_FOUND, f"there is no model to take at {url}")
    except IngestError as error:
        yield Entry(url, "", error)
