"""Tells whether one registry is an earlier state of another, as a mirror is of its source."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import lineage
from ingest.registry.format.history import History
from ingest.registry.format.labels import Labels
from ingest.registry.format.records import Record
from ingest.registry.repository import Repository


def is_mirror_of(mirror: Repository, source: Repository) -> bool:
    """Whether `mirror` has no version yet, or took its versions from `source` or from a mirror of that.

    Equal lineages prove it. Without that, the evidence is a shared publication: a version with the same
    digest and time, which no `add` or `copy` repeats.
    """
    ours, theirs = (lineage.read(repository.storage).token for repository in (mirror, source))
    if ours and theirs:  # they differ after a restore into a new place, but also after a fork
        return ours == theirs or all(_are_shared(mirror, source))
    are_shared = _are_shared(mirror, source)
    return next(are_shared, True) or any(are_shared)


def _are_shared(mirror: Repository, source: Repository) -> Iterator[bool]:
    """For each version of `mirror` whose publication is known, whether `source` has the same."""
    for history in (history for history in mirror.histories() if history.is_named):
        original = source.history(history.name)
        for number in history.in_folder().numbers:
            if published := _publication(history, number):
                yield published == _publication(original, number)


def _publication(history: History, number: int) -> tuple[str | None, datetime] | None:
    with tolerating(Code.DAMAGED):
        head = history.head(number)
        if isinstance(head, Record):
            return head.manifest.digest, head.manifest.provenance.time
        if head and head.published:
            return head.digest, head.published.time
    return None


class VersionState(NamedTuple):
    """What is compared of a version. The digest of a damaged or removed one may be unknown."""

    state: Literal["live", "removed", "damaged", "incomplete"]
    digest: str | None = None


class ModelState(NamedTuple):
    """What is compared of a model."""

    labels: Labels | IngestError
    versions: dict[int, VersionState]


def state_of_original(history: History) -> ModelState:
    """A version that it has lost counts as damaged."""
    labels = _labels(history)  # first, so that the versions that they name are all seen
    named = labels.versions() if isinstance(labels, Labels) else ()
    return ModelState(labels, _versions(history, sorted({*history.numbers(), *named}), None))


def state_of_copy(history: History, sound: set[str] | None = None) -> ModelState:
    """A lost version counts as not yet copied, and one that needs more than `sound` as incomplete."""
    return ModelState(_labels(history), _versions(history, history.in_folder().numbers, sound))


def _labels(history: History) -> Labels | IngestError:
    try:
        return history.labels()
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        return error


def _versions(history: History, numbers: list[int], sound: set[str] | None) -> dict[int, VersionState]:
    def state(number: int) -> VersionState | None:
        with tolerating(Code.DAMAGED):
            if not isinstance(head := history.head(number), Record):
                return None if head is None else VersionState("removed", head.digest)
            is_complete = sound is None or sound.issuperset(head.holds)
            return VersionState("live" if is_complete else "incomplete", head.manifest.digest)
        return VersionState("damaged")

    return {number: found for number in numbers if (found := state(number))}


def divergence(name: str, copy: ModelState, original: ModelState) -> str | None:
    """Why `copy` is no earlier state of `original`. None if it is one."""
    for number, ours in copy.versions.items():
        if (theirs := original.versions.get(number)) is None:
            return f"it has {name}@{number}, which the source lacks"
        if ours.digest and theirs.digest and ours.digest != theirs.digest:
            return f"its {name}@{number} is not the source's"
        if ours.state == "removed" and theirs.state == "live":
            return f"{name}@{number} was removed only there"
    if isinstance(past := copy.labels, Labels) and isinstance(now := original.labels, Labels):
        has_accepted_loss = now.offset > past.offset
        if not has_accepted_loss and now.history[: len(past.history)] != past.history:
            return f"it has aliases or tags of {name} that the source never had"
    return None
