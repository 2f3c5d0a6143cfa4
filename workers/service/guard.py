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
from ingest.registry.format.manifest import local_user
from workers.config import Settings, secret_of
from workers.service.roles import need_of, suffices
from workers.service.schema import Caller

_TICKET_SECONDS = 300
_ADMIN = "admin"

_scheme = HTTPBearer(auto_error=False, description="The service's token, if it has one.")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_scheme)]


def is_loopback(host: str) -> bool:
    """By its spelling alone, since whoever owns a name can point it anywhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_other_machine(peer: str) -> bool:
    try:
        return not ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback
    except ValueError:  # a Unix socket, or a client in this process
        return False


def callers_of(settings: Settings) -> dict[str, Caller]:
    """By token."""
    callers = {settings.token: Caller(_ADMIN, "admin")} if settings.token else {}
    for entry in settings.service.tokens:
        token = secret_of(entry.env, f"the token {entry.name!r}")
        if other := callers.get(token):
            problem = f"the tokens {other.name!r} and {entry.name!r} are the same: give each its own"
            raise IngestError(Code.INVALID_OPTION, problem)
        callers[token] = Caller(entry.name, entry.role)
    return callers


class Guard:
    """Tells who a request is from, by its token or its ticket."""

    def __init__(self, settings: Settings) -> None:
        self._callers = callers_of(settings)
        self._host_names = {name.lower() for name in settings.service.host_names}
        self._key = secrets.token_bytes(32)
        self._own_user = Caller(local_user(), "admin")

    def identify(self, request: Request, bearer: str | None) -> Caller:
        if not self._callers:
            self._check_site(request)
            return self._own_user
        given = (bearer or "").encode("latin-1")
        if found := [caller for token, caller in self._callers.items() if self._same(given, token.encode())]:
            return found[0]
        raise IngestError(Code.UNAUTHORIZED, "send the service's token as `Authorization: Bearer TOKEN`")

    def ticket(self, ref: str, caller: Caller) -> str:
        """Lets a link or a frame, which can send no header, download one version for a few minutes.

        The caller's token signs it, so every replica honours it for as long as it honours the token.
        """
        key = next((token.encode() for token, owner in self._callers.items() if owner is caller), self._key)
        return _signed(key, ref, str(int(time.time()) + _TICKET_SECONDS))

    def honours(self, ticket: str, ref: str) -> bool:
        expiry, keys = ticket.partition(".")[0], [self._key, *map(str.encode, self._callers)]
        is_ours = any(self._same(ticket.encode(), _signed(key, ref, expiry).encode()) for key in keys)
        return is_ours and int(expiry) > time.time()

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
        if name not in self._host_names and request.client and _is_other_machine(request.client.host):
            remedy = "set a token, or list the host in service.host_names"  # any client can send `localhost`
            raise IngestError(Code.FORBIDDEN, f"the service answers only its own machine: {remedy}")
        origin = request.headers.get("origin")
        is_foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        if is_foreign or request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise IngestError(Code.FORBIDDEN, "a page of another origin may not call the service")


def _signed(key: bytes, ref: str, expiry: str) -> str:
    return f"{expiry}.{hmac.digest(key, f'{expiry} {ref}'.encode(), 'sha256').hex()}"


async def admit(request: Request, bearer: _Bearer) -> Caller:
    caller: Caller = request.app.state.guard.identify(request, bearer.credentials if bearer else None)
    if not suffices(caller.role, need := need_of(request.scope["endpoint"])):
        problem = f"this needs the role {need}, and the token {caller.name!r} has the role {caller.role}"
        raise IngestError(Code.FORBIDDEN, problem)
    return caller


Admitted = Annotated[Caller, Depends(admit)]


async def admit_download(request: Request, bearer: _Bearer, ref: str, ticket: str = "") -> None:
    is_download = need_of(request.scope["endpoint"]) == "read"
    if not (ticket and is_download and request.app.state.guard.honours(ticket, ref)):
        await admit(request, bearer)
