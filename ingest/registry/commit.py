"""The one way in which a version comes to exist. docs/formats.md specifies it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import msgspec

from ingest.cancellation import all_or_nothing
from ingest.errors import Code, IngestError, ModelWarning, as_ingest_error
from ingest.options import NO_POLICY, Policy
from ingest.registry.contents import Contents
from ingest.registry.format import format1, journal
from ingest.registry.format.documents import digest_of
from ingest.registry.format.history_writer import WritableHistory
from ingest.registry.format.labels import NO_LABELS, NewLabels
from ingest.registry.format.manifest import Manifest
from ingest.registry.format.records import Record, VersionObject
from ingest.registry.model import Model
from ingest.registry.outcome import Footprint, Outcome
from ingest.registry.policy import admit_aliases, parts_of, refuse_for, signature_reasons
from ingest.registry.repository import WritableRepository
from ingest.registry.substitutes import with_substitutes
from ingest.storage.base import Put
from ingest.storage.stamps import Stamp
from ingest.tensor_store.arrays import VALUES, ETags


class Draft(msgspec.Struct, frozen=True, kw_only=True):
    """A version whose tensors are in the store, and which has no number yet."""

    content: VersionObject
    lease: str
    """The id of the lease that protects the tensors from `gc`. It must last until the commit ends."""
    policy: Policy = NO_POLICY
    labels: NewLabels = NO_LABELS
    inherited_tags: dict[str, str] = {}
    """Tags that it gets only if it is published, unless `labels` has their keys."""
    number: int | None = None
    """Only `mirror` and `restore` choose the number. Their draft heals the version if that exists."""
    source_bytes: int = 0
    new_bytes: int = 0
    files: dict[str, Stamp | None] = {}
    """The local files that were read, as in `Outcome`."""
    array_etags: dict[str, ETags] = {}
    """The tags that the writer saw of each array in a bucket, by its digest."""

    @property
    def manifest(self) -> Manifest:
        return self.content.record.manifest

    def outcome(self, manifest: Manifest, put: Put | None) -> Outcome:
        """`put` is None if the registry had the version already."""
        variant, warnings = self.manifest.provenance.variant, self.manifest.warnings
        if variant and variant != manifest.provenance.variant:
            problem = f"{manifest.ref} has this content already, and keeps its own parent, steps and error"
            warnings = [ModelWarning(Code.OTHER_RECORD, problem), *warnings]
        return Outcome(
            "published" if put else "unchanged",
            manifest,
            self.source_bytes,
            self.new_bytes,
            self.files,
            warnings,
            put and Footprint(digest_of(put.content), self.content.record.holds, self.array_etags),
            variant,
        )


class _Attempt(msgspec.Struct):
    """A draft during its commit."""

    draft: Draft
    number: int = 0
    """The number that it has last tried to take."""
    outcome: Outcome | IngestError | None = None


@all_or_nothing()  # or a version could be left without its labels
def commit(repository: WritableRepository, drafts: Sequence[Draft]) -> list[Outcome | IngestError]:
    """Make each draft the next version of its model, unless the latest one is the same, and label it.

    The drafts succeed or fail one by one. They share the syncs, which cost more than all else for small ones.
    """
    attempts = [_Attempt(draft) for draft in drafts]
    # Each round takes the first unfinished draft of each model. One that loses its number is tried again.
    while next_round := {each.draft.manifest.name: each for each in reversed(attempts) if not each.outcome}:
        try:
            _run_round(repository, [*reversed(next_round.values())])
        except IngestError as error:
            for attempt in next_round.values():
                attempt.outcome = attempt.outcome or error
    outcomes = [attempt.outcome for attempt in attempts if attempt.outcome]
    published = [
        each for each in attempts if isinstance(each.outcome, Outcome) and each.outcome.status == "published"
    ]
    journal.note(
        repository.storage, {each.draft.manifest.name: journal.Extent(each.number) for each in published}
    )
    if any(each.draft.number is None for each in published):  # and not only a mirror's versions
        repository.begin_lineage()
    return [*repository.storage.map(partial(_labelled, repository), zip(drafts, outcomes, strict=True))]


def commit_one(repository: WritableRepository, draft: Draft) -> Outcome:
    """`commit` for one draft, which raises its error."""
    [outcome] = commit(repository, [draft])
    if isinstance(outcome, IngestError):
        raise outcome
    return outcome


def _run_round(repository: WritableRepository, attempts: list[_Attempt]) -> None:
    """Give each attempt its outcome, unless another writer takes its number first."""
    storage = repository.storage
    snapshot, fenced = storage.both(repository.journal.snapshot, partial(storage.leases.fenced, VALUES))

    def prepared(attempt: _Attempt) -> Put | None:
        try:
            return _prepare(
                repository, repository.history(attempt.draft.manifest.name, snapshot), attempt, fenced
            )
        except Exception as error:
            attempt.outcome = as_ingest_error(error, attempt.draft.manifest.name)
            return None

    found = zip(attempts, storage.map(prepared, attempts), strict=True)
    puts = [(attempt, put) for attempt, put in found if put]
    answers = storage.put_all_if_absent([put for _, put in puts]) if puts else []
    for (attempt, put), answer in zip(puts, answers, strict=True):
        try:
            attempt.outcome = (
                answer if isinstance(answer, IngestError) else _after_put(repository, attempt, put, answer)
            )
        except IngestError as error:
            attempt.outcome = error


def _prepare(
    repository: WritableRepository, history: WritableHistory, attempt: _Attempt, fenced: set[str]
) -> Put | None:
    """The object to put, under the next free number. None if the registry has the version already."""
    content = with_substitutes(repository, attempt.draft.content, attempt.draft.lease, fenced)
    draft = attempt.draft = msgspec.structs.replace(attempt.draft, content=content)
    if draft.number is not None:
        attempt.number = draft.number
        if history.heal(content):
            attempt.outcome = draft.outcome(draft.manifest, None)
            return None
    else:
        listing = history.listing()
        if draft.labels and listing.has_labels:
            history.labels()  # if they are damaged, nothing is published
        latest = history.latest_if_sound(listing.numbers)
        if latest and (same := _match_or_heal(repository, history, latest, draft)):
            repository.storage.make_durable(history.key(same.version))
            attempt.outcome = draft.outcome(same, None)
            return None
        # The other rules do not depend on what the registry has.
        refuse_for(signature_reasons(draft.policy, history, draft.labels.aliases, parts_of(draft.manifest)))
        attempt.number = max(attempt.number, history.last_number(listing)) + 1
    return Put(history.key(attempt.number), content.changed(version=attempt.number).encode(), draft.lease)


def _match_or_heal(
    repository: WritableRepository, history: WritableHistory, record: Record, draft: Draft
) -> Manifest | None:
    """The manifest of the latest version, if it has the draft's content. If damaged, it is healed first."""
    latest, manifest = Contents(repository.store, history, record), record.manifest
    if manifest.digest != draft.manifest.digest:
        new = Model(Contents(repository.store, history, draft.content.record, draft.content))
        return manifest if format1.is_same(Model(latest), new) and not latest.problem() else None
    if not latest.problem() and _are_sound(repository, {*record.holds} - {*draft.content.record.holds}):
        return manifest
    healed = draft.content.changed(version=manifest.version, provenance=manifest.provenance)
    return healed.record.manifest if history.heal(healed) else None


