"""What the watcher asks of the file system. All of it blocks."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

from ingest.sources.selection import is_temporary
from ingest.wire.stamp import Stamp

Stamps: TypeAlias = dict[str, Stamp | None]
"""By path. None stands for a file that is not there."""


def stamps_of(paths: Iterable[str]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError, ValueError):
            stamps[path] = Stamp.of(os.stat(path))
    return stamps


def seems_unfinished(stamps: Stamps) -> bool:
    """Whether a file is temporary, or has a hole, as a preallocated one has until it is full."""
    for path, stamp in stamps.items():
        if stamp and is_temporary(path):
            return True
        if stamp and stamp.size:
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    if os.lseek(descriptor, 0, os.SEEK_HOLE) < stamp.size:
                        return True
                finally:
                    os.close(descriptor)
    return False
