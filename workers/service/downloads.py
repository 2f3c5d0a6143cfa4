"""Files as streams of even chunks: alone, or several in a tar."""

import tarfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ingest.errors import Code, IngestError
from ingest.ir.data import Buffer
from ingest.registry import Model
from ingest.registry.original import relative_path
from workers.service.schema import Form

CHUNK_BYTES = 1 << 20
MODEL_FILE = "model.onnx"
BYTES, TAR = "application/octet-stream", "application/x-tar"


class Label(NamedTuple):
    size: int
    suffix: str = ".onnx"
    media_type: str = BYTES


class Download(NamedTuple):
    label: Label
    chunks: Iterable[Buffer]


def evenly(parts: Iterable[Buffer]) -> Iterator[bytes]:
    """Small parts are joined, since each chunk costs a trip, and large ones cut, since it is copied."""
    chunk = bytearray()
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            chunk += part[start : start + CHUNK_BYTES]
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    if chunk:
        yield bytes(chunk)


def as_tar(files: dict[str, tuple[int, Iterable[Buffer]]]) -> Download:
    """`files` has the size and the content for each name."""
    parts: list[Iterable[Buffer]] = []
    total = len(end := bytes(2 * tarfile.BLOCKSIZE))
    for name, (size, content) in files.items():
        member = tarfile.TarInfo(name)
        member.size = size
        header, padding = member.tobuf(), bytes(-size % tarfile.BLOCKSIZE)
        parts += [header], content, [padding]
        total += len(header) + size + len(padding)
    return Download(Label(total, ".tar", TAR), (chunk for part in (*parts, [end]) for chunk in part))


def original(model: Model, form: Form) -> Download:
    first, *data_files = model.original_files()
    if form != "tar" and not data_files:
        return Download(Label(first.size), first.chunks())
    if form == "file":
        raise IngestError(Code.INVALID_OPTION, f"{model.manifest.ref} has data files: ask for form=tar")
    members = {str(relative_path(file.location, MODEL_FILE)): file for file in data_files}
    name = MODEL_FILE
    while name in members:
        name = f"_{name}"
    return as_tar({path: (file.size, file.chunks()) for path, file in {name: first, **members}.items()})
