"""Brings a source that is no local file into a staging folder, where a worker can read it."""

from collections.abc import AsyncIterable, AsyncIterator
from importlib import import_module
from pathlib import Path

import anyio

from ingest.errors import Code, IngestError
from ingest.options import Limits
from ingest.progress import BytesDone, OnProgress
from ingest.sources.entries import Content
from ingest.sources.inputs import Bundle, Input
from ingest.sources.remote_files import RemoteBundle, RemoteFile

_FILE = "model.onnx"


async def fetch(content: Content, folder: Path, limits: Limits, on_progress: OnProgress) -> Input:
    """`folder` is empty, and is removed when the model is done."""
    assert not isinstance(content, Path | Bundle), "what is local is read where it lies"
    if isinstance(content, bytes):
        await anyio.Path(folder, _FILE).write_bytes(content)
        return Input(str(folder / _FILE), "lone-file")
    # The modules below load NumPy, which would hold up the event loop.
    if isinstance(content, RemoteFile | RemoteBundle):
        await anyio.to_thread.run_sync(import_module, "ingest.sources.remote.download")
        from ingest.sources.remote.download import download

        return await download(content, folder, limits, on_progress)
    if isinstance(content, AsyncIterable):
        await anyio.to_thread.run_sync(import_module, "ingest.wire.stream")
        from ingest.wire.stream import spool

        await spool(_chunks(content), folder / _FILE, limits, lambda n, _: on_progress(BytesDone(n, None)))
        return Input(str(folder / _FILE), "lone-file")
    await anyio.to_thread.run_sync(import_module, "ingest.sources.handover")
    from ingest.sources.handover import save_graph

    await anyio.to_thread.run_sync(save_graph, content, folder, anyio.from_thread.check_cancelled)
    return Input(str(folder), "graph")


async def _chunks(stream: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Tells the stream's own failure from one of the disk that it is written to."""
    try:
        async for chunk in stream:
            yield chunk
    except IngestError:
        raise
    except Exception as error:
        raise IngestError(Code.UNREADABLE, f"the stream broke off: {error!r}") from error
