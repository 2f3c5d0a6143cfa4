"""What is kept of a compacted tensor: its difference from a base, or from zeros.

It is read only where the plain array is missing. docs/formats.md specifies it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ingest.buffers import regrouped
from ingest.errors import Code, IngestError, tolerating
from ingest.storage.base import ObjectReader
from ingest.storage.parallel import on_all_cores
from ingest.tensor_store.arrays import DELTA_CHUNK, DELTAS, DIGEST, array_objects, damaged, key_of
from ingest.tensor_store.layout import INDEX_ENTRY, METADATA, ZSTD_LEVEL, Layout

_T = TypeVar("_T")

ALONE = "alone"
"""Stands for the base of a delta that has none."""
ABSENT = (1 << 64) - 1
"""The offset and the length of a chunk of zeros."""
LONGEST_CHAIN = 3
"""The most bases that lie behind a tensor."""

_BLOCK_BYTES = 1 << 20
_KEY = re.compile(rf"{DELTAS}/(..)/(\1[0-9a-f]{{62}})/([0-9a-f]{{64}}|{ALONE})/[^/]+")

Element = Literal["f1", "f2", "f4", "f8", "i1", "i2", "i4", "i8"]
"""Whether the numbers are floats or integers, and the bytes of each."""
ReadRange = Callable[[str, int, int], Iterable[bytes]]
"""Gives as much as a stored tensor has of a range."""
Sizes = Mapping[str, Mapping[str, int]]
"""The bytes of deltas, by tensor and by base."""


class Vanished(IngestError):
    """A delta went while it was read: it may have given way to another, or to the plain array."""


class Delta(msgspec.Struct, frozen=True):
    """The attributes of a delta, from which all its other metadata follows."""

    digest: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: Annotated[int, msgspec.Meta(gt=0)]
    base: str
    element: Element
    count: Annotated[int, msgspec.Meta(gt=0, le=1 << 24, multiple_of=8)]
    """The elements of a block."""
    file_bytes: int = 0

    @classmethod
    def plan(cls, digest: str, plain: Layout, base: str, element: Element) -> Delta:
        blocks = -(-plain.nbytes // _BLOCK_BYTES)
        count = 8 * -(-plain.nbytes // (blocks * 8 * int(element[1])))
        return cls(digest, plain.dtype, plain.shape, plain.nbytes, base, element, count)

    @property
    def key(self) -> str:
        return delta_key(self.digest, self.base)

    @property
    def layout(self) -> Layout:
        """The layout of the plain array."""
        return Layout.plan(self.dtype, self.shape, self.nbytes)

    @property
    def width(self) -> int:
        return int(self.element[1])

    @property
    def block_bytes(self) -> int:
        return self.count * self.width

    @property
    def blocks(self) -> int:
        return -(-self.nbytes // self.block_bytes)

    def metadata(self) -> dict[str, Any]:
        """The content of zarr.json."""
        shape = [self.blocks, self.width, self.count // 8 + self.count]
        zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
        plain = Layout("uint8", tuple(shape), 1, (1, 1, shape[-1])).metadata()
        plain["codecs"][0]["configuration"]["codecs"].append(zstd)
        return plain | {"attributes": msgspec.to_builtins(self)}

    def base_blocks(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
        """The bytes of the base from the start of a block on, in blocks. Past its end, they are empty."""
        yield from regrouped(chunks, self.block_bytes)
        while True:
            yield b""

    def windows(
        self, storage: ObjectReader, read: ReadRange, offset: int, length: int, key: str | None = None
    ) -> Iterator[bytes]:
        """A range of the tensor's bytes, unchecked. `key` names a chunk file that is not in place yet."""
        from ingest.tensor_store.planes import decode

        def decoded(task: tuple[int, bytes]) -> bytes:
            number, base = task
            at = (number - first) * self.width
            try:
                block = decode(_chunks(get, index[at : at + self.width]), base, self.element, self.count)
            except ValueError:
                raise damaged(self.digest, "has a delta that cannot be decoded") from None
            return block[max(offset - number * size, 0) : offset + length - number * size]

        if length <= 0:
            return
        get = partial(self._get, storage, key or f"{self.key}/{DELTA_CHUNK}")
        size, entries = self.block_bytes, self.width * INDEX_ENTRY.size
        first, stop = offset // size, -(-(offset + length) // size)
        text = get(self.file_bytes - (self.blocks - first) * entries, (stop - first) * entries)
        index = [*INDEX_ENTRY.iter_unpack(text)]
        span = first * size, min(stop * size, self.nbytes) - first * size
        bases = self.base_blocks(() if self.base == ALONE else read(self.base, *span))
        tasks = zip(range(first, stop), bases, strict=False)
        yield from (on_all_cores if stop - first > 1 else map)(decoded, tasks)

    def _get(self, storage: ObjectReader, key: str, start: int, length: int) -> bytes:
        if not 0 <= start <= self.file_bytes - length:
            raise damaged(self.digest, "has a delta with a wrong index")
        if (content := storage.get(key, start, length)) is None:
            raise Vanished(Code.DAMAGED, damaged(self.digest, "has lost the data of its delta").message)
        if len(content) != length:
            raise damaged(self.digest, "has a delta that is cut short")
        return content


