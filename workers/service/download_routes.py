"""The routes that stream a version's content."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response

from ingest.buffers import STREAM_BYTES
from ingest.options import Dialect, checked_opset
from ingest.registry.format.documents import digest_of
from ingest.tensor_store.stored_data import StoredData
from ingest.version import VERSION as RELEASE
from workers.service import downloads, reader_tasks
from workers.service.context import Running
from workers.service.description import streams
from workers.service.downloads import BYTES, TAR, Download, Label
from workers.service.model_routes import VERSION, Opened, PartPath, Pinned
from workers.service.responder import Responder
from workers.service.roles import needs
from workers.service.schema import DryRun, Form

router = APIRouter(tags=["downloads"])

_gives_download = partial(streams, or_gives=DryRun)
_Responder = Annotated[Responder, Depends()]
_Opset = Annotated[str | None, Query(description="A number from 11 up, or `source`.")]


def _name(ref: str, part: str | None, *kind: str) -> str:
    """A file name, without its suffix, that no other download of the version has."""
    return ".".join(filter(None, (ref, part and part.removesuffix(".onnx"), *kind)))


def _export_kind(dialect: Dialect, form: Form) -> list[str]:
    listed = dialect.operators and digest_of(",".join(sorted(dialect.operators)).encode())[:8]
    return [
        f"opset-{dialect.opset}" if dialect.opset else "export",
        "standard" if dialect.standard else "",
        f"operators-{listed}" if listed else "",
        "graph" if form == "graph" else "",
    ]


def _tensor_download(content: StoredData | bytes) -> Download:
    if isinstance(content, bytes):
        download = downloads.of_bytes(content)
    else:
        step = content.step or STREAM_BYTES
        download = downloads.of_stored(content.nbytes, content.chunks(), content.read, step)
    return download._replace(label=Label(download.label.size, ".bin"))


@router.get(f"{VERSION}/-/tensors/{{tensor:any_text}}", **_gives_download(BYTES))
@needs("read")
async def get_tensor(version: Pinned, tensor: str, responder: _Responder, shared: Running) -> Response:
    """A tensor's bytes as in ONNX's `raw_data`."""
    found, content = await shared.readers.ask(partial(reader_tasks.tensor, version, tensor))
    task = partial(_tensor_download, content)
    response = await responder.from_thread(tensor, task, responder.conditions(version.digest, "tensor"))
    response.headers.update({"Tensor-Dtype": found.dtype, "Tensor-Shape": ",".join(map(str, found.shape))})
    return response


@router.get(f"{VERSION}/-/weights/{{digest}}", **_gives_download(BYTES))
@needs("read")
async def get_weight(version: Pinned, digest: str, responder: _Responder, shared: Running) -> Response:
    """A data file of the export with `form=graph`, at the relative path that the export names."""
    content = await shared.readers.ask(partial(reader_tasks.weight, version, digest))
    asked = responder.conditions(version.digest, "weight")
    return await responder.from_thread(digest, partial(_tensor_download, content), asked)


@router.get(f"{VERSION}/-/files/{{path:any_text}}", **_gives_download(BYTES))
@needs("read")
async def get_file(model: Opened, path: str, responder: _Responder) -> Response:
    """One of the source's files, byte for byte. A browser saves it, and never renders it."""
    asked = responder.conditions(model.manifest.digest, "file")
    task = partial(downloads.source_file, model.blocking, path)
    name = path.rpartition("/")[2]  # a data file must keep its name, or its model would not find it
    has_namesake = any(
        file.path != path and file.path.rpartition("/")[2] == name for file in model.manifest.files
    )
    response = await responder.from_thread(path if has_namesake else name, task, asked)
    response.headers.update({"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"})
    return response


@router.get(f"{VERSION}/-/ir", **_gives_download("application/json"))
@needs("read")
async def get_ir(model: Opened, version: Pinned, responder: _Responder) -> Response:
    """The IR in its JSON form."""
    # Not the version's digest, which leaves out the warnings that the JSON has.
    asked = responder.conditions(model.manifest.graph_digest, "ir")
    return await responder.from_reader(
        _name(version.ref, version.part), partial(reader_tasks.ir, version), asked
    )


@router.get(f"{VERSION}/-/onnx", **_gives_download(BYTES, TAR))
@needs("read")
async def get_export(
    version: Pinned,
    responder: _Responder,
    shared: Running,
    form: Form = "auto",
    opset: _Opset = None,
    standard: Annotated[bool, Query(description="Use only ONNX's own operators.")] = False,
    operators: Annotated[list[str] | None, Query(description="Use only these, separated by commas.")] = None,
) -> Response:
    """The IR as ONNX: one file if it fits, or else a tar. `graph` leaves the weights out."""
    chosen = checked_opset(opset or shared.settings.export_opset)
    asked = responder.conditions(version.digest, "onnx", RELEASE, str(chosen))
    dialect = Dialect(chosen, standard, None if operators is None else frozenset(operators))
    name = _name(version.ref, version.part, *_export_kind(dialect, form))
    return await responder.from_reader(name, partial(reader_tasks.export, version, form, dialect), asked)


@router.get(f"{VERSION}/-/numpy", **_gives_download(TAR))
@needs("read")
async def get_numpy_module(version: Pinned, responder: _Responder) -> Response:
    """A tar with `model.py`, which needs only NumPy to run, and the weights that it maps."""
    asked = responder.conditions(version.digest, "numpy", RELEASE)
    task = partial(reader_tasks.numpy_module, version)
    return await responder.from_reader(_name(version.ref, version.part, "numpy"), task, asked)


@router.get(f"{VERSION}/-/original", **_gives_download(BYTES, TAR))
@needs("read")
async def get_original(
    model: Opened,
    responder: _Responder,
    form: Literal["auto", "file", "tar"] = "auto",
    part: PartPath = None,
) -> Response:
    """The source, byte for byte: one file, or a tar if it has data files or is a bundle."""
    asked = responder.conditions(model.manifest.digest, "original")
    task = partial(downloads.original, model.blocking, part, form)
    return await responder.from_thread(_name(model.manifest.ref, part), task, asked)
