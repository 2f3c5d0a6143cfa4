"""A source once it is on the local disk."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec

from ingest.wire.stamp import Stamp


class Bundle(msgspec.Struct, frozen=True):
    """A local folder that is one model."""

    folder: str
    files: tuple[str, ...]
    """The chosen files, by their paths in the folder. A part's data files are taken in any case."""
    within: str
    """The folder that the caller gave, which a link may lead into."""
    stamps: frozenset[Stamp] | None = None
    """If given, a file whose stamp is none of these has changed since the caller saw it complete."""

    def size_of(self, paths: Iterable[str]) -> int:
        size = 0
        for path in paths:
            with suppress(OSError, ValueError):  # reading it reports why
                size += os.stat(f"{self.folder}/{path}").st_size
        return size


class Input(msgspec.Struct, frozen=True):
    """Where a worker finds a model."""

    path: str
    form: Literal["files", "lone-file", "graph"] | Bundle = "files"
    """A model with data files around it, one that can have none, a folder from `save_graph`, or a bundle."""
    stamps: frozenset[Stamp] | None = None
    """If given, a file whose stamp is none of these has changed since the caller saw it complete."""
    versions: dict[str, str] | None = None
    """For a download that a later run may skip, the version of each remote file by its location."""
