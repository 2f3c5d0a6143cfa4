"""How much room the versions take, beside the size of their sources."""

from collections import Counter

from ingest.errors import Code, tolerating
from ingest.registry.format.history import History
from ingest.registry.format.manifest import Manifest
from ingest.registry.repository import Repository
from ingest.tensor_store.deltas import bases_of, delta_sizes, deltas_behind


class Usage:
    """The totals over all versions of the models that match. What `gc` would delete is left out."""

    def __init__(self, repository: Repository, pattern: str | None) -> None:
        self._versions: dict[str, tuple[int, list[str]]] = {}
        self.logical_bytes = 0
        storage = repository.storage
        for versions in storage.map(_versions_of, repository.histories(pattern)):
            for ref, logical_bytes, own_bytes, holds in versions:
                self.logical_bytes += logical_bytes
                self._versions[ref] = own_bytes, [*holds]
        held = {digest for _, holds in self._versions.values() for digest in holds}
        deltas = delta_sizes(storage) if pattern is None else deltas_behind(storage, held)
        for _, holds in self._versions.values() if deltas else ():
            holds += bases_of(holds, deltas) - held  # such a base is kept for these versions alone
        self._users = Counter(digest for _, holds in self._versions.values() for digest in holds)
        self._sizes = repository.store.sizes(None if pattern is None else self._users)
        self.stored_bytes = sum(own for own, _ in self._versions.values())
        self.stored_bytes += sum(self._sizes[digest] for digest in self._users)

    def share(self, manifest: Manifest) -> int:
        """A version's own object, and an equal part of each array with the other versions that need it."""
        own_bytes, holds = self._versions.get(manifest.ref, (0, []))
        return own_bytes + sum(self._sizes[digest] // self._users[digest] for digest in holds)


def _versions_of(history: History) -> list[tuple[str, int, int, list[str]]]:
    sizes: Counter[str] = Counter()
    for entry in history.storage.walk(history.key("").rstrip("/")):
        sizes[entry.key.split("/")[2]] += entry.size
    found = []
    for number in filter(str.isdecimal, sizes):
        with tolerating(Code.DAMAGED, Code.UNREADABLE):
            if record := history.record(int(number)):
                found.append(
                    (record.manifest.ref, record.manifest.logical_bytes, sizes[number], record.holds)
                )
    return found
