"""Brings a whole copy of a registry up to date: its numbers, labels and removals too.

At every step the versions that the copy has are whole, and its aliases are on those.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from itertools import compress

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import lineage
from ingest.registry.repository import Repository, WritableRepository
from ingest.registry.upkeep.descent import (
    ModelState,
    VersionState,
    divergence,
    is_mirror_of,
    state_of_copy,
    state_of_original,
)
from ingest.registry.upkeep.replicas import MirrorStep, bring_tombstone, bring_version
from ingest.registry.upkeep.verify import is_whole

_ROUNDS = 100  # a busy writer can outrun a mirror many times in a row


def mirror(
    source: Repository, target: WritableRepository, create: Callable[[], None]
) -> Iterator[MirrorStep]:
    """Nothing is written, and `create` is not called, unless all of the target's history is the source's."""
    source.check()
    if source.storage.identity == target.storage.identity:
        raise IngestError(Code.INVALID_OPTION, f"{target.storage.url} cannot be a mirror of itself")
    is_new = _is_absent(target)
    if not is_new and not is_mirror_of(target, source):
        problem = f"the versions in {target.storage.url} do not come from {source.storage.url}"
        raise IngestError(Code.DIVERGED, f"{problem}: check both paths, or mirror to a new place")
    # The target is read first each time, so that what another run copies meanwhile cannot look like its own.
    copies = {} if is_new else {history.name: history for history in target.histories()}
    originals = {history.name: history for history in source.histories()}
    sound = set() if is_new else target.store.sizes().keys() - target.store.suspects()

    def is_behind(name: str) -> bool:
        copy = state_of_copy(copies.get(name) or target.history(name), sound)
        original = state_of_original(originals.get(name) or source.history(name))
        _check_descent(name, copy, original, target)
        return copy != original or VersionState("damaged") in original.versions.values()

    names = sorted(name for name, history in (copies | originals).items() if history.is_named)
    if not is_new:
        slower = source if source.storage.is_remote else target
        names = [*compress(names, slower.storage.map(is_behind, names))]
    create()
    lineage.adopt(target.storage, source.storage)
    for name in names:
        yield from _Update(source, target, name, sound).steps()
    for history in originals.values():
        if not history.is_named and history.numbers():
            problem = f"no version in {history.key('')} says which model it is of: run `verify`"
            yield MirrorStep(history.name, None, "failed", error=IngestError(Code.DAMAGED, problem))


def _is_absent(target: Repository) -> bool:
    """Whether the target is not a registry yet. If it cannot become one, `prepare` raises later."""
    with tolerating(Code.NOT_A_REGISTRY):
        target.check()
        return False
    return True


def _check_descent(name: str, copy: ModelState, original: ModelState, target: Repository) -> None:
    if problem := divergence(name, copy, original):
        remedy = "if the source was put back to an earlier state, `restore` it. Else mirror to a new place"
        raise IngestError(Code.DIVERGED, f"{target.storage.url} has diverged, since {problem}: {remedy}")


class _Update:
    """Updates one model: new versions, then labels, then removals."""

    def __init__(self, source: Repository, target: WritableRepository, name: str, sound: set[str]) -> None:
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
        copy, original = state_of_copy(self._to, self._sound), state_of_original(self._from)
        _check_descent(self._name, copy, original, self._target)
        gone = {number for number, version in original.versions.items() if version.state == "removed"}
        doomed = [
            number for number, ours in copy.versions.items() if number in gone and ours.state != "removed"
        ]
        if doomed and not original.versions.keys() >= {*self._from.numbers()}:
            return False  # a version that came after the listing may be what the removals made way for
        for number, version in original.versions.items():
            ours = copy.versions.get(number)
            if number in gone:
                if ours is None:
                    bring_tombstone(self._from, self._target, number)
            elif self._needs_copy(
                number, ours == VersionState("live", version.digest), is_strict=bool(doomed)
            ):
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
