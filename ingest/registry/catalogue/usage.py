"""How much room versions take, beside the size of their sources."""

from collections import Counter
from collections.abc import Sequence

from ingest.registry.catalogue.cache import Slot
from ingest.registry.catalogue.catalogue import Catalogue, ListedVersion
from ingest.registry.catalogue.summary import Summary
from ingest.registry.format.manifest import Manifest
from ingest.tensor_store.arrays import VALUES, array_sizes
from ingest.tensor_store.deltas import bases_of, deltas_behind

_Sizes = dict[str, int]
"""The bytes of arrays, by digest."""


class Usage:
    """The totals over some versions. What `gc` would delete is left out."""

    def __init__(self, catalogue: Catalogue, entries: Sequence[ListedVersion]) -> None:
        arrays = _arrays(catalogue, entries)
        users = Counter(digest for sizes in arrays.values() for digest in sizes)
        self.logical_bytes = sum(entry.summary.logical_bytes for entry in arrays)
        self.stored_bytes = sum(entry.own_bytes for entry in arrays)
        self.stored_bytes += sum({d: size for sizes in arrays.values() for d, size in sizes.items()}.values())
        self._shares = {
            (entry.summary.name, entry.summary.version): entry.own_bytes
            + sum(size // users[digest] for digest, size in sizes.items())
            for entry, sizes in arrays.items()
        }

    def share(self, version: Manifest | Summary) -> int:
        """A version's own object, and an equal part of each array with the other versions that need it."""
        return self._shares.get((version.name, version.version), 0)


def _arrays(catalogue: Catalogue, entries: Sequence[ListedVersion]) -> dict[ListedVersion, _Sizes]:
    """The arrays that are kept for each version.

    Those of a model's last version are cached, since `compact` leaves them alone until another is added.
    So an array that is healed with another compression keeps its old size until then.
    """
    slots = {entry: _slot(catalogue, entry) for entry in entries}
    cached = catalogue.cache.recall("sizes", _Sizes, [*slots.values()])
    arrays = {entries[index]: sizes for index, sizes in cached.items()}
    unknown = [entry for entry in entries if entry not in arrays]
    if not (holds := {entry: record.holds for entry, record in catalogue.records(unknown)}):
        return arrays
    storage, wanted = catalogue.repository.storage, set[str]().union(*holds.values())
    deltas, held = deltas_behind(storage, wanted), wanted.union(*arrays.values())
    sizes, lasting = array_sizes(storage, VALUES, wanted | bases_of(wanted, deltas)), []
    sizes.update({digest: sum(by_base.values()) for digest, by_base in deltas.items()})
    for entry, own in holds.items():
        # A base that no version needs is kept for these alone.
        arrays[entry] = {digest: sizes[digest] for digest in (*own, *(bases_of(own, deltas) - held))}
        if all(arrays[entry].values()) and deltas.keys().isdisjoint(own):
            lasting.append(("sizes", slots[entry], arrays[entry]))
    catalogue.cache.keep(lasting)
    return arrays


def _slot(catalogue: Catalogue, entry: ListedVersion) -> Slot:
    """A model has one slot for sizes, that of its last version. No other version's sizes are kept."""
    (key, tag), number = entry.slot, entry.summary.version
    is_last = number == catalogue.numbers[entry.model][-1]
    return Slot(key.rpartition("/")[0], f"{number} {tag}" if tag and is_last else None)
