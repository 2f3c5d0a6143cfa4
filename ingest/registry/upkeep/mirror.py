"""Brings a whole copy of a registry up to date: its numbers, labels and removals too.

At every step the copy is a registry whose versions are whole and whose aliases are on versions that it has.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from itertools import compress
from typing import Literal, NamedTuple

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.catalog import LINEAGE, Catalog, WritableCatalog
from ingest.registry.format.history import History
from ingest.registry.format.labels import Labels
from ingest.registry.format.records import Record
from ingest.registry.upkeep.replicas import MirrorStep, bring_tombstone, bring_version, is_mirror_of
from ingest.registry.upkeep.verify import is_whole

_ROUNDS = 100  # a busy writer can outrun a mirror many times in a row


class _Version(NamedTuple):
    """What is compared of a version. The digest of a damaged or removed one may be unknown."""

    state: Literal["live", "removed", "damaged", "incomplete"]
    digest: str | None = None


class _Model(NamedTuple):
    labels: Labels | IngestError
    versions: dict[int, _Version]


def mirror(source: Catalog, target: WritableCatalog, create: Callable[[], None]) -> Iterator[MirrorStep]:
    """Nothing is written, and `create` is not called, unless all of the target's history is the source's."""
    source.check()
    if source.storage.identity == target.storage.identity:
        raise IngestError(Code.INVALID_OPTION, f"{target.storage.url} cannot be a mirror of itself")
    is_new = _is_absent(target)
    if not is_new and not is_mirror_of(target, source):
        raise _diverged(target, f"its versions do not come from {source.storage.url}")
    # The target is read first each time, so that what another run copies meanwhile cannot look like its own.
    copies = {} if is_new else {history.name: history for history in target.histories()}
    originals = {history.name: history for history in source.histories()}
    sound = set() if is_new else target.store.sizes().keys() - target.store.suspects()

    def is_behind(name: str) -> bool:
        copy = _read(copies.get(name) or target.history(name), sound)
        original = _read(originals.get(name) or source.history(name))
        _check_descent(name, copy, original, target)
        return copy != original or _Version("damaged") in original.versions.values()

    names = sorted(name for name, history in (copies | originals).items() if history.is_named)
    if not is_new:
        slower = source if source.storage.is_remote else target
        names = [*compress(names, slower.storage.map(is_behind, names))]
    create()
    if (lineage := source.lineage()) and lineage != target.lineage():
        target.storage.put(LINEAGE, lineage)
    for name in names:
        yield from _Update(source, target, name, sound).steps()
    for history in originals.values():
        if not history.is_named and history.numbers():
            problem = f"no version in {history.key('')} says which model it is of: run `verify`"
            yield MirrorStep(history.name, None, "failed", error=IngestError(Code.DAMAGED, problem))


def _is_absent(target: Catalog) -> bool:
    """Whether the target is not a registry yet. If it cannot become one, `prepare` raises later."""
    with tolerating(Code.NOT_A_REGISTRY):
        target.check()
        return False
    return True


def _read(history: History, sound: set[str] | None = None) -> _Model:
    """A model of the source, or of the target if its `sound` arrays are given.

    A version that the source has lost counts as damaged, and one that the target has lost as not yet copied.
    """
    labels: Labels | IngestError
    try:
        labels = history.labels()  # first, so that the versions that they name are all seen
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        labels = error
    if sound is None:
        numbers = sorted({*history.numbers(), *(labels.versions() if isinstance(labels, Labels) else ())})
    else:
        numbers = history.stored().numbers
    found = ((number, _version(history, number, sound)) for number in numbers)
    return _Model(labels, {number: version for number, version in found if version})


def _version(history: History, number: int, sound: set[str] | None) -> _Version | None:
    with tolerating(Code.DAMAGED):
        if not isinstance(head := history.head(number), Record):
            return None if head is None else _Version("removed", head.digest)
        is_complete = sound is None or sound.issuperset(head.holds)
        return _Version("live" if is_complete else "incomplete", head.manifest.digest)
    return _Version("damaged")


def _diverged(target: Catalog, problem: str) -> IngestError:
    remedy = "check both paths, and else mirror to a new place"
    return IngestError(Code.DIVERGED, f"{target.storage.url} has diverged, since {problem}: {remedy}")


def _check_descent(name: str, copy: _Model, original: _Model, target: Catalog) -> None:
    for number, ours in copy.versions.items():
        if (theirs := original.versions.get(number)) is None:
            raise _diverged(target, f"it has {name}@{number}, which the source lacks")
        if ours.digest and theirs.digest and ours.digest != theirs.digest:
            raise _diverged(target, f"its {name}@{number} is not the source's")
        if ours.state == "removed" and theirs.state == "live":
            raise _diverged(target, f"{name}@{number} was removed only there")
    if isinstance(past := copy.labels, Labels) and isinstance(now := original.labels, Labels):
        was_reset = now.reset is not None and now.reset != past.reset
        if not was_reset and now.history[: len(past.history)] != past.history:
            raise _diverged(target, f"it has aliases or tags of {name} that the source never had")


class _Update:
    """Updates one model: new versions, then labels, then removals."""

    def __init__(self, source: Catalog, target: WritableCatalog, name: str, sound: set[str]) -> None:
        self._source, self._target = source, target
        self._from, self._to = source.history(name), target.history(name)
        self._name = name
        self._sound = sound
        self._whole: set[int] = set()
        """The versions that this run has copied or checked."""
        self._failed: set[int] = set()

    def steps(self) -> Iterator[MirrorStep]:
        for _ in range(_ROUNDS):
            if (yield from self._round()):
                return
        yield self._failure(IngestError(Code.UNAVAILABLE, f"{self._name} keeps changing: run `mirror` again"))

    def _failure(self, error: IngestError) -> MirrorStep:
        return MirrorStep(self._name, None, "failed", error=error)

    def _round(self) -> Generator[MirrorStep, None, bool]:
        """False if a writer got in between, so that the model must be looked at again."""
        _, tag = self._target.storage.get_tagged(self._to.labels_key) or (None, None)
        copy, original = _read(self._to, self._sound), _read(self._from)
        _check_descent(self._name, copy, original, self._target)
        gone = {number for number, version in original.versions.items() if version.state == "removed"}
        doomed = [
            number for number, ours in copy.versions.items() if number in gone and ours.state != "removed"
        ]
        for number, version in original.versions.items():
            ours = copy.versions.get(number)
            if number in gone:
                if ours is None:
                    bring_tombstone(self._from, self._target, number)
            elif self._needs_copy(number, ours == _Version("live", version.digest), is_strict=bool(doomed)):
                if (step := bring_version(self._source, self._target, self._name, number)) is None:
                    return False
                (self._failed if step.error else self._whole).add(number)
                yield step
        if isinstance(labels := original.labels, IngestError):
            yield self._failure(labels)
            return True
        if dangling := sorted(alias for alias, number in labels.aliases.items() if number in gone):
            if self._from.labels_if_sound() != labels:
                return False
            yield self._failure(self._from.dangling(dangling[0], labels.aliases[dangling[0]]))
            return True
        lacking = self._failed - copy.versions.keys()
        if (doomed and self._failed) or lacking & labels.versions():
            return True  # the old labels stay, with their versions
        if labels != copy.labels:
            if not self._to.replace_labels(labels, tag):
                return False
            yield MirrorStep(self._name, None, "labelled")
        for number in doomed:
            bring_tombstone(self._from, self._target, number)
            yield MirrorStep(self._name, number, "removed")
        return True

    def _needs_copy(self, number: int, seems_sound: bool, *, is_strict: bool) -> bool:
        """Before a removal, it is not enough that the versions which stay seem sound."""
        if number in self._whole or number in self._failed:
            return False
        if seems_sound and is_strict and is_whole(self._target, self._to, number):
            self._whole.add(number)
            return False
        return is_strict or not seems_sound
