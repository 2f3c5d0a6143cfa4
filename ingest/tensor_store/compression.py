"""Chunks through zarr's `blosc` codec: byte shuffle, then zstd."""

from numcodecs import blosc

from ingest.tensor_store.layout import CHUNK_BYTES, ZSTD_LEVEL

_HEADER_BYTES = 16


def compress(chunk: bytes, width: int) -> bytes:
    packed: bytes = blosc.compress(chunk, b"zstd", ZSTD_LEVEL, blosc.SHUFFLE, CHUNK_BYTES, width)
    return packed


def decompress(packed: bytes, size: int) -> bytes:
    """Raises ValueError unless `packed` is a chunk of `size` bytes."""
    # Blosc trusts the two sizes in its header, and would read or allocate whatever they say.
    stated = [int.from_bytes(packed[start : start + 4], "little") for start in (4, 12)]
    if len(packed) < _HEADER_BYTES or stated != [size, len(packed)]:
        raise ValueError("the chunk's header is wrong")
    try:
        chunk: bytes = blosc.decompress(packed)
    except RuntimeError as error:
        raise ValueError(error) from error
    return chunk
