"""Makes a `Source` of what is no local file: a download, a stream, bytes or a Graph."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from pathlib import Path

import anyio
from anyio import from_thread, to_thread
from msgspec.structs import replace

from ingest.errors import Code, IngestError
from ingest.job.source import Source
from ingest.options import Options, Policy
from ingest.progress import BytesDone, OnProgress, PhaseBegun
from ingest.registry.format.manifest import MODEL_PATH
from ingest.registry.registry import Registry
from ingest.sources.entries import Content, Entry
from ingest.sources.remote_files import RemoteBundle, RemoteFile
from ingest.storage.files import writing
from ingest.tasks import entered_in_thread

_FETCHES_PER_JOB = 4

Fetched = tuple[Source, dict[str, str]]
"""A source, and each remote file's ETag or commit. That is empty unless all can show a later change."""


class Fetcher:
    """Brings the sources of one pipeline to the local disk. This holds no worker, however slow it is."""

    def __init__(self, registry: Registry, jobs: int, policy: Policy) -> None:
        self._policy = policy
        self._registry = registry
        self._downloads = anyio.Semaphore(_FETCHES_PER_JOB * jobs)
        self._copies = anyio.Semaphore(_FETCHES_PER_JOB * jobs)

    @asynccontextmanager
    async def source_of(
        self, entry: Entry, options: Options, listener: OnProgress | None
    ) -> AsyncIterator[Fetched]:
        """The entry as a source that a worker can read, for as long as the block lasts."""
        content = entry.content
        assert not isinstance(content, IngestError)
        if isinstance(content, Source):
            yield content, {}
            return
        listener = listener or (lambda progress: None)
        async with AsyncExitStack() as stack:
            if isinstance(content, RemoteFile | RemoteBundle):
                await stack.enter_async_context(self._downloads)
            elif entry.in_memory:
                await stack.enter_async_context(self._copies)
            folder = await stack.enter_async_context(entered_in_thread(self._registry.temporary_folder()))
            listener(PhaseBegun("fetch"))
            with writing(self._registry.backend.scratch):
                source, versions = await _fetch(content, folder, options, self._policy, listener)
            yield replace(source, is_private=True), versions


async def _fetch(
    content: Content, folder: Path, options: Options, policy: Policy, listener: OnProgress
) -> Fetched:
    """Each branch first loads its module on a thread, since loading NumPy would hold up the event loop."""
    path = folder / MODEL_PATH
    if isinstance(content, RemoteFile | RemoteBundle):
        await to_thread.run_sync(import_module, "ingest.sources.remote.download")
        from ingest.sources.remote.download import download

        return await download(content, folder, options.limits, listener)
    if isinstance(content, bytes):
        import aiofiles

        async with aiofiles.open(path, "xb") as file:
            await file.write(content)
        return Source.lone_model(path), {}
    if isinstance(content, AsyncIterable):
        await to_thread.run_sync(import_module, "ingest.wire.stream")
        from ingest.wire.stream import spool

        await spool(_chunks(content), path, options.limits, lambda done, _: listener(BytesDone(done, None)))
        return Source.lone_model(path), {}
    await to_thread.run_sync(import_module, "ingest.job.graph_source")
    from ingest.job.graph_source import source_of_graph

    assert not isinstance(content, Source)
    return await to_thread.run_sync(
        source_of_graph, content, folder, options, policy, from_thread.check_cancelled
    ), {}


async def _chunks(stream: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Tells the stream's own failure from one of the disk that it is written to."""
    try:
        async for chunk in stream:
            yield chunk
    except IngestError:
        raise
    except Exception as error:
        raise IngestError(Code.UNREADABLE, f"the stream broke off: {error!r}") from error
