"""A block of numbers as its difference from another, in compressed byte planes. docs/formats.md specifies it.

All arithmetic is on the bits and wraps around, so every pattern comes back: NaNs, and both zeros.
"""

from collections.abc import Sequence

import numpy as np
from numcodecs import zstd

from ingest.buffers import Buffer
from ingest.ir.dtypes import Array
from ingest.tensor_store.layout import ZSTD_LEVEL

_SPARSE = 4
"""A plane is sparse if under one byte in so many is set. zstd spends a bit or more on each of its zeros."""

# glibc keeps free memory in proportion to the largest allocation that it has seen freed. Without this one, it
# would return each block's arrays to the system, and page faults would double the time.
np.empty(16 << 20, np.uint8)


def encode(block: Buffer, base: Buffer, element: str, count: int) -> list[bytes]:
    """One chunk for each byte of an element, and an empty one for a plane of zeros.

    `block` has up to `count` elements, and `base` is as long or shorter.
    """
    width = int(element[1])
    if block == base:
        return [b""] * width
    numbers = _ordered(block, element, count)
    if base:
        numbers -= _ordered(base, element, count)
    signs = numbers >> (8 * width - 1)
    numbers += numbers
    numbers ^= signs
    del signs
    chunks = [_packed(unsigned := numbers.view(f"<u{width}"))]
    for _ in range(width - 1):
        unsigned >>= 8
        chunks.append(_packed(unsigned))
    return chunks


def decode(chunks: Sequence[Buffer], base: Buffer, element: str, count: int) -> bytes:
    """All `count` elements of a block. Raises ValueError unless these are its chunks."""
    width = len(chunks)
    if not any(chunks):
        return bytes(base).ljust(count * width, b"\0")
    folded = _unpacked(chunks[-1], count).astype(f"<u{width}")
    for chunk in reversed(chunks[:-1]):
        folded <<= 8
        if chunk:
            folded |= _unpacked(chunk, count)
    numbers = (folded & 1).view(f"<i{width}")
    np.negative(numbers, out=numbers)
    folded >>= 1
    numbers ^= folded.view(numbers.dtype)
    del folded  # so that the next array is still in the processor's cache
    if base:
        numbers += _ordered(base, element, count)
    return (_mirrored(numbers) if element[0] == "f" else numbers).tobytes()


def distance(block: Buffer, base: Buffer, element: str) -> float:
    """About how many bits an element differs in. It ranks bases at a fraction of the cost of `encode`."""
    count = len(block) // int(element[1])
    difference = _ordered(block, element, count) - _ordered(base, element, count)
    return float(np.frexp(difference.astype(np.float32))[1].mean())


def _ordered(content: Buffer, element: str, count: int) -> Array:
    """New integers that are close where the numbers are."""
    if missing := count * int(element[1]) - len(content):
        content = bytes(content) + bytes(missing)
    numbers = np.frombuffer(content, f"<i{element[1]}")
    return _mirrored(numbers) if element[0] == "f" else numbers.copy()


def _mirrored(numbers: Array) -> Array:
    """Inverts all but the sign of the negative ones, and so is its own inverse."""
    mask: Array = numbers >> (8 * numbers.itemsize - 1)
    mask &= np.iinfo(numbers.dtype).max
    mask ^= numbers
    return mask


def _packed(numbers: Array) -> bytes:
    """The plane of their lowest bytes."""
    count = len(numbers)
    row = np.zeros(count // 8 + count, np.uint8)
    bitmap, plane = row[: count // 8], row[count // 8 :]
    np.copyto(plane, numbers, casting="unsafe")
    if not (used := np.count_nonzero(plane)):
        return b""
    if used * _SPARSE < count:
        bitmap[:] = np.packbits(is_set := plane != 0, bitorder="little")
        plane[:used] = plane.take(np.flatnonzero(is_set))
        plane[used:] = 0
    chunk: bytes = zstd.compress(row, ZSTD_LEVEL)
    return chunk


def _unpacked(chunk: Buffer, count: int) -> Array:
    row = np.zeros(count // 8 + count, np.uint8)
    bitmap, values = row[: count // 8], row[count // 8 :]
    if chunk:
        try:
            zstd.decompress(chunk, row)
        except RuntimeError as error:
            raise ValueError(error) from error
    if not bitmap.any():
        return values
    places = np.flatnonzero(np.unpackbits(bitmap, bitorder="little").view(bool))
    plane = np.zeros(count, np.uint8)
    plane[places] = values[: len(places)]
    return plane
