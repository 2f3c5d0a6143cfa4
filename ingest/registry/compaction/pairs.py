"""Finds the tensor of another version that a tensor descends from.

Names cannot tell, since exporters number them anew each time. A tensor's place is its rank, in the order in
which the graph uses them, among those of its dtype and shape.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ingest.errors import IngestError
from ingest.registry.contents import Contents
from ingest.registry.original import files_of
from ingest.tensor_store.arrays import Store
from ingest.tensor_store.samples import Sample, probe
from ingest.tensor_store.stored_data import StoredData

_MOST_PROBED = 256


class _Kind(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Places:
    """The arrays of a version: its weights, then what only its files have, then its packs and documents."""

    def __init__(self, store: Store, contents: Contents) -> None:
        self.store = store
        self.contents = contents

    @cached_property
    def kinds(self) -> dict[str, _Kind]:
        record, store = self.contents.record, self.store
        held = set(record.holds)
        kinds = {w.digest: _Kind(w.dtype, w.shape) for w in record.manifest.weights if w.digest in held}
        filed: list[str | None] = []
        with suppress(IngestError):  # then they are in no order
            filed = [part.array for file in files_of(self.contents).values() for part in file.recipe.segments]
        others = [d for d in dict.fromkeys([*filed, *record.holds]) if d and d in held and d not in kinds]

        def kind_of(digest: str) -> _Kind:
            with suppress(IngestError):  # whoever reads it will say
                layout = StoredData.open(store, digest).layout
                return _Kind(layout.dtype, layout.shape)
            return _Kind("", ())

        return kinds | dict(zip(others, store.storage.map(kind_of, others), strict=True))

    @cached_property
    def by_kind(self) -> dict[_Kind, list[str]]:
        groups = defaultdict(list)
        for digest, kind in self.kinds.items():
            groups[kind].append(digest)
        return dict(groups)

    @cached_property
    def ranks(self) -> dict[str, int]:
        return {digest: rank for group in self.by_kind.values() for rank, digest in enumerate(group)}

    @cached_property
    def by_row(self) -> dict[_Kind, list[str]]:
        groups = defaultdict(list)
        for digest, (dtype, shape) in self.kinds.items():
            groups[_Kind(dtype, shape[1:])].append(digest)
        return dict(groups)


class Pairing:
    """Proposes, for the tensors of one version in their order, counterparts in another."""

    def __init__(self, own: Places, other: Places) -> None:
        self._own = own
        self._other = other
        self._shifts: dict[_Kind, int] = {}
        """How far from its own rank the last tensor of a kind was found, as after a layer was added."""
        self._probes: dict[str, bytes] = {}

    def proposals(self, sample: Sample) -> Iterator[str]:
        """The tensor in the same place. If the caller goes on, the most similar one around there."""
        digest = sample.data.address
        kind, rank = self._own.kinds[digest], self._own.ranks[digest]
        if not (group := self._other.by_kind.get(kind)):
            yield from self._resized(kind)
            return
        place = max(0, min(rank + self._shifts.get(kind, 0), len(group) - 1))
        yield group[place]
        start = max(0, min(place - _MOST_PROBED // 2, len(group) - _MOST_PROBED))
        around = [
            each for each in group[start : start + _MOST_PROBED] if each != group[place] and self._probe(each)
        ]
        if around:
            yield min(around, key=lambda each: sample.distance(self._probes[each]))

    def confirm(self, digest: str, counterpart: str) -> None:
        self._shifts[self._own.kinds[digest]] = self._other.ranks[counterpart] - self._own.ranks[digest]

    def _resized(self, kind: _Kind) -> list[str]:
        """Tensors with the same kind of row and about as many, as an embedding has after tokens are added."""
        kinds = self._other.kinds
        group = self._other.by_row.get(_Kind(kind.dtype, kind.shape[1:]), []) if kind.shape else []
        new = (each for each in group if kinds[each].shape and kinds[each] not in self._own.by_kind)
        return sorted(new, key=lambda each: abs(kinds[each].shape[0] - kind.shape[0]))[:2]

    def _probe(self, digest: str) -> bytes:
        if digest not in self._probes:
            self._probes[digest] = b""
            with suppress(IngestError):
                self._probes[digest] = probe(StoredData.open(self._other.store, digest))
        return self._probes[digest]
