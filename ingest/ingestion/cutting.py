"""Cuts a model's files into the segments of a recipe."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import msgspec

from ingest.ir import DType, TensorData
from ingest.ir.data import INLINE_BYTES
from ingest.registry.recipe import MODEL_FILE, FileRecipe, Recipe, Segment
from ingest.store.batch import Batch
from ingest.wire.model import ScannedModel
from ingest.wire.sources import Source
from ingest.wire.tensors import RangeData

_LONGEST_LITERAL = 1 << 16
_LITERAL_BUDGET = 4 << 20  # a recipe is read whole, so past this only the shortest runs stay in it
_BLOB_BYTES = 64 << 20

_Cut = tuple[Segment, Hashable | None]
"""A segment, and the batch's key for the array whose digest it still lacks."""


def batch_key(data: TensorData) -> Hashable:
    """Tensors that name one range of a file in the same way share a key, and are read once."""
    if isinstance(data, RangeData):
        return id(data.source), data.offset, data.dtype, data.shape
    return data.key


class Cutter:
    """Hands `batch` all that the recipe needs from the store, as soon as it is made."""

    def __init__(self, model: ScannedModel, batch: Batch) -> None:
        self._batch = batch
        self._budget = _LITERAL_BUDGET
        tensors: dict[Source, list[RangeData]] = defaultdict(list)
        for data in model.tensors:
            if isinstance(data, RangeData) and data.nbytes > INLINE_BYTES:
                tensors[data.source].append(data)
        files = [(MODEL_FILE, model.source), *sorted(model.data_files.items())]
        self._files = [(name, file.size, list(self._cut(file, tensors[file]))) for name, file in files]

    def recipe(self) -> Recipe:
        """Waits for the batch's digests."""
        return Recipe([FileRecipe(name, size, [*map(self._bound, cuts)]) for name, size, cuts in self._files])

    def _bound(self, cut: _Cut) -> Segment:
        segment, key = cut
        return segment if key is None else msgspec.structs.replace(segment, array=self._batch.digest(key))

    def _cut(self, file: Source, tensors: list[RangeData]) -> Iterator[_Cut]:
        position = 0
        for data in sorted(tensors, key=lambda data: (data.offset, -data.nbytes)):
            if data.offset + data.nbytes > position:  # else earlier tensors cover it
                yield from self._between(file, position, data.offset)
                yield self._stored(data, max(0, position - data.offset))
                position = data.offset + data.nbytes
        yield from self._between(file, position, file.size)

    def _stored(self, data: RangeData, offset: int = 0) -> _Cut:
        self._batch.add(key := batch_key(data), data)
        return Segment(data.nbytes - offset, offset=offset), key

    def _between(self, file: Source, start: int, end: int) -> Iterator[_Cut]:
        """Blobs end at fixed places, so that models which share a data file share most of them."""
        while start < end:
            length = min(end - start, _BLOB_BYTES - start % _BLOB_BYTES)
            content = file.read(start, length) if length <= _LONGEST_LITERAL else None
            if content is not None and content.count(0) == length:
                yield Segment(length), None
            elif content is not None and length <= max(self._budget, INLINE_BYTES):
                self._budget -= length
                yield Segment(length, content), None
            else:
                yield self._stored(RangeData(DType.UINT8, (length,), file, -1, start))
            start += length
