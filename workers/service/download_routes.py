"""The routes that stream a version's content."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

from anyio import fail_after
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Send

from ingest import IngestError
from ingest.buffers import STREAM_BYTES
from ingest.options import Dialect, checked_opset
from ingest.tensor_store.stored_data import StoredData
from ingest.version import VERSION as RELEASE
from workers.logs import log
from workers.service import downloads, reader_tasks
from workers.service.conditions import Conditions
from workers.service.context import Running, Shared
from workers.service.description import streams
from workers.service.downloads import BYTES, TAR, Download, Label
from workers.service.model_routes import VERSION, Opened, PartPath, Pinned
from workers.service.roles import needs
from workers.service.schema import Form

router = APIRouter(tags=["downloads"])


async def _stack() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


_Opset = Annotated[str | None, Query(description="A number from 11 up, or `source`.")]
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
            log.error(error.message, code=str(error.code))


async def _attachment(
    name: str, label: Label, chunks: AsyncIterator[bytes], asked: Conditions
) -> _Attachment:
    """Damage in the first chunk is answered as an error. Later, it cuts the body short of its length."""
    if (part := label.part) is not None and not part:
        headers = {**asked.headers, "Content-Range": f"bytes */{label.size}"}
        raise HTTPException(416, f"the content has {label.size} bytes", headers)
    first = await anext(chunks, b"")

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    file = name.replace("/", "_") + label.suffix
    names = (
        f"filename=\"{quote(file, safe='@')}\"; filename*=UTF-8''{quote(file)}"  # curl reads only the first
    )
    headers = {
        **asked.headers,
        "Content-Length": str(len(part) if part else label.size),
        "Content-Disposition": f"attachment; {names}",
    }
    if part:
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{label.size}"
    return _Attachment(body(), 206 if part else 200, headers, label.media_type)


async def _from_reader(
    name: str, task: Callable[[], Download], asked: Conditions, shared: Shared, stack: AsyncExitStack
) -> Response:
    download = shared.readers.download(partial(downloads.narrowed, task, asked.wanted))
    response = await _attachment(name, *await stack.enter_async_context(download), asked)
    response.stall_seconds = shared.settings.service.stall_seconds  # since others wait for its process
    return response


async def _from_thread(
    name: str, task: Callable[[], Download], asked: Conditions, shared: Shared
) -> Response:
    download = await shared.registry.run(downloads.narrowed, task, asked.wanted)
    return await _attachment(name, download.label, shared.registry.stream(download.chunks), asked)


def _conditions(request: Request, digest: str, *more: str) -> Conditions:
    """The request's preconditions, against an ETag made from `digest` and the request's parameters."""
    given = [*request.path_params.items(), *request.query_params.multi_items()]
    chosen = sorted((key, value) for key, value in given if key not in ("ref", "ticket"))
    return Conditions(request, digest, chosen, *more)


def _tensor_download(content: StoredData | bytes) -> Download:
    if isinstance(content, bytes):
        download = downloads.of_bytes(content)
    else:
        step = content.step or STREAM_BYTES
        download = downloads.of_stored(content.nbytes, content.chunks(), content.read, step)
    return download._replace(label=Label(download.label.size, ".bin"))


@router.get(f"{VERSION}/-/tensors/{{tensor:any_text}}", **streams(BYTES))
@needs("read")
async def get_tensor(version: Pinned, tensor: str, request: Request, shared: Running) -> Response:
    """A tensor's bytes as in ONNX's `raw_data`."""
    found, content = await shared.readers.ask(partial(reader_tasks.tensor, version, tensor))
    task = partial(_tensor_download, content)
    response = await _from_thread(tensor, task, _conditions(request, version.digest, "tensor"), shared)
    response.headers.update({"Tensor-Dtype": found.dtype, "Tensor-Shape": ",".join(map(str, found.shape))})
    return response


@router.get(f"{VERSION}/-/weights/{{digest}}", **streams(BYTES))
@needs("read")
async def get_weight(version: Pinned, digest: str, request: Request, shared: Running) -> Response:
    """A data file of the export with `form=graph`, at the relative path that the export names."""
    content = await shared.readers.ask(partial(reader_tasks.weight, version, digest))
    asked = _conditions(request, version.digest, "weight")
    return await _from_thread(digest, partial(_tensor_download, content), asked, shared)


@router.get(f"{VERSION}/-/files/{{path:any_text}}", **streams(BYTES))
@needs("read")
async def get_file(model: Opened, path: str, request: Request, shared: Running) -> Response:
    """One of the source's files, byte for byte. A browser saves it, and never renders it."""
    asked = _conditions(request, model.manifest.digest, "file")
    task = partial(downloads.source_file, model.blocking, path)
    response = await _from_thread(path.rpartition("/")[2], task, asked, shared)
    response.headers.update({"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"})
    return response


@router.get(f"{VERSION}/-/ir", **streams("application/json"))
@needs("read")
async def get_ir(
    model: Opened, version: Pinned, request: Request, shared: Running, stack: _UntilSent
) -> Response:
    """The IR in its JSON form."""
    # Not the version's digest, which leaves out the warnings that the JSON has.
    asked = _conditions(request, model.manifest.graph_digest, "ir")
    return await _from_reader(version.ref, partial(reader_tasks.ir, version), asked, shared, stack)


@router.get(f"{VERSION}/-/onnx", **streams(BYTES, TAR))
@needs("read")
async def get_export(
    version: Pinned,
    request: Request,
    shared: Running,
    stack: _UntilSent,
    form: Form = "auto",
    opset: _Opset = None,
    standard: Annotated[bool, Query(description="Use only ONNX's own operators.")] = False,
    operators: Annotated[list[str] | None, Query(description="Use only these, separated by commas.")] = None,
) -> Response:
    """The IR as ONNX: one file if it fits, or else a tar. `graph` leaves the weights out."""
    chosen = checked_opset(opset or shared.settings.export_opset)
    asked = _conditions(request, version.digest, "onnx", RELEASE, str(chosen))
    dialect = Dialect(chosen, standard, None if operators is None else frozenset(operators))
    return await _from_reader(
        version.ref, partial(reader_tasks.export, version, form, dialect), asked, shared, stack
    )


@router.get(f"{VERSION}/-/original", **streams(BYTES, TAR))
@needs("read")
async def get_original(
    model: Opened,
    request: Request,
    shared: Running,
    form: Literal["auto", "file", "tar"] = "auto",
    part: PartPath = None,
) -> Response:
    """The source, byte for byte: one file, or a tar if it has data files or is a bundle."""
    asked = _conditions(request, model.manifest.digest, "original")
    task = partial(downloads.original, model.blocking, part, form)
    return await _from_thread(model.manifest.ref, task, asked, shared)
