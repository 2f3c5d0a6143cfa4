"""Which model's messages a webhook sends next, and how long it pauses after a failure. It does no I/O."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable

_LONGEST_PAUSE = 300


class Schedule:
    """The models that have messages for one receiver. Times are seconds on any one clock.

    Each model backs off by itself, so one whose message is refused delays no other. In an outage the whole
    receiver backs off too, so that it does not get a try for every model. That pause grows with the number
    of models that have met the outage, so a single message that always times out cannot lengthen it.
    """

    def __init__(self) -> None:
        self._changed: dict[str, None] = {}
        self._retries: list[tuple[float, str]] = []  # a heap, by the time that each is due
        self._failures = Counter[str]()
        self._in_outage: set[str] = set()
        self._paused_until = -float("inf")

    def add(self, names: Iterable[str]) -> None:
        self._changed |= dict.fromkeys(names)

    def take(self, now: float) -> str | None:
        """The next model to send for, or None if none is due. First tries come before retries.

        A model that changes while it waits for a retry is given again once its message has been accepted.
        """
        if now < self._paused_until:
            return None
        if (name := next((name for name in self._changed if name not in self._failures), None)) is not None:
            del self._changed[name]
            return name
        return heapq.heappop(self._retries)[1] if self._retries and self._retries[0][0] <= now else None

    def accepted(self, name: str) -> None:
        del self._failures[name]
        self._in_outage.clear()

    def failed(self, name: str, now: float, retry_after: float, *, is_outage: bool) -> float:
        """Schedules the model's retry, and returns the seconds until then."""
        self._failures[name] += 1
        if is_outage:
            self._in_outage.add(name)
            self._paused_until = now + _pause(len(self._in_outage), retry_after)
        pause = max(_pause(self._failures[name], retry_after), self._paused_until - now)
        heapq.heappush(self._retries, (now + pause, name))
        return pause


def _pause(failures: int, retry_after: float) -> float:
    doubled = 2.0 ** min(failures - 1, 16) * random.uniform(1, 1.25)
    return min(max(doubled, retry_after), _LONGEST_PAUSE)
