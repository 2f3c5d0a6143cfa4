"""Brings a whole copy of a registry up to date: its numbers, labels and removals too.

At every step the copy is a registry whose versions are whole and whose labels are on versions that it has.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import compress
from typing import Literal, NamedTuple

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.events import Result, log_result
from ingest.registry.catalog import Catalog, WritableCatalog
from ingest.registry.commit import Draft, commit_one
from ingest.registry.format import journal
from ingest.registry.format.history import History
from ingest.registry.format.labels import Labels
from ingest.registry.format.records import Record, Tombstone
from ingest.registry.transfer import transfer
from ingest.registry.upkeep.accounts import MOST_MISSING

_ROUNDS = 100  # a busy writer can outrun a mirror many times in a row


class MirrorStep(msgspec.Struct, frozen=True):
    """One thing that a mirror did, or could not do."""

    name: str
    version: int | None
    status: Literal["copied", "healed", "removed", "labelled", "failed"]
    new_bytes: int = 0
    error: IngestError | None = None


class _Version(NamedTuple):
    """What is compared of a version. The digest of a damaged or removed one may be unknown."""

    state: Literal["live", "removed", "damaged", "incomplete"]
    digest: str | None = None


class _Model(NamedTuple):
    labels: Labels | IngestError | None
    versions: dict[int, _Version]


def mirror(source: Catalog, target: WritableCatalog, create: Callable[[], None]) -> Iterator[MirrorStep]:
    """Nothing is written, and `create` is not called, unless all of the target's history is the source's."""
    source.check()
    if source.storage.identity == target.storage.identity:
        raise IngestError(Code.INVALID_OPTION, f"{target.storage.url} cannot be a mirror of itself")
    _, journaled = journal.read(source.storage)  # first, or it could be ahead of what is found
    is_new = _is_absent(target)
    # The target is read first each time, so that what another run copies meanwhile cannot look like its own.
    copies = [] if is_new else [*target.histories()]
    originals = [*source.histories()]
    sound = set() if is_new else target.store.sizes().keys() - target.store.suspects()

    def is_behind(name: str) -> bool:
        copy, original = _read(target.history(name), sound), _read(source.history(name))
        _check_descent(name, copy, original, target)
        is_damaged = _Version("damaged") in original.versions.values()
        return copy != original or is_damaged or any(_losses(source.history(name), original, journaled))

    names = sorted({*journaled, *(history.name for history in (*copies, *originals) if history.is_named)})
    if not is_new:
        slower = source if source.storage.is_remote else target
        names = [*compress(names, slower.storage.map(is_behind, names))]
    create()
    for name in names:
        yield from _Update(source, target, name, sound, journaled).steps()
    for history in originals:
        if not history.is_named and history.numbers():
            problem = f"no version in {history.key('')} says which model it is of: run `verify`"
            yield MirrorStep(history.name, None, "failed", error=IngestError(Code.DAMAGED, problem))


def _losses(history: History, found: _Model, journaled: Mapping[str, journal.Extent]) -> Iterator[MirrorStep]:
    """A failed step for each thing that the source's journal has seen, and the source no longer has."""
    extent = journaled.get(history.name, journal.Extent())
    for number in range(1, min(extent.highest, len(found.versions) + MOST_MISSING) + 1):
        if number not in found.versions:
            yield MirrorStep(history.name, number, "failed", error=history.lost(number))
    if extent.has_labels and found.labels is None:
        yield MirrorStep(history.name, None, "failed", error=history.lost_labels())


def _is_absent(target: Catalog) -> bool:
    """Whether the target is not a registry yet. If it cannot become one, `prepare` raises later."""
    with tolerating(Code.NOT_A_REGISTRY):
        target.check()
        return False
    return True


def _read(history: History, sound: set[str] | None = None) -> _Model:
    """The labels come first, so the versions that they name are all seen."""
    labels: Labels | IngestError | None = None
    try:
        if (text := history.storage.get(history.labels_key)) is not None:
            labels = history.decode_labels(text)
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        labels = error
    found = ((number, _version(history, number, sound)) for number in history.numbers())
    return _Model(labels, {number: version for number, version in found if version})


def _version(history: History, number: int, sound: set[str] | None) -> _Version | None:
    with tolerating(Code.DAMAGED):
        if not isinstance(head := history.head(number), Record):
            return None if head is None else _Version("removed", head.digest)
        is_whole = sound is None or sound.issuperset(head.holds)
        return _Version("live" if is_whole else "incomplete", head.manifest.digest)
    return _Version("damaged")


