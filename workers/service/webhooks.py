"""Tells receivers of the registry's changes, as Standard Webhooks specifies."""

import base64
import hmac
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

import anyio
import httpx2
import msgspec

from ingest import Code, IngestError, LogEntry, Registry
from ingest.toolkit import (
    Feed,
    Place,
    client_settings,
    digest_of,
    entered_in_thread,
    seconds_to_wait,
    unlogged,
)
from workers.config import WebhookSettings, secret_of
from workers.service.metrics import Metrics

log = logging.getLogger("workers")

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
_LONGEST_PAUSE = 300
_SHORTEST_KEY = 16


class _Message(msgspec.Struct):
    type: str
    timestamp: datetime
    data: LogEntry


class Webhook:
    """One receiver. Each has its own task, thread and place in the feed, so none waits for another."""

    def __init__(self, settings: WebhookSettings) -> None:
        self._url, self._key = _checked_url(settings), _signing_key(settings)
        # The rest of a URL is often a secret.
        self._shown = f"{self._url.scheme}://{self._url.netloc.decode()}"
        self._thread = anyio.CapacityLimiter(1)
        self._failures = 0

    def subscribe(self, registry: Registry, metrics: Metrics) -> None:
        """The receiver will hear of all that happens once this has returned. It blocks."""
        self._feed, self._metrics = Feed(registry.catalog, str(self._url)), metrics
        self._feed.subscribe()

    async def run(self) -> None:
        """Without end. Of the services that share a registry and this URL, one sends at a time."""
        async with httpx2.AsyncClient(**client_settings(), follow_redirects=False) as client:
            while True:
                try:
                    async with entered_in_thread(self._feed.turn()) as is_ours:
                        if is_ours:
                            await self._deliver(client)
                except IngestError as error:
                    log.warning("a webhook waits", extra={"receiver": self._shown, "cause": error.message})
                except Exception:
                    log.exception("internal error", extra={"receiver": self._shown})
                await anyio.sleep(_STANDBY_SECONDS)

    async def _deliver(self, client: httpx2.AsyncClient) -> None:
        """A model whose message is refused goes to the back, so that it does not hold up the others."""
        feed, changed = self._feed, dict[str, None]()
        begun: dict[str, tuple[deque[LogEntry], Place]] = {}
        while True:
            await self._blocking(feed.save)
            changed |= dict.fromkeys(await self._blocking(feed.changed))
            until = anyio.current_time() + _POLL_SECONDS
            while (changed or begun) and anyio.current_time() < until:
                name = next((name for name in changed if name not in begun), None)
                if name is None:
                    entries, place = begun.pop(name := next(iter(begun)))
                else:
                    del changed[name]
                    news, place = await self._blocking(feed.news, name)
                    entries = deque(entry for entry in news if entry.action in _TYPES)
                while entries and (pause := await self._send(client, entries[0])) is None:
                    entries.popleft()
                if entries:
                    begun[name] = entries, place
                    await self._blocking(feed.save)
                    await anyio.sleep(pause or 0)
                else:
                    feed.advance(name, place)
            await anyio.sleep_until(until)

    async def _blocking(self, function: Callable[..., _T], *arguments: object) -> _T:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._thread)

    async def _send(self, client: httpx2.AsyncClient, entry: LogEntry) -> float | None:
        """None if the receiver has taken it, or else the seconds to wait."""
        body = msgspec.json.encode(_Message(_TYPES[entry.action], entry.time or datetime.now(UTC), entry))
        headers = _signed(f"msg_{digest_of(msgspec.json.encode(entry))[:32]}", body, self._key)
        try:
            with anyio.fail_after(_ANSWER_SECONDS), unlogged():
                async with client.stream("POST", self._url, content=body, headers=headers) as answer:
                    cause = None if answer.is_success else f"status {answer.status_code}"
                    wished = seconds_to_wait(answer.headers)
        except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
            cause, wished = type(error).__name__, 0
        self._metrics.webhooks.labels(self._shown, "failed" if cause else "delivered").inc()
        if cause is None:
            self._failures = 0
            return None
        pause = min(max(wished, 2 ** min(self._failures, 16) * random.uniform(1, 1.25)), _LONGEST_PAUSE)
        self._failures += 1
        details = {"receiver": self._shown, "model": entry.name, "cause": cause, "retry_in": round(pause)}
        log.warning("a webhook was not delivered", extra=details)
        return float(pause)


def _signed(identity: str, body: bytes, key: bytes) -> dict[str, str]:
    now = str(int(time.time()))
    signature = hmac.digest(key, f"{identity}.{now}.".encode() + body, "sha256")
    return {
        "Content-Type": "application/json",
        "webhook-id": identity,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def _checked_url(settings: WebhookSettings) -> httpx2.URL:
    try:
        url = httpx2.URL(settings.url.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16:
            return url
    except httpx2.InvalidURL:
        pass
    problem = f"the webhook with the secret in {settings.env} needs a `url` such as https://host/path"
    raise IngestError(Code.INVALID_OPTION, problem)


def _signing_key(settings: WebhookSettings) -> bytes:
    text = secret_of(settings.env, "a webhook's secret").removeprefix("whsec_")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SHORTEST_KEY:
        form = f"`whsec_` and at least {_SHORTEST_KEY} bytes in base64"
        remedy = "make one with `echo whsec_$(openssl rand -base64 32)`"
        raise IngestError(Code.INVALID_OPTION, f"{settings.env} must hold {form}: {remedy}")
    return key
