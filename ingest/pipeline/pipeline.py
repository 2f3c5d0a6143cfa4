"""`ingest.Pipeline`."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Self

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream

from ingest.errors import Code, IngestError
from ingest.options import NO_POLICY, Options, Policy
from ingest.pipeline.calls import Intake, Labelling, OnEvent, Results, checked
from ingest.pipeline.dispatch import Dispatcher
from ingest.pipeline.events import Result
from ingest.pipeline.feeding import Feeder
from ingest.pipeline.receipts import settings_key
from ingest.pipeline.runner import LocalRunner, Runner
from ingest.processes import operators
from ingest.processes.cores import usable_cores
from ingest.processes.pool import WorkerPool
from ingest.registry.manifest import local_user
from ingest.registry.policy import checked_policy
from ingest.registry.registry import Registry
from ingest.sources.batch import entries_of
from ingest.sources.bundles import bundle_entries
from ingest.sources.entries import Entry, Given, expand, is_open_file
from ingest.sources.inputs import Bundle
from ingest.sources.remote.clients import Clients
from ingest.sources.remote_files import AllowUrl, RemoteBundle, RemoteFile
from ingest.sources.selection import LeftOut, Selection
from ingest.tasks import background

log = logging.getLogger("ingest")
log.addHandler(logging.NullHandler())  # or Python would print our errors for a host that set up no logging

_RESULTS_AHEAD = 64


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
        self._dispatcher = Dispatcher(self.registry, self._runner, self._compress, self._policy)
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
            return call, entry, self._dispatcher.settled(entry, call)

        with self._working():
            call, entry, settled = await anyio.to_thread.run_sync(prepare)
            result = await self._dispatcher.finish(self._dispatcher.queue(entry, call), entry, settled, call)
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
        found = ((entry, self._dispatcher.settled(entry, call)) for entry in entries)
        async with self._results(found, call) as results:
            yield Results(results, selection.left_out)

    @asynccontextmanager
    async def _results(
        self, found: Iterator[tuple[Entry, Result | None]], call: Intake
    ) -> AsyncIterator[MemoryObjectReceiveStream[Result]]:
        send, results = anyio.create_memory_object_stream[Result](_RESULTS_AHEAD)

        async def feed() -> None:
            with send, self._working():
                async with anyio.create_task_group() as running:
                    await Feeder(self._dispatcher, self._runner, call, running, send).feed(found)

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
        return Intake(
            options, classes, settings, force, listeners, labelling, left_out, actor or local_user()
        )
