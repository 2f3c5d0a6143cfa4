"""Small tensors, many to an array. docs/formats.md specifies it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import msgspec

from ingest.buffers import Buffer
from ingest.ir.data import TensorData
from ingest.ir.dtypes import DType
from ingest.tensor_store.layout import Layout
from ingest.tensor_store.stored_data import StoredData

FEWEST_MEMBERS = 8
_ALIGNMENT = 64
_USUAL_BYTES, _MOST_BYTES = 2 << 20, 8 << 20


class Member(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A small tensor, and where it lies in its pack."""

    digest: str
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]


class Pack(msgspec.Struct, frozen=True):
    """A stored array that holds small tensors."""

    array: str
    nbytes: int
    members: list[Member]


class OpenPack(TensorData):
    """A pack that is being filled. Once `content` is dropped, its bytes come from the members' sources."""

    __slots__ = ("content", "members", "sources")

    def __init__(self) -> None:
        super().__init__(DType.UINT8, (0,))
        self.content = bytearray()
        self.members: list[Member] = []
        self.sources: list[TensorData] = []

    def add(self, digest: str, data: TensorData, content: bytes) -> bool:
        """Whether the pack ends here. Digests decide, so that similar versions share most packs."""
        self.content += bytes(-len(self.content) % _ALIGNMENT)
        self.members.append(Member(digest, len(self.content), len(content), str(data.dtype), data.shape))
        self.sources.append(data)
        self.content += content
        self.shape = (len(self.content),)
        is_boundary = int(digest[:8], 16) % _USUAL_BYTES < len(content)
        return len(self.members) >= FEWEST_MEMBERS and (is_boundary or self.size > _MOST_BYTES)

    def chunks(self) -> Iterator[Buffer]:
        position = 0
        for member, data in zip(self.members, self.sources, strict=True):
            yield bytes(member.offset - position) + data.tobytes()
            position = member.offset + member.nbytes


@lru_cache(16)
def _decoded(pack: StoredData, offset: int, length: int) -> bytes:
    """A block of a compacted pack has hundreds of members, and would be decoded for each."""
    return pack.peek(offset, length)


class PackedData(StoredData):
    """A member of the array `pack`, seen with `shape`."""

    __slots__ = ("_member", "_pack")

    def __init__(self, pack: StoredData, member: Member, shape: tuple[int, ...] | None = None) -> None:
        seen = member.shape if shape is None else shape
        super().__init__(pack._store, member.digest, DType[member.dtype.upper()], seen, pack._on_damage)
        self._pack = pack
        self._member = member
        self._layout = Layout(member.dtype, member.shape, member.nbytes)

    def __reduce__(self) -> tuple[object, ...]:
        return PackedData, (self._pack, self._member, self.shape)

    def _as_stored(self) -> StoredData:
        return PackedData(self._pack, self._member)

    @property
    def array(self) -> str:
        return self._pack.address

    @property
    def path(self) -> Path:
        return self._pack.path

    @property
    def step(self) -> int | None:
        return self._pack.step

    def mapped_at(self) -> tuple[str, int] | None:
        return (place := self._pack.mapped_at()) and (place[0], self._member.offset)

    def windows(self, offset: int, length: int) -> Iterator[bytes]:
        start = self._member.offset + offset
        if not (step := self.step):
            yield from self._pack.windows(start, length)
            return
        for first in range(start - start % step, start + length, step):
            yield _decoded(self._pack, first, step)[max(start - first, 0) : start + length - first]

    def glimpse(self, offset: int, length: int) -> bytes:
        return self._pack.glimpse(self._member.offset + offset, min(length, self._member.nbytes - offset))

    def check(self) -> None:
        self._check_digest(self.windows(0, self._member.nbytes))

    def check_once(self) -> None:
        self._pack.check_once()

    def buffer(self) -> memoryview:
        if self.step:
            return memoryview(self.tobytes())
        return self._pack.buffer()[self._member.offset :][: self._member.nbytes]
