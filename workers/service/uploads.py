"""Writes a request's body into a job's folder: one file, a tar stream or a multipart form."""

import gzip
import io
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from errno import EEXIST, EISDIR, ENAMETOOLONG, ENOTDIR
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, MultipartState, parse_options_header

from ingest import Code, IngestError, ModelWarning
from ingest.client.splices import HEADER, Splicing
from ingest.registry.format.manifest import MODEL_PATH
from ingest.sources.selection import Selection, is_onnx_or_data
from ingest.storage.files import sync, writing
from ingest.tensor_store.arrays import Store
from workers.service.downloads import CHUNK_BYTES, TAR
from workers.service.messages import invalid

GZIP, MULTIPART = "application/gzip", "multipart/form-data"

_GZIP_MAGIC = b"\x1f\x8b"  # no protobuf starts so
_MOST_MEMBERS = 20_000
_DEEPEST = 32
_FILES_LISTED = 50
_ANY = Selection()


class UploadRequest(NamedTuple):
    """The content type and the query parameters of an upload."""

    content_type: str
    file: str | None
    bundle: bool
    source: str | None = None
    mark: str | None = None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"the upload is over the limit of {limit} bytes (service.upload_bytes): have it raised"
        raise IngestError(Code.LIMIT_EXCEEDED, message)


class _Stream(io.RawIOBase):
    """A file over `pull`, which gives whole chunks, and b"" at the end."""

    def __init__(self, pull: Callable[[], bytes], limit: int) -> None:
        self._pull = pull
        self._limit = limit
        self._chunk = io.BytesIO(first := pull())
        self.start = first[: tarfile.BLOCKSIZE]
        self.count = 0
        self.headers_end: int | None = None
        """Set while tarfile reads headers, since it holds them in memory whatever size they claim."""

    def read(self, size: int = -1) -> bytes:
        if not (data := self._chunk.read(size)):
            self._chunk = io.BytesIO(self._pull())
            data = self._chunk.read(size)
        self.count += len(data)
        check_size(self.count, self._limit)
        if self.headers_end is not None and self.count > self.headers_end:
            raise invalid("a header of the tar stream is too long")
        return data


class _Folder:
    """An upload's folder. It holds no links, so a member's name cannot lead out of it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._members = 0
        self._names_its_root = False
        self.files: list[PurePosixPath] = []

    def admit(self, name: str) -> PurePosixPath:
        self._members += 1
        if self._members > _MOST_MEMBERS:
            raise IngestError(Code.LIMIT_EXCEEDED, f"an upload may have {_MOST_MEMBERS} members")
        member = PurePosixPath(name)
        self._names_its_root |= not member.parts
        if member.is_absolute() or ".." in member.parts:
            raise invalid(f"the member {name!r} lies outside the upload")
        if not name.isprintable() or len(member.parts) > _DEEPEST:
            raise invalid(f"the member {name!r} must have a printable name of at most {_DEEPEST} parts")
        return member

    def create(self, name: str) -> BinaryIO:
        self.files.append(member := self.admit(name))
        try:
            (self._path / member).parent.mkdir(parents=True, exist_ok=True)
            return open(self._path / member, "xb")
        except OSError as error:
            if error.errno in (EEXIST, EISDIR, ENOTDIR, ENAMETOOLONG):
                raise invalid(f"the member {name!r} cannot be unpacked: {error.strerror}") from None
            raise

    def model(self, wanted: str | None) -> PurePosixPath:
        if wanted is not None:
            found = [file for file in self.files if file == PurePosixPath(wanted)]
        elif len(found := self.files) > 1:
            found = [file for file in found if file.suffix.lower() == ".onnx" and file.name[0] != "."]
        if len(found) != 1:
            what = f"{len(found)} .onnx files" if wanted is None else f"no file {wanted!r}"
            remedy = "send one model at a time, or all as a bundle" if found else "send the model's own file"
            raise invalid(f"the upload has {what}: {remedy} (in the API: ?file=PATH or ?bundle=true)")
        return found[0]

    def bundle(self) -> PurePosixPath:
        """The folder that wraps all the files, as `tar c folder` gives. `tar c .` and `onnx/` have none."""
        if self._names_its_root or not self.files:
            return PurePosixPath()
        shown = [file for file in self.files if _ANY.takes(file.name)] or self.files
        wrapper = PurePosixPath(posixpath.commonpath([file.parent for file in shown]))
        is_graphs_only = wrapper.name == "onnx" and all(is_onnx_or_data(file.name) for file in shown)
        return wrapper.parent if is_graphs_only else wrapper

    def make_durable(self) -> None:
        sync({self._path / path for file in self.files for path in (file, *file.parents)})


def receive(pull: Callable[[], bytes], path: Path, limit: int, request: UploadRequest, store: Store) -> str:
    """Unpacks a body into the new folder `path`, and returns the model's path within it. This blocks."""
    media_type, parameters = parse_options_header(request.content_type)
    kind, folder = media_type.decode("latin-1").lower(), _Folder(path)
    with writing(path.parent):
        path.mkdir()
        try:
            body = _Stream(pull, limit)
            if kind == GZIP or body.start.startswith(_GZIP_MAGIC):
                body = _Stream(partial(gzip.GzipFile(fileobj=body, mode="rb").read, CHUNK_BYTES), limit)
            if kind == MULTIPART:
                _unpack_form(body, parameters.get(b"boundary", b""), folder)
            elif kind == TAR or _is_tar_header(body.start):
                _unpack_tar(body, folder, limit, store)
            else:
                with folder.create(request.file or MODEL_PATH) as file:
                    shutil.copyfileobj(body, file, CHUNK_BYTES)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise invalid(f"the body is no valid gzip: {error}") from None
        except tarfile.TarError as error:
            raise invalid(f"the body is no valid tar: {error}") from None
        except FormParserError as error:
            raise invalid(f"the body is no valid form: {error}") from None
        model = folder.bundle() if request.bundle else folder.model(request.file)
        folder.make_durable()
    return str(model)


