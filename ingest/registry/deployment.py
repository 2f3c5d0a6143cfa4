"""Writes one ONNX file of a version in a model server's layout, or as a NumPy module."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from ingest.buffers import Buffer
from ingest.codegen.numpy_module import module_files
from ingest.errors import Code, IngestError
from ingest.export import linked_onnx
from ingest.export.files import onnx_files
from ingest.export.layouts import LAYOUTS, MODEL_FILE, Deployed
from ingest.ir import Graph
from ingest.options import Dialect, Limits, ServingLayout
from ingest.registry.format.manifest import Manifest
from ingest.registry.original import OriginalFile, relative_path
from ingest.storage.outputs import write_folder
from ingest.wire.model import scan
from ingest.wire.proto import ModelProto
from ingest.wire.scanner import Outline


class _Part(Protocol):
    @property
    def graph(self) -> Graph: ...

    def original_files(self) -> list[OriginalFile]: ...

    def fetching(self) -> AbstractContextManager[None]: ...


def write_layout(
    layout: ServingLayout,
    part: _Part,
    manifest: Manifest,
    out: str | os.PathLike[str],
    dialect: Dialect | None,
    *,
    single_file: bool,
) -> None:
    """With no `dialect`, it holds the original."""
    if layout == "numpy":
        with part.fetching():
            write_folder(out, {name: file.chunks() for name, file in module_files(part.graph).items()})
        return
    files: dict[str, Iterable[Buffer]]
    with part.fetching():
        if dialect is None:
            own, *data_files = part.original_files()
            files = {MODEL_FILE: own.chunks()}
            for file in data_files:
                path = str(relative_path(file.location, MODEL_FILE))
                if path == MODEL_FILE or path.startswith(f"{MODEL_FILE}.outside/"):
                    problem = (
                        f"a server would not find the data file {file.location!r}: export the IR instead"
                    )
                    raise IngestError(Code.DATA_OUTSIDE, problem)
                files[path] = file.chunks()
            outline = scan(own, Limits())
        else:
            files = onnx_files(part.graph, MODEL_FILE, single_file=single_file, dialect=dialect)
            outline = Outline(linked_onnx(part.graph, lambda data: (MODEL_FILE, 0), dialect=dialect), [])
        folder, graph = os.path.basename(os.path.abspath(out)), ModelProto.FromString(outline.skeleton).graph
        model = Deployed(manifest.name, manifest.version, manifest.digest, folder, graph, outline, files)
        write_folder(out, LAYOUTS[layout](model))
