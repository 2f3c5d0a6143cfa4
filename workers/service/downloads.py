"""Files as streams: alone, or several in a tar; whole, or a range."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from ingest import Code, IngestError, Model, OriginalFile
from ingest.buffers import STREAM_BYTES, Buffer
from ingest.net.tar import MEDIA_TYPE, Member, tar_pieces
from ingest.registry.format.manifest import MODEL_PATH, own_path
from ingest.registry.original import relative_path
from workers.service.schema import Form

BYTES, TAR = "application/octet-stream", MEDIA_TYPE


class Label(NamedTuple):
    """What the headers say of a download."""

    size: int
    suffix: str = ".onnx"
    media_type: str = BYTES
    part: range | None = None
    """Which of the `size` bytes follow, if a range was asked for."""


class Download(NamedTuple):
    """The content of an answer, which is read only as it is sent."""

    label: Label
    chunks: Iterable[Buffer]
    seek: Callable[[range], Iterable[Buffer]] | None = None
    """Gives a range faster than reading `chunks` from the start does."""

    def only(self, wanted: slice | None) -> "Download":
        if wanted is None or not self.label.size:
            return self
        part = range(self.label.size)[wanted]
        return Download(self.label._replace(part=part), self.within(part))

    def within(self, part: range) -> Iterator[Buffer]:
        if part:
            yield from self.seek(part) if self.seek else _range_of(self.chunks, part)


def narrowed(make: Callable[[], Download], wanted: slice | None) -> Download:
    return make().only(wanted)


def of_bytes(content: bytes) -> Download:
    return Download(Label(len(content)), [content])


def of_stored(
    size: int, chunks: Iterable[Buffer], read: Callable[[int, int], bytes], step: int = STREAM_BYTES
) -> Download:
    """A download of stored bytes. `read` serves ranges, and checks each tensor before it gives any of it."""

    def seek(part: range) -> Iterable[Buffer]:
        return (read(start, min(step, part.stop - start)) for start in part[::step])

    return Download(Label(size), chunks, seek)


def _range_of(chunks: Iterable[Buffer], part: range) -> Iterator[Buffer]:
    start, stop = part.start, part.stop
    for chunk in chunks:
        yield memoryview(chunk)[max(start, 0) : stop]
        start, stop = start - len(chunk), stop - len(chunk)
        if stop <= 0:
            return


def as_tar(files: dict[str, Download]) -> Download:
    members = (Member(path, file.label.size, file) for path, file in files.items())
    pieces = [of_bytes(piece) if isinstance(piece, bytes) else piece for piece in tar_pieces(members)]
    label = Label(sum(piece.label.size for piece in pieces), ".tar", TAR)
    return Download(
        label, (chunk for piece in pieces for chunk in piece.chunks), partial(_range_of_pieces, pieces)
    )


def _range_of_pieces(pieces: list[Download], part: range) -> Iterator[Buffer]:
    start, stop = part.start, part.stop
    for piece in pieces:
        yield from piece.within(range(max(start, 0), min(stop, piece.label.size)))
        start, stop = start - piece.label.size, stop - piece.label.size


def of_file(file: OriginalFile) -> Download:
    """A source file, checked tensor by tensor. Its own digest would fail only after damage was sent."""
    return of_stored(file.size, file.checked_by_tensor(), file.read)


def source_file(model: Model, path: str) -> Download:
    if (file := model.files.get(path)) is None:
        raise IngestError(Code.NOT_FOUND, f"{model.manifest.ref} has no file {path!r}")
    return of_file(file)._replace(label=Label(file.size, ""))


def original(model: Model, part: str | None, form: Form) -> Download:
    if model.manifest.is_bundle and part is None and form != "file":
        return as_tar({path: of_file(file) for path, file in model.files.items()})
    first, *data_files = model.part(part).original_files()
    if form != "tar" and not data_files:
        return of_file(first)
    if form == "file":
        raise IngestError(Code.INVALID_OPTION, f"{model.manifest.ref} has data files: ask for form=tar")
    members = {str(relative_path(file.location, MODEL_PATH)): file for file in data_files}
    files = {own_path(members): first, **members}
    return as_tar({path: of_file(file) for path, file in files.items()})
