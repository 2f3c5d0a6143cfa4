"""The routes that stream a version's content."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

from anyio import fail_after, to_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import iterate_in_threadpool
from starlette.types import Message, Send

from ingest.errors import IngestError
from ingest.ir.data import Buffer
from ingest.store.arrays import Store
from ingest.store.reading import StoredData
from workers.service import downloads, reading
from workers.service.context import Parts, Running
from workers.service.description import streams
from workers.service.downloads import BYTES, CHUNK_BYTES, TAR, Download, Label, evenly
from workers.service.model_routes import VERSION, Opened, Pinned
from workers.service.schema import Form

log = logging.getLogger("workers")

router = APIRouter(tags=["downloads"])

_ONE_RANGE = re.compile(r"bytes=(?=.*[0-9])([0-9]{0,30})-([0-9]{0,30})")


async def _stack() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


_UntilSent = Annotated[AsyncExitStack, Depends(_stack)]


class _Attachment(StreamingResponse):
    stall_seconds: float | None = None

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with fail_after(self.stall_seconds):
                await send(message)

        try:
            await super().stream_response(send_in_time)
        except TimeoutError:
            log.warning("a download stalled (service.stall_seconds)")
        except IngestError as error:
            log.error(error.message, extra={"code": str(error.code)})


async def _attachment(name: str, label: Label, chunks: AsyncIterator[bytes]) -> _Attachment:
    """Damage in the first chunk is answered as an error. Later, it cuts the body short of its length."""
    first = await anext(chunks, b"")

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    file = name.replace("/", "_") + label.suffix
    names = (
        f"filename=\"{quote(file, safe='@')}\"; filename*=UTF-8''{quote(file)}"  # curl reads only the first
    )
    headers = {"Content-Length": str(label.size), "Content-Disposition": f"attachment; {names}"}
    return _Attachment(body(), headers=headers, media_type=label.media_type)


async def _from_reader(
    name: str, task: Callable[[], Download], parts: Parts, stack: AsyncExitStack
) -> Response:
    response = await _attachment(name, *await stack.enter_async_context(parts.readers.download(task)))
    response.stall_seconds = parts.settings.service.stall_seconds  # since others wait for its process
    return response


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


@router.get(f"{VERSION}/-/tensors/{{tensor:any_text}}", **streams(BYTES))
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
    return await _from_reader(version.ref, partial(reading.ir, version), parts, stack)


@router.get(f"{VERSION}/-/onnx", **streams(BYTES, TAR))
async def get_export(version: Pinned, parts: Running, stack: _UntilSent, form: Form = "auto") -> Response:
    """The IR as ONNX: one file if it fits, or else a tar. `graph` leaves the weights out."""
    return await _from_reader(version.ref, partial(reading.export, version, form), parts, stack)


@router.get(f"{VERSION}/-/original", **streams(BYTES, TAR))
async def get_original(model: Opened, form: Literal["auto", "file", "tar"] = "auto") -> Response:
    """The source, byte for byte: one file, or a tar if it has data files."""
    label, chunks = await to_thread.run_sync(downloads.original, model, form)
    return await _attachment(model.manifest.ref, label, iterate_in_threadpool(evenly(chunks)))
