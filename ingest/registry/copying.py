"""Publishes a version of one registry in another."""

from __future__ import annotations

from datetime import UTC, datetime

import msgspec

from ingest.registry.catalog import Catalog
from ingest.registry.history import History
from ingest.registry.manifest import Manifest, Outcome, local_user
from ingest.registry.publishing import next_version, publish_one, transfer
from ingest.registry.records import VersionDraft


def sound_draft(history: History, number: int) -> VersionDraft:
    """A version with every document that belongs in its own object, and no other."""
    draft = history.draft(number)
    found, record = draft.by_digest(), draft.record
    try:
        return VersionDraft(
            record, [found[digest] for digest in record.documents() if digest not in record.blobs]
        )
    except KeyError:
        raise history.damaged(number, "its graph or its recipe is missing or changed") from None


def copy_stored(
    source: Catalog,
    manifest: Manifest,
    target: Catalog,
    name: str,
    actor: str | None,
    *,
    keep_signature: bool,
) -> Outcome:
    """Publish a stored version in `target`. Its provenance stays, but for the time and the actor."""
    draft = sound_draft(source.history(manifest.name), manifest.version)
    now, actor = datetime.now(UTC), actor or local_user()
    provenance = msgspec.structs.replace(manifest.provenance, time=now, actor=actor, rebuilt_from=None)
    with target.staging() as staging:
        added = transfer(source.store, target, draft.record.holds, staging.job)
        copy, pending = next_version(
            target,
            draft.changed(name=name, provenance=provenance),
            staging.job,
            keep_signature=keep_signature,
        )
        if pending is None:
            return outcome_of(copy, is_new=False, added=added)
        placed = publish_one(target, pending)
    written = target.history(name).draft(placed.version).record.manifest
    return outcome_of(written, is_new=placed.is_new, added=added)


def outcome_of(manifest: Manifest, *, is_new: bool, added: int) -> Outcome:
    return Outcome(
        "published" if is_new else "unchanged", manifest, manifest.logical_bytes, added, {}, manifest.warnings
    )
