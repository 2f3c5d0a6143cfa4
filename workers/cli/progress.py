"""Progress bars on a terminal: one for the run, and one for each model that is under way."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import msgspec
from rich import progress
from rich.console import Console
from rich.table import Column

from ingest import events
from ingest.errors import printable
from ingest.tasks import background

_REFRESH_SECONDS = 0.1
_MOST_BARS = 8


class _Model(msgspec.Struct):
    name: str
    total: int | None
    done: int = 0
    phase: str = ""


class Bars:
    """The progress bars of a run.

    Events only change numbers, and a timer draws them: a run may finish thousands of models a second.
    """

    def __init__(self) -> None:
        self._bars = progress.Progress(
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=3)
            ),
            progress.BarColumn(None, table_column=Column(ratio=2)),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            console=Console(stderr=True, soft_wrap=True),
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        self._run = self._bars.add_task("", total=None)
        self._queued: dict[int, _Model] = {}
        self._active: dict[int, _Model] = {}
        self._shown: dict[int, progress.TaskID] = {}
        self._finished = self._finished_bytes = self._known_bytes = 0
        self._lines: list[str] = []

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Queued(job, name, _, size):
                self._queued[job] = _Model(name, size)
                self._known_bytes += size or 0
            case events.Phase(job, _, phase):
                self._active.setdefault(job, self._queued[job]).phase = phase
            case events.Bytes(job, _, done, total):
                model = self._active.setdefault(job, self._queued[job])
                self._known_bytes += (total or done) - (model.total or model.done)
                model.done, model.total = done, total
            case events.Finished(job, _, result):
                self._active.pop(job, None)
                model = self._queued.pop(job)
                self._finished += 1
                self._finished_bytes += result.source_bytes
                self._known_bytes += result.source_bytes - (model.total or model.done)

    def print_above(self, line: str) -> None:
        self._lines.append(line)

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        async def tick() -> None:
            while True:
                self._draw()
                await anyio.sleep(_REFRESH_SECONDS)

        with self._bars:
            try:
                async with background() as tasks:
                    tasks.start_soon(tick)
                    yield
            finally:
                self._draw()

    def _draw(self) -> None:
        for job in self._shown.keys() - self._active.keys():
            self._bars.remove_task(self._shown.pop(job))
        for job, model in list(self._active.items())[:_MOST_BARS]:
            if job not in self._shown:
                self._shown[job] = self._bars.add_task("", total=None)
            label = printable(f"  {model.name}: {model.phase}")
            self._bars.update(self._shown[job], description=label, completed=model.done, total=model.total)
        self._bars.update(
            self._run,
            description=f"{self._finished:,}/{self._finished + len(self._queued):,} models",
            completed=self._finished_bytes + sum(model.done for model in self._active.values()),
            total=self._known_bytes or None,
        )
        if self._lines:
            self._bars.console.out("\n".join(self._lines), highlight=False)
            self._lines.clear()
        self._bars.refresh()
        sys.stderr.flush()
