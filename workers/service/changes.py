"""Runs the requests that change a model, which may have to wait for another writer of the registry."""

from collections.abc import Awaitable, Callable
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
from fastapi import Request
from starlette.requests import ClientDisconnect

from ingest import Code, IngestError

_T = TypeVar("_T")

_AT_ONCE = 32  # half of the registry's threads
_WAIT_SECONDS = 20


class Changes:
    """Runs only so many changes at once, and one at a time for a model, so a stuck one holds up no route."""

    def __init__(self) -> None:
        self._places = anyio.Semaphore(_AT_ONCE)
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def make(self, ref: str, request: Request, change: Callable[[], Awaitable[_T]]) -> _T:
        """One whose caller left while it waited is dropped, or it might undo what the caller did next."""
        name = ref.partition("@")[0]
        turn = self._turns.setdefault(name, anyio.Lock())
        has_to_wait = turn.locked()
        with anyio.move_on_after(_WAIT_SECONDS) as patience:
            await turn.acquire()
        if patience.cancelled_caught:
            raise IngestError(Code.UNAVAILABLE, f"earlier changes of {name} have not ended: try again")
        try:
            if has_to_wait and await request.is_disconnected():
                raise ClientDisconnect
            async with self._places:
                return await change()
        finally:
            turn.release()
