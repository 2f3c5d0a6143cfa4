"""The rows of a list: which versions it has, and the columns of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import strings
from ingest.registry.catalogue.catalogue import Catalogue, ListedVersion
from ingest.registry.catalogue.usage import Usage
from ingest.registry.catalogue.where import MOMENT, Where
from ingest.registry.format.labels import Labels

_NUMBER, _TEXT = "INTEGER", "TEXT"
COLUMNS = {
    "name": _TEXT,
    "version": _NUMBER,
    "digest": _TEXT,
    "nodes": _NUMBER,
    "logical_bytes": _NUMBER,
    "stored_bytes": _NUMBER,
    "time": MOMENT,
    "aliases": _TEXT,
    "tags": _TEXT,
    "opset": _NUMBER,
    "domains": _TEXT,
    "parameters": _NUMBER,
    "weight_bytes": _NUMBER,
    "dtype": _TEXT,
    "inputs": _TEXT,
    "outputs": _TEXT,
    "operators": _TEXT,
    "source_operators": _TEXT,
    "parent": _TEXT,
}
"""With their types in SQL, where a list or a mapping is JSON."""


class Filters(NamedTuple):
    """What a version must be like to be listed."""

    tags: Mapping[str, str | None]
    """None stands for any value."""
    operators: Sequence[str]
    where: Where | None

    @classmethod
    def checked(
        cls,
        tags: Mapping[str, str | None] | None,
        operators: Iterable[str],
        where: Iterable[str] | None = None,
    ) -> Filters:
        conditions = strings(where or ())
        names = [name for given in strings(operators) for name in given.split(",")]
        return cls(tags or {}, names, Where(conditions, COLUMNS) if conditions else None)


def wanted_tags(typed: Iterable[str]) -> dict[str, str | None]:
    """The tags to filter by, from texts of the form KEY or KEY=VALUE."""
    return {key: value if equals else None for key, equals, value in (tag.partition("=") for tag in typed)}


def checked_columns(given: Iterable[str] | None) -> list[str]:
    """The names as people type them, with commas between them. None stands for all."""
    if given is None:
        return [*COLUMNS]
    names = " ".join(strings(given)).replace(",", " ").lower().split()
    if (unknown := [name for name in names if name not in COLUMNS]) or not names:
        problem = f"there is no column {unknown[0][:80]!r}" if unknown else "no column is named"
        raise IngestError(Code.INVALID_OPTION, f"{problem}: choose from {', '.join(COLUMNS)}")
    return [*dict.fromkeys(names)]


class Table:
    """A row for each model's latest version, or for every version. A column is read when it is needed."""

    def __init__(self, catalogue: Catalogue, *, all_versions: bool = False) -> None:
        self._catalogue = catalogue
        self._entries = catalogue.every_version() if all_versions else catalogue.latest()

    def matching(self, filters: Filters) -> list[ListedVersion]:
        entries = self._entries
        if where := filters.where:
            found = where.matching(self._values(entries, where.columns, _for_sql))
            entries = [entry for index, entry in enumerate(entries) if index in found]
        for operator in filters.operators:
            entries = [entry for entry in entries if entry.summary.has_operator(operator)]
        for key, value in filters.tags.items():
            pairs = zip(entries, self._column("tags", entries), strict=True)
            entries = [entry for entry, tags in pairs if tags and key in tags and value in (None, tags[key])]
        return entries

    def rows(self, entries: Sequence[ListedVersion], columns: Sequence[str]) -> list[dict[str, Any]]:
        return [dict(zip(columns, row, strict=True)) for row in self._values(entries, columns, _for_python)]

    def _values(
        self, entries: Sequence[ListedVersion], columns: Sequence[str], convert: Callable[[Any], Any]
    ) -> Iterator[Sequence[Any]]:
        values = [map(convert, self._column(name, entries)) for name in columns]
        return zip(*values, strict=True) if values else iter([()] * len(entries))

    def _column(self, name: str, entries: Sequence[ListedVersion]) -> list[Any]:
        if name == "stored_bytes":
            return [self._usage.share(entry.summary) for entry in entries]
        if name in ("aliases", "tags"):
            labels = self._catalogue.labels(entry.model for entry in entries)
            return [_labels_of(name, labels[entry.model], entry.summary.version) for entry in entries]
        return [*map(attrgetter(f"summary.{name}"), entries)]

    @cached_property
    def _usage(self) -> Usage:
        """Over all rows, so that no filter changes a value that it filters by."""
        return Usage(self._catalogue, self._entries)


def _labels_of(column: str, labels: Labels | None, number: int) -> list[str] | dict[str, str] | None:
    """A version's aliases or tags. Damaged ones are unknown, and not empty."""
    if labels is None:
        return None
    return labels.aliases_of(number) if column == "aliases" else dict(labels.tags.get(number, {}))


def _for_python(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def _for_sql(value: Any) -> Any:
    if isinstance(value, datetime):
        return str(value.astimezone(UTC).replace(tzinfo=None))
    return msgspec.json.encode(value).decode() if isinstance(value, list | dict | msgspec.Raw) else value