def files_in(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()]


def left_out(path: Path, model: str, data_files: Callable[[], Iterable[str]]) -> list[ModelWarning]:
    """A warning about the files of the upload in `path` that the version of `model` lacks, if any."""
    found = (str(file.relative_to(path)) for file in files_in(path))
    if others := {file for file in found if file != model and _ANY.takes(file)}:
        others -= {posixpath.normpath(PurePosixPath(model).parent / file) for file in data_files()}
    if not (files := sorted(others)):
        return []
    more = f" and {len(files) - _FILES_LISTED} more" if len(files) > _FILES_LISTED else ""
    message = (
        f"not stored: {', '.join(files[:_FILES_LISTED])}{more}. A bundle keeps all (in the API: ?bundle=true)"
    )
    return [ModelWarning(Code.LEFT_OUT, message)]


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _unpack_tar(body: _Stream, folder: _Folder, limit: int, store: Store) -> None:
    body.headers_end, unpacked = CHUNK_BYTES, 0
    try:
        with tarfile.open(fileobj=body, mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                body.headers_end = None
                if member.isdir():
                    folder.admit(member.name)
                elif member.isreg() and not member.issparse() and (content := archive.extractfile(member)):
                    text = member.pax_headers.get(HEADER)
                    splicing = None if text is None else msgspec.json.decode(text, type=Splicing)
                    check_size(
                        unpacked := unpacked + member.size + (splicing.nbytes if splicing else 0), limit
                    )
                    with folder.create(member.name) as file:
                        if splicing is None:
                            shutil.copyfileobj(content, file, CHUNK_BYTES)
                        elif not splicing.join(content, store, file):
                            raise invalid(
                                f"the member {member.name!r} does not have the digest that it states"
                            )
                else:
                    kinds = "a link, a device or a sparse file"
                    raise invalid(f"the member {member.name!r} is {kinds}: pack plain files, with `tar ch`")
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                body.headers_end = body.count + CHUNK_BYTES
    except (ValueError, RecursionError) as error:  # from numbers in extended headers, and chains of them
        raise tarfile.ReadError(error) from None
    body.headers_end = None
    while body.read(CHUNK_BYTES):  # an upload counts only when all of it has come, gzip's checksum too
        pass


def _unpack_form(body: _Stream, boundary: bytes, folder: _Folder) -> None:
    if not boundary:
        raise FormParserError("its type names no boundary")
    field, value = bytearray(), bytearray()
    headers: dict[bytes, bytes] = {}
    file: BinaryIO

    def end_header() -> None:
        headers[bytes(field).lower()] = bytes(value)
        field.clear()
        value.clear()

    def begin_file() -> None:
        nonlocal file
        _, parameters = parse_options_header(headers.pop(b"content-disposition", b""))
        if not (name := parameters.get(b"filename")):
            raise invalid("every part of the form must be a file with a filename")
        file = part.enter_context(folder.create(name.decode(errors="surrogateescape")))

    def write(data: bytes, start: int, end: int) -> None:
        file.write(data[start:end])

    with ExitStack() as part:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": headers.clear,
                "on_header_field": lambda data, start, end: field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_headers_finished": begin_file,
                "on_part_data": write,
                "on_part_end": part.close,
            },
        )
        while chunk := body.read(CHUNK_BYTES):
            parser.write(chunk)
    if parser.state != MultipartState.END:
        raise FormParserError("it ends before its last boundary")
