"""Files over HTTP."""

import netrc
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from os import environ, fsencode
from typing import Self
from urllib.parse import quote

import httpx2

from ingest.errors import Code, IngestError
from ingest.net.http import client_settings, explained, number, seconds_to_wait, unlogged
from ingest.net.resume import AsyncBody, Body
from ingest.net.retry import StartOver, refusal
from ingest.sources.remote_files import AllowUrl, RemoteFile, vet

_MOST_REDIRECTS = 10
_RANGE = re.compile(r"bytes ([0-9]{1,18})-[0-9]+/([0-9]{1,18})")


def make_client() -> httpx2.AsyncClient:
    """A client for downloads. Making it blocks."""
    return httpx2.AsyncClient(**client_settings())


def _shown(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode().partition('?')[0]}"


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


class WebFile(RemoteFile):
    """A file at an HTTP URL."""

    def __init__(
        self,
        client: httpx2.AsyncClient,
        address: httpx2.URL,
        auth: httpx2.Auth | None,
        allow: AllowUrl | None,
    ) -> None:
        """`address` has no userinfo. `auth` goes to its origin and no other."""
        self.url = _shown(address)
        self.address = address
        self._client = client
        self._auth = auth
        self._allow = allow

    def at(self, address: httpx2.URL) -> Self:
        auth = self._auth if _origin(address) == _origin(self.address) else None
        return type(self)(self._client, address.copy_with(userinfo=b""), auth, self._allow)

    def beside(self, location: str) -> Self:
        """A file in the same folder. It gets the same query, since a token there may cover the folder."""
        path, mark, query = self.address.raw_path.partition(b"?")
        sibling = path.rpartition(b"/")[0] + b"/" + quote(fsencode(location)).encode() + mark + query
        with explained(self.url):
            return self.at(self.address.copy_with(raw_path=sibling))

    @asynccontextmanager
    async def open(self, offset: int) -> AsyncIterator[AsyncBody]:
        with explained(self.url):
            async with aclosing(await self._get({"Range": f"bytes={offset}-"} if offset else {})) as response:
                yield self._body(response, offset)

    async def page(self) -> tuple[bytes, Self | None]:
        """The whole content, and the page that its `Link` header says is next."""
        with explained(self.url):
            async with aclosing(await self._get({})) as response:
                content = b"".join([chunk async for chunk in self._body(response, 0).chunks])
            following = response.links.get("next", {}).get("url")
            return content, self.at(self.address.join(following)) if following else None

    async def _get(self, headers: dict[str, str]) -> httpx2.Response:
        address = self.address
        for _ in range(_MOST_REDIRECTS + 1):
            vet(_shown(address), self._allow)
            request = self._client.build_request("GET", address, headers=headers)
            auth = self._auth if _origin(address) == _origin(self.address) else None
            with unlogged():
                response = await self._client.send(request, auth=auth, stream=True)
                if response.next_request is None:
                    return response
                await response.aclose()
            target = response.next_request.url
            if target.scheme not in ("https", address.scheme):
                problem = f"{self.url} redirects from {address.scheme} to {target.scheme}"
                raise IngestError(Code.URL_REFUSED, problem)
            address = target.copy_with(userinfo=b"")
        raise IngestError(Code.DOWNLOAD_FAILED, f"{self.url} redirects more than {_MOST_REDIRECTS} times")

    def _refusal(self, response: httpx2.Response) -> Exception:
        return refusal(self.url, response.status_code, seconds_to_wait(response.headers))

    def _body(self, response: httpx2.Response, offset: int) -> AsyncBody:
        status, headers = response.status_code, response.headers
        is_encoded = headers.get("Content-Encoding", "identity") != "identity"
        if offset and status in (206, 416):
            part = _RANGE.fullmatch(headers.get("Content-Range", ""))
            if part is None or int(part[1]) > offset or is_encoded:
                raise StartOver(f"the server does not resume {self.url}")
            return Body(response.aiter_bytes(), int(part[1]), int(part[2]), _version(headers))
        if status != 200:
            raise self._refusal(response)
        if is_encoded:  # its length and its ranges count the compressed bytes
            return Body(response.aiter_bytes(), 0, None, None)
        return Body(response.aiter_bytes(), 0, number(headers.get("Content-Length")), _version(headers))


def _version(headers: httpx2.Headers) -> str | None:
    """The strong ETag, or else the date of the last change. A file may change again within that second."""
    if tag := headers.get("ETag"):
        return None if tag.startswith("W/") else str(tag)
    modified = headers.get("Last-Modified")
    return str(modified) if modified and modified != headers.get("Date", modified) else None


def web_file(client: httpx2.AsyncClient, url: str, allow: AllowUrl | None) -> WebFile:
    """The file at `url`, with the login that the URL or .netrc gives. This blocks."""
    try:
        address = httpx2.URL(url)
        if not address.host or not 0 <= (address.port or 0) < 1 << 16:
            raise ValueError
    except (httpx2.InvalidURL, ValueError):
        problem = "the URL is not valid: it needs a host, and a password must be percent-encoded"
        raise IngestError(Code.INVALID_URL, problem) from None
    login = (address.username, address.password) if address.userinfo else _netrc_login(address.host)
    return WebFile(client, address.copy_with(userinfo=b""), login and httpx2.BasicAuth(*login), allow)


def _netrc_login(host: str) -> tuple[str, str] | None:
    """The host's own login in .netrc, and not the `default` one, which would go to any host."""
    with suppress(OSError, netrc.NetrcParseError, UnicodeError, KeyError):
        user, _, password = netrc.netrc(environ.get("NETRC")).hosts[host]
        return user, password
    return None
