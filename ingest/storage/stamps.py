"""Tells that a file has changed, without reading it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_SECOND_NS = 10**9
_FINE_TICK_NS = 10**7


class Stamp(NamedTuple):
    """What the file system says of a file. It changes with the content, except as `writers.py` tells."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_too_fresh(self) -> bool:
        """Whether a change now could fall in the same tick of the file system's clock, and so go unseen."""
        tick = _FINE_TICK_NS if self.ctime_ns % _SECOND_NS else 2 * _SECOND_NS
        return 0 <= time.time_ns() - self.ctime_ns < tick


@contextmanager
def opened(path: str | bytes) -> Iterator[int]:
    """A descriptor to ask about a file. Opening it also has NFS renew what it has cached of the stamp."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
