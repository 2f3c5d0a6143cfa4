"""Publishes a version of one registry in another."""

from datetime import UTC, datetime

import msgspec

from ingest.options import Policy
from ingest.registry.commit import Draft, commit_one
from ingest.registry.contents import Contents
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.manifest import local_user
from ingest.registry.outcome import Outcome
from ingest.registry.repository import WritableRepository
from ingest.registry.transfer import transfer


def copy_version(
    version: Contents,
    target: WritableRepository,
    name: str,
    labels: NewLabels,
    policy: Policy,
    actor: str | None,
) -> Outcome:
    """The copy keeps its provenance, but for the time and the actor."""
    manifest = version.record.manifest
    content = version.history.read_checked(manifest.version)
    now, actor = datetime.now(UTC), actor or local_user()
    provenance = msgspec.structs.replace(manifest.provenance, time=now, actor=actor, rebuilt_from=None)
    with target.lease() as lease:
        draft = Draft(
            content=content.changed(name=name, provenance=provenance),
            lease=lease.id,
            policy=policy,
            labels=labels,
            source_bytes=manifest.logical_bytes,
            new_bytes=transfer(version.store, target, content.record.holds, lease.id),
        )
        return commit_one(target, draft)
