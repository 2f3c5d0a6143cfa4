"""`ingest.Pipeline`."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, Self

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream

from ingest.errors import Code, IngestError
from ingest.options import NO_POLICY, Options, Policy
from ingest.pipeline import events
from ingest.pipeline.calls import Intake, Labelling, OnEvent, Results, checked
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order
from ingest.pipeline.receipts import recall, recall_with_versions, settings_key
from ingest.pipeline.runner import LocalRunner, Runner, most_under_way
from ingest.processes import operators
from ingest.processes.cores import usable_cores
from ingest.processes.pool import WorkerPool
from ingest.progress import OnProgress, PhaseBegun, Progress
from ingest.registry.policy import checked_policy
from ingest.registry.registry import Registry
from ingest.sources.batch import entries_of, next_batch
from ingest.sources.bundles import bundle_entries
from ingest.sources.entries import Entry, Given, expand, is_open_file
from ingest.sources.fetch import fetch
from ingest.sources.inputs import Bundle, Input
from ingest.sources.remote.clients import Clients
from ingest.sources.remote_files import AllowUrl, RemoteBundle, RemoteFile, is_unchanged
from ingest.sources.selection import LeftOut, Selection
from ingest.storage.files import writing
from ingest.tasks import background, entered_in_thread

log = logging.getLogger("ingest")
log.addHandler(logging.NullHandler())  # or Python would print our errors for a host that set up no logging

_RESULTS_AHEAD = 64
_FETCHES_PER_JOB = 4


class Pipeline:
    """Ingests models into a registry in up to `jobs` worker processes. Use it in `async with`.

    Leaving the block ends the workers, and whatever other tasks are still adding.
    `on_event` is called on the event loop, and must not block. No call can loosen the `policy`.
    """

    def __init__(
        self,
        registry: str | os.PathLike[str] | Registry,
        *,
        jobs: int | None = None,
        options: Options | None = None,
        compress: bool = False,
        on_event: OnEvent | None = None,
        runner: Runner | None = None,
        policy: Policy | None = None,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise IngestError(Code.INVALID_OPTION, f"jobs must be at least 1, not {jobs}")
        self.registry = registry if isinstance(registry, Registry) else Registry(registry)
        self._local = LocalRunner(jobs or usable_cores())
        self._runner = runner or self._local
        self._options = options or Options()
        self._policy = checked_policy(policy)
        if self.registry.served:
            from ingest.pipeline.sending import ServiceRunner, check_defaults

            if runner is not None:
                self.registry.check_direct("a cluster")
            if self._policy != NO_POLICY:
                self.registry.check_direct("a policy")
            check_defaults(self._options, compress)
            self._runner = ServiceRunner(self.registry.served.service, self._local.pool)
        self._compress = compress
        self._on_event = on_event
        self._numbers = itertools.count(1)
        self._clients = Clients()
        self._open = False
        self._under_way: dict[anyio.CancelScope, anyio.Event] = {}

    @property
    def jobs(self) -> int:
        return self._runner.jobs

    @property
    def options(self) -> Options:
        return self._options

    @property
    def pool(self) -> WorkerPool:
        """This machine's workers, which a program may use for its own work on models too."""
        return self._local.pool

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError("the pipeline is already open")
        try:
            await self._runner.start()
            await anyio.to_thread.run_sync(checked, self._options)
            await anyio.to_thread.run_sync(self.registry.create)
        except BaseException:
            await self.__aexit__()
            raise
        self._downloads = anyio.Semaphore(_FETCHES_PER_JOB * self.jobs)
        self._copies = anyio.Semaphore(_FETCHES_PER_JOB * self.jobs)
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        with anyio.CancelScope(shield=True):
            try:
                for scope in self._under_way:
                    scope.cancel()
                for ended in list(self._under_way.values()):
                    await ended.wait()
                await self._clients.aclose()
            finally:
                await self._runner.aclose()
                await self.pool.aclose()

    async def add(
        self,
        source: Given,
        name: str | None = None,
        *,
        options: Options | None = None,
        origin: str | None = None,
        force: bool = False,
        on_event: OnEvent | None = None,
        allow_url: AllowUrl | None = None,
        bundle: bool = False,
        aliases: Iterable[str] = (),
        tags: Mapping[str, str] | None = None,
        actor: str | None = None,
    ) -> Result:
        """Ingest one model, or raise IngestError. Cancelling the call leaves nothing behind.

        `origin` is what to record as the source of bytes, a stream, a graph or a temporary file.
        `force` reads files that are known to be unchanged.
        `allow_url` is asked about each URL, without its userinfo and query, before it is requested: redirects
        and data files too. It is called on the event loop, and a no fails the model with `url-refused`.
        `bundle` takes a folder with all its files: with a `name`, whatever its layout.
        `aliases` and `tags` label the version that results, an unchanged one too.
        `actor` is who the log names, in place of the local user.
        """

        def prepare() -> tuple[Intake, Entry, Result | None]:
            call = self._prepare(options, force, on_event, Labelling(aliases, tags), LeftOut(), actor)
            entries = entries_of([source], self._expander(Selection(), allow_url, bundle, name), name)
            entry, *others = itertools.islice(entries, 2)
            if others:
                raise IngestError(Code.INVALID_OPTION, "the source holds several models: use add_many")
            if origin is not None and not isinstance(entry.content, RemoteFile | RemoteBundle):
                entry.source, entry.is_copy = origin, True
            return call, entry, self._settled(entry, call)

        with self._working():
            call, entry, settled = await anyio.to_thread.run_sync(prepare)
            result = await self._finish(self._queue(entry, call), entry, settled, call)
        if result.error is not None:
            raise result.error
        return result

    @asynccontextmanager
    async def add_many(
        self,
        sources: Iterable[Given] | str | os.PathLike[str],
        *,
        name: str | None = None,
        prefix: str = "",
        include: Iterable[str] = (),
        exclude: Iterable[str] = (),
        options: Options | None = None,
        force: bool = False,
        on_event: OnEvent | None = None,
        allow_url: AllowUrl | None = None,
        bundle: bool = False,
        aliases: Iterable[str] = (),
        tags: Mapping[str, str] | None = None,
        actor: str | None = None,
    ) -> AsyncIterator[Results]:
        """Ingest files and folders. The results, failures too, come in the order in which they are done.

        `sources` is read lazily, on a thread. Leaving the block cancels what is not done.
        """
        self._check_open()
        selection, labelling = Selection(include, exclude), Labelling(aliases, tags)
        call = await anyio.to_thread.run_sync(
            self._prepare, options, force, on_event, labelling, selection.left_out, actor
        )
        many: Iterable[Given] = (
            [sources] if is_open_file(sources) or isinstance(sources, str | os.PathLike | bytes) else sources
        )
        entries = entries_of(many, self._expander(selection, allow_url, bundle, name), name, prefix)
        found = ((entry, self._settled(entry, call)) for entry in entries)
        async with self._results(found, call) as results:
            yield Results(results, selection.left_out)

    @asynccontextmanager
    async def _results(
        self, found: Iterator[tuple[Entry, Result | None]], call: Intake
    ) -> AsyncIterator[MemoryObjectReceiveStream[Result]]:
        send, results = anyio.create_memory_object_stream[Result](_RESULTS_AHEAD)
        # More than `jobs`, so that downloads and the search for models go on while all workers are busy.
        other_places = anyio.Semaphore(2 * self.jobs)
        # A file costs nothing while it waits.
        file_places = anyio.Semaphore(most_under_way(self.jobs), fast_acquire=True)

        async def run(number: int, entry: Entry, places: anyio.Semaphore) -> None:
            await send.send(await self._finish(number, entry, None, call))
            places.release()

        async def feed() -> None:
            with send, self._working():
                async with anyio.create_task_group() as running:
                    while batch := await anyio.to_thread.run_sync(next_batch, found, abandon_on_cancel=True):
                        numbers = [self._queue(entry, call) for entry, _ in batch]
                        for number, (entry, settled) in zip(numbers, batch, strict=True):
                            if settled is None:
                                places = file_places if entry.place else other_places
                                await places.acquire()
                                running.start_soon(run, number, entry, places)
                            else:
                                await send.send(await self._finish(number, entry, settled, call))

        with results:
            async with background() as tasks:
                tasks.start_soon(feed)
                yield results

    def _expander(
        self, selection: Selection, allow: AllowUrl | None, bundle: bool, name: str | None
    ) -> Callable[[Given], Iterator[Entry]]:
        def entries(source: Given) -> Iterator[Entry]:
            if bundle or isinstance(source, Bundle):
                listing = partial(self._clients.listing, allow=allow)
                return bundle_entries(source, selection, self.registry.scratch, listing, whole=bool(name))
            return expand(
                source, selection, self.registry.scratch, partial(self._clients.expand, allow=allow)
            )

        return entries

    def _check_open(self) -> None:
        if not self._open:
            raise RuntimeError("the pipeline is not open: use it in `async with`")

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Work that closing the pipeline cancels and waits for."""
        self._check_open()
        with anyio.CancelScope() as scope:
            self._under_way[scope] = anyio.Event()
            try:
                yield
            finally:
                self._under_way.pop(scope).set()
        if scope.cancelled_caught:
            raise RuntimeError("the pipeline was closed while it was adding a model")

    def _prepare(
        self,
        options: Options | None,
        force: bool,
        on_event: OnEvent | None,
        labelling: Labelling,
        left_out: LeftOut,
        actor: str | None,
    ) -> Intake:
        options, classes = checked(options or self._options), operators.packed()
        listeners = [listener for listener in (self._on_event, on_event) if listener]
        settings = settings_key(options, classes, self._policy)
        return Intake(options, classes, settings, force, listeners, labelling, left_out, actor)

    def _settled(self, entry: Entry, call: Intake) -> Result | None:
        """The result, if it takes no worker to know it. This blocks."""
        if isinstance(entry.content, IngestError):
            return _failure(entry, entry.content)
        if entry.place and not call.force:
            return recall(
                self.registry, entry.source, Path(entry.place), entry.name, call.settings_for(entry)
            )
        return None

    def _queue(self, entry: Entry, call: Intake) -> int:
        number = next(self._numbers)
        call.tell(events.Queued(number, entry.name, entry.source, entry.size))
        return number

    async def _finish(self, number: int, entry: Entry, result: Result | None, call: Intake) -> Result:
        def on_progress(progress: Progress) -> None:
            if isinstance(progress, PhaseBegun):
                call.tell(events.Phase(number, entry.name, progress.phase))
            else:
                call.tell(events.Bytes(number, entry.name, progress.done, progress.total))

        try:
            result = result or await self._ingest(entry, call, on_progress)
            call.left_out.taken(result.files)
            if call.labelling and result.error is None:
                await anyio.to_thread.run_sync(call.labelling.apply, self.registry, result, call.actor)
        except IngestError as error:
            result = _failure(entry, error)
        except Exception as error:
            log.exception("internal error", extra={"model": entry.name})
            result = _failure(
                entry, IngestError(Code.INTERNAL, f"unexpected {type(error).__name__}: {error}")
            )
        call.tell(events.Finished(number, entry.name, result))
        return result

    async def _ingest(self, entry: Entry, call: Intake, on_progress: OnProgress) -> Result:
        def order(where: Input, receipt: str | None) -> Order:
            return Order(
                registry=self.registry,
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
            staging = await stack.enter_async_context(entered_in_thread(self.registry.staging()))
            on_progress(PhaseBegun("fetch"))
            with writing(self.registry.scratch):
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
            self.registry,
            entry.source,
            entry.origin,
            entry.name,
            call.settings_for(entry),
        )
        call.left_out.taken(_beside(entry, versions))
        return result if versions and await is_unchanged(file, versions) else None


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
