"""Repositories on the Hugging Face Hub.

huggingface_hub gives the endpoint and the token. The requests are our own, since its calls follow redirects
that `allow_url` cannot vet, and its downloads go whole into a cache.
"""

import re
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import asynccontextmanager
from pathlib import PurePosixPath
from typing import Annotated, Self, TypeVar
from urllib.parse import quote, unquote

import anyio
import httpx2
import msgspec
from huggingface_hub import constants, get_token

from ingest.errors import Code, IngestError
from ingest.net.resume import AsyncBody
from ingest.net.retry import denied, with_retries
from ingest.sources.entries import Entry
from ingest.sources.naming import name_of_key
from ingest.sources.remote.web import WebFile
from ingest.sources.remote_files import (
    AllowUrl,
    ListedFile,
    RemoteFile,
    RemoteFolder,
    no_model,
)
from ingest.sources.selection import Selection

_T = TypeVar("_T")

_URL = re.compile(
    r"(?i:hf)://(?:(?P<kind>models|datasets|spaces)/)?(?!(?:models|datasets|spaces|buckets)/)"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/?]+|[^/?]+))?(?:/(?P<path>[^?]*))?"
)


class _Sibling(msgspec.Struct):
    rfilename: str


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40,64}\Z")]
    siblings: list[_Sibling] = []
    """The files of a large repository are not all here."""


class _TreeItem(msgspec.Struct):
    type: str
    path: str
    size: int | None = None


class _Bearer(httpx2.Auth):
    def __init__(self, token: str) -> None:
        self._token = token

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


class _HubPage(WebFile):
    """A URL on the hub, whose failures give their cause in the header `X-Error-Code`."""

    def _refusal(self, response: httpx2.Response) -> Exception:
        match response.headers.get("X-Error-Code"), response.status_code:
            case "GatedRepo", _:
                remedy = "accept its terms on its page, and set HF_TOKEN or run `hf auth login`"
                return denied(self.url, f"the repository is gated: {remedy}")
            case "RevisionNotFound", _:
                return IngestError(Code.NOT_FOUND, f"the repository has no such revision as {self.url}")
            case _, 401 if "Invalid credentials" in response.headers.get("X-Error-Message", ""):
                return denied(self.url, "the hub does not accept the token")
            case ("RepoNotFound", _) | (_, 401):
                remedy = "if it is private, set HF_TOKEN or run `hf auth login`"
                return IngestError(Code.NOT_FOUND, f"the hub shows no repository for {self.url}: {remedy}")
        return super()._refusal(response)


class HubFile(RemoteFile):
    """A file in a repository of the Hugging Face hub."""

    has_lasting_version = True

    def __init__(self, hub: WebFile, repo: str, commit: str, path: str) -> None:
        self.url = f"hf://{repo}@{commit}/{path}"
        self._hub, self._repo, self._commit, self._path = hub, repo, commit, path

    def beside(self, location: str) -> Self:
        path = PurePosixPath(self._path).parent / location
        return type(self)(self._hub, self._repo, self._commit, str(path))

    @asynccontextmanager
    async def open(self, offset: int) -> AsyncIterator[AsyncBody]:
        file = self._hub.beside(f"{self._repo}/resolve/{self._commit}/{self._path}")
        file.url = self.url
        async with file.open(offset) as body:
            yield body._replace(version=self._commit)

    async def version(self) -> str:
        return self._commit


