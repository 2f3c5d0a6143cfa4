"""A second record, apart from `models/`, of what each model has had, so that a loss is noticed.

An entry is written after the change that it records, so it may lag behind but never runs ahead. An entry that
is lost or damaged therefore does no harm, and `gc` writes it again.
"""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import filterfalse
from typing import NamedTuple

import msgspec

from ingest.errors import IngestError
from ingest.registry.format.documents import digest_of, sealed, unsealed
from ingest.storage.base import ObjectReader, Storage
from ingest.storage.files import unique_name

JOURNAL = "journal"
_TELLING_KEY = re.compile(r"[^_]+_(?P<model>[^_]+)_(?P<highest>\d+)_(?P<labels>[01])_(?P<revision>\d+)")
_MOST_ENTRIES = 64
_MOST_TO_READ = 4
"""Of a bucket's entries whose keys do not tell their content: each costs every new reader a request."""
_SMALL_BYTES = 1 << 18  # larger entries are left for `gc` to fold, so that no writer's cost grows


class Extent(NamedTuple):
    """What a model is known to have had."""

    highest: int = 0
    """The last number that was given out."""
    has_labels: bool = False
    revision: int = 0
    """The `revision` that the labels have reached."""

    def joined(self, other: "Extent") -> "Extent":
        has_labels = self.has_labels or other.has_labels
        return Extent(max(self.highest, other.highest), has_labels, max(self.revision, other.revision))


class _Entry(msgspec.Struct, omit_defaults=True):
    models: dict[str, tuple[int, bool]]
    revisions: dict[str, int] = {}


Entries = dict[str, dict[str, Extent]]
"""What each entry tells, by its key."""


class Snapshot(NamedTuple):
    """The journal at one moment. Take it before looking at the models, or a new version would seem lost."""

    entries: Entries

    def extent(self, name: str) -> Extent:
        found = (models[name] for models in self.entries.values() if name in models)
        return reduce(Extent.joined, found, Extent())

    def extents(self) -> dict[str, Extent]:
        """Of every model, by name."""
        return _joined(self.entries.values())


class Reader:
    """Reads the journal of one registry, and each of its entries only once."""

    def __init__(self, storage: ObjectReader, known: Entries | None = None) -> None:
        self._storage = storage
        self.known = known or {}
        """The entries that have been read, and were still there at the last look."""

    def __reduce__(self) -> tuple[object, ...]:
        return Reader, (self._storage,)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._read(lambda key: True)[1])

    def extent(self, name: str) -> Extent:
        """What the journal knows of one model. That takes no read of an entry whose key tells as much."""
        keys, entries = self._read(lambda key: not _TELLING_KEY.fullmatch(key))
        told, own = filter(None, map(_TELLING_KEY.fullmatch, keys)), _short_digest(name)
        extents = (
            Extent(int(key["highest"]), key["labels"] == "1", int(key["revision"]))
            for key in told
            if key["model"] == own
        )
        return reduce(Extent.joined, extents, Snapshot(entries).extent(name))

    def _read(self, is_wanted: Callable[[str], bool]) -> tuple[list[str], Entries]:
        """All keys, and at least the wanted entries."""
        known = self.known
        while True:
            keys = [f"{JOURNAL}/{name}" for name in self._storage.names(JOURNAL)]
            new = [key for key in keys if key not in known and is_wanted(key)]
            texts = [*self._storage.map(self._storage.get, new)] if new else []
            known = known | dict(zip(new, map(_told_by, texts), strict=True))
            if None not in texts:  # else another process has just merged some into a new entry
                self.known = entries = {key: known[key] for key in keys if key in known}
                return keys, entries


def note(storage: Storage, models: Mapping[str, Extent]) -> None:
    """Add an entry. The change has already been made, so a failure to record it is ignored."""
    if not models:
        return
    with suppress(IngestError):
        _write(storage, models, durable=False)
        merged = [entry.key for entry in storage.walk(JOURNAL) if entry.size < _SMALL_BYTES]
        if len(merged) <= _MOST_ENTRIES:
            to_read = [*filterfalse(_TELLING_KEY.fullmatch, merged)]
            merged = to_read if storage.is_remote and len(to_read) > _MOST_TO_READ else []
        if merged and (known := read_entries(storage, merged)) is not None:
            _replace(storage, merged, known)


def tidy(storage: Storage, snapshot: Snapshot, found: Mapping[str, Extent]) -> None:
    """Note what the entries of `snapshot` lack, and merge them if they are many."""
    known = snapshot.extents()
    with suppress(IngestError):
        if len(snapshot.entries) > _MOST_ENTRIES // 2:
            _replace(storage, snapshot.entries, _joined([known, found]))
        elif unnoted := {name: extent for name, extent in found.items() if known.get(name) != extent}:
            _write(storage, unnoted, durable=False)


def _replace(storage: Storage, keys: Iterable[str], models: Mapping[str, Extent]) -> None:
    """Put one entry in the place of these. `models` must tell no less than they do."""
    _write(storage, models, durable=True)
    list(storage.map(storage.delete, keys))


def _write(storage: Storage, models: Mapping[str, Extent], *, durable: bool) -> None:
    key = f"{JOURNAL}/{int(time.time())}-{unique_name()}"
    if len(models) == 1:
        [(name, extent)] = models.items()
        key += f"_{_short_digest(name)}_{extent.highest}_{extent.has_labels:d}_{extent.revision}"
    entry = _Entry(
        {name: (extent.highest, extent.has_labels) for name, extent in models.items()},
        {name: extent.revision for name, extent in models.items() if extent.revision},
    )
    storage.put(key, sealed(entry), durable=durable)


def _short_digest(name: str) -> str:
    return digest_of(name.encode())[:32]


def read_entries(storage: ObjectReader, keys: list[str]) -> dict[str, Extent] | None:
    """None if another process has replaced an entry meanwhile."""
    texts = [*storage.map(storage.get, keys)]
    return None if None in texts else _joined(map(_told_by, texts))


def _told_by(text: bytes | None) -> dict[str, Extent]:
    with suppress(ValueError):
        entry = unsealed(text or b"", _Entry)
        return {name: Extent(*pair, entry.revisions.get(name, 0)) for name, pair in entry.models.items()}
    return {}


def _joined(entries: Iterable[Mapping[str, Extent]]) -> dict[str, Extent]:
    known: dict[str, Extent] = {}
    for models in entries:
        for name, extent in models.items():
            known[name] = extent.joined(known[name]) if name in known else extent
    return known
