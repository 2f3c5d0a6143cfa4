"""What the watcher knows of each model, and which one is to be looked at next."""

import heapq
import itertools
import math

import anyio
import msgspec

from ingest.sources.watched import Stamps


class Watched(msgspec.Struct, eq=False):
    """What the watcher knows of one model."""

    relative: str
    path: str
    name: str = ""
    rival: str | None = None
    """The file that had the name first."""
    stamps: Stamps = {}
    """Replaced, never changed, so that its identity tells whether the files changed during an attempt."""
    still_since: float = 0.0
    is_scanned: bool = False
    """Whether `stamps` covers the data files."""
    stored: tuple[str, ...] = ()
    """The files that its version has, if these stamps gave one."""
    published: Stamps = {}
    """The states that gave its last version."""
    faults: int = 0
    reported: str | None = None
    """The code of the failure that was reported for these stamps."""
    due: float | None = None
    is_busy: bool = False

    @property
    def is_partly_replaced(self) -> bool:
        """Whether some files of its last version have changed, and others not: their turn may yet come."""
        changes = {self.stamps.get(path) != state for path, state in self.published.items()}
        return changes == {True, False}

    @property
    def is_pending(self) -> bool:
        """Whether its files, as they are now, have yet to give their first result."""
        return (self.is_busy or self.due is not None) and not self.faults


class Alarm:
    """An event that can be waited for again and again."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    def ring(self) -> None:
        self._event.set()

    async def wait(self, deadline: float) -> None:
        with anyio.CancelScope(deadline=deadline):
            await self._event.wait()
        if self._event.is_set():
            self._event = anyio.Event()


class Schedule:
    """Hands out each model when it is due, and never to two takers at once."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Watched]] = []
        self._order = itertools.count()
        self._alarm = Alarm()

    def put(self, model: Watched, due: float) -> None:
        """This replaces an earlier time."""
        model.due = due
        heapq.heappush(self._heap, (due, next(self._order), model))
        self._alarm.ring()

    async def take(self) -> Watched:
        while True:
            while self._heap and self._heap[0][0] <= anyio.current_time():
                due, _, model = heapq.heappop(self._heap)
                if model.due == due and not model.is_busy:
                    model.due, model.is_busy = None, True
                    return model
            await self._alarm.wait(self._heap[0][0] if self._heap else math.inf)

    def give_back(self, model: Watched) -> None:
        model.is_busy = False
        if model.due is not None:
            self.put(model, model.due)
