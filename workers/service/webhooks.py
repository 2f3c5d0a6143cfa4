"""Posts the registry's changes to receivers, signed as Standard Webhooks specifies."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypeVar

import anyio
import httpx2
import msgspec
import standardwebhooks

from ingest import Code, IngestError, LogEntry, Registry
from ingest.net.http import client_settings, seconds_to_wait, unlogged
from ingest.registry.feed import Cursor, Feed
from ingest.registry.format.documents import digest_of
from ingest.tasks import entered_in_thread
from workers.config import WebhookSettings, secret_of
from workers.logs import log
from workers.service.metrics import Metrics
from workers.service.webhook_schedule import Schedule

_T = TypeVar("_T")

_TYPES = {
    "publish": "version.published",
    "remove": "version.removed",
    "alias": "alias.moved",
    "unalias": "alias.deleted",
}
_POLL_SECONDS = 1
_STANDBY_SECONDS = 5
_ANSWER_SECONDS = 15
_OUTAGE_STATUSES = (429, 502, 503, 504)  # these tell of the receiver, and any other of one message
# The library takes a key of any length, and skips what is not base64. 32 digits make 24 bytes.
_SECRET = re.compile(r"(whsec_)?[A-Za-z0-9+/]{32,}={0,2}")


class _Gone(Exception):
    """The receiver has answered 410, by which it asks for no more messages."""


class _Message(msgspec.Struct):
    type: str
    timestamp: datetime
    data: LogEntry


class Webhook:
    """One receiver. Each has its own task, thread and cursor in the feed, so none waits for another."""

    def __init__(self, settings: WebhookSettings) -> None:
        self._url, self._signer = _checked_url(settings), _signer(settings)
        # The rest of a URL is often a secret.
        self._shown = f"{self._url.scheme}://{self._url.netloc.decode()}"
        self._thread = anyio.CapacityLimiter(1)

    def subscribe(self, registry: Registry, metrics: Metrics) -> None:
        """Every change after this has returned will be sent to the receiver. It blocks."""
        self._feed = Feed(registry.backend.writable_repository("a webhook"), str(self._url))
        self._metrics = metrics
        self._feed.subscribe()

    async def run(self) -> None:
        """Sends until cancelled or told to stop. Of the services that share a feed, one sends at a time."""
        # On a thread, since a new client reads the certificates.
        async with await self._blocking(_new_client) as client:
            while True:
                try:
                    async with entered_in_thread(self._feed.turn()) as is_ours:
                        if is_ours:
                            await self._deliver(client)
                except _Gone:  # the cursor stays, so the next start sends all that is left
                    log.error("a webhook is off until a restart", receiver=self._shown, cause="status 410")
                    return
                except IngestError as error:
                    log.warning("a webhook waits", receiver=self._shown, cause=error.message)
                except Exception:
                    log.exception("internal error", receiver=self._shown)
                await anyio.sleep(_STANDBY_SECONDS)

    async def _deliver(self, client: httpx2.AsyncClient) -> None:
        feed, schedule = self._feed, Schedule()
        begun: dict[str, tuple[deque[LogEntry], Cursor]] = {}
        while True:
            await self._blocking(feed.save)
            schedule.add(await self._blocking(feed.changed))
            until = anyio.current_time() + _POLL_SECONDS
            while (now := anyio.current_time()) < until and (name := schedule.take(now)) is not None:
                await self._blocking(feed.check_turn)
                if name not in begun:
                    news, cursor = await self._blocking(feed.news, name)
                    begun[name] = deque(entry for entry in news if entry.action in _TYPES), cursor
                entries, cursor = begun[name]
                while entries and await self._send(client, entries[0], schedule):
                    entries.popleft()
                if not entries:
                    del begun[name]
                    feed.advance(name, cursor)
            await anyio.sleep_until(until)

    async def _blocking(self, function: Callable[..., _T], *arguments: object) -> _T:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._thread)

    async def _send(self, client: httpx2.AsyncClient, entry: LogEntry, schedule: Schedule) -> bool:
        """Posts one message, and tells the schedule how that went. Returns whether it was accepted."""
        identity, now = f"msg_{digest_of(msgspec.json.encode(entry))[:32]}", datetime.now(UTC)
        body = msgspec.json.encode(_Message(_TYPES[entry.action], entry.time or now, entry))
        headers = {
            "Content-Type": "application/json",
            "webhook-id": identity,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(identity, now, body),
        }
        try:
            with anyio.fail_after(_ANSWER_SECONDS), unlogged():
                async with client.stream("POST", self._url, content=body, headers=headers) as answer:
                    status, retry_after = answer.status_code, seconds_to_wait(answer.headers)
                    cause = None if answer.is_success else f"status {status}"
        except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
            status, cause, retry_after = None, type(error).__name__, 0
        self._metrics.webhooks.labels(self._shown, "failed" if cause else "delivered").inc()
        if cause is None:
            schedule.accepted(entry.name)
            return True
        if status == HTTPStatus.GONE:
            raise _Gone
        is_outage = status is None or status in _OUTAGE_STATUSES
        pause = schedule.failed(entry.name, anyio.current_time(), retry_after, is_outage=is_outage)
        details = {"receiver": self._shown, "model": entry.name, "cause": cause, "retry_in": round(pause)}
        log.warning("a webhook was not delivered", **details)
        return False


def _new_client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(**client_settings(), follow_redirects=False)


def _checked_url(settings: WebhookSettings) -> httpx2.URL:
    try:
        url = httpx2.URL(settings.url.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16:
            return url
    except httpx2.InvalidURL:
        pass
    problem = f"the webhook with the secret in {settings.env} needs a `url` such as https://host/path"
    raise IngestError(Code.INVALID_OPTION, problem)


def _signer(settings: WebhookSettings) -> standardwebhooks.Webhook:
    if _SECRET.fullmatch(secret := secret_of(settings.env, "a webhook's secret")):
        with suppress(ValueError):  # a length that base64 cannot have
            return standardwebhooks.Webhook(secret)
    form = "`whsec_` and at least 24 bytes in base64"
    remedy = "make one with `echo whsec_$(openssl rand -base64 32)`"
    raise IngestError(Code.INVALID_OPTION, f"{settings.env} must hold {form}: {remedy}")
