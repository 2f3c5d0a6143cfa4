"""A file in an upload that leaves out what the receiver's store has. docs/http-api.md specifies it."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from itertools import accumulate
from typing import IO, TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from blake3 import blake3

from ingest.errors import Code, tolerating
from ingest.store.arrays import Store

if TYPE_CHECKING:
    from ingest.registry.original import OriginalFile

HEADER = "ONNX_INGEST.splicing"
"""The field of a tar member's extended header."""
LEAST_BYTES = 1 << 16
_MOST_SPLICES = 5000  # so that a header stays below 1 MiB
_CHUNK_BYTES = 4 << 20

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]


class Splice(NamedTuple):
    """At `position`, the file has `length` bytes of `array` from `offset` on."""

    position: _Count
    array: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    offset: _Count
    length: _Count


class Splicing(msgspec.Struct, frozen=True):
    """The stretches that an upload leaves out of a file, for the receiver to fill from its store."""

    digest: str
    """The digest of the whole file."""
    splices: list[Splice]

    @classmethod
    def of(cls, file: OriginalFile, known: Container[str]) -> Splicing:
        """Leaves out the longest stretches that lie in `known` arrays."""
        segments = file.recipe.segments
        starts = accumulate((segment.length for segment in segments), initial=0)
        found = (
            Splice(start, segment.array, segment.offset, segment.length)
            for start, segment in zip(starts, segments, strict=False)
            if segment.array and segment.array in known
        )
        return cls(file.digest, sorted(heapq.nlargest(_MOST_SPLICES, found, key=lambda each: each.length)))

    @property
    def nbytes(self) -> int:
        return sum(splice.length for splice in self.splices)

    def rest(self, file: OriginalFile) -> Iterator[bytes]:
        """What has to be sent. The receiver checks it."""
        start = 0
        for stop, length in (*((each.position, each.length) for each in self.splices), (file.size, 0)):
            for offset in range(start, stop, _CHUNK_BYTES):
                yield file.read(offset, min(_CHUNK_BYTES, stop - offset))
            start = stop + length

    def join(self, rest: IO[bytes], store: Store, file: IO[bytes]) -> bool:
        """Write the whole file. False if the store or the sender had something else than it should."""
        from ingest.store.reading import StoredData

        hasher = blake3()

        def write(chunk: bytes) -> int:
            hasher.update(chunk)
            return file.write(chunk)

        with tolerating(Code.DAMAGED), store.fetching(splice.array for splice in self.splices):
            for splice in self.splices:
                while (gap := splice.position - file.tell()) > 0 and write(rest.read(min(gap, _CHUNK_BYTES))):
                    pass
                data = StoredData.open(store, splice.array)
                if gap or splice.offset + splice.length > data.nbytes:
                    return False
                for chunk in data.windows(splice.offset, splice.length):
                    write(chunk)
            while write(rest.read(_CHUNK_BYTES)):
                pass
            return hasher.hexdigest() == self.digest
        return False
