"""Surveys the folder, lets each model settle, and hands it to the pipeline."""

import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import aiofiles.os
import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ingest import Code, IngestError, Pipeline, Result
from ingest.errors import unreadable
from ingest.events import log_result
from ingest.net.urls import check_local
from ingest.pipeline.call import OnEvent
from ingest.registry.format.labels import NewLabels
from ingest.sources.scans import data_files_of
from ingest.sources.selection import Selection
from ingest.sources.watched import Signs, Stamps, WatchedBundles, WatchedModels, signs_of_copying
from ingest.tasks import background
from workers.config import WatchSettings
from workers.logs import log
from workers.watch.changes import follow_changes
from workers.watch.labelling import Labeller
from workers.watch.left_out import LeftOutLog
from workers.watch.schedule import Alarm, Schedule, Watched

_RESULTS_AHEAD = 64
_PATIENCE = 5  # settle times, for files that look like a copy that has stalled
_UNFINISHED = {Code.EMPTY_FILE, Code.TRUNCATED, Code.MALFORMED, Code.DATA_MISSING, Code.DATA_TOO_SHORT}
_PASSING = {
    Code.DISK_FULL,
    Code.UNWRITABLE,
    Code.UNREADABLE,
    Code.NOT_A_REGISTRY,
    Code.UNAVAILABLE,
    Code.ACCESS_DENIED,  # as when a bucket's credentials have expired, and are renewed
    Code.CLUSTER_UNAVAILABLE,
    Code.SOURCE_CHANGED,
}
_MOST_CRASHES = 3
_LONGEST_BACKOFF = 300
_LEAST_PAUSE = 0.05  # before a second look, even with no settle time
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
    bundle: bool = False,
    aliases: Iterable[str] = (),
    tags: Mapping[str, str] | None = None,
) -> AsyncIterator["Watcher"]:
    """Ingest what is in `folder`, and what arrives or changes, with an open pipeline.

    Iterate over the watcher for the results: it pauses when they are not taken.
    Leaving the block cancels what is under way, and `Watcher.stop` lets it finish.
    `on_event` gets the events of every attempt, also of those that are discarded and give no result.
    With `bundle`, each folder that is a model becomes one version.
    Each version gets the `aliases` and `tags`, except an alias that has been changed since its files arrived.
    """
    labels = NewLabels.checked(aliases, tags, None)
    check_local(folder, "a watched folder")
    if not await aiofiles.os.path.isdir(folder):
        raise IngestError(Code.NOT_FOUND, f"there is no folder {folder}")
    send, results = anyio.create_memory_object_stream[Result](_RESULTS_AHEAD)
    root = Path(await anyio.to_thread.run_sync(os.path.abspath, os.fspath(folder)))
    subjects = (WatchedBundles if bundle else WatchedModels)(
        root, Selection(include, exclude), prefix, pipeline.registry.backend.scratch
    )
    loop = _WatchLoop(pipeline, root, settings or WatchSettings(), subjects, labels, on_event, send)
    with send, results:
        async with background() as tasks:
            tasks.start_soon(loop.until_stopped)
            yield Watcher(results, loop)


class Watcher:
    """The results of `watch`, failures too, as they come."""

    def __init__(self, results: MemoryObjectReceiveStream[Result], loop: "_WatchLoop") -> None:
        self._results = results
        self._loop = loop

    def __aiter__(self) -> AsyncIterator[Result]:
        return self._results

    def stop(self) -> None:
        """Start no more models. The results end when those under way are done."""
        self._loop.stopping.set()

    @property
    def left_out(self) -> list[str]:
        """Once the results have ended, the files that lay with the models and were not stored."""
        return self._loop.left_out


