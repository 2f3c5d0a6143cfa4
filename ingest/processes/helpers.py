"""Hands the items that a busy worker offers to other workers, its helpers, as slots come free."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine

import anyio

from ingest.processes.messages import Offer, Turn


class _Open:
    """An offer for which the worker still lacks some results."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.untaken = deque(range(1, len(offer.items)))
        self.results: deque[Turn] = deque()
        self.owed = len(self.untaken)


class HelperSlots:
    """The helpers of one task. The task holds one of `slots` both when this is made and when it is closed.

    A worker that is only waiting for helpers frees its slot, and takes over that of the helper that answers.
    So it never waits for a slot, and tasks cannot deadlock.
    """

    def __init__(
        self,
        slots: anyio.Semaphore,
        reply: Callable[[Turn], None],
        warm_worker: Callable[[], Awaitable[None]],
        run: Callable[[bytes, bytes], Awaitable[bytes]],
    ) -> None:
        self._slots = slots
        self._reply = reply
        self._warm_worker = warm_worker
        self._run = run
        self._offers: list[_Open] = []
        """The last is that of the innermost subgraph, which the worker asks about."""
        self._is_waiting = False
        self._borrowed = 0

    def open(self, offer: Offer) -> Callable[[], Coroutine[None, None, None]]:
        """Gives what each of the offer's helpers is to run."""
        self._offers.append(opened := _Open(offer))
        return lambda: self._help(opened)

    def give_turn(self) -> None:
        """Answer the worker's `Next`, now or once there is something to say."""
        current = self._offers[-1]
        self._is_waiting = not current.results and not current.untaken
        if self._is_waiting:
            self._release()
            return
        self._reply(current.results.popleft() if current.results else Turn(current.untaken.popleft()))
        current.owed -= 1
        if not current.owed:
            self._offers.pop()

    async def _help(self, opened: _Open) -> None:
        while opened.untaken:
            await self._slots.acquire()
            self._borrowed += 1
            if opened.untaken:
                await self._warm_worker()  # first, so that no item waits for a process to start
            if opened.untaken:
                index = opened.untaken.popleft()
                result = await self._run(opened.offer.function, opened.offer.items[index])
                opened.results.append(Turn(index, result))
            if self._is_waiting and self._offers[-1].results:
                self.give_turn()
            else:
                self._release()

    def _release(self) -> None:
        self._borrowed -= 1
        self._slots.release()

    def close(self) -> None:
        """Once the helpers have ended, give back all slots but the task's own."""
        while self._borrowed:
            self._release()
