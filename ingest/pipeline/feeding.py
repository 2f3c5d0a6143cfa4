"""Starts the models of one `add_many`, a bounded number at a time."""

from collections.abc import Iterator, Sequence

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream

from ingest.pipeline.calls import Intake
from ingest.pipeline.dispatch import Dispatcher
from ingest.pipeline.events import Result
from ingest.pipeline.lots import Waiting, is_small, lots_of
from ingest.pipeline.runner import LocalRunner, Runner, most_under_way
from ingest.sources.batch import next_batch
from ingest.sources.entries import Entry


class Feeder:
    """Runs models as tasks of `running`, and sends each one's result."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        runner: Runner,
        call: Intake,
        running: TaskGroup,
        results: MemoryObjectSendStream[Result],
    ) -> None:
        self._dispatcher = dispatcher
        self._runner = runner
        self._call = call
        self._running = running
        self._results = results
        # More than `jobs`, so that downloads and the search for models go on while all workers are busy.
        self._other_places = anyio.Semaphore(2 * runner.jobs)
        self._lot_places = anyio.Semaphore(3 * runner.jobs)
        # A file costs nothing while it waits.
        self._file_places = anyio.Semaphore(most_under_way(runner.jobs), fast_acquire=True)

    async def feed(self, found: Iterator[tuple[Entry, Result | None]]) -> None:
        """`found` has each model with its result, if that is known. It blocks."""
        while batch := await anyio.to_thread.run_sync(next_batch, found, abandon_on_cancel=True):
            queued = [Waiting(self._dispatcher.queue(entry, self._call), entry) for entry, _ in batch]
            small: list[Waiting] = []
            for model, (_, settled) in zip(queued, batch, strict=True):
                if settled is not None:
                    await self._finish(model, settled)
                elif is_small(model.entry):
                    small.append(model)
                else:
                    await self._start_small(small)
                    small = []
                    await self._start(model)
            await self._start_small(small)

    async def _finish(self, model: Waiting, result: Result | None) -> None:
        await self._send(await self._dispatcher.finish(*model, result, self._call))

    async def _send(self, result: Result) -> None:
        try:
            self._results.send_nowait(result)
        except anyio.WouldBlock:
            await self._results.send(result)

    async def _start(self, model: Waiting) -> None:
        async def run() -> None:
            await self._finish(model, None)
            places.release()

        places = self._file_places if model.entry.place else self._other_places
        await places.acquire()
        self._running.start_soon(run)

    async def _start_small(self, small: Sequence[Waiting]) -> None:
        async def run(runner: LocalRunner, lot: Sequence[Waiting]) -> None:
            tried = [*zip(lot, await self._dispatcher.try_lot(runner, lot, self._call), strict=True)]
            # These are published, so their labels and events must not wait for a place or for the reader.
            done = [await self._dispatcher.finish(*model, got, self._call) for model, got in tried if got]
            for result in done:
                await self._send(result)
            for model, got in tried:
                if got is None:
                    await self._start(model)
            self._lot_places.release()

        for lot in lots_of(small, self._runner.jobs):
            if len(lot) > 1 and isinstance(self._runner, LocalRunner):
                await self._lot_places.acquire()
                self._running.start_soon(run, self._runner, lot)
            else:
                for model in lot:
                    await self._start(model)
