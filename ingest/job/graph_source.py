"""Makes a source of a `Graph`: the ONNX file that it exports to, without a copy of its stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ingest import ops
from ingest.export.files import onnx_ropes
from ingest.export.rope import Rope
from ingest.export.round_trip import at_first_opset, for_export, opsets_to_try
from ingest.ir import DType, Graph, MemoryData, Node, TensorData, Value
from ingest.ir.names import Names
from ingest.job.source import Source
from ingest.options import Dialect, Options, Policy
from ingest.phases.copier import names_in
from ingest.registry.format.manifest import MODEL_PATH
from ingest.tensor_store.stored_data import StoredData
from ingest.wire.files import LocalFile, PiecedFile, SourceFile, StoredRange
from ingest.wire.tensors import RangeData


def source_of_graph(
    graph: Graph, folder: Path, options: Options, policy: Policy, checkpoint: Callable[[], None]
) -> Source:
    """Export the graph, writing to `folder` what is in no registry. `checkpoint` raises to stop that."""
    fresh = for_export(graph, options.limits)
    reshape_views(fresh)
    opsets, maker = opsets_to_try(fresh, policy.max_opset), RopeFiles(folder, checkpoint=checkpoint)
    ropes = at_first_opset(opsets, lambda opset: onnx_ropes(fresh, MODEL_PATH, dialect=Dialect(opset)))
    files = {name: maker.file(rope) for name, rope in ropes.items()}
    return Source.lone_model(files.pop(MODEL_PATH), files)


def reshape_views(graph: Graph) -> None:
    """Make each view of a stored tensor a Reshape of it. As a constant, it would be stored again."""
    for node in graph.nodes:
        for subgraph in node.op.subgraphs():
            reshape_views(subgraph)
    reshapes, names = [], Names(names_in(graph))
    for value in graph.constants:
        data = value.data
        if (
            data
            and data.base is not data
            and isinstance(data.base, StoredData)
            and data.dtype is data.base.dtype
        ):
            stored = Value.constant(names.claim(f"{value.name}/stored"), data.base)
            shape = Value.constant(names.claim(f"{value.name}/shape"), MemoryData.of(data.shape, DType.INT64))
            value.data = None
            reshapes.append(Node(ops.Reshape(), [stored, shape], [value]))
    graph.nodes[:0] = reshapes


class _StoredTensor(SourceFile):
    """The bytes of a tensor in a registry, as a file."""

    def __init__(self, data: StoredData) -> None:
        self._data = data
        self.size = data.nbytes

    def read(self, offset: int, length: int) -> bytes:
        return self._data.peek(offset, length)

    def stored_ranges(self) -> list[StoredRange]:
        return [StoredRange(0, self._data.address, 0, self.size)]

    def check_intact(self) -> None:
        self._data.check_once()


class _Piece(NamedTuple):
    file: SourceFile
    offset: int
    length: int


class _JoinedFile(PiecedFile):
    """Ranges of other files, one after the other."""

    def __init__(self, pieces: list[_Piece]) -> None:
        super().__init__(piece.length for piece in pieces)
        self._pieces = pieces

    def _read_piece(self, number: int, start: int, count: int) -> list[bytes]:
        piece = self._pieces[number]
        return [piece.file.read(piece.offset + start, count)]

    def stored_ranges(self) -> Iterator[StoredRange]:
        for start, piece in zip(self._starts, self._pieces, strict=False):
            for whole in piece.file.stored_ranges():
                yield StoredRange(start, whole.array, piece.offset, piece.length)

    def check_intact(self) -> None:
        for piece in self._pieces:
            piece.file.check_intact()


class RopeFiles:
    """Makes files of ropes. What lies neither in a registry nor in `in_place` is written to `folder`."""

    def __init__(
        self,
        folder: Path,
        *,
        in_place: SourceFile | None = None,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        self._paths = (folder / str(number) for number in count())
        self._in_place = in_place
        self._checkpoint = checkpoint
        self._stored: dict[str, _StoredTensor] = {}

    def file(self, rope: Rope) -> SourceFile:
        ranges: list[tuple[SourceFile | None, int, int]] = []
        with open(path := next(self._paths), "xb") as file:
            for part in rope.parts:
                data = (
                    part.base if isinstance(part, TensorData) and not isinstance(part, StoredData) else part
                )
                if isinstance(data, StoredData):
                    ranges.append(
                        (self._stored.setdefault(data.address, _StoredTensor(data)), 0, data.nbytes)
                    )
                elif isinstance(data, RangeData) and data.source is self._in_place:
                    ranges.append((data.source, data.offset, data.nbytes))
                else:
                    start = file.tell()
                    for chunk in data.chunks() if isinstance(data, TensorData) else [memoryview(data)]:
                        self._checkpoint()
                        file.write(chunk)
                    ranges.append((None, start, file.tell() - start))
        written = LocalFile(path)
        return _JoinedFile(
            [_Piece(file or written, offset, length) for file, offset, length in ranges if length]
        )
