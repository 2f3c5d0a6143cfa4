"""How much disk the versions take, beside the size of their sources."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ingest.registry.history import History
from ingest.registry.manifest import Manifest
from ingest.storage.files import size_of
from ingest.store.arrays import Store


class Usage:
    """The totals over all versions. What `gc` would delete is left out."""

    def __init__(self, root: Path, store: Store, manifests: Iterable[Manifest]) -> None:
        self._root = root
        self._store = store
        self._sizes: dict[str, int] = {}
        self._users: Counter[str] = Counter()
        self.logical_bytes = 0
        self.stored_bytes = 0
        for manifest in manifests:
            self._users.update(manifest.arrays)
            self.logical_bytes += manifest.logical_bytes
            self.stored_bytes += self._own_bytes(manifest)
        self.stored_bytes += sum(map(self._array_bytes, self._users))

    def share(self, manifest: Manifest) -> int:
        """A version's own files, and an equal part of each array with the other versions that need it."""
        parts = (self._array_bytes(digest) // max(self._users[digest], 1) for digest in manifest.arrays)
        return self._own_bytes(manifest) + sum(parts)

    def _own_bytes(self, manifest: Manifest) -> int:
        if (ref := manifest.ref) not in self._sizes:
            self._sizes[ref] = size_of(History.of(self._root, manifest.name).folder(manifest.version))
        return self._sizes[ref]

    def _array_bytes(self, digest: str) -> int:
        if digest not in self._sizes:
            self._sizes[digest] = size_of(self._store.folder(digest))
        return self._sizes[digest]
