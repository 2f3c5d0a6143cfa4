"""The routes that stream a version's content."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

from anyio import to_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import iterate_in_threadpool

from ingest.ir.data import Buffer
from ingest.store.arrays import Store
from ingest.store.reading import StoredData
from workers.service import downloads, reading
from workers.service.context import Running
from workers.service.downloads import BYTES, CHUNK_BYTES, TAR, Label, evenly
from workers.service.messages import streams
from workers.service.model_routes import VERSION, Opened, Pinned
from workers.service.schema import Form

router = APIRouter(tags=["downloads"])

_ONE_RANGE = re.compile(r"bytes=(?=.*[0-9])([0-9]{0,30})-([0-9]{0,30})")


async def _stack() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


_UntilSent = Annotated[AsyncExitStack, Depends(_stack)]


async def _attachment(name: str, label: Label, chunks: AsyncIterator[bytes]) -> StreamingResponse:
    """Damage in the first chunk is answered as an error. Later, it cuts the body short of its length."""
    first = await anext(chunks, b"")

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    file = quote(name.replace("/", "_") + label.suffix, safe="")
    headers = {
        "Content-Length": str(label.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{file}",
    }
    return StreamingResponse(body(), headers=headers, media_type=label.media_type)


def _wanted_range(header: str | None, size: int) -> range | None:
    """None for the whole, which is also a valid answer to several ranges or a malformed one."""
    if not (found := _ONE_RANGE.fullmatch(header or "")):
        return None
    first, last = found.groups()
    if not first:
        wanted = range(max(size - int(last), 0), size)
    else:
        wanted = range(int(first), min(int(last) + 1, size) if last else size)
    if not wanted:
        raise HTTPException(416, f"the tensor has {size} bytes", {"Content-Range": f"bytes */{size}"})
    return wanted


def _tensor_bytes(store: Store, content: str | bytes, part: range | None) -> Iterable[Buffer]:
    if isinstance(content, bytes):
        yield content if part is None else content[part.start : part.stop]
    elif part is None:
        yield from StoredData.open(store, content).chunks()
    else:
        data = StoredData.open(store, content)
        step = data.layout.chunk_bytes if data.layout.compressed_bytes else CHUNK_BYTES
        for start in part[::step]:
            yield data.read(start, min(step, part.stop - start))


@router.get(f"{VERSION}/-/tensors/{{tensor:path}}", **streams(BYTES))
async def get_tensor(
    version: Pinned, tensor: str, parts: Running, wanted: Annotated[str | None, Header(alias="Range")] = None
) -> Response:
    """A tensor's bytes as in ONNX's `raw_data`, or with status 206 one range of them."""
    found, content = await parts.readers.ask(partial(reading.tensor, version, tensor))
    part = _wanted_range(wanted, found.nbytes)
    chunks = iterate_in_threadpool(evenly(_tensor_bytes(parts.registry.store, content, part)))
    response = await _attachment(tensor, Label(len(part) if part else found.nbytes, ".bin"), chunks)
    shape = ",".join(map(str, found.shape))
    response.headers.update({"Accept-Ranges": "bytes", "Tensor-Dtype": found.dtype, "Tensor-Shape": shape})
    if part:
        response.status_code = 206
        response.headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{found.nbytes}"
    return response


@router.get(f"{VERSION}/-/ir", **streams("application/json"))
async def get_ir(version: Pinned, parts: Running, stack: _UntilSent) -> Response:
    """The IR in its JSON form."""
    download = parts.readers.download(partial(reading.ir, version))
    return await _attachment(version.ref, *await stack.enter_async_context(download))


@router.get(f"{VERSION}/-/onnx", **streams(BYTES, TAR))
async def get_export(version: Pinned, parts: Running, stack: _UntilSent, form: Form = "auto") -> Response:
    """The IR as ONNX: one file if it fits, or else a tar. `graph` leaves the weights out."""
    download = parts.readers.download(partial(reading.export, version, form))
    return await _attachment(version.ref, *await stack.enter_async_context(download))


@router.get(f"{VERSION}/-/original", **streams(BYTES, TAR))
async def get_original(model: Opened, form: Literal["auto", "file", "tar"] = "auto") -> Response:
    """The source, byte for byte: one file, or a tar if it has data files."""
    label, chunks = await to_thread.run_sync(downloads.original, model, form)
    return await _attachment(model.manifest.ref, label, iterate_in_threadpool(evenly(chunks)))