class _WatchLoop:
    def __init__(
        self,
        pipeline: Pipeline,
        root: Path,
        settings: WatchSettings,
        subjects: WatchedModels,
        labels: NewLabels,
        on_event: OnEvent | None,
        results: MemoryObjectSendStream[Result],
    ) -> None:
        self.stopping = anyio.Event()
        self.left_out: list[str] = []
        self._pipeline = pipeline
        self._root = root
        self._settings = settings
        self._subjects = subjects
        self._labeller = Labeller(pipeline, labels)
        self._on_event = on_event
        self._results = results
        self._models: dict[str, Watched] = {}
        """By path below the folder, in the order in which they were first seen."""
        self._unlisted: set[str] = set()
        self._left_out_log = LeftOutLog(subjects, settings.settle)
        self._pause = max(settings.settle, _LEAST_PAUSE)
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
        await self._note_left_out()
        self._results.close()

    async def _listen(self) -> None:
        await follow_changes(self._root, self._pipeline.registry.backend.scratch, self._changes.ring)
        self._has_events = False
        self._changes.ring()

    async def _keep_surveying(self) -> None:
        while True:
            known = {path: model.stamps for path, model in self._models.items()}
            found, unlisted, cost = await anyio.to_thread.run_sync(self._survey, known)
            self._merge(known, found)
            for path, error in unlisted.items():
                if path not in self._unlisted:
                    log_result(failure := Result.failure(path, "", error))
                    await self._results.send(failure)
            self._unlisted = set(unlisted)
            del known, found
            cost += await self._note_left_out()
            interval = self._settings.interval or (_RESCAN_SECONDS if self._has_events else _POLL_SECONDS)
            if self._left_out_log.is_waiting:
                interval = min(interval, self._pause)
            deadline = anyio.current_time() + max(interval, _IDLE_REST * cost)
            await anyio.sleep(_BUSY_REST * cost)
            await self._changes.wait(deadline)

    async def _note_left_out(self) -> float:
        """Find and log the files that no model has. Returns the CPU time that it took."""
        taken = {path: model.stored or model.stamps for path, model in self._models.items()}
        busy = [path for path, model in self._models.items() if model.is_pending]

        def note() -> float:
            start = time.thread_time()
            self.left_out = self._subjects.left_out(taken, chain.from_iterable(taken.values()))
            self._left_out_log.update(self.left_out, {*map(self._subjects.home, busy)})
            return time.thread_time() - start

        return await anyio.to_thread.run_sync(note)

    def _survey(
        self, known: dict[str, Stamps]
    ) -> tuple[dict[str, tuple[str, Stamps]], dict[str, IngestError], float]:
        """Each model's name and stamps, the folders that cannot be listed, and the CPU time that it took."""
        # Hashing has rests of its own.
        found, unlisted, start = {}, {}, time.thread_time() - self._subjects.hashing_seconds
        for relative, error in self._subjects.find():
            anyio.from_thread.check_cancelled()
            if error is None:
                name = self._subjects.name(relative)
                found[relative] = name, self._subjects.stamps(relative, known.get(relative, ()))
            elif not (relative and isinstance(error, FileNotFoundError)):  # else it was removed just now
                path = self._subjects.path(relative)
                unlisted[path] = unreadable("the folder", error)
        return found, unlisted, max(time.thread_time() - self._subjects.hashing_seconds - start, 0)

    def _merge(self, known: dict[str, Stamps], found: dict[str, tuple[str, Stamps]]) -> None:
        for path, model in list(self._models.items()):
            if path not in found:
                model.due, model.stamps = None, {}
                if not model.is_busy:  # else its successor could overtake it
                    del self._models[path]
        for path in found:
            if path not in self._models:
                self._models[path] = Watched(path, self._subjects.path(path))
        owners: dict[str, str] = {}
        for path, model in self._models.items():
            if path in found:
                name, stamps = found[path]
                rival = None if (owner := owners.setdefault(name, model.path)) == model.path else owner
                if (name, rival) != (model.name, model.rival) or stamps not in (
                    known.get(path),
                    model.stamps,
                ):
                    model.name, model.rival = name, rival
                    self._restart(model, stamps)

    def _restart(self, model: Watched, stamps: Stamps, *, is_scanned: bool = False) -> None:
        """Begin the settle time anew."""
        model.stamps, model.is_scanned, model.still_since = stamps, is_scanned, anyio.current_time()
        model.stored, model.faults, model.reported = (), 0, None
        self._schedule.put(model, model.still_since + self._settings.settle)

    async def _attempt(self, model: Watched) -> Result | None:
        """Take a model that is due one step further. Returns what is to be reported."""
        stamps = model.stamps
        patience_ends = model.still_since + _PATIENCE * self._settings.settle
        is_patient = anyio.current_time() < patience_ends
        now, is_scanned, signs = await self._look(model)
        if model.stamps is not stamps:
            return None
        if now != stamps:
            self._restart(model, now, is_scanned=is_scanned)
            return None
        if signs.being_written:
            self._schedule.put(model, anyio.current_time() + self._pause)  # closing it moves no stamp
            file = self._subjects.relative(signs.being_written)
            problem = f"{file} is still open for writing: the model waits until it is closed"
            error = IngestError(Code.SOURCE_CHANGED, problem)
            return None if is_patient else self._reported(model, error, in_pipeline=False)
        if is_patient and (signs.seems_unfinished or model.is_partly_replaced):
            self._schedule.put(model, patience_ends)
            return None
        if model.rival:
            problem = f"it claims the name {model.name!r}, as {model.rival} does: rename one"
            return self._failed(model, IngestError(Code.NAME_CONFLICT, problem), in_pipeline=False)
        settled = result = None
        try:
            labels = await self._labeller.before(model.name, stamps)
            settled = await anyio.to_thread.run_sync(self._subjects.source, model.relative, stamps)
            result = await self._pipeline.add(
                settled, model.name, on_event=self._on_event, aliases=labels.aliases, tags=labels.tags
            )
            await self._labeller.after(result, stamps, labels)
        except IngestError as error:
            now = await self._stamps(model, stamps)
            if model.stamps is not stamps:
                return None
            if now != stamps:
                self._restart(model, now)
            elif error.code in _UNFINISHED and is_patient:
                self._schedule.put(model, patience_ends)
            elif await anyio.to_thread.run_sync(os.path.lexists, model.path):  # else it was deleted
                in_pipeline = settled is not None and result is None
                return self._failed(model, error, in_pipeline=in_pipeline) if model.stamps is stamps else None
            return None
        if model.stamps is stamps:
            model.stored = result.files
        model.published = stamps
        return result

    async def _stamps(self, model: Watched, known: Iterable[str]) -> Stamps:
        return await anyio.to_thread.run_sync(self._subjects.stamps, model.relative, known)

    async def _look(self, model: Watched) -> tuple[Stamps, bool, Signs]:
        """The stamps now, whether they cover all the model's files, and the signs of a copy under way."""
        before = model.stamps
        signs = await anyio.to_thread.run_sync(signs_of_copying, before)
        if (stamps := await self._stamps(model, before)) != before:
            return stamps, False, signs
        graphs = await anyio.to_thread.run_sync(self._subjects.graphs, model.relative)
        if not model.is_scanned or model.faults:  # a fault may have kept the scan from a file
            stamps = await self._stamps(model, await self._data_files(model, graphs))
        is_scanned = all(stamps.get(graph) == before.get(graph) for graph in graphs)
        return stamps, is_scanned, signs

    async def _data_files(self, model: Watched, graphs: list[str]) -> list[str]:
        pool, limits = self._pipeline.pool, self._pipeline.options.limits
        with suppress(IngestError):  # ingesting the model reports why
            async with pool.slots, pool.worker(model.name, limits) as call:
                return await call(partial(data_files_of, graphs, limits))
        return []

    def _failed(self, model: Watched, error: IngestError, *, in_pipeline: bool) -> Result | None:
        """Count a failure, plan the retry, and report it once."""
        model.faults += 1
        if error.code in _PASSING or (error.code is Code.WORKER_CRASHED and model.faults < _MOST_CRASHES):
            seconds = min(2 ** (model.faults - 1), _LONGEST_BACKOFF)
            log.info("retrying", model=model.name, code=str(error.code), seconds=seconds)
            self._schedule.put(model, anyio.current_time() + seconds)
        return self._reported(model, error, in_pipeline=in_pipeline)

    def _reported(self, model: Watched, error: IngestError, *, in_pipeline: bool) -> Result | None:
        """None if this failure has been reported before."""
        if model.reported == error.code:
            return None
        model.reported = error.code
        if in_pipeline:  # which has logged it, and put the source in its message
            return Result(source=model.path, name=model.name, status="failed", error=error)
        log_result(failure := Result.failure(model.path, model.name, error))
        return failure
