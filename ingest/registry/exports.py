"""The files of a bundle's export: each graph exported under its own name, beside the other files."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ingest.buffers import Buffer
from ingest.errors import Code, IngestError, naming
from ingest.export import DataFile, linked_onnx, stream_onnx
from ingest.options import Opset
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
    opset: Opset = None,
) -> dict[str, Exported]:
    """By path. A graph's weights stay where loaders expect them: in its data file, or else in itself."""
    replaced = {path for part in parts.values() for path in _data_files(part)} | parts.keys()
    made = {path: Exported(file.size, file.chunks()) for path, file in files.items() if path not in replaced}
    data_files: dict[str, DataFile] = defaultdict(DataFile)
    for path, part in parts.items():
        with naming(path):
            if single_file or not _data_files(part):
                try:
                    made[path] = Exported(*stream_onnx(part.graph, opset=opset))
                    continue
                except IngestError as error:
                    if single_file or error.code is not Code.LIMIT_EXCEEDED:
                        raise
            data_path = _data_path(part, parts, files)
            location = posixpath.relpath(f"/{data_path}", posixpath.dirname(f"/{path}"))
            content = linked_onnx(part.graph, data_files[data_path].locator(location), opset=opset)
            made[path] = Exported(len(content), [content])
    made |= {path: Exported(file.rope.size, file.rope.chunks()) for path, file in data_files.items()}
    return dict(sorted(made.items()))


def _data_files(part: Part) -> list[str]:
    assert isinstance(part.description, PartManifest)
    return part.description.data_files


def _data_path(part: Part, parts: Mapping[str, Part], files: Mapping[str, OriginalFile]) -> str:
    """The part's first data file that a runtime would load, or else a name that nothing has."""
    folder = posixpath.dirname(part.path)
    for path in _data_files(part):
        if path.startswith(folder and f"{folder}/") and path not in parts:
            return path
    path = f"{part.path}.data"
    while any(f"{file}/".startswith(f"{path}/") for file in files):
        path += "_"
    return path
