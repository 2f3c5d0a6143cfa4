"""What `mirror` and `restore` share: their steps, and a version's way from one registry to the other."""

import time
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from ingest.cancellation import checkpoint
from ingest.errors import Code, IngestError
from ingest.events import Result, log_result
from ingest.registry.commit import Draft, commit_one
from ingest.registry.format import journal
from ingest.registry.format.history import History
from ingest.registry.format.records import Tombstone
from ingest.registry.repository import Repository, WritableRepository
from ingest.registry.transfer import transfer


class MirrorStep(msgspec.Struct, frozen=True):
    """One thing that `mirror` or `restore` did, or could not do."""

    name: str
    version: int | None
    status: Literal["copied", "healed", "removed", "labelled", "failed"]
    new_bytes: int = 0
    error: IngestError | None = None


def take_steps(steps: Iterable[MirrorStep], on_step: Callable[[MirrorStep], None] | None) -> list[MirrorStep]:
    """Run to the end. With no `on_step` to tell, the first failure is raised in the end."""
    taken = []
    for step in steps:
        taken.append(step)
        if on_step is not None:
            on_step(step)
        checkpoint()
    if on_step is None and (error := next(filter(None, (step.error for step in taken)), None)):
        raise error
    return taken


def bring_tombstone(source: History, target: WritableRepository, number: int) -> None:
    if isinstance(tombstone := source.head(number), Tombstone):
        target.history(source.name).bury(number, tombstone)
        journal.note(target.storage, {source.name: journal.Extent(number)})


def bring_version(
    source: Repository, target: WritableRepository, name: str, number: int
) -> MirrorStep | None:
    """Have a sound copy of a version in `target`, under the same number.

    None if it has been removed on either side, or `target` has another version there.
    """
    history, ref, started = source.history(name), f"{name}@{number}", time.monotonic()
    try:
        content = history.read_checked(number)
        with target.lease() as lease:
            added = transfer(source.store, target, content.record.holds, lease.id)
            size = content.record.manifest.logical_bytes
            draft = Draft(content=content, lease=lease.id, number=number, source_bytes=size, new_bytes=added)
            outcome = commit_one(target, draft)
    except IngestError as error:
        if error.code not in (Code.DAMAGED, Code.UNKNOWN_MODEL):
            raise
        if not history.is_live(number):
            return None
        log_result(Result.failure(ref, name, error), started)
        named = IngestError(error.code, f"cannot copy {ref} from {source.storage.url}: {error.message}")
        return MirrorStep(name, number, "failed", error=named)
    if outcome.status == "unchanged":
        own = target.history(name).manifest(number)
        is_healed = own is not None and own.digest == outcome.manifest.digest
        return MirrorStep(name, number, "healed", added) if is_healed else None
    log_result(outcome.result(ref), started)
    return MirrorStep(name, number, "copied", added)
