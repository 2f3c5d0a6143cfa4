"""The files of a bundle's export: each graph exported under its own name, beside the other files."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from ingest.buffers import Buffer
from ingest.errors import Code, IngestError, naming
from ingest.export.files import DataFile, onnx_rope
from ingest.export.rope import Rope
from ingest.export.writer import Locator
from ingest.options import ANY_DIALECT, Dialect
from ingest.registry.format.manifest import PartManifest
from ingest.registry.original import OriginalFile
from ingest.registry.part import Part


class Exported(NamedTuple):
    """One file of a bundle's export."""

    size: int
    chunks: Iterable[Buffer]


def exported_files(
    parts: Mapping[str, Part],
    files: Mapping[str, OriginalFile],
    *,
    single_file: bool = False,
    dialect: Dialect = ANY_DIALECT,
) -> dict[str, Exported]:
    """The files of a bundle's export, by path."""
    writers = {path: partial(onnx_rope, part.graph, dialect=dialect) for path, part in parts.items()}
    made = bundle_files(parts, files, writers, single_file=single_file)
    return {path: Exported(file.size, file.chunks()) for path, file in made.items()}


def bundle_files(
    parts: Mapping[str, Part],
    files: Mapping[str, OriginalFile],
    writers: Mapping[str, Callable[[Locator], Rope]],
    *,
    single_file: bool = False,
) -> dict[str, OriginalFile | Rope]:
    """A bundle's files by path, with what `writers` give in the place of those parts and their data files.

    A graph's weights stay where loaders expect them: in its data file, or else in itself.
    """
    needed = {
        name for path, part in parts.items() if path not in writers for name in (path, *_data_files(part))
    }
    replaced = {name for path in writers for name in (path, *_data_files(parts[path]))} - needed
    made: dict[str, OriginalFile | Rope] = {
        path: file for path, file in files.items() if path not in replaced
    }
    data_files: dict[str, DataFile] = defaultdict(DataFile)
    for path, write in writers.items():
        with naming(path):
            if single_file or not _data_files(parts[path]):
                try:
                    made[path] = write(lambda data: None)
                    continue
                except IngestError as error:
                    if single_file or error.code is not Code.LIMIT_EXCEEDED:
                        raise
            data_path = _data_path(parts[path], needed | parts.keys(), files)
            location = posixpath.relpath(f"/{data_path}", posixpath.dirname(f"/{path}"))
            made[path] = write(data_files[data_path].locator(location))
    made |= {path: file.rope for path, file in data_files.items()}
    return dict(sorted(made.items()))


def _data_files(part: Part) -> list[str]:
    assert isinstance(part.description, PartManifest)
    return part.description.data_files


def _data_path(part: Part, taken: Container[str], files: Mapping[str, OriginalFile]) -> str:
    """The part's first data file that a runtime would load, or else a name that nothing has."""
    folder = posixpath.dirname(part.path)
    for path in _data_files(part):
        if path.startswith(folder and f"{folder}/") and path not in taken:
            return path
    path = f"{part.path}.data"
    while any(f"{file}/".startswith(f"{path}/") for file in files):
        path += "_"
    return path
