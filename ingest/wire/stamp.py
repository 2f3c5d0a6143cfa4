"""Tells that a file has changed without reading it. Importing this loads no NumPy."""

from __future__ import annotations

import os
from typing import NamedTuple


class Stamp(NamedTuple):
    """Changes whenever a file's content may have."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
