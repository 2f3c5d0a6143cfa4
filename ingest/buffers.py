"""How bytes pass from one layer to the next. Importing this loads no NumPy."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

Buffer: TypeAlias = bytes | memoryview

WINDOW_BYTES = 16 << 20
"""The most of a tensor or a file that is held or mapped at a time."""
STREAM_BYTES = 1 << 20
"""What a stream gives at a time: each chunk costs a call to another thread or process, and is copied."""


def regrouped(chunks: Iterable[Buffer], size: int) -> Iterator[bytes]:
    """The same bytes in parts of `size`, and then the rest."""
    pieces, missing = list[Buffer](), size
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= missing:
            pieces[:] = [b"".join([*pieces, rest[:missing]])]  # so that only the reader holds the bytes
            yield bytes(pieces.pop())
            rest, missing = rest[missing:], size
        if rest:
            pieces.append(bytes(rest))  # a copy, since the chunk's memory may be used again
            missing -= len(rest)
    if pieces:
        yield b"".join(pieces)
