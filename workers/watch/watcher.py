"""Surveys the folder, lets each model settle, and hands it to the pipeline."""

import logging
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ingest.errors import Code, IngestError, unreadable
from ingest.pipeline.calls import OnEvent
from ingest.pipeline.events import Result
from ingest.pipeline.pipeline import Pipeline
from ingest.sources.entries import StampedPath
from ingest.sources.folders import walk
from ingest.sources.naming import name_in_folder, prefixed
from ingest.sources.scans import files_of
from ingest.sources.selection import Selection
from ingest.storage.places import check_local
from ingest.tasks import background
from workers.config import WatchSettings
from workers.watch.changes import follow_changes
from workers.watch.files import Stamps, any_hole, stamps_of
from workers.watch.schedule import Alarm, Schedule, Watched

log = logging.getLogger("workers")

_RESULTS_AHEAD = 64
_PATIENCE = 5  # settle times, for files that look like a copy that has stalled
_UNFINISHED = {Code.EMPTY_FILE, Code.TRUNCATED, Code.MALFORMED, Code.DATA_MISSING, Code.DATA_TOO_SHORT}
_PASSING = {
    Code.DISK_FULL,
    Code.UNWRITABLE,
    Code.UNREADABLE,
    Code.NOT_A_REGISTRY,
    Code.CLUSTER_UNAVAILABLE,
    Code.SOURCE_CHANGED,
}
_MOST_CRASHES = 3
_LONGEST_BACKOFF = 300
_POLL_SECONDS, _RESCAN_SECONDS = 2.0, 30.0
# A survey is followed by a rest of this many times its CPU time, so that a huge folder takes no whole core.
_BUSY_REST, _IDLE_REST = 4, 50


@asynccontextmanager
async def watch(
    pipeline: Pipeline,
    folder: str | os.PathLike[str],
    settings: WatchSettings | None = None,
    *,
    prefix: str = "",
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    on_event: OnEvent | None = None,
) -> AsyncIterator["Watcher"]:
    """Ingest what is in `folder`, and what arrives or changes, with an open pipeline.

    Iterate over the watcher for the results: it pauses when they are not taken.
    Leaving the block cancels what is under way, and `Watcher.stop` lets it finish.
    `on_event` gets the events of every attempt, also of those that are discarded and give no result.
    """
    check_local(folder, "a watched folder")
    if not await anyio.Path(folder).is_dir():
        raise IngestError(Code.NOT_FOUND, f"there is no folder {folder}")
    send, results = anyio.create_memory_object_stream[Result](_RESULTS_AHEAD)
    selection = Selection(include, exclude)
    run = _Run(pipeline, os.fspath(folder), settings or WatchSettings(), prefix, selection, on_event, send)
    with send, results:
        async with background() as tasks:
            tasks.start_soon(run.until_stopped)
            yield Watcher(results, run.stopping)


class Watcher:
    """The results of `watch`, failures too, as they come."""

    def __init__(self, results: MemoryObjectReceiveStream[Result], stopping: anyio.Event) -> None:
        self._results = results
        self._stopping = stopping

    def __aiter__(self) -> AsyncIterator[Result]:
        return self._results

    def stop(self) -> None:
        """Start no more models. The results end when those under way are done."""
        self._stopping.set()


