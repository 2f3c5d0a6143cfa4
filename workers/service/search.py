"""Finds models by what people type into a search box. All of it blocks."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from ingest import IngestError, Labels, Manifest, Registry
from ingest.registry.format.history import History
from workers.service.schema import Match, Matches, PlacedTag, Problem, Row

_TERM = re.compile(r"""(?:(op|tag|alias):\s*)?((?:"[^"]*"?|[^\s"])*)""")
_QUOTES = str.maketrans("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '""')
_SPATIAL_RANK = re.compile(r"[123]d$")
_COALESCED = {"linear": ("matmul", "gemm"), "attention": ("matmul", "softmax")}
"""The source's operators that one of the IR stands for."""
_COUNTED_AHEAD = 200
_COUNTING_SECONDS = 0.3


@dataclass
class Terms:
    """What must all hold for one version. Case does not count."""

    words: list[str] = field(default_factory=list)
    """Each is a part of the name, of an alias or of a tag."""
    versions: list[str] = field(default_factory=list)
    """Each is the number, or the start of an alias."""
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
                terms.words.append(value)
        return terms

    def fit_labels(self, name: str, number: int, aliases: list[str], tags: dict[str, str]) -> bool:
        aliases = [alias.casefold() for alias in aliases]
        pairs = [f"{key}={value}".casefold() for key, value in tags.items()]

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

    def fit_operators(self, manifest: Manifest) -> bool:
        names = {operator.casefold() for operator in manifest.operators}
        names |= {re.split("[.:]", name)[-1] for name in names}
        names |= {part for name in names for part in _COALESCED.get(name, ())}
        names |= {_SPATIAL_RANK.sub("", name) for name in names}
        return all({wanted, _SPATIAL_RANK.sub("", wanted)} & names for wanted in self.operators)


def search(registry: Registry, text: str, offset: int, limit: int) -> Matches:
    """Counting goes on past the page only for as long as that is cheap."""
    registry.check()
    terms, page = Terms.typed(text), Matches(offset=offset)
    deadline = time.monotonic() + _COUNTING_SECONDS
    repository = registry.repository
    for outcomes in repository.storage.map(
        lambda history: [*_examine(history, terms)], repository.histories()
    ):
        if page.total > offset + limit + _COUNTED_AHEAD and time.monotonic() > deadline:
            page.is_whole = False
            break
        is_shown = offset <= page.total < offset + limit
        for outcome in outcomes:
            if isinstance(outcome, Match):
                page.total += 1
                page.matches += [outcome] * is_shown
            elif is_shown and len(page.errors) < limit:
                page.errors.append(Problem.of(outcome).hiding(registry.url))
    return page


def _examine(history: History, terms: Terms) -> Iterator[Match | IngestError]:
    """The newest sound version whose labels fit, if its operators do, and the damage on the way to it."""
    numbers, has_labels = history.listing()
    try:
        labels = history.labels() if has_labels else Labels()
    except IngestError as error:
        labels = Labels()
        yield error
    for number in reversed(numbers):
        if not terms.fit_labels(history.name, number, labels.aliases_of(number), labels.tags.get(number, {})):
            continue
        try:
            manifest = history.manifest(number)
        except IngestError as error:
            yield error
            continue
        if manifest is not None:
            if terms.fit_operators(manifest):
                latest = next(filter(history.is_live, (n for n in reversed(numbers) if n > number)), number)
                aliases = dict(sorted(labels.aliases.items()))
                yield Match(Row.of(manifest, labels), latest, aliases, _placed_tags(labels, number))
            return


def _placed_tags(labels: Labels, first: int) -> list[PlacedTag]:
    """Each key once: from the version `first`, or else from the newest that has it."""
    found: dict[str, PlacedTag] = {}
    for number in [first, *sorted(labels.tags, reverse=True)]:
        for key, value in labels.tags.get(number, {}).items():
            found.setdefault(key, PlacedTag(key, value, number))
    return list(found.values())