def _check_descent(name: str, copy: _Model, original: _Model, target: Catalog) -> None:
    def diverged(problem: str) -> IngestError:
        remedy = "if the source has lost something, `copy` it back; else mirror to a new place"
        return IngestError(Code.DIVERGED, f"{target.storage.url} has diverged, since {problem}: {remedy}")

    for number, ours in copy.versions.items():
        if (theirs := original.versions.get(number)) is None:
            raise diverged(f"it has {name}@{number}, which the source lacks")
        if ours.digest and theirs.digest and ours.digest != theirs.digest:
            raise diverged(f"its {name}@{number} is not the source's")
        if ours.state == "removed" and theirs.state == "live":
            raise diverged(f"{name}@{number} was removed only there")
    if isinstance(copy.labels, Labels) and not isinstance(original.labels, IngestError):
        past = copy.labels.history
        if original.labels is None or original.labels.history[: len(past)] != past:
            raise diverged(f"it has aliases or tags of {name} that the source never had")


class _Update:
    """Updates one model: new versions, then labels, then removals."""

    def __init__(
        self,
        source: Catalog,
        target: WritableCatalog,
        name: str,
        sound: set[str],
        journaled: Mapping[str, journal.Extent],
    ) -> None:
        self._source, self._target = source, target
        self._from, self._to = source.history(name), target.history(name)
        self._name = name
        self._sound = sound
        self._journaled = journaled
        self._failed: set[int | None] = set()
        """The versions that were reported as failed. None stands for the labels."""

    def steps(self) -> Iterator[MirrorStep]:
        for _ in range(_ROUNDS):
            if (yield from self._round()):
                return
        problem = f"the labels of {self._name} name a version that the source lacks, or keep changing"
        yield MirrorStep(self._name, None, "failed", error=IngestError(Code.DAMAGED, problem))

    def _round(self) -> Generator[MirrorStep, None, bool]:
        """False if a writer got in between, so that the model must be looked at again."""
        _, tag = self._target.storage.get_tagged(self._to.labels_key) or (None, None)
        copy, original = _read(self._to, self._sound), _read(self._from)
        _check_descent(self._name, copy, original, self._target)
        for loss in _losses(self._from, original, self._journaled):
            if loss.version not in self._failed:
                self._failed.add(loss.version)
                yield loss
        kept, removed, is_settled = set(), [], True
        for number, version in original.versions.items():
            ours = copy.versions.get(number)
            if version.state == "removed":
                if ours is None:
                    self._bury(number)
                elif ours.state != "removed":
                    removed.append(number)
                continue
            if ours != _Version("live", version.digest) and number not in self._failed:
                step = self._copy(number, is_there=ours is not None)
                yield from filter(None, [step])
                is_settled &= step is not None
                if ours is None and (step is None or step.error):
                    continue
            if ours is not None or number not in self._failed:
                kept.add(number)
        if isinstance(labels := original.labels, IngestError):
            yield MirrorStep(self._name, None, "failed", error=labels)
            return True
        if labels is not None and labels != copy.labels:
            if lacking := labels.versions() - kept:
                return lacking <= self._failed  # and then the old labels stay, with their versions
            if not self._to.replace_labels(labels, tag):
                return False
            yield MirrorStep(self._name, None, "labelled")
        for number in removed:
            self._bury(number)
            yield MirrorStep(self._name, number, "removed")
        return is_settled

    def _bury(self, number: int) -> None:
        if isinstance(tombstone := self._from.head(number), Tombstone):
            self._to.bury(number, tombstone)
            journal.note(self._target.storage, {self._to.name: journal.Extent(number)})

    def _copy(self, number: int, *, is_there: bool) -> MirrorStep | None:
        """None if another writer removed the version, or took its number."""
        ref, started = f"{self._name}@{number}", time.monotonic()
        try:
            content = self._from.read_checked(number)
            with self._target.lease() as lease:
                added = transfer(self._source.store, self._target, content.record.holds, lease.id)
                self._sound.update(content.record.holds)
                if is_there:
                    self._to.heal(content)
                    return MirrorStep(self._name, number, "healed", added)
                size = content.record.manifest.logical_bytes
                draft = Draft(
                    content=content, lease=lease.id, number=number, source_bytes=size, new_bytes=added
                )
                outcome = commit_one(self._target, draft)
        except IngestError as error:
            if error.code not in (Code.DAMAGED, Code.UNKNOWN_MODEL):
                raise
            if not self._from.is_live(number):  # it was removed and collected meanwhile
                return None
            self._failed.add(number)
            log_result(Result.failure(ref, self._name, error), started)
            named = IngestError(error.code, f"cannot copy {ref}: {error.message}")
            return MirrorStep(self._name, number, "failed", error=named)
        if outcome.status != "published":
            return None
        log_result(outcome.result(ref), started)
        return MirrorStep(self._name, number, "copied", added)
