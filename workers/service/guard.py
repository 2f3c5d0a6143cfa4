"""Who may call the service."""

import hmac
import ipaddress
import secrets
import time
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ingest import Code, IngestError
from workers.config import Settings

_TICKET_SECONDS = 300

_scheme = HTTPBearer(auto_error=False, description="The service's token, if it has one.")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_scheme)]


def is_loopback(host: str) -> bool:
    """By its spelling alone, since whoever owns a name can point it anywhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token
        self._host_names = {name.lower() for name in settings.service.host_names}
        self._key = secrets.token_bytes(32)

    def check(self, request: Request, bearer: str | None) -> None:
        if self._token is None:
            self._check_site(request)
        elif not (bearer and self._same(bearer.encode("latin-1"), self._token.encode())):
            raise IngestError(Code.UNAUTHORIZED, "send the service's token as `Authorization: Bearer TOKEN`")

    def ticket(self, ref: str) -> str:
        """Lets a link or a frame, which can send no header, download one version for a few minutes."""
        return self._signed(ref, str(int(time.time()) + _TICKET_SECONDS))

    def honours(self, ticket: str, ref: str) -> bool:
        expiry = ticket.partition(".")[0]
        return self._same(ticket.encode(), self._signed(ref, expiry).encode()) and int(expiry) > time.time()

    def _signed(self, ref: str, expiry: str) -> str:
        return f"{expiry}.{hmac.digest(self._key, f'{expiry} {ref}'.encode(), 'sha256').hex()}"

    def _same(self, given: bytes, secret: bytes) -> bool:
        """Compares hashes, so that the time does not even tell the length."""
        return hmac.compare_digest(*(hmac.digest(self._key, text, "sha256") for text in (given, secret)))

    def _check_site(self, request: Request) -> None:
        """Keeps out a web page of another site, also one whose name has been pointed at this machine."""
        host = request.headers.get("host", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not is_loopback(name) and name not in self._host_names:
            remedy = "set a token, or list it in service.host_names"
            raise IngestError(Code.FORBIDDEN, f"the service does not answer to the host {name!r}: {remedy}")
        origin = request.headers.get("origin")
        is_foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        if is_foreign or request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise IngestError(Code.FORBIDDEN, "a page of another origin may not call the service")


async def admit(request: Request, bearer: _Bearer) -> None:
    request.app.state.guard.check(request, bearer.credentials if bearer else None)


async def admit_download(request: Request, bearer: _Bearer, ref: str, ticket: str = "") -> None:
    if not request.app.state.guard.honours(ticket, ref):
        await admit(request, bearer)
