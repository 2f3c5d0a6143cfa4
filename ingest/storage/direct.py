"""Large files past the page cache: it takes a third of the processor time, and leaves nothing to flush."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from ingest.ir.data import Buffer
from ingest.ir.dtypes import Array

_DIRECT: int = getattr(os, "O_DIRECT", 0)
_BLOCK = 4096  # a direct write's address, length and place in the file are multiples of it
_BUFFER_BYTES = 4 << 20

_per_thread = threading.local()


def write_direct(descriptor: int, chunks: Iterable[Buffer]) -> None:
    """Fill an empty file. What cannot be written directly, such as its end, goes through the cache."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
    for piece in _aligned(chunks):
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
    """The start of a file as the disk has it. Each part is valid until the next is asked for."""
    flags, buffer, position = fcntl.fcntl(descriptor, fcntl.F_GETFL), _buffer().data, 0
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
    while position < length:
        try:
            count = os.preadv(descriptor, [buffer], position)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
            count = os.preadv(descriptor, [buffer], position)
        if not count:
            return
        yield buffer[: min(count, length - position)]
        position += count


def _aligned(chunks: Iterable[Buffer]) -> Iterator[Array]:
    """The same bytes in whole blocks, copied only where they lie badly, and then the rest."""
    buffer, filled = _buffer(), 0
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
        del rest
    yield from np.split(buffer[:filled], [filled - filled % _BLOCK])


def _buffer() -> Array:
    if not hasattr(_per_thread, "buffer"):
        room = np.empty(_BUFFER_BYTES + _BLOCK, np.uint8)
        _per_thread.buffer = room[-room.ctypes.data % _BLOCK :][:_BUFFER_BYTES]
    buffer: Array = _per_thread.buffer
    return buffer