def _chunks(get: Callable[[int, int], bytes], entries: list[tuple[int, int]]) -> list[memoryview]:
    """The chunks of a block, which lie one after the other."""
    start = next((at for at, _ in entries if at != ABSENT), 0)
    sizes = [0 if entry == (ABSENT, ABSENT) else entry[1] for entry in entries]
    content, chunks = memoryview(get(start, sum(sizes)) if any(sizes) else b""), []
    for (at, _), size in zip(entries, sizes, strict=True):
        if size and at != start:
            raise ValueError("the index is wrong")
        chunks.append(content[:size])
        content, start = content[size:], start + size
    return chunks


def delta_key(digest: str, base: str) -> str:
    return f"{key_of(digest, DELTAS)}/{base}"


def find_delta(storage: ObjectReader, digest: str) -> Delta | None:
    """One that is complete. Any will do, and there are two only while one replaces the other."""
    for base in sorted(storage.names(key_of(digest, DELTAS))):
        if (text := storage.get(f"{delta_key(digest, base)}/{METADATA}")) is None:
            continue
        with suppress(ValueError):
            metadata = msgspec.json.decode(text, type=dict[str, Any])
            delta = msgspec.convert(metadata.get("attributes"), Delta)
            expected = delta.metadata() | {"attributes": metadata["attributes"]}
            if (delta.digest, delta.base) == (digest, base) and metadata | expected == metadata:
                _check_chain(storage, delta)
                return delta
        raise damaged(digest, "has a delta with invalid metadata")
    return None


def _check_chain(storage: ObjectReader, delta: Delta) -> None:
    """Files from two registries could form a circle. The slack is for a chain that changes meanwhile."""
    bases = {delta.base}
    for _ in range(4 * LONGEST_CHAIN):
        names = (name for base in bases - {ALONE} for name in storage.names(key_of(base, DELTAS)))
        if not (bases := set(filter(DIGEST.fullmatch, names))):
            return
    raise damaged(delta.digest, "is a delta whose bases form a circle")


def plain_or_delta(storage: ObjectReader, digest: str, plain: Callable[[], _T]) -> _T | Delta:
    """One is written before the other is deleted, so whoever misses both has looked in the wrong order."""
    for _ in range(2):
        with tolerating(Code.DAMAGED):
            return plain()
        if delta := find_delta(storage, digest):
            return delta
    return plain()


def delta_sizes(storage: ObjectReader, digests: Set[str] | None = None) -> dict[str, dict[str, int]]:
    """The `Sizes` of all deltas, incomplete ones too. With `digests`, other tensors' may be left out."""
    sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for entry in array_objects(storage, DELTAS, digests):
        if found := _KEY.fullmatch(entry.key):
            _, digest, base = found.groups()
            sizes[digest][base] = sizes[digest].get(base, 0) + entry.size
    return dict(sizes)


def deltas_behind(storage: ObjectReader, digests: Set[str]) -> Sizes:
    """The `Sizes` of these tensors' deltas and of their bases'."""
    sizes: dict[str, dict[str, int]] = {}
    seen, waiting = {ALONE}, set(digests) if storage.names(DELTAS) else set()
    while waiting:
        seen |= waiting
        sizes |= {
            digest: found for digest, found in delta_sizes(storage, waiting).items() if digest in waiting
        }
        waiting = {base for bases in sizes.values() for base in bases} - seen
    return sizes


def bases_of(digests: Iterable[str], deltas: Sizes) -> Set[str]:
    """The bases that these tensors rest on, directly or through other deltas."""
    found, waiting = {ALONE}, list(digests)
    while waiting:
        waiting += (new := deltas.get(waiting.pop(), {}).keys() - found)
        found |= new
    return found - {ALONE}
