"""Hands a caller's `Graph` to a worker through a folder, since its tensors may lie anywhere."""

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from ingest.ir import DType, Graph, TensorData
from ingest.ir.data import Buffer
from ingest.ir.decode import decode
from ingest.ir.encode import encode
from ingest.ops.catalog import make_operator
from ingest.wire.sources import FileSource


class _Place(msgspec.Struct, array_like=True):
    shape: tuple[int, ...]
    offset: int
    length: int


class _Saved(TensorData):
    __slots__ = ("_file", "_place")

    def __init__(self, dtype: DType, place: _Place, file: FileSource) -> None:
        super().__init__(dtype, place.shape)
        self._place = place
        self._file = file

    def chunks(self) -> Iterator[Buffer]:
        return self._file.windows(self._place.offset, self._place.length)


def save_graph(graph: Graph, folder: Path, checkpoint: Callable[[], None]) -> None:
    """`checkpoint` is called between two writes, and raises to stop them."""
    document = encode(graph)
    places = {}
    with open(folder / "tensors", "xb") as file:
        for key, data in document.tensors.items():
            start = file.tell()
            for chunk in data.chunks():
                checkpoint()
                file.write(chunk)
            places[key] = _Place(data.shape, start, file.tell() - start)
    (folder / "places.json").write_bytes(msgspec.json.encode(places))
    (folder / "graph.json").write_bytes(document.bound(lambda data: data.key))


def load_graph(folder: Path) -> Graph:
    file = FileSource(folder / "tensors", mapped=True)
    places = msgspec.json.decode((folder / "places.json").read_bytes(), type=dict[str, _Place])
    tensors: dict[str, TensorData] = {}

    def find(key: str, dtype: DType, shape: tuple[int, ...]) -> TensorData:
        return tensors.setdefault(key, _Saved(dtype, places[key], file)).reshaped(shape)

    return decode((folder / "graph.json").read_bytes(), make_operator, find)
