"""The versions that a listing shows."""

from collections.abc import Iterator, Mapping
from functools import partial

from ingest.errors import IngestError
from ingest.registry.format.history import History
from ingest.registry.format.manifest import Manifest
from ingest.registry.format.records import Record
from ingest.registry.repository import Repository


def listed(
    repository: Repository,
    pattern: str | None,
    after: str,
    tags: Mapping[str, str | None],
    *,
    all_versions: bool,
) -> Iterator[Manifest | IngestError]:
    """The versions with these tags, by name and only as the caller goes on, and what cannot be read."""
    matching = partial(_matching, tags=tags, all_versions=all_versions)
    for found in repository.storage.map(matching, repository.histories(pattern, after)):
        yield from (each.manifest if isinstance(each, Record) else each for each in found)


def _matching(
    history: History, tags: Mapping[str, str | None], all_versions: bool
) -> list[Record | IngestError]:
    """The versions of one model that a listing with these tags shows, and what cannot be read."""

    def has_tags(number: int) -> bool:
        own = labelled.get(number, {})
        return all(key in own and value in (None, own[key]) for key, value in tags.items())

    found: list[Record | IngestError] = []
    try:
        numbers, has_labels = history.listing()
        labelled = history.labels().tags if tags and has_labels else {}
        if not all_versions:
            latest = history.latest(numbers) if labelled or not tags else None
            return [latest] if latest and has_tags(latest.manifest.version) else []
    except IngestError as error:
        return [error]
    for number in filter(has_tags, numbers):
        try:
            found += filter(None, [history.record(number)])
        except IngestError as error:
            found.append(error)
    return found
