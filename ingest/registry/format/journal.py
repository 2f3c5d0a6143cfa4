"""A second record, apart from `models/`, of what each model has had, so that a loss is noticed.

An entry is written after the change that it records, so it may lag behind but never runs ahead. An entry that
is lost or damaged therefore does no harm, and `gc` writes it again.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ingest.errors import IngestError
from ingest.registry.format.documents import sealed, unsealed
from ingest.storage.base import ObjectReader, Storage
from ingest.storage.files import unique_name

JOURNAL = "journal"
_MOST_ENTRIES = 64
_SMALL_BYTES = 1 << 18  # larger entries are left for `gc` to fold, so that no writer's cost grows


class Extent(NamedTuple):
    """What a model is known to have had."""

    highest: int = 0
    """The last number that was given out."""
    has_labels: bool = False

    def joined(self, other: "Extent") -> "Extent":
        return Extent(max(self.highest, other.highest), self.has_labels or other.has_labels)


class _Entry(msgspec.Struct):
    models: dict[str, Extent]


class Reader:
    """Tells `commit` which numbers have been given out. It reads each entry once."""

    def __init__(self, storage: ObjectReader) -> None:
        self._storage = storage
        self._entries: dict[str, dict[str, Extent]] = {}

    def highest(self, names: Iterable[str]) -> dict[str, int]:
        def entry(key: str) -> dict[str, Extent]:
            return before.get(key) or read_entries(self._storage, [key]) or {}

        before, keys = self._entries, [f"{JOURNAL}/{name}" for name in self._storage.names(JOURNAL)]
        entries = self._entries = dict(zip(keys, self._storage.map(entry, keys), strict=True))
        return {
            name: max((models[name].highest for models in entries.values() if name in models), default=0)
            for name in names
        }


def note(storage: Storage, models: Mapping[str, Extent]) -> None:
    """Add an entry. The change has already been made, so a failure to record it is ignored."""
    if not models:
        return
    with suppress(IngestError):
        _write(storage, models, durable=False)
        if len(entries := list(storage.walk(JOURNAL))) > _MOST_ENTRIES:
            small = [entry.key for entry in entries if entry.size < _SMALL_BYTES]
            if len(small) > _MOST_ENTRIES and (known := read_entries(storage, small)) is not None:
                _replace(storage, small, known)


def read(storage: ObjectReader) -> tuple[list[str], dict[str, Extent]]:
    """The keys of all entries, and what they tell together."""
    while True:
        keys = [entry.key for entry in storage.walk(JOURNAL)]
        if (known := read_entries(storage, keys)) is not None:
            return keys, known


def tidy(storage: Storage, keys: list[str], known: Mapping[str, Extent], found: Mapping[str, Extent]) -> None:
    """Note what the entries with these keys lack, and fold them if they are many."""
    with suppress(IngestError):
        if len(keys) > _MOST_ENTRIES // 2:
            _replace(storage, keys, {**known, **found})
        elif unnoted := {name: extent for name, extent in found.items() if known.get(name) != extent}:
            _write(storage, unnoted, durable=False)


def _replace(storage: Storage, keys: Iterable[str], models: Mapping[str, Extent]) -> None:
    """Put one entry in the place of these. `models` must tell no less than they do."""
    _write(storage, models, durable=True)
    list(storage.map(storage.delete, keys))


def _write(storage: Storage, models: Mapping[str, Extent], *, durable: bool) -> None:
    key = f"{JOURNAL}/{int(time.time())}-{unique_name()}"
    storage.put(key, sealed(_Entry(dict(models))), durable=durable)


def read_entries(storage: ObjectReader, keys: list[str]) -> dict[str, Extent] | None:
    """None if another process has replaced an entry meanwhile."""
    known: dict[str, Extent] = {}
    for text in storage.map(storage.get, keys):
        if text is None:
            return None
        with suppress(ValueError):
            for name, extent in unsealed(text, _Entry).models.items():
                known[name] = extent.joined(known.get(name, extent))
    return known
