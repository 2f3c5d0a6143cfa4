"""Files over HTTP."""

import logging
import netrc
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from http.cookiejar import CookieJar, DefaultCookiePolicy
from os import environ, fsencode
from typing import Self
from urllib.parse import quote

import httpx2

from ingest.errors import Code, IngestError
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
)

_MOST_REDIRECTS = 10
_RANGE = re.compile(r"bytes ([0-9]{1,18})-[0-9]+/([0-9]{1,18})")

# The client logs whole URLs and headers, signatures and all. A host's own requests are logged as ever.
_is_ours = ContextVar("is_ours", default=False)
for _name in ("httpx2", "httpcore2.http11", "httpcore2.http2", "httpcore2.proxy", "httpcore2.socks"):
    logging.getLogger(_name).addFilter(lambda _: not _is_ours.get())


def make_client() -> httpx2.AsyncClient:
    """This blocks. The client keeps no cookies, since one pipeline may serve several people."""
    return httpx2.AsyncClient(
        headers={"User-Agent": "onnx-ingest", "Accept-Encoding": "identity"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        timeout=httpx2.Timeout(STALL_SECONDS, connect=CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=16),
    )


def _shown(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode().partition('?')[0]}"


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


@contextmanager
def _own_words(url: str) -> Iterator[None]:
    """The client's messages can quote a URL or a header, so only those about connecting are passed on."""
    try:
        yield
    except httpx2.ConnectError as error:
        if "CERTIFICATE" in str(error).upper():
            raise IngestError(Code.DOWNLOAD_FAILED, f"cannot download {url}: {error}") from None
        raise PassingFault(f"cannot connect: {error}") from None
    except httpx2.TimeoutException:
        raise PassingFault("the server does not answer in time") from None
    except (httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ProxyError):
        raise PassingFault("the connection broke off") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise IngestError(Code.DOWNLOAD_FAILED, f"cannot download {url}: {type(error).__name__}") from None


class WebFile(RemoteFile):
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

    def beside(self, location: str) -> Self:
        """With the same query, since a token in it may cover the whole folder."""
        path, mark, query = self.address.raw_path.partition(b"?")
        sibling = path.rpartition(b"/")[0] + b"/" + quote(fsencode(location)).encode() + mark + query
        with _own_words(self.url):
            return type(self)(self._client, self.address.copy_with(raw_path=sibling), self._auth, self._allow)

    @asynccontextmanager
    async def open(self, offset: int) -> AsyncIterator[Body]:
        with _own_words(self.url):
            async with aclosing(await self._get({"Range": f"bytes={offset}-"} if offset else {})) as response:
                yield self._body(response, offset)

    async def _get(self, headers: dict[str, str]) -> httpx2.Response:
        address, mark = self.address, _is_ours.set(True)
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                vet(_shown(address), self._allow)
                request = self._client.build_request("GET", address, headers=headers)
                auth = self._auth if _origin(address) == _origin(self.address) else None
                response = await self._client.send(request, auth=auth, stream=True)
                if response.next_request is None:
                    return response
                await response.aclose()
                target = response.next_request.url
                if target.scheme not in ("https", address.scheme):
                    problem = f"{self.url} redirects from {address.scheme} to {target.scheme}"
                    raise IngestError(Code.URL_REFUSED, problem)
                address = target.copy_with(userinfo=b"")
        finally:
            _is_ours.reset(mark)
        raise IngestError(Code.DOWNLOAD_FAILED, f"{self.url} redirects more than {_MOST_REDIRECTS} times")

    def _body(self, response: httpx2.Response, offset: int) -> Body:
        status, headers = response.status_code, response.headers
        is_encoded = headers.get("Content-Encoding", "identity") != "identity"
        if offset and status in (206, 416):
            part = _RANGE.fullmatch(headers.get("Content-Range", ""))
            if part is None or int(part[1]) > offset or is_encoded:
                raise StartOver(f"the server does not resume {self.url}")
            return Body(response.aiter_bytes(), int(part[1]), int(part[2]), _version(headers))
        if status != 200:
            raise refusal(self.url, status, _number(headers.get("Retry-After")) or 0)
        if is_encoded:  # its length and its ranges count other bytes than ours
            return Body(response.aiter_bytes(), 0, None, None)
        return Body(response.aiter_bytes(), 0, _number(headers.get("Content-Length")), _version(headers))


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,18}", text) else None


def _version(headers: httpx2.Headers) -> str | None:
    """A weak tag vouches for no bytes, and neither does a date while its second lasts."""
    if tag := headers.get("ETag"):
        return None if tag.startswith("W/") else str(tag)
    modified = headers.get("Last-Modified")
    return str(modified) if modified and modified != headers.get("Date", modified) else None


def web_file(client: httpx2.AsyncClient, url: str, allow: AllowUrl | None) -> WebFile:
    """This blocks."""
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
    """Not the file's `default` entry, which would go to any host."""
    with suppress(OSError, netrc.NetrcParseError, UnicodeError, KeyError):
        user, _, password = netrc.netrc(environ.get("NETRC")).hosts[host]
        return user, password
    return None
