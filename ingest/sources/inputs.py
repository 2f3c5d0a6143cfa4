"""A source once it is on the local disk."""

from typing import Literal

import msgspec

from ingest.wire.stamp import Stamp


class Input(msgspec.Struct, frozen=True):
    """Where a worker finds a model."""

    path: str
    form: Literal["files", "lone-file", "graph"] = "files"
    """A model with its data files around it, one that can have none, or a folder from `save_graph`."""
    stamps: frozenset[Stamp] | None = None
    """If given, a file whose stamp is none of these has changed since the caller saw it complete."""
    versions: dict[str, str] | None = None
    """For a download that a later run may skip, the version of each remote file by its location."""
