"""`ingest.Pipeline`."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Self, cast

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream

from ingest.derivation import Steps
from ingest.errors import Code, IngestError
from ingest.events import Result
from ingest.job.source import Source
from ingest.options import NO_POLICY, Options, Policy, strings
from ingest.pipeline.call import Call, OnEvent, checked_options
from ingest.pipeline.derivations import Samples, derivation_of
from ingest.pipeline.local_runner import LocalRunner
from ingest.pipeline.runner import Runner
from ingest.pipeline.scheduler import Scheduler
from ingest.processes import operators
from ingest.processes.cores import usable_cores
from ingest.processes.pool import WorkerPool
from ingest.registry.async_form import AsyncForm, blocking_form
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.manifest import local_user
from ingest.registry.policy import checked_policy
from ingest.registry.registry import Location, Registry
from ingest.sources.bundles import bundle_entries
from ingest.sources.entries import Entry, Given, expand, is_open_file
from ingest.sources.fetch import Fetcher
from ingest.sources.remote.clients import Clients
from ingest.sources.remote_files import AllowUrl, RemoteBundle, RemoteFile
from ingest.sources.runs import entries_of, only_entry
from ingest.sources.selection import LeftOut, Selection
from ingest.tasks import background, in_child_task

_RESULTS_AHEAD = 64


class Pipeline:
    """Ingests models into a registry in up to `jobs` worker processes. Use it in `async with`.

    Leaving the block ends the workers, and whatever other tasks are still adding.
    `on_event` is called on the event loop, and must not block. No call can loosen the `policy`.
    """

    def __init__(
        self,
        registry: Location,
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
        self.registry = (
            blocking_form(registry) if isinstance(registry, Registry | AsyncForm) else Registry(registry)
        )
        self._local = LocalRunner(jobs or usable_cores())
        self._options = options or Options()
        self._compress = compress
        self._policy = checked_policy(policy)
        self._runner = self._chosen_runner(runner)
        self._on_event = on_event
        self._clients = Clients()
        self._open = False
        self._under_way: dict[anyio.CancelScope, anyio.Event] = {}

    def _chosen_runner(self, given: Runner | None) -> Runner:
        backend = self.registry.backend
        if given is not None or self._policy != NO_POLICY:
            backend.writable_repository("a policy" if given is None else "a cluster")
        if not backend.runs_jobs:
            return given or self._local

        from ingest.pipeline.service_runner import ServiceRunner, check_defaults

        check_defaults(self._options, self._compress)
        return ServiceRunner(self._local.pool)

    @property
    def jobs(self) -> int:
        return self._runner.jobs

    @property
    def options(self) -> Options:
        return self._options

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def pool(self) -> WorkerPool:
        """This machine's workers, which a program may use for its own work on models too."""
        return self._local.pool

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError("the pipeline is already open")
        try:
            await self._runner.start()
            await anyio.to_thread.run_sync(checked_options, self._options)
            await anyio.to_thread.run_sync(self.registry.create)
        except BaseException:
            await self.__aexit__()
            raise
        self._fetcher = Fetcher(self.registry, self.jobs, self._policy)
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
        """Ingest one model, or raise IngestError. A cancelled call publishes it whole or not at all.

        `origin` is what to record as the source of bytes, a stream, a graph or a temporary file.
        `force` reads files that are known to be unchanged.
        `allow_url` is asked about each URL, without its userinfo and query, before it is requested: redirects
        and data files too. It is called on the event loop, and a no fails the model with `url-refused`.
        `bundle` takes a folder with all its files: with a `name`, whatever its layout.
        `aliases` and `tags` label the version that results, an unchanged one too.
        `actor` is who the log names, in place of the local user.
        """

        def find_one() -> Entry:
            selection = Selection()
            entries = entries_of([source], self._expander(selection, allow_url, bundle, name), name)
            entry = only_entry(entries, "use add_many")
            entry.left_out += tuple(selection.left_out.files())  # there is only the result to tell of them
            if origin is not None and not isinstance(entry.content, RemoteFile | RemoteBundle):
                entry.source, entry.is_copy = origin, True
                if not entry.is_bundle:  # what lies beside a temporary file has nothing to do with it
                    entry.left_out = ()
            return entry

        with self._working():
            scheduler = await anyio.to_thread.run_sync(
                self._scheduler, options, force, on_event, aliases, tags, actor, LeftOut()
            )
            entry = await anyio.to_thread.run_sync(find_one)
            result = await in_child_task(partial(scheduler.add, entry))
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
        selection = Selection(include, exclude)
        scheduler = await anyio.to_thread.run_sync(
            self._scheduler, options, force, on_event, aliases, tags, actor, selection.left_out
        )
        many: Iterable[Given] = (
            [sources] if is_open_file(sources) or isinstance(sources, str | os.PathLike | bytes) else sources
        )
        entries = entries_of(many, self._expander(selection, allow_url, bundle, name), name, prefix)
        send, results = anyio.create_memory_object_stream[Result](_RESULTS_AHEAD)

        async def run() -> None:
            with send, self._working():
                await scheduler.add_many(entries, send.send)

        with results:
            async with background() as tasks:
                tasks.start_soon(run)
                yield Results(results, selection.left_out)

    async def derive(
        self,
        ref: str,
        name: str,
        *,
        part: str | None = None,
        cut_from: Iterable[str] = (),
        cut_at: Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        dims: Mapping[str, int] | None = None,
        compute: str | None = None,
        weights: str | None = None,
        max_error: float | None = None,
        inputs: Samples = None,
        check: bool = True,
        on_event: OnEvent | None = None,
        aliases: Iterable[str] = (),
        tags: Mapping[str, str] | None = None,
        actor: str | None = None,
    ) -> Result:
        """Publish a variant of the version `ref` as `name`, with that version's tags, or raise IngestError.

        Its error is measured on `inputs`, each a dict of arrays or an .npz file, or else on generated ones.
        """
        self._check_open()
        steps = Steps(
            part=part,
            cut_from=strings(cut_from or ()),
            cut_at=strings(cut_at or ()),
            rename=cast("dict[str, str]", rename or {}),
            dims=cast("dict[str, int]", dims or {}),
            compute=compute,
            weights=weights,
            max_error=max_error,
        )
        derivation = await anyio.to_thread.run_sync(
            derivation_of, self.registry, ref, name, steps, inputs, check
        )
        return await self.add(
            Source({}, (), derivation=derivation),
            name,
            origin=derivation.parent.ref,
            on_event=on_event,
            aliases=aliases,
            tags=tags,
            actor=actor,
        )

    def _expander(
        self, selection: Selection, allow: AllowUrl | None, bundle: bool, name: str | None
    ) -> Callable[[Given], Iterator[Entry]]:
        def entries(source: Given) -> Iterator[Entry]:
            scratch = self.registry.backend.scratch
            if bundle:
                listing = partial(self._clients.listing, allow=allow)
                return bundle_entries(source, selection, scratch, listing, whole=bool(name))
            return expand(source, selection, scratch, partial(self._clients.expand, allow=allow))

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

    def _scheduler(
        self,
        options: Options | None,
        force: bool,
        on_event: OnEvent | None,
        aliases: Iterable[str],
        tags: Mapping[str, str] | None,
        actor: str | None,
        left_out: LeftOut,
    ) -> Scheduler:
        """The scheduler of a call with these arguments. This blocks."""
        actor = actor or local_user()
        call = Call(
            registry=self.registry,
            options=checked_options(options or self._options),
            compress=self._compress,
            policy=self._policy,
            operators=operators.packed(),
            labels=NewLabels.checked(aliases, tags, actor),
            actor=actor,
            force=force,
            listeners=[listener for listener in (self._on_event, on_event) if listener],
            left_out=left_out,
        )
        return Scheduler(call, self._runner, self._fetcher)


class Results:
    """The results of `add_many`, failures too, in the order in which they are done."""

    def __init__(self, stream: MemoryObjectReceiveStream[Result], left_out: LeftOut) -> None:
        self._stream = stream
        self._left_out = left_out

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return await anext(self._stream)

    @property
    def left_out(self) -> list[str]:
        """Once the results have ended, the files that lay with the models and were not stored."""
        return self._left_out.files()
