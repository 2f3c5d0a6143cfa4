"""What the watcher asks of the file system. All of it blocks."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from ingest.errors import IngestError
from ingest.options import Limits
from ingest.wire.locations import data_locations
from ingest.wire.model import scan
from ingest.wire.sources import FileSource
from ingest.wire.stamp import Stamp

Stamps: TypeAlias = dict[str, Stamp | None]
"""By path. None stands for a file that is not there."""


def stamps_of(paths: Iterable[str]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError, ValueError):
            stamps[path] = Stamp.of(os.stat(path))
    return stamps


def files_of(model: str, limits: Limits) -> list[str]:
    """The model's file, and each place where a data file that it names may lie."""
    try:
        source = FileSource(Path(model))
        locations = data_locations(scan(source, limits).payloads)
    except IngestError:  # ingesting it reports why
        return [model]
    return [model, *(str(folder / location) for location in locations for folder in source.folders)]


def any_hole(stamps: Stamps) -> bool:
    """Whether a file has a part that was never written, as a preallocated one has until it is full."""
    for path, stamp in stamps.items():
        if stamp and stamp.size:
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    if os.lseek(descriptor, 0, os.SEEK_HOLE) < stamp.size:
                        return True
                finally:
                    os.close(descriptor)
    return False
