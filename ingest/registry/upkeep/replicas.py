"""What `mirror` and `restore` share: two registries with one history, and a version's way between them."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Literal

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.events import Result, log_result
from ingest.registry.catalog import Catalog, WritableCatalog
from ingest.registry.commit import Draft, commit_one
from ingest.registry.format import journal
from ingest.registry.format.history import History
from ingest.registry.format.records import Record, Tombstone
from ingest.registry.transfer import transfer


class MirrorStep(msgspec.Struct, frozen=True):
    """One thing that `mirror` or `restore` did, or could not do."""

    name: str
    version: int | None
    status: Literal["copied", "healed", "removed", "labelled", "failed"]
    new_bytes: int = 0
    error: IngestError | None = None


def followed(steps: Iterable[MirrorStep], on_step: Callable[[MirrorStep], None] | None) -> list[MirrorStep]:
    """Take all steps. With no `on_step` to tell, the first failure is raised in the end."""
    taken = []
    for step in steps:
        taken.append(step)
        if on_step is not None:
            on_step(step)
    if on_step is None and (error := next(filter(None, (step.error for step in taken)), None)):
        raise error
    return taken


def is_mirror_of(mirror: Catalog, source: Catalog) -> bool:
    """Whether `mirror` has no version yet, or took its versions from `source` or from a mirror of that.

    The lineage may be lost, or younger than the mirror. Then a version proves it that both have from the
    same publication, which no `add` or `copy` repeats.
    """
    if (lineage := mirror.lineage()) and lineage == source.lineage():
        return True
    has_versions = False
    for history in mirror.histories():
        for number in history.stored().numbers:
            has_versions = True
            published = history.is_named and _publication(history, number)
            if published and published == _publication(source.history(history.name), number):
                return True
    return not has_versions


def _publication(history: History, number: int) -> tuple[str | None, datetime] | None:
    with tolerating(Code.DAMAGED):
        head = history.head(number)
        if isinstance(head, Record):
            return head.manifest.digest, head.manifest.provenance.time
        if head and head.published:
            return head.digest, head.published.time
    return None


def bring_tombstone(source: History, target: WritableCatalog, number: int) -> None:
    if isinstance(tombstone := source.head(number), Tombstone):
        target.history(source.name).bury(number, tombstone)
        journal.note(target.storage, {source.name: journal.Extent(number)})


def bring_version(source: Catalog, target: WritableCatalog, name: str, number: int) -> MirrorStep | None:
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
