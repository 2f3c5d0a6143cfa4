"""A registry's models at one moment. Only the objects that the cache does not know are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ingest.errors import Code, IngestError
from ingest.registry.catalogue.cache import CatalogueCache, Slot
from ingest.registry.catalogue.summary import Summary
from ingest.registry.contents import Contents
from ingest.registry.format import journal
from ingest.registry.format.history import LABELS, Removed
from ingest.registry.format.labels import Labels
from ingest.registry.format.records import Record, VersionObject, decode_head
from ingest.registry.format.survey import Surveyed, survey
from ingest.registry.model import Model
from ingest.registry.repository import Repository

_T = TypeVar("_T")
_I = TypeVar("_I")

_JOURNAL = Slot("all", "any")  # an entry never changes
_BATCH = 500

_Numbers = Mapping[Surveyed, list[int]]
OnError = Callable[[IngestError], None] | None
"""Hears of what cannot be read, which is then passed over. With None, that raises."""


class ListedVersion(msgspec.Struct, eq=False, gc=False):
    """A version that is sound, and has not been removed."""

    model: Surveyed
    slot: Slot
    summary: Summary

    @property
    def own_bytes(self) -> int:
        """The size of the version's own object."""
        found = (self.model.objects or {}).get(str(self.summary.version))
        return found.size if found else 0


