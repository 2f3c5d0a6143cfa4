"""Gives finished versions their numbers, and makes each visible with one conditional put."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.registry import journal
from ingest.registry.catalog import Catalog
from ingest.registry.contents import Contents
from ingest.registry.first_format import has_first_digest
from ingest.registry.history import History
from ingest.registry.manifest import Manifest
from ingest.registry.policy import parts_of, refuse_for, signature_reasons
from ingest.registry.records import Record, VersionDraft
from ingest.storage.base import Commit
from ingest.store.arrays import Store


class Pending(msgspec.Struct, frozen=True):
    """A version whose arrays are in the store under the claims of `job`, and which is not visible yet."""

    name: str
    version: int
    content: bytes
    job: str
    holds: list[str]
    """The arrays that the version needs."""
    keep_signature: bool = False
    """If a rival takes its number, it is held against that one too."""

    @classmethod
    def of(cls, draft: VersionDraft, number: int, job: str, keep_signature: bool = False) -> Pending:
        content = draft.changed(version=number).encode()
        return cls(draft.record.manifest.name, number, content, job, draft.record.holds, keep_signature)


class Placed(msgspec.Struct, frozen=True):
    """The number under which a pending version is now found."""

    version: int
    is_new: bool
    """False if another publisher came first with the same digest, or without `renumber` at all."""


def transfer(origin: Store, catalog: Catalog, digests: Collection[str], job: str) -> int:
    """Have these arrays of another store in this one, checked and claimed. Returns the new bytes."""
    from ingest.store.batch import Batch

    with Batch(catalog.store, job) as batch:
        for digest in digests:
            batch.add_array(digest, origin)
        batch.secure()
        return batch.commit()


def next_version(
    catalog: Catalog,
    draft: VersionDraft,
    job: str,
    is_same: Callable[[Contents], bool] = lambda latest: False,
    *,
    keep_signature: bool = False,
) -> tuple[Manifest, Pending | None]:
    """The next version, to be published; or the latest one, healed if need be, if it is the same.

    `is_same` is asked about a version from format 1, whose digest cannot tell.
    """
    history = catalog.history(draft.record.manifest.name)
    latest, number = _latest_and_next(history)
    if latest is not None:
        contents = Contents(catalog.store, history, latest)
        if has_first_digest(latest.manifest):
            same = not contents.problem() and (
                latest.manifest.digest == draft.record.manifest.digest or is_same(contents)
            )
        elif same := latest.manifest.digest == draft.record.manifest.digest:
            latest = _healed(contents, draft)
        if same:
            catalog.storage.settle(history.key(latest.manifest.version))
            return latest.manifest, None
    pending = _following(latest, draft, number, job, keep_signature)
    return msgspec.structs.replace(draft.record.manifest, version=number), pending


def _following(
    latest: Record | None, draft: VersionDraft, number: int, job: str, keep_signature: bool
) -> Pending:
    if keep_signature and latest:
        refuse_for(signature_reasons(latest.manifest, parts_of(draft.record.manifest)))
    return Pending.of(draft, number, job, keep_signature)


def latest_if_sound(history: History, numbers: list[int] | None = None) -> Record | None:
    """A damaged version counts as none, so that a sound one follows it."""
    with tolerating(Code.DAMAGED):
        return history.latest(numbers)
    return None


def _latest_and_next(history: History) -> tuple[Record | None, int]:
    """One listing serves both: if it is out of date, the put fails and they are asked again."""
    numbers, has_labels = history.listing()
    taken = numbers[-1:]
    if has_labels:  # an alias of a lost version must not come to mean another
        with suppress(IngestError):
            taken += history.labels().versions()
    return latest_if_sound(history, numbers), max(taken, default=0) + 1


def _healed(latest: Contents, draft: VersionDraft) -> Record:
    """Put the draft in the place of an equal version that is damaged, or relies on other, damaged arrays."""
    from ingest.store.reading import can_reuse

    history, manifest = latest.history, latest.record.manifest
    others = set(latest.record.holds) - set(draft.record.holds)
    suspects = latest.store.suspects() if others else set()
    if not latest.problem() and all(can_reuse(latest.store, digest, suspects) for digest in others):
        return latest.record
    sound = draft.changed(version=manifest.version, provenance=manifest.provenance)
    history.heal(manifest.version, sound)
    return sound.record


def publish(
    catalog: Catalog, versions: Sequence[Pending], *, renumber: bool = True
) -> list[Placed | IngestError]:
    """Make versions durable and then visible. Many at once cost each a fraction of the time."""
    results: dict[int, Placed | IngestError] = {}
    waiting, extents = dict(enumerate(versions)), dict[str, journal.Extent]()
    while waiting:
        # Of rivals for one name, only one can win a round.
        entrants = {each.name: index for index, each in reversed(waiting.items())}
        turn = {index: waiting.pop(index) for index in sorted(entrants.values())}
        try:
            answers = _commit(catalog, list(turn.values()), renumber)
        except IngestError as error:
            answers = [error] * len(turn)
        for (index, pending), answer in zip(turn.items(), answers, strict=True):
            try:
                result = _settled(catalog, pending, answer, renumber)
            except IngestError as error:
                results[index] = error
                continue
            if isinstance(result, Pending):
                waiting[index] = result
            else:
                results[index] = result
                extents[pending.name] = journal.Extent(result.version).joined(
                    extents.get(pending.name, journal.Extent())
                )
        waiting = dict(sorted(waiting.items()))
    if extents:
        journal.note(catalog.storage, extents)
    return [results[index] for index in range(len(versions))]


def publish_one(catalog: Catalog, version: Pending, *, renumber: bool = True) -> Placed:
    """Publish a version on its own, or raise."""
    [placed] = publish(catalog, [version], renumber=renumber)
    if isinstance(placed, IngestError):
        raise placed
    return placed


def _commit(catalog: Catalog, versions: list[Pending], renumber: bool) -> list[bool | IngestError]:
    """A number that the journal has seen counts as taken, even if its version has been lost."""
    highest = catalog.witness.highest(each.name for each in versions) if renumber else {}
    free = [each for each in versions if each.version > highest.get(each.name, 0)]
    commits = [Commit(catalog.history(each.name).key(each.version), each.content, each.job) for each in free]
    answers = dict(zip((each.name for each in free), catalog.storage.commit(commits), strict=True))
    return [answers.get(each.name, False) for each in versions]


def _settled(
    catalog: Catalog, pending: Pending, answer: bool | IngestError, renumber: bool
) -> Placed | Pending:
    if isinstance(answer, IngestError):
        raise answer
    history = catalog.history(pending.name)
    if answer and catalog.storage.leases.is_lost(pending.job):
        _secure_or_retract(catalog, history, pending)
    if answer or not renumber:
        return Placed(pending.version, answer)
    draft = VersionDraft.decode(pending.content)
    latest, number = _latest_and_next(history)
    if latest and latest.manifest.digest == draft.record.manifest.digest:
        catalog.storage.settle(history.key(latest.manifest.version))
        return Placed(latest.manifest.version, is_new=False)
    return _following(latest, draft, max(number, pending.version + 1), pending.job, pending.keep_signature)


def _secure_or_retract(catalog: Catalog, history: History, pending: Pending) -> None:
    """The lease ended while the put was under way, so a collector may have seen neither claim nor version."""
    with catalog.staging() as staging:
        catalog.storage.leases.claim(staging.job, pending.holds)
        if all(catalog.storage.map(catalog.store.holds, pending.holds)):
            return
    history.remove([pending.version], force=True, actor=None)
    raise catalog.storage.leases.lost()
