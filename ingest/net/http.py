"""What all requests over HTTP share: the client's settings, its failures, and a server's wish for a pause."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx2

from ingest.errors import Code, IngestError
from ingest.net.retry import CONNECT_SECONDS, STALL_SECONDS, TransientError, refusal

_SPENT_LIMIT = re.compile(r";\s*r=0\s*;\s*t=([0-9]{1,9})")

# httpx logs whole URLs and headers, with their secrets. Drop those records, but only for our own requests.
_is_ours = ContextVar("is_ours", default=False)
for _name in ("httpx2", "httpcore2.http11", "httpcore2.http2", "httpcore2.proxy", "httpcore2.socks"):
    logging.getLogger(_name).addFilter(lambda _: not _is_ours.get())


@contextmanager
def unlogged() -> Iterator[None]:
    mark = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(mark)


def client_settings(stall_seconds: float = STALL_SECONDS) -> dict[str, Any]:
    """A client keeps no cookies, since one pipeline may serve several people."""
    return {
        "headers": {"User-Agent": "onnx-ingest", "Accept-Encoding": "identity"},
        "cookies": CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        "timeout": httpx2.Timeout(stall_seconds, connect=CONNECT_SECONDS),
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=16),
    }


@contextmanager
def explained(url: str) -> Iterator[None]:
    """The client's messages can quote a URL or a header, so only those about connecting are passed on."""
    try:
        yield
    except httpx2.ConnectError as error:
        if "CERTIFICATE" in str(error).upper():
            raise IngestError(Code.DOWNLOAD_FAILED, f"cannot reach {url}: {error}") from None
        raise TransientError(f"cannot connect: {error}") from None
    except httpx2.TimeoutException:
        raise TransientError("the server does not answer in time") from None
    except httpx2.ProxyError as error:
        raise _from_proxy(url, str(error)[:3]) from None
    except (httpx2.NetworkError, httpx2.RemoteProtocolError):
        raise TransientError("the connection broke off") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise IngestError(Code.DOWNLOAD_FAILED, f"cannot reach {url}: {type(error).__name__}") from None


def _from_proxy(url: str, status: str) -> Exception:
    if status == "407":
        return refusal(url, 407)
    if status == "403":
        return IngestError(Code.ACCESS_DENIED, f"the proxy refuses to connect to {url} (status 403)")
    return TransientError("the proxy cannot connect")


def number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,18}", text) else None


def seconds_to_wait(headers: httpx2.Headers) -> float:
    """By `Retry-After`, as seconds or as a date on the server's clock, and by a spent `RateLimit`."""
    after = headers.get("Retry-After", "")
    waits: list[float] = [number(after) or 0]
    waits += [int(seconds) + 1 for seconds in _SPENT_LIMIT.findall(headers.get("RateLimit", ""))]
    if until := _moment(after):
        waits.append(until - (_moment(headers.get("Date", "")) or time.time()))
    return max(waits)


def _moment(date: str) -> int | None:
    parts = parsedate_tz(date)
    return mktime_tz(parts) if parts and 0 < parts[0] <= 9999 else None