class _Run:
    def __init__(
        self,
        pipeline: Pipeline,
        folder: str,
        settings: WatchSettings,
        prefix: str,
        selection: Selection,
        on_event: OnEvent | None,
        results: MemoryObjectSendStream[Result],
    ) -> None:
        self.stopping = anyio.Event()
        self._pipeline = pipeline
        self._root = Path(os.path.abspath(folder))
        self._settings = settings
        self._prefix = prefix
        self._selection = selection
        self._on_event = on_event
        self._results = results
        self._models: dict[str, Watched] = {}
        """By path, in the order in which they were first seen."""
        self._unlisted: set[str] = set()
        self._schedule = Schedule()
        self._changes = Alarm()
        self._has_events = not settings.poll

    async def until_stopped(self) -> None:
        places = anyio.Semaphore(2 * self._pipeline.jobs)

        async def attend(model: Watched) -> None:
            if result := await self._attempt(model):
                await self._results.send(result)
            self._schedule.give_back(model)
            places.release()

        async def dispatch() -> None:
            while True:
                await places.acquire()
                under_way.start_soon(attend, await self._schedule.take())

        async with anyio.create_task_group() as under_way, background() as looking:
            if self._has_events:
                looking.start_soon(self._listen)
            looking.start_soon(self._keep_surveying)
            looking.start_soon(dispatch)
            await self.stopping.wait()
        self._results.close()

    async def _listen(self) -> None:
        await follow_changes(self._root, self._pipeline.registry.scratch, self._changes.ring)
        self._has_events = False
        self._changes.ring()

    async def _keep_surveying(self) -> None:
        while True:
            known = {path: model.stamps for path, model in self._models.items()}
            found, unlisted, cost = await anyio.to_thread.run_sync(self._survey, known)
            self._merge(known, found)
            for path, error in unlisted.items():
                if path not in self._unlisted:
                    await self._results.send(Result(source=path, name="", status="failed", error=error))
            self._unlisted = set(unlisted)
            del known, found
            interval = self._settings.interval or (_RESCAN_SECONDS if self._has_events else _POLL_SECONDS)
            deadline = anyio.current_time() + max(interval, _IDLE_REST * cost)
            await anyio.sleep(_BUSY_REST * cost)
            await self._changes.wait(deadline)

    def _survey(
        self, known: dict[str, Stamps]
    ) -> tuple[dict[str, tuple[str, Stamps]], dict[str, IngestError], float]:
        """Each model's name and stamps, the folders that cannot be listed, and the CPU time that it took."""
        found, unlisted, start = {}, {}, time.thread_time()
        for relative, error in walk(self._root, self._selection, self._pipeline.registry.scratch):
            anyio.from_thread.check_cancelled()
            path = os.path.join(self._root, relative)
            if error is None:
                name = prefixed(self._prefix, name_in_folder(self._root, relative))
                found[path] = name, stamps_of(known.get(path, [path]))
            elif not (relative and isinstance(error, FileNotFoundError)):  # else it was removed just now
                unlisted[path] = unreadable(Path(path), error)
        return found, unlisted, time.thread_time() - start

    def _merge(self, known: dict[str, Stamps], found: dict[str, tuple[str, Stamps]]) -> None:
        for path, model in list(self._models.items()):
            if path not in found:
                model.due, model.stamps = None, {path: None}
                if not model.is_busy:  # else its successor could overtake it
                    del self._models[path]
        for path in found:
            if path not in self._models:
                self._models[path] = Watched(path)
        owners: dict[str, str] = {}
        for path, model in self._models.items():
            if path in found:
                name, stamps = found[path]
                rival = None if (owner := owners.setdefault(name, path)) == path else owner
                if (name, rival) != (model.name, model.rival) or stamps not in (
                    known.get(path),
                    model.stamps,
                ):
                    model.name, model.rival = name, rival
                    self._restart(model, stamps)

    def _restart(self, model: Watched, stamps: Stamps, *, is_scanned: bool = False) -> None:
        """Begin the settle time anew."""
        model.stamps, model.is_scanned, model.still_since = stamps, is_scanned, anyio.current_time()
        model.faults, model.reported = 0, None
        self._schedule.put(model, model.still_since + self._settings.settle)

    async def _attempt(self, model: Watched) -> Result | None:
        """Take a model that is due one step further. Returns what is to be reported."""
        stamps = model.stamps
        patience_ends = model.still_since + _PATIENCE * self._settings.settle
        is_patient = anyio.current_time() < patience_ends
        now, is_scanned, has_hole = await self._look(model)
        if model.stamps is not stamps:
            return None
        if now != stamps:
            self._restart(model, now, is_scanned=is_scanned)
            return None
        if has_hole and is_patient:
            self._schedule.put(model, patience_ends)
            return None
        try:
            if model.rival:
                problem = f"{model.path} and {model.rival} both claim the name {model.name!r}: rename one"
                raise IngestError(Code.NAME_CONFLICT, problem)
            settled = StampedPath(model.path, frozenset(filter(None, stamps.values())))
            return await self._pipeline.add(settled, model.name, on_event=self._on_event)
        except IngestError as error:
            now = await anyio.to_thread.run_sync(stamps_of, stamps)
            if model.stamps is not stamps:
                return None
            if now != stamps:
                self._restart(model, now)
            elif error.code in _UNFINISHED and is_patient:
                self._schedule.put(model, patience_ends)
            elif now[model.path] or await anyio.Path(model.path).is_symlink():  # else it was deleted
                return self._failed(model, error) if model.stamps is stamps else None
            return None

    async def _look(self, model: Watched) -> tuple[Stamps, bool, bool]:
        """The stamps now, whether they cover all the model's files, and whether one has a hole."""
        before = model.stamps
        if (stamps := await anyio.to_thread.run_sync(stamps_of, before)) != before:
            return stamps, False, False
        if not model.is_scanned or model.faults:  # a fault may have kept the scan from the file
            stamps = await anyio.to_thread.run_sync(stamps_of, await self._files_of(model))
        has_hole = await anyio.to_thread.run_sync(any_hole, stamps)
        return stamps, stamps[model.path] == before[model.path], has_hole

    async def _files_of(self, model: Watched) -> list[str]:
        pool, limits = self._pipeline.pool, self._pipeline.options.limits
        with suppress(IngestError):  # ingesting it reports why
            async with pool.slots, pool.worker(model.name, limits) as call:
                return await call(partial(files_of, model.path, limits))
        return [model.path]

    def _failed(self, model: Watched, error: IngestError) -> Result | None:
        model.faults += 1
        if error.code in _PASSING or (error.code is Code.WORKER_CRASHED and model.faults < _MOST_CRASHES):
            seconds = min(2 ** (model.faults - 1), _LONGEST_BACKOFF)
            log.info("retrying", extra={"model": model.name, "code": str(error.code), "seconds": seconds})
            self._schedule.put(model, anyio.current_time() + seconds)
        if model.reported == error.code:
            return None
        model.reported = error.code
        return Result(source=model.path, name=model.name, status="failed", error=error)
