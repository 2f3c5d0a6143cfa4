"""Finds the tensor of another version that a tensor descends from, for `compact` and for `related`.

Names cannot tell, since exporters number them anew each time. A tensor's place is its rank, in the order in
which the graph uses them, among those of its dtype and shape.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ingest.errors import Code, IngestError, tolerating
from ingest.ir import DType
from ingest.registry.contents import Contents
from ingest.registry.original import files_of
from ingest.storage.parallel import cached_property
from ingest.tensor_store.arrays import Store
from ingest.tensor_store.samples import Sample
from ingest.tensor_store.stored_data import StoredData

_MOST_PROBED = 256


class _Kind(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Places:
    """The stored weights of a version, in their order."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents

    @cached_property
    def kinds(self) -> dict[str, _Kind]:
        return {w.digest: _Kind(w.dtype, w.shape) for w in self.contents.record.manifest.weights}

    def tensor(self, digest: str) -> StoredData:
        dtype, shape = self.kinds[digest]
        return self.contents.tensor(digest, DType[dtype.upper()], shape)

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


class ArrayPlaces(Places):
    """The arrays of a version: its weights, then what only its files have, then its packs and documents."""

    def __init__(self, store: Store, contents: Contents) -> None:
        super().__init__(contents)
        self._store = store

    @cached_property
    def kinds(self) -> dict[str, _Kind]:
        record = self.contents.record
        held = set(record.holds)
        kinds = {digest: kind for digest, kind in super().kinds.items() if digest in held}
        filed: list[str | None] = []
        with suppress(IngestError):  # then they are in no order
            filed = [part.array for file in files_of(self.contents).values() for part in file.recipe.segments]
        others = [d for d in dict.fromkeys([*filed, *record.holds]) if d and d in held and d not in kinds]

        def kind_of(digest: str) -> _Kind:
            with suppress(IngestError):  # whoever reads it will say
                layout = self.tensor(digest).layout
                return _Kind(layout.dtype, layout.shape)
            return _Kind("", ())

        return kinds | dict(zip(others, self._store.storage.map(kind_of, others), strict=True))

    def tensor(self, digest: str) -> StoredData:
        return StoredData.open(self._store, digest)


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
        around = [each for each in group[start : start + _MOST_PROBED] if each != group[place]]
        unprobed = [each for each in around if each not in self._probes]
        probes = self._other.contents.store.storage.map(partial(self._probe, sample), unprobed)
        self._probes.update(zip(unprobed, probes, strict=True))
        if around := [each for each in around if self._probes[each]]:
            yield min(around, key=lambda each: sample.distance(self._probes[each]))

    def has_place(self, digest: str) -> bool:
        """Whether there is anything to propose for a tensor."""
        return (kind := self._own.kinds[digest]) in self._other.by_kind or bool(self._resized(kind))

    def confirm(self, digest: str, counterpart: str) -> None:
        self._shifts[self._own.kinds[digest]] = self._other.ranks[counterpart] - self._own.ranks[digest]

    def _resized(self, kind: _Kind) -> list[str]:
        """Tensors with the same kind of row and about as many, as an embedding has after tokens are added."""
        kinds = self._other.kinds
        group = self._other.by_row.get(_Kind(kind.dtype, kind.shape[1:]), []) if kind.shape else []
        new = (each for each in group if kinds[each].shape and kinds[each] not in self._own.by_kind)
        return sorted(new, key=lambda each: abs(kinds[each].shape[0] - kind.shape[0]))[:2]

    def _probe(self, sample: Sample, digest: str) -> bytes:
        """Empty if the tensor is damaged. It serves every sample of the tensor's kind."""
        with tolerating(Code.DAMAGED, Code.UNREADABLE, Code.UNKNOWN_MODEL):
            return sample.probe(self._other.tensor(digest))
        return b""