class Catalogue:
    """The models that match a pattern, as one listing found them. Each question needs a new one."""

    def __init__(
        self,
        repository: Repository,
        cache: CatalogueCache,
        pattern: str | None,
        after: str,
        on_error: OnError,
    ) -> None:
        self.repository, self.cache = repository, cache
        self._on_error = on_error
        self._unsaved: list[tuple[str, Slot, object]] = []
        self._labels: dict[Surveyed, Labels | None] = {}
        self.numbers: dict[Surveyed, list[int]] = {}
        """The models by name, each with the numbers of its versions, removed and lost ones too."""
        self._labelled: set[Surveyed] = set()
        repository.check()
        for model in self._survey(pattern, after):
            try:
                self.numbers[model], has_labels = model.listing()
            except IngestError as error:
                self.report(error)
                continue
            if has_labels:
                self._labelled.add(model)

    def _survey(self, pattern: str | None, after: str) -> list[Surveyed]:
        known = self.cache.recall("journal", journal.Entries, [_JOURNAL]).get(0, {})
        reader = journal.Reader(self.repository.storage, known)
        models = survey(self.repository.storage, reader, pattern, after)
        if reader.known.keys() != known.keys():
            self.cache.keep([("journal", _JOURNAL, reader.known)])
        return models

    def report(self, error: IngestError) -> None:
        """Pass over one thing that cannot be read. A version that has just been removed is no error."""
        if isinstance(error, Removed):
            return
        if self._on_error is None:
            raise error
        self._on_error(error)

    def every_version(self) -> list[ListedVersion]:
        """By name and number."""
        asked = [(model, number) for model, numbers in self.numbers.items() for number in numbers]
        return [entry for found in self._entries(asked) if (entry := self.reported(found))]

    def latest(self) -> list[ListedVersion]:
        """Each model's latest version. No older one stands in for one that is damaged."""
        found = self._newest(self.numbers, lambda outcome: True)
        return [entry for _, outcome in found.values() if (entry := self.reported(outcome))]

    def latest_numbers(self, models: Iterable[Surveyed]) -> dict[Surveyed, int]:
        """The number of each one's latest version, damaged or not."""
        found = self._newest({model: self.numbers[model] for model in models}, lambda outcome: True)
        return {model: number for model, (number, _) in found.items()}

    def newest(self, candidates: _Numbers, is_wanted: Callable[[Summary], bool]) -> list[ListedVersion]:
        """Of each model's `candidates`, the newest that is sound and wanted."""

        def is_final(outcome: ListedVersion | IngestError) -> bool:
            return (entry := self.reported(outcome)) is not None and is_wanted(entry.summary)

        return [
            entry
            for _, entry in self._newest(candidates, is_final).values()
            if isinstance(entry, ListedVersion)
        ]

    def _newest(
        self, candidates: _Numbers, is_final: Callable[[ListedVersion | IngestError], bool]
    ) -> dict[Surveyed, tuple[int, ListedVersion | IngestError]]:
        """Go back through each model's candidates that were not removed, up to the first that `is_final`."""
        found: dict[Surveyed, tuple[int, ListedVersion | IngestError]] = {}
        passed, count = 0, 1
        # In ever larger steps, so that a long run of versions is read side by side.
        while asked := [
            (model, number)
            for model, numbers in candidates.items()
            if model not in found
            for number in numbers[-1 - passed : -1 - passed - count : -1]
        ]:
            for (model, number), outcome in zip(asked, self._entries(asked), strict=True):
                if model not in found and outcome and not isinstance(outcome, Removed) and is_final(outcome):
                    found[model] = number, outcome
            passed, count = passed + count, 4 * count
        return {model: found[model] for model in candidates if model in found}

    def reported(self, outcome: _T | IngestError) -> _T | None:
        """The value, or None once the error has been reported."""
        if isinstance(outcome, IngestError):
            self.report(outcome)
            return None
        return outcome

    def _entries(self, asked: list[tuple[Surveyed, int]]) -> list[ListedVersion | IngestError | None]:
        """None stands for a removed version."""

        def summarize(version: tuple[Surveyed, int]) -> Summary | None:
            return Summary.of(record.manifest) if (record := self._read_record(*version)) else None

        slots = [_slot(model, str(number)) for model, number in asked]
        summaries = self.known("summary", Summary | None, slots, asked, summarize)
        return [
            ListedVersion(model, slot, found) if isinstance(found, Summary) else found
            for (model, _), slot, found in zip(asked, slots, summaries, strict=True)
        ]

    def _read_record(self, model: Surveyed, number: int) -> Record | None:
        """From the registry, with the fields that an old version lacks. It goes into the cache too."""
        record = model.history.record(number)
        if record and record.manifest.bytes_by_dtype is None:
            from ingest.registry.facts import completed  # which loads NumPy and the operators

            version = Model(Contents(self.repository.store, model.history, record))
            record = replace(record, manifest=completed(version))
        head = VersionObject.of(record, []).encode() if record else b""
        self._unsaved.append(("record", _slot(model, str(number)), head))
        return record

    def records(self, entries: Sequence[ListedVersion]) -> Iterator[tuple[ListedVersion, Record]]:
        """These versions with their whole records, a few at a time, since those can be large."""

        def read(known: tuple[ListedVersion, bytes | None]) -> Record | IngestError | None:
            entry, head = known
            if head and isinstance(record := decode_head(head), Record):
                return record
            return attempt(partial(self._read_record, entry.model), entry.summary.version)

        for start in range(0, len(entries), _BATCH):
            batch = entries[start : start + _BATCH]
            found_heads = self.cache.recall("record", bytes, [entry.slot for entry in batch])
            heads = [*map(found_heads.get, range(len(batch)))]
            mapper = map if all(heads) else self.repository.storage.map
            for entry, found in zip(batch, mapper(read, zip(batch, heads, strict=True)), strict=True):
                if record := self.reported(found):
                    yield entry, record
            self._save()

    def contents(self, entry: ListedVersion, record: Record) -> Contents:
        return Contents(self.repository.store, entry.model.history, record)

    def opened(self, entry: ListedVersion) -> Contents:
        """A version as the registry has it now."""
        history, number = entry.model.history, entry.summary.version
        if (record := history.record(number)) is None:
            raise history.removed(number)
        return self.contents(entry, record)

    def labels(self, models: Iterable[Surveyed]) -> Mapping[Surveyed, Labels | None]:
        """The aliases and tags of at least these models, without their history. None if they are damaged."""

        def read(model: Surveyed) -> Labels:
            return replace(model.history.labels(), history=[])

        new = [model for model in dict.fromkeys(models) if model not in self._labels]
        self._labels |= dict.fromkeys(new, Labels())
        labelled = [model for model in new if model in self._labelled]
        # Labels are an old copy once the journal has passed them, so they are read again when that moves.
        slots = [_slot(model, LABELS, model.history.journaled.revision) for model in labelled]
        for model, found in zip(labelled, self.known("labels", Labels, slots, labelled, read), strict=True):
            self._labels[model] = self.reported(found)
        return self._labels

    def known(
        self, kind: str, form: Any, slots: Sequence[Slot], items: Sequence[_I], work_out: Callable[[_I], _T]
    ) -> list[_T | IngestError]:
        """A value of the type `form` for each item: from its slot in the cache, or else from `work_out`."""
        with self.cache.locks[kind]:
            values = self.cache.recall(kind, form, slots)
            missing = [index for index in range(len(slots)) if index not in values]
            results = self.repository.storage.map(partial(attempt, work_out), [items[i] for i in missing])
            for index, result in zip(missing, results, strict=True):
                values[index] = result
                if not isinstance(result, IngestError):
                    self._unsaved.append((kind, slots[index], result))
                if len(self._unsaved) >= _BATCH:
                    self._save()
            self._save()
        return [*map(values.__getitem__, range(len(slots)))]

    def _save(self) -> None:
        """Other threads may be adding values meanwhile."""
        self.cache.keep([self._unsaved.pop() for _ in range(len(self._unsaved))])


def attempt(function: Callable[[_I], _T], item: _I) -> _T | IngestError:
    """The result, or the error. If the registry does not answer, that raises, or each item would wait."""
    try:
        return function(item)
    except IngestError as error:
        if error.code is Code.UNAVAILABLE:
            raise
        return error


def _slot(model: Surveyed, name: str, more: object = "") -> Slot:
    """For what is read from the object with this name in a model's folder."""
    found = model.objects.get(name) if model.objects else None
    tag = f"{found.tag} {more}" if found and found.tag and found.is_settled else None
    return Slot(model.history.key(name), tag)
