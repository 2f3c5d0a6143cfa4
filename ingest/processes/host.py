"""What a task can ask of the process that runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ingest.progress import Progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Host:
    """The process that runs a task. This plain one has nobody to report to, and no helpers."""

    is_worker = False
    """Whether it belongs to a pool. A crash then harms only the task, and `map` may pickle its items."""

    def report(self, progress: Progress) -> None:
        pass

    def map(self, function: Callable[[_Item, Any], _Result], items: Sequence[_Item]) -> list[_Result]:
        """What `function` gives for each item. It gets the item, and the host that runs it."""
        return [function(item, self) for item in items]

    @contextmanager
    def working_on(self, subject: str) -> Iterator[None]:
        """The block gets the limits on time and memory to itself, and a crash in it names `subject`."""
        yield
