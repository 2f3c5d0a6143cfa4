"""Exports as files and streams. Weights pass through a window at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ingest.buffers import Buffer
from ingest.errors import Code, IngestError
from ingest.export.dialects import Operators, checked_dialect
from ingest.export.rope import Rope
from ingest.export.round_trip import for_export
from ingest.export.writer import Locator, model_rope
from ingest.ir import Graph, TensorData
from ingest.ir.summary import summarize
from ingest.options import ANY_DIALECT, Dialect, Opset
from ingest.storage.outputs import OutputFiles

EMBEDDED_BYTES = 100 << 20
"""Weights of more than this in all go to a data file."""

_PROTOBUF_BYTES = (2 << 30) - 1
_PAGE_BYTES = 4096


class DataFile:
    """Lays tensors out one after the other, each once, aligned so that a runtime can map them."""

    def __init__(self) -> None:
        self.rope = Rope()
        self._offsets: dict[str, int] = {}

    def locator(self, location: str) -> Locator:
        """For a model that names this file `location`."""
        return lambda data: (location, self.offset(data))

    def offset(self, data: TensorData) -> int:
        """Where the tensor starts. One that is new is added."""
        if (key := data.base.key) not in self._offsets:
            self.rope.append(bytes(-self.rope.size % (_PAGE_BYTES if data.nbytes >= _PAGE_BYTES else 64)))
            self._offsets[key] = self.rope.size
            self.rope.append(data)
        return self._offsets[key]


def onnx_rope(
    graph: Graph, locate: Locator, dialect: Dialect = ANY_DIALECT, *, inferred_types: bool = True
) -> Rope:
    """One ONNX file, with its large tensors where `locate` says that they are."""
    rope = model_rope(graph, locate, dialect, inferred_types=inferred_types)
    if rope.size > _PROTOBUF_BYTES:
        raise IngestError(
            Code.LIMIT_EXCEEDED,
            f"one ONNX file holds 2 GiB, and this one needs {rope.size} bytes: use a data file",
        )
    return rope


def stream_onnx(graph: Graph, *, dialect: Dialect = ANY_DIALECT) -> tuple[int, Iterator[Buffer]]:
    """The size and the bytes of the model as a single file."""
    rope = onnx_rope(graph, lambda data: None, dialect)
    return rope.size, rope.chunks()


def linked_onnx(
    graph: Graph, locate: Locator, *, dialect: Dialect = ANY_DIALECT, inferred_types: bool = True
) -> bytes:
    """The bytes of `onnx_rope`."""
    rope = onnx_rope(graph, locate, dialect, inferred_types=inferred_types)
    return b"".join(map(bytes, rope.chunks()))


def onnx_files(
    graph: Graph,
    name: str,
    *,
    single_file: bool = False,
    dialect: Dialect = ANY_DIALECT,
    inferred_types: bool = True,
) -> dict[str, Iterable[Buffer]]:
    """The model as the file `name`, and then large weights as `name.data`."""
    ropes = onnx_ropes(graph, name, single_file=single_file, dialect=dialect, inferred_types=inferred_types)
    return {file: rope.chunks() for file, rope in ropes.items()}


def onnx_ropes(
    graph: Graph,
    name: str,
    *,
    single_file: bool = False,
    dialect: Dialect = ANY_DIALECT,
    inferred_types: bool = True,
) -> dict[str, Rope]:
    """The files of `onnx_files`, before any tensor is read."""
    data_file = DataFile()
    embeds = single_file or sum(data.nbytes for _, data in summarize(graph).weights) <= EMBEDDED_BYTES
    locate = (lambda data: None) if embeds else data_file.locator(f"{name}.data")
    model = onnx_rope(graph, locate, dialect, inferred_types=inferred_types)
    ropes = {name: model, f"{name}.data": data_file.rope}
    return {file: rope for file, rope in ropes.items() if rope.size}


def save(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    opset: Opset = None,
    standard: bool = False,
    operators: Operators | None = None,
    single_file: bool = False,
) -> None:
    """Check a graph, infer its types again, and write it as ONNX. Large weights go to `path.data`."""
    dialect = checked_dialect(opset, standard, operators)
    write_onnx(for_export(graph), path, single_file=single_file, dialect=dialect)


def write_onnx(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    single_file: bool = False,
    dialect: Dialect = ANY_DIALECT,
    inferred_types: bool = True,
) -> None:
    """Write the model to `path`, and large weights to `path.data`. A failure leaves older files alone."""
    path = Path(path)
    files = onnx_files(
        graph, path.name, single_file=single_file, dialect=dialect, inferred_types=inferred_types
    )
    data_file = path.with_name(f"{path.name}.data")
    # Without the model, it is that of another, such as an earlier export that has been renamed.
    if data_file.name in files and os.path.lexists(data_file) and not os.path.lexists(path):
        problem = f"{data_file} exists, and may hold another model's weights: export under another name"
        raise IngestError(Code.NAME_CONFLICT, problem)
    with OutputFiles.beside(path) as outputs:
        for name, chunks in files.items():
            outputs.write(path.with_name(name), chunks)
