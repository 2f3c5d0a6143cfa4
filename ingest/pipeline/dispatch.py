"""Takes one model to its result: from a receipt, or by fetching it and giving it to the runner."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Literal, cast

import anyio

from ingest.errors import Code, IngestError
from ingest.options import Policy
from ingest.pipeline import events
from ingest.pipeline.calls import Intake
from ingest.pipeline.events import Result
from ingest.pipeline.lots import Waiting
from ingest.pipeline.orders import Order
from ingest.pipeline.receipts import recall, recall_with_versions
from ingest.pipeline.runner import LocalRunner, Runner
from ingest.progress import OnProgress, PhaseBegun, Progress
from ingest.registry.registry import Registry
from ingest.sources.entries import Entry
from ingest.sources.fetch import fetch
from ingest.sources.inputs import Bundle, Input
from ingest.sources.remote_files import RemoteBundle, RemoteFile, is_unchanged
from ingest.storage.files import writing
from ingest.tasks import entered_in_thread

log = logging.getLogger("ingest")

_FETCHES_PER_JOB = 4

_numbers = itertools.count(1)


class Dispatcher:
    """Serves an open pipeline, whose `runner` has started."""

    def __init__(self, registry: Registry, runner: Runner, compress: bool, policy: Policy) -> None:
        self._registry = registry
        self._runner = runner
        self._compress = compress
        self._policy = policy
        self._downloads = anyio.Semaphore(_FETCHES_PER_JOB * runner.jobs)
        self._copies = anyio.Semaphore(_FETCHES_PER_JOB * runner.jobs)

    def settled(self, entry: Entry, call: Intake) -> Result | None:
        """The result, if it takes no worker to know it. This blocks."""
        if isinstance(entry.content, IngestError):
            return _failure(entry, entry.content)
        if entry.place and not call.force:
            return recall(self._registry, entry.source, entry.place, entry.name, call.settings_for(entry))
        return None

    def queue(self, entry: Entry, call: Intake) -> int:
        number = next(_numbers)
        call.tell(events.Queued(number, entry.name, entry.source, entry.size))
        return number

    async def finish(self, number: int, entry: Entry, result: Result | None, call: Intake) -> Result:
        on_progress = partial(_report, call, number, entry.name)
        try:
            result = result or await self._ingest(entry, call, on_progress)
            call.left_out.taken(result.files)
            if call.labelling and result.error is None:
                await anyio.to_thread.run_sync(call.labelling.apply, self._registry, result, call.actor)
        except IngestError as error:
            result = _failure(entry, error)
        except Exception as error:
            log.exception("internal error", extra={"model": entry.name})
            result = _failure(
                entry, IngestError(Code.INTERNAL, f"unexpected {type(error).__name__}: {error}")
            )
        call.tell(events.Finished(number, entry.name, result))
        return result

    async def try_lot(self, runner: LocalRunner, lot: Sequence[Waiting], call: Intake) -> list[Result | None]:
        """The results that a lot gives, for `finish`."""
        orders = [self._order(entry, call, Input(str(entry.place)), call.settings) for _, entry in lot]
        try:
            tries = await runner.run_lot(orders)
        except Exception:
            log.debug("a lot of small models failed, so each runs alone", exc_info=True)
            return [None] * len(lot)
        for (number, entry), tried in zip(lot, tries, strict=True):
            for progress in tried.progress if tried.result else ():
                _report(call, number, entry.name, progress)
        return [cast(Result | None, tried.result) for tried in tries]

    def _order(self, entry: Entry, call: Intake, where: Input, receipt: str | None) -> Order:
        return Order(
            registry=self._registry,
            input=where,
            source=entry.source,
            origin=entry.origin,
            name=entry.name,
            options=call.options,
            compress=self._compress,
            operators=call.operators,
            receipt=receipt,
            progress=bool(call.listeners),
            policy=self._policy,
            actor=call.actor,
        )

    async def _ingest(self, entry: Entry, call: Intake, on_progress: OnProgress) -> Result:
        order = partial(self._order, entry, call)
        assert not isinstance(entry.content, IngestError)
        settings = call.settings_for(entry)
        if entry.place:
            form: Bundle | Literal["files"] = entry.content if isinstance(entry.content, Bundle) else "files"
            where = Input(entry.place, form, entry.stamps)
            return await self._runner.run(order(where, None if entry.is_copy else settings), on_progress)
        # Outside the budget of `jobs`, so that a slow upload holds no worker.
        async with AsyncExitStack() as stack:
            if isinstance(entry.content, RemoteFile | RemoteBundle):
                if known := await self._recall_remote(entry, entry.content, call):
                    return known
                await stack.enter_async_context(self._downloads)
            elif entry.in_memory:
                await stack.enter_async_context(self._copies)
            staging = await stack.enter_async_context(entered_in_thread(self._registry.staging()))
            on_progress(PhaseBegun("fetch"))
            with writing(self._registry.scratch):
                await (folder := anyio.Path(staging.path, "source")).mkdir()
                where = await fetch(entry.content, Path(folder), call.options.limits, on_progress)
            call.left_out.taken(_beside(entry, where.versions or ()))
            return await self._runner.run(order(where, settings if where.versions else None), on_progress)

    async def _recall_remote(
        self, entry: Entry, file: RemoteFile | RemoteBundle, call: Intake
    ) -> Result | None:
        if call.force or (isinstance(file, RemoteFile) and not file.has_lasting_version):
            return None
        result, versions = await anyio.to_thread.run_sync(
            recall_with_versions,
            self._registry,
            entry.source,
            entry.origin,
            entry.name,
            call.settings_for(entry),
        )
        call.left_out.taken(_beside(entry, versions))
        return result if versions and await is_unchanged(file, versions) else None


def _report(call: Intake, number: int, name: str, progress: Progress) -> None:
    if isinstance(progress, PhaseBegun):
        call.tell(events.Phase(number, name, progress.phase))
    else:
        call.tell(events.Bytes(number, name, progress.done, progress.total))


def _beside(entry: Entry, locations: Iterable[str]) -> list[str]:
    """The URLs of a remote model's data files."""
    folder = entry.source if isinstance(entry.content, RemoteBundle) else entry.source.rpartition("/")[0]
    return [f"{folder}/{location}" for location in locations if location]


def _failure(entry: Entry, error: IngestError) -> Result:
    if entry.source not in error.message:
        named = IngestError(error.code, f"{entry.source}: {error.message}")
        named.__cause__ = error.__cause__
        error = named
    return Result(source=entry.source, name=entry.name, status="failed", error=error)
