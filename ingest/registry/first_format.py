"""A version of format 1, which is a folder. It is read and removed in place, and never written."""

from contextlib import suppress

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.documents import digest_of, unsealed
from ingest.registry.manifest import Manifest
from ingest.registry.records import Record, Tombstone, VersionDraft
from ingest.storage.base import Storage

_MANIFEST, _GRAPH, _RECIPE, _TOMBSTONE = "manifest.json", "graph.json", "recipe.json", "removed"


def has_first_digest(manifest: Manifest) -> bool:
    """Format 1's digest of a version covers other things than today's. A copy of the version keeps it."""
    return manifest.digest == digest_of(f"{manifest.graph_digest}\n{manifest.recipe_digest or ''}\n".encode())


class VersionFolder:
    """One version as format 1 keeps it: a folder with its manifest, its graph and its recipe."""

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage = storage
        self._key = key

    def record(self) -> Record | None:
        """Raises ValueError if it is damaged."""
        if (text := self._storage.get(f"{self._key}/{_MANIFEST}")) is None:
            names = self._storage.names(self._key)
            if names and _TOMBSTONE not in names:
                raise ValueError(f"its {_MANIFEST} is missing")
            return None
        manifest = unsealed(text, Manifest)
        return Record(manifest, manifest.arrays)

    def tombstone(self, name: str, number: int) -> Tombstone | None:
        """None unless the version is removed. Format 1 itself left the file empty."""
        names = self._storage.names(self._key)
        if _TOMBSTONE not in names or _MANIFEST in names:
            return None
        with suppress(ValueError):
            return msgspec.json.decode(self._storage.get(f"{self._key}/{_TOMBSTONE}") or b"", type=Tombstone)
        return Tombstone(name, number)

    def draft(self, record: Record) -> VersionDraft:
        documents = (self._storage.get(f"{self._key}/{name}") for name in (_GRAPH, _RECIPE))
        return VersionDraft(record, [document for document in documents if document])

    def bury(self, tombstone: Tombstone) -> None:
        """The tombstone keeps the number from being given out again."""
        try:
            self._storage.put(f"{self._key}/{_TOMBSTONE}", msgspec.json.encode(tombstone))
        except IngestError as error:
            if error.code is not Code.DISK_FULL:
                raise
            self._storage.delete(f"{self._key}/{_GRAPH}")  # for its inode
            self._storage.put(f"{self._key}/{_TOMBSTONE}", b"")
        for name in (_MANIFEST, _GRAPH, _RECIPE):
            self._storage.delete(f"{self._key}/{name}")
