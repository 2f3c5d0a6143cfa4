"""A version's way into the registry: staged by one job or several, and then committed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from ingest.errors import Code, IngestError, tolerating
from ingest.ingestion.describe import provenance_of, together
from ingest.ingestion.staging import Staged, stage
from ingest.ir import Graph
from ingest.options import NO_POLICY, Options, Policy
from ingest.phases.subgraphs import Helpers
from ingest.registry.contents import Contents
from ingest.registry.documents import digest_of
from ingest.registry.identity import common_ir_digest, version_digest
from ingest.registry.manifest import File, Manifest, Outcome
from ingest.registry.model import Model
from ingest.registry.names import check_name
from ingest.registry.policy import check_reasons, refuse_for, signature_reasons, size_reasons
from ingest.registry.publishing import Pending, latest_if_sound, next_version, publish_one
from ingest.registry.recipe import OWN_LOCATION
from ingest.registry.records import Record, VersionDraft
from ingest.registry.registry import Registry
from ingest.store.reading import StoredData
from ingest.wire.external import DataFiles
from ingest.wire.sources import Source

__all__ = ["Staged", "prepare_model", "prepare_version", "publish_prepared", "stage"]


def prepare_model(
    registry: Registry,
    source: Source | Graph,
    name: str,
    options: Options,
    *,
    origin: str,
    job: str,
    compress: bool = False,
    helpers: Helpers | None = None,
    on_phase: Callable[[str], None] | None = None,
    on_bytes: Callable[[int, int], None] | None = None,
    files: DataFiles | None = None,
    actor: str | None = None,
    policy: Policy = NO_POLICY,
) -> tuple[Outcome, Pending | None]:
    """Store a lone model, and make the next version of `name` unless the latest one is the same.

    The caller holds the lease of `job`. `origin` is recorded as the source, so it must hold no secret.
    A graph is published as it is, with no recipe. `files` finds the data files, if they are not beside it.
    """
    check_name(name)
    staged = stage(
        registry,
        name,
        options,
        job=job,
        models={OWN_LOCATION: source},
        compress=compress,
        helpers=helpers,
        on_phase=on_phase,
        on_bytes=on_bytes,
        data_files=lambda path, model: files,
        policy=policy,
    )
    return prepare_version(
        registry, name, [staged], options, is_bundle=False, origin=origin, job=job, actor=actor, policy=policy
    )


def prepare_version(
    registry: Registry,
    name: str,
    staged: Sequence[Staged],
    options: Options,
    *,
    is_bundle: bool,
    origin: str,
    job: str,
    rebuilt_from: int | None = None,
    actor: str | None = None,
    policy: Policy = NO_POLICY,
) -> tuple[Outcome, Pending | None]:
    """Make the next version of `name` from all that was staged under `job`, unless the latest is equal."""
    check_name(name)
    if not any(share.parts for share in staged):
        raise IngestError(Code.NOT_ONNX, "a bundle needs an ONNX file")
    parts = dict(sorted((path, part) for share in staged for path, part in share.parts.items()))
    if refusals := [reason for share in staged for reason in share.refusals]:
        if policy.keep_signature and (before := latest_if_sound(registry.catalog.history(name))):
            refusals += signature_reasons(before.manifest, parts)  # no share knows which parts are gone
        refuse_for(refusals)
    files = _each_once(staged) if is_bundle else staged[0].files
    recipes = list(dict.fromkeys(file.recipe for file in files))
    source_bytes = sum(share.source_bytes for share in staged)
    manifest = Manifest(
        **together(parts),
        name=name,
        version=0,
        digest=version_digest(files, {p: ir for s in staged for p, ir in s.irs.items()}, is_bundle=is_bundle),
        recipe_digest=digest_of("".join(recipes).encode()) if recipes[1:] else next(iter(recipes), None),
        logical_bytes=sum(file.size for file in files) or source_bytes,
        provenance=provenance_of(list(parts.values()), options, origin, rebuilt_from, actor),
        arrays=sorted({digest for share in staged for digest in share.tensors}),
        files=files,
        parts=parts if is_bundle else {},
    )
    record = Record(
        manifest,
        holds=sorted({digest for share in staged for digest in share.holds}),
        packs=sorted({digest for share in staged for digest in share.packs}),
        blobs={digest: blob for share in staged for digest, blob in share.blobs.items()},
    )
    draft = VersionDraft(record, list(dict.fromkeys(text for share in staged for text in share.documents)))
    refuse_for(size_reasons(policy, manifest.logical_bytes))
    catalog, is_same = registry.catalog, partial(_equals_first_format, draft)
    latest, pending = next_version(catalog, draft, job, is_same, keep_signature=policy.keep_signature)
    if policy.check:
        refuse_for(check_reasons(Model(Contents(catalog.store, catalog.history(name), record, draft))))
    outcome = Outcome(
        status="published" if pending else "unchanged",
        manifest=latest,
        source_bytes=source_bytes,
        new_bytes=sum(share.new_bytes for share in staged),
        files={path: stamp for share in staged for path, stamp in share.stamps.items()},
        warnings=manifest.warnings,
    )
    return outcome, pending


def _each_once(staged: Sequence[Staged]) -> list[File]:
    files: dict[str, File] = {}
    for file in (file for share in staged for file in share.files):
        if files.setdefault(file.path, file).digest != file.digest:
            raise IngestError(Code.SOURCE_CHANGED, f"{file.path} changed while it was being read")
    return [files[path] for path in sorted(files)]


def _equals_first_format(draft: VersionDraft, latest: Contents) -> bool:
    """Format 1 kept no digests of files, so those of an otherwise equal version are read for them."""
    new, old = draft.record.manifest, Model(latest)
    if new.is_bundle or new.operators != old.manifest.operators:
        return False
    if [(file.path, file.size) for file in new.files] != [
        (file.path, file.size) for file in old.files.values()
    ]:
        return False
    blob = draft.record.blobs.get(new.graph_digest)
    graph = StoredData.open(latest.store, blob).tobytes() if blob else draft.by_digest()[new.graph_digest]
    if common_ir_digest(graph) != common_ir_digest(old.graph_json()):
        return False
    with tolerating(Code.DAMAGED):
        return all(file.digest == old.files[file.path].digest for file in new.files)
    return False


def publish_prepared(registry: Registry, outcome: Outcome, pending: Pending | None) -> Outcome:
    """Publish what `prepare_version` gave, on its own."""
    if pending is None:
        return outcome
    placed = publish_one(registry.catalog, pending)
    if placed.is_new:
        manifest = msgspec.structs.replace(outcome.manifest, version=placed.version)
    else:
        manifest = registry.catalog.history(pending.name).manifest(placed.version) or outcome.manifest
    status = "published" if placed.is_new else "unchanged"
    return msgspec.structs.replace(outcome, status=status, manifest=manifest)
