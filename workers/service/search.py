"""Finds models by what people type into a search box, and sorts them. All of it blocks."""

import io
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ingest import IngestError, Labels, Manifest, Registry
from ingest.options import ANY_DIALECT, Dialect
from ingest.registry.catalogue.catalogue import ListedVersion
from ingest.registry.catalogue.rows import COLUMNS, Table
from ingest.registry.catalogue.summary import Summary
from workers.service.schema import Match, Matches, PlacedTag, Problem, Row, SortKey
from workers.spreadsheet import write_csv

_TERM = re.compile(r"""(?:(op|tag|alias):\s*)?((?:"[^"]*"?|[^\s"])*)""")
_QUOTES = str.maketrans("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '""')
_CSV_COLUMNS = [name for name in COLUMNS if name != "stored_bytes"]  # which takes a look at every array


class SearchRequest(NamedTuple):
    """Which models a search is to give, and in which order."""

    text: str
    dialect: Dialect
    """They must export in it."""
    sort: SortKey
    descending: bool


@dataclass
class Terms:
    """What must all hold for one version. Case does not count."""

    words: list[str] = field(default_factory=list)
    """Each is a part of the name, of an alias or of a tag."""
    versions: list[str] = field(default_factory=list)
    """Each is the number, or the start of an alias."""
    digests: list[str] = field(default_factory=list)
    """Each is the start of the digest."""
    tags: list[str] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)

    @classmethod
    def typed(cls, text: str) -> Self:
        terms = cls()
        for kind, quoted in _TERM.findall(text.casefold().translate(_QUOTES)):
            if not (value := quoted.replace('"', "")):
                continue
            if kind == "op":
                terms.operators.append(value)
            elif kind == "tag":
                terms.tags.append(value)
            elif kind == "alias":
                terms.versions.append(value.removeprefix("@"))
            else:
                word, _, digits = value.partition("@blake3:")
                terms.words.append(word)
                terms.digests.append(digits)
        return terms

    def fit_labels(self, name: str, number: int, labels: Labels) -> bool:
        aliases = [alias.casefold() for alias in labels.aliases_of(number)]
        pairs = [f"{key}={value}".casefold() for key, value in labels.tags.get(number, {}).items()]

        def is_version(which: str) -> bool:
            return which in ("", str(number)) or any(alias.startswith(which) for alias in aliases)

        def has_word(word: str) -> bool:
            start, _, which = word.partition("@")
            is_ref = start in name.casefold() and is_version(which)
            return is_ref or any(word in label for label in (*aliases, *pairs))

        def has_tag(wanted: str) -> bool:
            """A value's other words, if they were typed with no quotes, are looked for as words."""
            return any(f"{pair} ".startswith((f"{wanted} ", f"{wanted}=")) for pair in pairs)

        return all([*map(is_version, self.versions), *map(has_word, self.words), *map(has_tag, self.tags)])

    def fit_content(self, summary: Summary) -> bool:
        return all(
            [*map(summary.has_operator, self.operators), *map(summary.digest.startswith, self.digests)]
        )


class _Search:
    """Of each model, the newest sound version that has the wanted terms, if it fits the dialect."""

    def __init__(self, registry: Registry, wanted: SearchRequest) -> None:
        terms, self.errors = Terms.typed(wanted.text), list[IngestError]()
        self.catalogue = catalogue = registry.catalogue(None, self.errors.append)
        self.labels = {model: each or Labels() for model, each in catalogue.labels(catalogue.numbers).items()}
        candidates = {
            model: [
                each for each in numbers if terms.fit_labels(model.history.name, each, self.labels[model])
            ]
            for model, numbers in catalogue.numbers.items()
        }
        found = matching = catalogue.newest(candidates, terms.fit_content)
        if wanted.dialect != ANY_DIALECT:
            from ingest.registry.catalogue.fits import those_that_fit  # which loads the operators

            found = those_that_fit(catalogue, matching, wanted.dialect)
        self.unfit = len(matching) - len(found)
        self.found = self._sorted(found, wanted)

    def _sorted(self, entries: list[ListedVersion], wanted: SearchRequest) -> list[ListedVersion]:
        """Rows without a value come last, and equal ones stay in the order of their names."""

        def key(entry: ListedVersion) -> Any:
            if wanted.sort == "aliases":
                return sorted(map(str.casefold, self.labels[entry.model].aliases)) or None
            return getattr(entry.summary, wanted.sort)

        valued = sorted(
            (entry for entry in entries if key(entry) is not None), key=key, reverse=wanted.descending
        )
        return valued + [entry for entry in entries if key(entry) is None]


def page_of(registry: Registry, wanted: SearchRequest, offset: int, limit: int) -> Matches:
    search = _Search(registry, wanted)
    page = search.found[offset : offset + limit]
    latest = search.catalogue.latest_numbers(entry.model for entry in page)
    matches = [
        _match(record.manifest, latest.get(entry.model, entry.summary.version), search.labels[entry.model])
        for entry, record in search.catalogue.records(page)
    ]
    problems = [Problem.of(error).hiding(registry.url) for error in search.errors[:limit]]
    return Matches(
        matches=matches, offset=offset, total=len(search.found), unfit=search.unfit, errors=problems
    )


def csv_of(registry: Registry, wanted: SearchRequest) -> tuple[bytes, int]:
    """The file, and the number of errors that were met."""
    search = _Search(registry, wanted)
    write_csv(text := io.StringIO(), _CSV_COLUMNS, Table(search.catalogue).rows(search.found, _CSV_COLUMNS))
    return text.getvalue().encode(errors="backslashreplace"), len(search.errors)


def _match(manifest: Manifest, latest: int, labels: Labels) -> Match:
    aliases = dict(sorted(labels.aliases.items()))
    return Match(Row.of(manifest, labels), latest, aliases, _placed_tags(labels, manifest.version))


def _placed_tags(labels: Labels, first: int) -> list[PlacedTag]:
    """Each key once: from the version `first`, or else from the newest that has it."""
    found: dict[str, PlacedTag] = {}
    for number in [first, *sorted(labels.tags, reverse=True)]:
        for key, value in labels.tags.get(number, {}).items():
            found.setdefault(key, PlacedTag(key, value, number))
    return list(found.values())
