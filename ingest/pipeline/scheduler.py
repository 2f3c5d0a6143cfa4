"""Takes the models of one call from entries to results: by a receipt, or as jobs for the runner."""

from __future__ import annotations

import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from msgspec.structs import replace

from ingest import events
from ingest.errors import IngestError, as_ingest_error
from ingest.events import Result, log_result
from ingest.job.source import Source
from ingest.logs import log
from ingest.pipeline import receipts
from ingest.pipeline.call import Call
from ingest.pipeline.local_runner import most_under_way
from ingest.pipeline.runner import Runner
from ingest.progress import PhaseBegun, Progress
from ingest.registry.outcome import Outcome
from ingest.sources.entries import Entry
from ingest.sources.fetch import Fetcher
from ingest.sources.left_out import left_out_warnings
from ingest.sources.remote_files import RemoteBundle, RemoteFile, is_unchanged
from ingest.sources.runs import next_entries
from ingest.sources.selection import USUAL_DATA_SUFFIXES, LeftOut

_SMALL_BYTES = 4 << 20
_BATCH_BYTES, _BATCH_MODELS = 16 << 20, 32
_BATCHES_PER_WORKER = 2  # so that the workers end at about the same time

_numbers = itertools.count(1)

OnResult = Callable[[Result], Awaitable[None]]


class _Request:
    """One model on its way through the scheduler. Making one tells the listeners that it is queued."""

    def __init__(self, entry: Entry, call: Call) -> None:
        self.entry = entry
        self.number = next(_numbers)
        self.started: float | None = None
        self.versions: dict[str, str] = {}
        """The ETag or commit of each downloaded file, as in `Fetched`."""
        self.listener = self._report if call.listeners else None
        self._call = call
        call.tell(events.Queued(self.number, entry.name, entry.source, entry.size))

    def _report(self, progress: Progress) -> None:
        if isinstance(progress, PhaseBegun):
            self._call.tell(events.Phase(self.number, self.entry.name, progress.phase))
        else:
            self._call.tell(events.Bytes(self.number, self.entry.name, progress.done, progress.total))


