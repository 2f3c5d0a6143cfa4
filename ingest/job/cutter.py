"""Reads a version's files once from end to end: for their digests, their recipes and their tensors.

All three come from one copy of the bytes, so they agree even if a file is written to meanwhile.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

from blake3 import blake3

from ingest.buffers import Buffer
from ingest.ir import DType, TensorData
from ingest.ir.data import INLINE_BYTES
from ingest.registry.format.recipe import Segment
from ingest.tensor_store.tensor_writer import TensorWriter
from ingest.wire.files import SourceFile
from ingest.wire.tensors import RangeData

_LONGEST_LITERAL = 1 << 16
_LITERAL_BUDGET = 4 << 20  # a recipe is read whole, so past this only the shortest runs stay in it
_BLOB_BYTES = 64 << 20
_BLOCK_BYTES = 4 << 20
_SMALL_RAW_DATA = re.compile(rb"\x4a[\x80-\xff][\x01-\x08]")  # the field's tag, and a length of 128 to 1151


def range_key(data: RangeData) -> Hashable:
    """Tensors that name one range of a file in the same way share it, and are read once."""
    return data.offset, data.dtype, data.shape


class CutFile(NamedTuple):
    """A file that has been read, and whose tensors the writer has."""

    size: int
    digest: str
    segments: list[Segment]
    tensors: dict[Hashable, str]
    """The digests of the tensors that became segments, by `range_key`."""


class _Copied(RangeData):
    """A range that is read again in small copies, where a mapping would count twice toward memory."""

    __slots__ = ()

    def chunks(self) -> Iterator[Buffer]:
        end = self.offset + self.nbytes
        for start in range(self.offset, end, _BLOCK_BYTES):
            yield self.source.read(start, min(_BLOCK_BYTES, end - start))


class _Reader:
    """A file from its start, in blocks that a `helper` hashes while the caller uses them."""

    def __init__(self, file: SourceFile, helper: ThreadPoolExecutor, checkpoint: Callable[[], None]) -> None:
        self.file = file
        self.position = 0
        self._helper = helper
        self._checkpoint = checkpoint
        self._hasher = blake3()
        self._hashing: Future[blake3] | None = None
        self._block = memoryview(b"")

    def take(self, length: int) -> Iterator[memoryview]:
        while length:
            if not self._block:
                self._block = self._next_block()
            part, self._block = self._block[:length], self._block[length:]
            self.position += len(part)
            length -= len(part)
            yield part

    def _next_block(self) -> memoryview:
        self._checkpoint()
        block = self.file.read(self.position, _BLOCK_BYTES)
        if self._hashing:
            self._hashing.result()
        if len(block) < _BLOCK_BYTES:
            self._hasher.update(block)
        else:
            self._hashing = self._helper.submit(self._hasher.update, block)
        return memoryview(block)

    def digest(self) -> str:
        if self._hashing:
            self._hashing.result()
        return self._hasher.hexdigest()


class Cutter:
    """Cuts the files of one job into tensors and blobs for the store, and literals for the recipe."""

    def __init__(self, writer: TensorWriter, helper: ThreadPoolExecutor) -> None:
        self._writer = writer
        self._helper = helper
        self._budget = _LITERAL_BUDGET

    def cut(self, file: SourceFile, tensors: Iterable[TensorData], *, has_graph: bool) -> CutFile:
        """Hand the writer all that the file's recipe needs in the store. `tensors` are those in the file."""
        reader = _Reader(file, self._helper, self._writer.checkpoint)
        segments: list[Segment] = []
        digests: dict[Hashable, str] = {}
        ranges = [data for data in tensors if isinstance(data, RangeData) and data.nbytes > INLINE_BYTES]
        longest = _LONGEST_LITERAL if has_graph or ranges else INLINE_BYTES
        for data in sorted(ranges, key=lambda data: (data.offset, -data.nbytes)):
            if data.offset >= reader.position:  # else it overlaps an earlier one
                segments += self._between(reader, data.offset, longest)
                digests[range_key(data)] = self._stored(reader, data.dtype, data.shape)
                segments.append(Segment(data.nbytes, array=digests[range_key(data)]))
        segments += self._between(reader, file.size, longest)
        return CutFile(file.size, reader.digest(), segments, digests)

    def _stored(self, reader: _Reader, dtype: DType, shape: tuple[int, ...]) -> str:
        data = _Copied(dtype, shape, reader.file, -1, reader.position)
        return self._writer.add_read(data, data.nbytes, reader.take(data.nbytes))

    def _between(self, reader: _Reader, end: int, longest: int) -> Iterator[Segment]:
        """Segments for the bytes up to `end`. Blobs end at multiples of 64 MiB, so models can share them."""
        while (start := reader.position) < end:
            length = min(end - start, _BLOB_BYTES - start % _BLOB_BYTES)
            if length > _LONGEST_LITERAL:
                yield Segment(length, array=self._stored(reader, DType.UINT8, (length,)))
            elif (content := b"".join(reader.take(length))).count(0) == length:
                yield Segment(length)
            elif length <= max(min(self._budget, longest), INLINE_BYTES):
                self._budget -= length
                yield from (Segment(len(part), part) for part in _literals(content, reader.file.size))
            else:
                blob = _Copied(DType.UINT8, (length,), reader.file, -1, start)
                yield Segment(length, array=self._writer.add_read(blob, length, [content]))


def _literals(content: bytes, file_size: int) -> Iterator[bytes]:
    """Split a tiny file's literal bytes where each small weight starts.

    The IR holds those weights too. Aligned so, both copies have the same base64, and gzip stores it once.
    """
    found = _SMALL_RAW_DATA.finditer(content) if file_size <= _LONGEST_LITERAL else ()
    cuts = sorted({0, *(match.end() for match in found), len(content)})
    return (content[start:end] for start, end in pairwise(cuts))