def _are_sound(repository: WritableRepository, arrays: set[str]) -> bool:
    """Equal versions may pack their tensors differently, so the latest may need arrays that a draft lacks."""
    if not arrays:
        return True
    suspects = repository.store.suspects()
    return all(repository.store.can_reuse(digest, suspects) for digest in arrays)


def _after_put(
    repository: WritableRepository, attempt: _Attempt, put: Put, is_placed: bool
) -> Outcome | None:
    """None if the draft has to try another number."""
    draft = attempt.draft
    manifest = msgspec.structs.replace(draft.manifest, version=attempt.number)
    if not is_placed:
        return None if draft.number is None else draft.outcome(manifest, None)
    if repository.storage.leases.is_lost(draft.lease):
        _secure_or_retract(repository, manifest, draft.content.record.holds)
    return draft.outcome(manifest, put)


def _secure_or_retract(repository: WritableRepository, manifest: Manifest, holds: list[str]) -> None:
    """After a lease was lost during the put: remove the version if `gc` has deleted an array, or yet may."""
    with repository.lease() as lease:
        repository.storage.leases.claim(lease.id, holds)
        if all(repository.storage.map(repository.store.holds, holds)) and repository.storage.leases.fenced(
            VALUES
        ).isdisjoint(holds):
            return
    repository.history(manifest.name).remove([manifest.version], force=True, actor=None)
    raise repository.storage.leases.lost()


def _labelled(
    repository: WritableRepository, pair: tuple[Draft, Outcome | IngestError]
) -> Outcome | IngestError:
    draft, outcome = pair
    try:
        if isinstance(outcome, Outcome):
            inherited = draft.inherited_tags if outcome.status == "published" else {}
            labels = msgspec.structs.replace(draft.labels, tags=inherited | draft.labels.tags)
            add_labels(
                repository.history(outcome.manifest.name), outcome.manifest.version, labels, draft.policy
            )
    except IngestError as error:
        return error
    return outcome


def add_labels(history: WritableHistory, number: int, labels: NewLabels, policy: Policy) -> None:
    """Label a version that was just added. The policy is asked again, since an alias may have moved."""
    history.add_labels(number, labels, partial(admit_aliases, policy, history, number, labels.aliases))