class _Snapshot:
    """One commit of a repository. All of it blocks, on a worker thread of the loop that owns `client`."""

    def __init__(self, client: httpx2.AsyncClient, parts: re.Match[str], allow: AllowUrl | None) -> None:
        if constants.HF_HUB_OFFLINE:
            raise IngestError(Code.URL_REFUSED, "HF_HUB_OFFLINE is set")
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        kind, self.repo = parts["kind"] or "models", parts["repo"]
        self.path = (parts["path"] or "").strip("/")
        self._hub = _HubPage(
            client, httpx2.URL(f"{constants.ENDPOINT}/"), _Bearer(token) if token else None, allow
        )
        self._api = f"{constants.ENDPOINT}/api/{kind}/{self.repo}"
        self._id = self.repo if kind == "models" else f"{kind}/{self.repo}"
        self.url = f"hf://{self._id}@{parts['revision']}" if parts["revision"] else f"hf://{self._id}"
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        about, _ = self._read(self._hub.at(httpx2.URL(f"{self._api}/revision/{revision}")), _Revision)
        self.commit, self._known = about.sha, {sibling.rfilename for sibling in about.siblings}

    def file(self, path: str) -> HubFile:
        return HubFile(self._hub, self._id, self.commit, path)

    def below(self) -> list[ListedFile]:
        """The files below the URL's path, which has none if it is a file."""
        if self.path in self._known:
            return []
        lead = self.path and f"{self.path}/"
        sizes = dict.fromkeys(self._known) | self._tree()
        return [
            ListedFile(path.removeprefix(lead), self.file(path), size, self.commit)
            for path, size in sorted(sizes.items())
            if path.startswith(lead)
        ]

    def _tree(self) -> dict[str, int | None]:
        folder = self.path and f"/{quote(self.path, safe='')}"
        page: WebFile | None = self._hub.at(
            httpx2.URL(f"{self._api}/tree/{self.commit}{folder}?recursive=true")
        )
        sizes: dict[str, int | None] = {}
        seen = set()
        while page is not None:
            if page.address in seen:
                raise self._malformed()
            seen.add(page.address)
            try:
                items, page = self._read(page, list[_TreeItem])
            except IngestError as error:
                if error.code is Code.NOT_FOUND and len(seen) == 1:  # the path is no folder
                    break
                raise
            sizes |= {item.path: item.size for item in items if item.type == "file"}
        return sizes

    def _read(self, page: WebFile, kind: type[_T]) -> tuple[_T, WebFile | None]:
        page.url = self.url
        text, following = anyio.from_thread.run(with_retries, self.url, page.page)
        try:
            return msgspec.json.decode(text, type=kind), following
        except msgspec.DecodeError:
            raise self._malformed() from None

    def _malformed(self) -> IngestError:
        return IngestError(Code.DOWNLOAD_FAILED, f"the hub's answer about {self.url} makes no sense")


def _parsed(url: str) -> re.Match[str]:
    if (parts := _URL.fullmatch(url)) is None or ".." in (parts["path"] or "").split("/"):
        raise IngestError(Code.INVALID_URL, "the URL does not have the form hf://org/repo[@revision][/path]")
    return parts


def hub_folder(client: httpx2.AsyncClient, url: str, allow: AllowUrl | None) -> RemoteFolder:
    """This blocks, on a worker thread of the event loop that owns `client`."""
    snapshot = _Snapshot(client, _parsed(url), allow)
    source, name = (f"{start}/{snapshot.path}".rstrip("/") for start in (snapshot.url, snapshot.repo))
    return RemoteFolder(source, name, snapshot.file(snapshot.path).url.rstrip("/"), snapshot.below())


def hub_entries(
    client: httpx2.AsyncClient, url: str, selection: Selection, allow: AllowUrl | None
) -> Iterator[Entry]:
    """This blocks, on a worker thread of the event loop that owns `client`."""
    parts = _parsed(url)
    try:
        snapshot = _Snapshot(client, parts, allow)
        if members := snapshot.below():
            lead = snapshot.path and f"{snapshot.path}/"
            folder = f"{snapshot.url}/{snapshot.path}".rstrip("/")
            selection.note_beside_models(folder, [member.path for member in members])
            chosen = {lead + member.path: member.size for member in members if selection.wants(member.path)}
        else:
            chosen = {snapshot.path: None} if snapshot.path else {}
        if not chosen:
            raise no_model(url)
    except IngestError as error:
        yield Entry(url, "", error)
        return
    for path, size in chosen.items():
        yield Entry(
            f"{snapshot.url}/{path}", name_of_key(f"{snapshot.repo}/{path}"), snapshot.file(path), size
        )
