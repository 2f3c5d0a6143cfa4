"""Recognises what a caller gave as a source, and expands it to the models that it stands for."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias, TypeGuard

import anyio
import msgspec

from ingest.errors import Code, IngestError, printable, unreadable
from ingest.job.source import Source
from ingest.sources.folders import companions_of, files_around, walk
from ingest.sources.naming import name_in_folder, name_of_file
from ingest.sources.remote_files import RemoteBundle, RemoteFile
from ingest.sources.selection import USUAL_DATA_SUFFIXES, Selection, home_of

if TYPE_CHECKING:
    from ingest.ir import Graph
    from ingest.wire.proto import ModelProto

ExpandUrl: TypeAlias = "Callable[[str, Selection], Iterator[Entry]]"
Content: TypeAlias = "Source | RemoteFile | RemoteBundle | bytes | AsyncIterable[bytes] | Graph"
_Bytes: TypeAlias = "bytes | bytearray | memoryview | IO[bytes] | AsyncIterable[bytes]"
Given: TypeAlias = "str | Source | os.PathLike[str] | _Bytes | ModelProto | Graph"
"""A source as a caller gives it."""

_CHUNK_BYTES = 1 << 20
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


class Entry(msgspec.Struct):
    """One model among those that a caller's path, URL or other argument stands for."""

    source: str
    """What results call it. It holds no secret."""
    name: str
    """Empty if the source suggests none."""
    content: Content | IngestError
    """Where its files are, or why there is nothing to take."""
    size: int | None = None
    in_memory: bool = False
    is_copy: bool = False
    """The content stands in for `source`, and will not be there for a later run."""
    left_out: tuple[str, ...] = ()
    """The absolute paths or URLs of files that came with it, and that it takes only as data files."""

    @property
    def is_bundle(self) -> bool:
        content = self.content
        return isinstance(content, RemoteBundle) or (isinstance(content, Source) and content.is_bundle)

    @property
    def folder(self) -> str:
        """The absolute path or URL of the model's folder."""
        place = self.local_path or self.source
        return place if self.is_bundle else home_of(place)

    @property
    def local_path(self) -> str | None:
        """The absolute path of a local file or folder."""
        return self.content.local_path if isinstance(self.content, Source) else None

    @property
    def lasting_path(self) -> str | None:
        """The `local_path`, if a later run will find the model there."""
        return None if self.is_copy else self.local_path

    @property
    def chosen_files(self) -> tuple[str, ...]:
        """The paths of the files that were chosen for the model, before any was read."""
        return tuple(self.content.files) if isinstance(self.content, Source | RemoteBundle) else ()

    @property
    def origin(self) -> str:
        """What the manifest records."""
        if isinstance(self.content, RemoteFile | RemoteBundle):
            return printable(self.content.url)
        return printable(self.lasting_path or self.source)


def is_url(source: Given) -> TypeGuard[str]:
    return isinstance(source, str) and bool(_URL.match(source.lstrip()))


def expand(source: Given, selection: Selection, registry: Path, expand_url: ExpandUrl) -> Iterator[Entry]:
    """At least one entry, lazily. This blocks, so the pipeline runs it on a thread."""
    if is_url(source):
        yield from expand_url(source.strip(), selection)
    elif isinstance(source, Source):
        size = source.size_of(source.files)
        yield Entry(source.local_path or "<source>", "", source, size, left_out=left_out_of(source))
    elif isinstance(source, str | os.PathLike):
        given = os.fsdecode(source)
        if os.path.isdir(given):
            yield from _folder(given, selection, registry)
        else:
            yield _given_file(given)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield Entry("<bytes>", "", content := bytes(source), len(content), in_memory=True)
    elif isinstance(source, AsyncIterable):
        yield Entry("<stream>", "", source)
    elif (ir := sys.modules.get("ingest.ir")) and isinstance(source, ir.Graph):
        yield Entry("<graph>", "", source, in_memory=True)
    elif is_proto(source):
        yield _proto(source)
    elif is_open_file(source):
        yield _open_file(source)
    else:
        kinds = "a path, a URL, bytes, a file in binary mode, an async byte stream, a ModelProto or a Graph"
        raise TypeError(f"a source is {kinds}, not {type(source).__name__}")


def is_proto(source: object) -> TypeGuard[ModelProto]:
    return getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto"


def is_open_file(source: object) -> TypeGuard[IO[bytes]]:
    return (
        hasattr(source, "read") and not hasattr(source, "encoding") and not isinstance(source, AsyncIterable)
    )


def _proto(model: ModelProto) -> Entry:
    from google.protobuf.message import EncodeError

    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError):
        problem = (
            "a ModelProto of over 2 GiB cannot be serialised: save it with external data, and add the file"
        )
        return Entry("<proto>", "", IngestError(Code.LIMIT_EXCEEDED, problem))
    return Entry("<proto>", "", content, len(content), in_memory=True)


def _open_file(file: IO[bytes]) -> Entry:
    """One that is just a whole file on disk is read there, with its data files."""

    async def chunks() -> AsyncIterator[bytes]:
        while chunk := await anyio.to_thread.run_sync(file.read, _CHUNK_BYTES, abandon_on_cancel=True):
            yield chunk

    with suppress(OSError, ValueError):
        is_plain = isinstance(file, io.BufferedReader | io.FileIO) and isinstance(file.name, str)
        if is_plain and file.tell() == 0 and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            return _given_file(file.name)
    return Entry("<stream>", "", chunks())


def left_out_of(source: Source) -> tuple[str, ...]:
    """The absolute paths of the files that lie with a source, and are not among its own."""
    if source.local_path is None or source.is_bundle:
        return tuple(f"{source.local_path}/{path}" for path in source.skipped)
    return companions_of(source.local_path)


def _given_file(given: str) -> Entry:
    entry = _file(given, name_of_file(Path(given).absolute()))
    if entry.local_path:
        entry.left_out = companions_of(entry.local_path)
    return entry


def _file(given: str, name: str) -> Entry:
    path = Path(given).absolute()
    try:
        size = os.stat(given).st_size
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return Entry(given, name, IngestError(Code.NOT_FOUND, "there is no such file or folder"))
    except OSError as error:
        return Entry(given, name, unreadable(given, error))
    for suffix in USUAL_DATA_SUFFIXES:  # only to start the large models first
        with suppress(OSError):
            size += os.stat(given + suffix).st_size
    return Entry(given, name, Source.local_model(path), size)


def _folder(given: str, selection: Selection, registry: Path) -> Iterator[Entry]:
    root, empty, homes = Path(os.path.abspath(given)), True, set()
    for relative, error in walk(Path(given), selection, avoid=registry):
        empty, source = False, os.path.join(given, relative)
        if error is None:
            homes.add(home_of(relative))
            yield _file(source, name_in_folder(root, relative))
        else:
            yield Entry(source, relative, unreadable(source, error))
    if empty:
        yield no_onnx_file(given, selection)
    else:
        selection.left_out.found(files_around(Path(given).absolute(), homes, selection, registry))


def no_onnx_file(folder: str, selection: Selection) -> Entry:
    which = " that the patterns select" if selection.has_patterns else ""
    return Entry(folder, "", IngestError(Code.NOT_FOUND, f"the folder has no .onnx file{which}"))
