"""A file in an upload that leaves out what the receiver's store has. docs/http-api.md specifies it."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from typing import IO

import msgspec
from blake3 import blake3

from ingest.errors import Code, tolerating
from ingest.tensor_store.arrays import Store
from ingest.wire.files import SourceFile, StoredRange

HEADER = "ONNX_INGEST.splicing"
"""The field of a tar member's extended header."""
LEAST_BYTES = 1 << 16
_MOST_SPLICES = 5000  # so that a header stays below 1 MiB
_CHUNK_BYTES = 4 << 20


class Splicing(msgspec.Struct, frozen=True):
    """The ranges that an upload leaves out of a file, for the receiver to fill from its store."""

    digest: str
    """The digest of the whole file."""
    splices: list[StoredRange]

    @classmethod
    def of(cls, file: SourceFile, known: Container[str]) -> Splicing | None:
        """Leaves out the longest ranges that lie in `known` arrays. None if there are none."""
        found = (each for each in file.stored_ranges() if each.array in known)
        longest = heapq.nlargest(_MOST_SPLICES, found, key=lambda each: each.length)
        return cls(file.digest, sorted(longest)) if longest else None

    @property
    def nbytes(self) -> int:
        return sum(splice.length for splice in self.splices)

    def rest(self, file: SourceFile) -> Iterator[bytes]:
        """What has to be sent. The receiver checks it."""
        start = 0
        for stop, length in (*((each.position, each.length) for each in self.splices), (file.size, 0)):
            for offset in range(start, stop, _CHUNK_BYTES):
                yield file.read(offset, min(_CHUNK_BYTES, stop - offset))
            start = stop + length

    def join(self, rest: IO[bytes], store: Store, file: IO[bytes]) -> bool:
        """Write the whole file. False if the store or the sender had something else than it should."""
        from ingest.tensor_store.stored_data import StoredData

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
