"""Large files past the page cache: it takes a third of the processor time, and leaves nothing to flush."""

import errno
import fcntl
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ingest.buffers import Buffer
from ingest.ir.dtypes import Array

_DIRECT: int = getattr(os, "O_DIRECT", 0)
_BLOCK = 4096  # a direct write's address, length and place in the file are multiples of it
_BUFFER_BYTES = 4 << 20

_spare_buffers = deque[Array](maxlen=8)


def write_new(path: Path, chunks: Iterable[Buffer]) -> int:
    """Make a file of these chunks, and return its size."""
    with open(path, "xb", buffering=0) as file:
        write_direct(file.fileno(), chunks)
        return file.tell()


def write_direct(descriptor: int, chunks: Iterable[Buffer]) -> None:
    """Fill an empty file. What cannot be written directly, such as its end, goes through the cache."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
    with _buffer() as buffer:
        for piece in _aligned(chunks, buffer):
            while len(piece):
                try:
                    written = os.write(descriptor, piece.data)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
                    written = os.write(descriptor, piece.data)
                piece = piece[written:]
            del piece  # or its window stays mapped


def read_direct(descriptor: int, length: int) -> Iterator[memoryview]:
    """`read_buffered`, but as the disk has it."""
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | _DIRECT)
    return read_buffered(descriptor, length)


def read_buffered(descriptor: int, length: int) -> Iterator[memoryview]:
    """The start of a file, through one buffer. Each part is valid until the next is asked for."""
    position = 0
    with _buffer() as buffer:
        while position < length:
            try:
                count = os.preadv(descriptor, [buffer.data], position)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~_DIRECT)
                count = os.preadv(descriptor, [buffer.data], position)
            if not count:
                return
            yield buffer.data[: min(count, length - position)]
            position += count


def _aligned(chunks: Iterable[Buffer], buffer: Array) -> Iterator[Array]:
    """The same bytes in whole blocks, copied only where they lie badly, and then the rest."""
    filled = 0
    for chunk in chunks:
        rest = np.frombuffer(chunk, np.uint8)
        if not filled and not rest.ctypes.data % _BLOCK:
            whole = len(rest) - len(rest) % _BLOCK
            yield rest[:whole]
            rest = rest[whole:]
        while count := min(len(rest), len(buffer) - filled):
            buffer[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], (filled + count) % len(buffer)
            if not filled:
                yield buffer
        del chunk, rest  # or their window stays mapped beside the next
    yield from np.split(buffer[:filled], [filled - filled % _BLOCK])


@contextmanager
def _buffer() -> Iterator[Array]:
    """An aligned buffer. It is lent and not the thread's own, since making a chunk may read or write too."""
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        room = np.empty(_BUFFER_BYTES + _BLOCK, np.uint8)
        buffer = room[-room.ctypes.data % _BLOCK :][:_BUFFER_BYTES]
    try:
        yield buffer
    finally:
        _spare_buffers.append(buffer)
