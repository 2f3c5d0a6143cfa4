"""Repositories on the Hugging Face Hub.

huggingface_hub gives the endpoint and the token. The requests are our own, since its downloads go whole into
a cache, and through redirects that cannot be vetted.
"""

import re
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import asynccontextmanager
from pathlib import PurePosixPath
from typing import Annotated, Self
from urllib.parse import quote, unquote

import anyio
import httpx2
import msgspec
from huggingface_hub import constants, get_token, is_offline_mode

from ingest.errors import Code, IngestError
from ingest.sources.entries import Entry
from ingest.sources.folders import Selection
from ingest.sources.naming import name_of_key
from ingest.sources.remote.files import AllowUrl, Body, RemoteFile, with_retries
from ingest.sources.remote.web import WebFile

_URL = re.compile(
    r"(?i:hf)://(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/?]+|[^/?]+))?(?:/(?P<path>[^?]*))?"
)


class _Sibling(msgspec.Struct):
    rfilename: str


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40,64}\Z")]
    siblings: list[_Sibling] = []


class _Bearer(httpx2.Auth):
    def __init__(self, token: str) -> None:
        self._token = token

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


class HubFile(RemoteFile):
    has_lasting_version = True

    def __init__(self, hub: WebFile, repo: str, commit: str, path: str) -> None:
        self.url = f"hf://{repo}@{commit}/{path}"
        self._hub, self._repo, self._commit, self._path = hub, repo, commit, path

    def beside(self, location: str) -> Self:
        path = PurePosixPath(self._path).parent / location
        return type(self)(self._hub, self._repo, self._commit, str(path))

    @asynccontextmanager
    async def open(self, offset: int) -> AsyncIterator[Body]:
        file = self._hub.beside(f"{self._repo}/resolve/{self._commit}/{self._path}")
        file.url = self.url
        async with file.open(offset) as body:
            yield msgspec.structs.replace(body, version=self._commit)

    async def version(self) -> str:
        return self._commit


def hub_entries(
    client: httpx2.AsyncClient, url: str, selection: Selection, allow: AllowUrl | None
) -> Iterator[Entry]:
    """This blocks, on a worker thread of the event loop that owns `client`."""
    if (parts := _URL.fullmatch(url)) is None or ".." in (parts["path"] or "").split("/"):
        raise IngestError(Code.INVALID_URL, "the URL does not have the form hf://org/repo[@revision][/path]")
    repo, path = parts["repo"], (parts["path"] or "").strip("/")
    base = f"hf://{repo}@{parts['revision']}" if parts["revision"] else f"hf://{repo}"
    try:
        if is_offline_mode():
            raise IngestError(Code.URL_REFUSED, "HF_HUB_OFFLINE is set")
        endpoint, token = constants.ENDPOINT, get_token()
        auth = _Bearer(token) if token and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else None
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        about = WebFile(client, httpx2.URL(f"{endpoint}/api/models/{repo}/revision/{revision}"), auth, allow)
        about.url = base
        found = anyio.from_thread.run(with_retries, base, lambda: _describe(about))
    except IngestError as error:
        yield Entry(url, "", error)
        return
    hub = WebFile(client, httpx2.URL(f"{endpoint}/"), auth, allow)
    files, lead = sorted(sibling.rfilename for sibling in found.siblings), f"{path}/" if path else ""
    below = (file for file in files if file.startswith(lead) and selection.wants(file.removeprefix(lead)))
    chosen = [path] if path in files else list(below)
    for file in chosen:
        yield Entry(f"{base}/{file}", name_of_key(f"{repo}/{file}"), HubFile(hub, repo, found.sha, file))
    if not chosen:
        yield Entry(url, "", IngestError(Code.NOT_FOUND, f"there is no model to take at {url}"))


async def _describe(about: WebFile) -> _Revision:
    async with about.open(0) as body:
        text = b"".join([chunk async for chunk in body.chunks])
    try:
        return msgspec.json.decode(text, type=_Revision)
    except msgspec.DecodeError:
        raise IngestError(
            Code.DOWNLOAD_FAILED, f"the hub's answer about {about.url} makes no sense"
        ) from None