class Scheduler:
    """Serves one call of `add` or `add_many`."""

    def __init__(self, call: Call, runner: Runner, fetcher: Fetcher) -> None:
        self._call = call
        self._runner = runner
        self._fetcher = fetcher
        self._local_limit = anyio.Semaphore(most_under_way(runner.jobs), fast_acquire=True)
        # More than `jobs`, so that downloads go on while all workers are busy.
        self._fetching_limit = anyio.Semaphore(2 * runner.jobs)

    async def add(self, entry: Entry) -> Result:
        """The result of one model, which may be a failure."""
        known = await to_thread.run_sync(self._known_result, entry)
        return await self._complete(_Request(entry, self._call), known)

    async def add_many(self, entries: Iterator[Entry], on_result: OnResult) -> None:
        """Run the models of `entries`, which blocks, a bounded number at a time."""
        found = ((entry, self._known_result(entry)) for entry in entries)
        async with anyio.create_task_group() as tasks:
            while some := await to_thread.run_sync(next_entries, found, abandon_on_cancel=True):
                waiting = []
                for request, known in [(_Request(entry, self._call), known) for entry, known in some]:
                    if known:
                        await on_result(await self._complete(request, known))
                    else:
                        waiting.append(request)
                await self._start(_batches(waiting, self._runner.jobs), tasks, on_result)

    async def _start(
        self, batches: Iterable[Sequence[_Request]], tasks: TaskGroup, on_result: OnResult
    ) -> None:
        """Start each batch as a task, as soon as the limit on batches in progress allows."""

        async def run(batch: Sequence[_Request], limit: anyio.Semaphore) -> None:
            # The whole batch is finished first, so that a slow reader of results delays no event or record.
            results = await self._try_together(batch) if batch[1:] else [await self._complete(batch[0], None)]
            for result in filter(None, results):
                await on_result(result)
            limit.release()
            left = ([request] for request, result in zip(batch, results, strict=True) if result is None)
            await self._start(left, tasks, on_result)

        for batch in batches:
            limit = self._local_limit if batch[0].entry.local_path else self._fetching_limit
            await limit.acquire()
            tasks.start_soon(run, batch, limit)

    async def _complete(self, request: _Request, known: Result | IngestError | None) -> Result:
        """Run one model unless its result is known. An exception becomes a failed result."""
        request.started = time.monotonic()
        try:
            known = known or await self._recall_remote(request)
            if isinstance(known, Result) and self._call.labels:
                add_labels = self._call.registry.backend.add_labels
                await to_thread.run_sync(
                    add_labels, known.name, known.version or 0, self._call.labels, self._call.policy
                )
            return self._finish(request, known or await self._run(request))
        except Exception as error:
            return self._finish(request, as_ingest_error(error, request.entry.name))

    async def _run(self, request: _Request) -> Outcome:
        entry, call = request.entry, self._call
        async with self._fetcher.source_of(entry, call.options, request.listener) as (source, versions):
            request.versions = versions
            outcome = await self._runner.run(call.job(entry, source), request.listener)
        await to_thread.run_sync(self._keep_receipts, [(request, outcome)])
        return outcome

    async def _try_together(self, batch: Sequence[_Request]) -> list[Result | None]:
        """The results of small local models. Those that get None must be run alone.

        That is so for one that fails in its batch, has data files or is not reached in time. Errors and
        limits are therefore always those of one model.
        """
        jobs = []
        for request in batch:
            assert isinstance(request.entry.content, Source)
            request.started = time.monotonic()
            jobs.append(self._call.job(request.entry, request.entry.content))
        try:
            found = await self._runner.try_batch(jobs, [each.listener for each in batch])
        except Exception:
            log.debug("a batch failed, so each of its models runs alone", exc_info=True)
            return [None] * len(batch)
        ends = [*zip(batch, found, strict=True)]
        if done := [(request, end) for request, end in ends if isinstance(end, Outcome)]:
            await to_thread.run_sync(self._keep_receipts, done)
        return [self._finish(request, end) if end else None for request, end in ends]

    def _finish(self, request: _Request, end: Outcome | Result | IngestError) -> Result:
        entry = request.entry
        if isinstance(end, IngestError):
            end = Result.failure(entry.source, entry.name, end)
            place = entry.local_path or entry.source  # the failure speaks for the model's data file too
            self._call.left_out.taken(place + suffix for suffix in USUAL_DATA_SUFFIXES)
        elif isinstance(end, Outcome):
            result = end.result(entry.source, tuple(end.files) if entry.lasting_path else ())
            stored = (
                end.files if entry.local_path else _urls(entry, (file.path for file in end.manifest.files))
            )
            end = self._with_left_out(entry, result, stored)
        else:
            end = self._with_left_out(entry, end, end.files or _urls(entry, request.versions))
        log_result(end, request.started)
        self._call.tell(events.Finished(request.number, entry.name, end))
        return end

    def _with_left_out(self, entry: Entry, result: Result, stored: Collection[str]) -> Result:
        """Tell the call, and in the result, of the files that came with the model and are not `stored`."""
        self._call.left_out.taken(stored)
        if not entry.left_out:
            return result
        own = LeftOut()
        own.taken(stored)
        own.found(entry.left_out)
        self._call.left_out.found(files := own.files())
        warnings = left_out_warnings(files, entry.folder, bundle=entry.is_bundle)
        return replace(result, warnings=[*result.warnings, *warnings])

    def _known_result(self, entry: Entry) -> Result | IngestError | None:
        """What becomes of a model, if it takes neither a job nor a download to know. This blocks."""
        if isinstance(entry.content, IngestError):
            return entry.content
        recalled = self._recall(entry) if entry.lasting_path else None
        return recalled.result if recalled else None

    def _recall(self, entry: Entry) -> receipts.Recalled | None:
        call = self._call
        return None if call.force else receipts.recall(call.registry, entry, call.settings_digest(entry))

    async def _recall_remote(self, request: _Request) -> Result | None:
        entry, remote = request.entry, request.entry.content
        if not (
            isinstance(remote, RemoteBundle)
            or (isinstance(remote, RemoteFile) and remote.has_lasting_version)
        ):
            return None
        if (recalled := await to_thread.run_sync(self._recall, entry)) is None:
            return None
        request.versions = recalled.versions
        return (
            recalled.result if recalled.versions and await is_unchanged(remote, recalled.versions) else None
        )

    def _keep_receipts(self, done: Sequence[tuple[_Request, Outcome]]) -> None:
        def keep(pair: tuple[_Request, Outcome]) -> None:
            request, outcome = pair
            settings = self._call.settings_digest(request.entry)
            receipts.keep(self._call.registry, request.entry, settings, outcome, request.versions)

        list(self._call.registry.repository.storage.map(keep, done))


def _batches(requests: Sequence[_Request], workers: int) -> Iterator[Sequence[_Request]]:
    """Split requests, sorted largest first, into batches. Small files share a lease and a commit.

    Batches shrink toward the end of a run of small files, where each is one model.
    """
    for are_small, run in itertools.groupby(requests, lambda request: _is_small(request.entry)):
        group, start = [*run], 0
        while left := len(group) - start:
            largest_bytes = group[start].entry.size or 1
            fitting = _BATCH_BYTES // largest_bytes if are_small else 1
            count = max(min(left // (_BATCHES_PER_WORKER * workers), fitting, _BATCH_MODELS), 1)
            yield group[start : start + count]
            start += count


def _is_small(entry: Entry) -> bool:
    return isinstance(entry.content, Source) and not entry.is_bundle and (entry.size or 0) <= _SMALL_BYTES


def _urls(entry: Entry, locations: Iterable[str]) -> list[str]:
    """The URLs of a remote model's files, from their paths in it."""
    folder = entry.source if isinstance(entry.content, RemoteBundle) else entry.source.rpartition("/")[0]
    return [f"{folder}/{location}" for location in locations if location]
