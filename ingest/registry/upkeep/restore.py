"""Repairs a registry from a mirror of it. Only what is damaged or lost is written."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format import journal
from ingest.registry.format.history import History
from ingest.registry.format.records import Record, Tombstone
from ingest.registry.repository import Repository, WritableRepository
from ingest.registry.upkeep.descent import divergence, is_mirror_of, state_of_copy, state_of_original
from ingest.registry.upkeep.replicas import MirrorStep, bring_tombstone, bring_version
from ingest.registry.upkeep.verify import verify


def restore(repository: WritableRepository, backup: Repository) -> Iterator[MirrorStep]:
    """The repairs, and then a failed step for each problem that `verify` still finds."""
    backup.check()
    if not is_mirror_of(backup, repository):
        raise IngestError(Code.DIVERGED, f"{backup.storage.url} is no mirror of {repository.storage.url}")
    repository.prepare()
    for saved in backup.histories():
        if saved.is_named:
            _note_what_was_lost_unseen(repository, saved)
            yield from _labels(repository, saved)
    problems, tried = verify(repository).problems, set[str]()
    while refs := dict.fromkeys(ref for problem in problems for ref in problem.versions if ref not in tried):
        tried.update(refs)
        steps = (_version(repository, backup, *_parts(ref)) for ref in refs)
        yield from (step for step in steps if step and not step.error)
        problems = verify(repository, only={problem.array for problem in problems if problem.array}).problems
    for problem in problems:
        error = IngestError(Code(problem.code), f"not repaired by {backup.storage.url}: {problem.message}")
        yield from (MirrorStep(*_parts(ref), "failed", error=error) for ref in problem.versions)
        if not problem.versions:
            yield MirrorStep("", None, "failed", error=error)


def _parts(ref: str) -> tuple[str, int]:
    name, _, number = ref.partition("@")
    return name, int(number)


def _note_what_was_lost_unseen(repository: WritableRepository, saved: History) -> None:
    """If the mirror is ahead, the journal was lost or put back too. It then learns what the model has had."""
    history = repository.history(saved.name)
    is_ahead = history.journaled.joined(saved.journaled) != history.journaled
    if is_ahead and not divergence(saved.name, state_of_copy(history), state_of_original(saved)):
        journal.note(repository.storage, {saved.name: saved.journaled})


def _labels(repository: WritableRepository, saved: History) -> Iterator[MirrorStep]:
    """Labels that lack later changes are put in place too, but count as damaged until that is accepted."""
    with tolerating(Code.DAMAGED):
        newest = partial(max, saved.labels(), key=attrgetter("revision"))
        if saved.in_folder().has_labels and repository.history(saved.name).mend_labels(newest):
            yield MirrorStep(saved.name, None, "labelled")


def _version(repository: WritableRepository, backup: Repository, name: str, number: int) -> MirrorStep | None:
    """None if the backup has nothing that repairs the version."""
    own = saved = None
    with tolerating(Code.DAMAGED):
        own = repository.history(name).head(number)
    with tolerating(Code.DAMAGED):
        saved = backup.history(name).head(number)
    if own is None and isinstance(saved, Tombstone):
        bring_tombstone(backup.history(name), repository, number)
        return MirrorStep(name, number, "removed")
    return bring_version(backup, repository, name, number) if isinstance(saved, Record) else None
