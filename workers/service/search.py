"""Finds models by what people type into a search box. All of it blocks."""

import re
from dataclasses import dataclass, field
from typing import Self

from ingest import IngestError, Labels, Manifest, Registry
from ingest.registry.catalogue.summary import Summary
from workers.service.schema import Match, Matches, PlacedTag, Problem, Row

_TERM = re.compile(r"""(?:(op|tag|alias):\s*)?((?:"[^"]*"?|[^\s"])*)""")
_QUOTES = str.maketrans("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '""')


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


def search(registry: Registry, text: str, offset: int, limit: int) -> Matches:
    """Of each model, the newest sound version that fits."""
    terms, errors = Terms.typed(text), list[IngestError]()
    catalogue = registry.catalogue(None, errors.append)
    labels = {model: found or Labels() for model, found in catalogue.labels(catalogue.numbers).items()}
    candidates = {
        model: [number for number in numbers if terms.fit_labels(model.history.name, number, labels[model])]
        for model, numbers in catalogue.numbers.items()
    }
    found = catalogue.newest(candidates, terms.fit_content)
    page = found[offset : offset + limit]
    latest = catalogue.latest_numbers(entry.model for entry in page)
    matches = [
        _match(record.manifest, latest.get(entry.model, entry.summary.version), labels[entry.model])
        for entry, record in catalogue.records(page)
    ]
    problems = [Problem.of(error).hiding(registry.url) for error in errors[:limit]]
    return Matches(matches=matches, offset=offset, total=len(found), errors=problems)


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
