"""Turns a job into a draft. A worker imports this in advance, and with it all that a job needs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ingest.errors import Code, IngestError
from ingest.job.files import SourceOpener, locations_in, path_of_data
from ingest.job.job import Job
from ingest.job.manifests import combined_fields, provenance_of
from ingest.job.shares import Share, StoredShare, store_share
from ingest.processes.host import Host
from ingest.progress import PhaseBegun
from ingest.registry.commit import Draft
from ingest.registry.contents import Contents
from ingest.registry.format.documents import digest_of
from ingest.registry.format.identity import version_digest
from ingest.registry.format.manifest import File, Manifest
from ingest.registry.format.names import check_name
from ingest.registry.format.recipe import OWN_LOCATION
from ingest.registry.format.records import Record, VersionObject
from ingest.registry.model import Model
from ingest.registry.policy import check_reasons, refuse_for, signature_reasons, size_reasons
from ingest.wire.files import lasting_stamps


def make_draft(job: Job, lease: str, host: Host) -> Draft:
    """Store the job's tensors under the caller's `lease`, and describe the version that they belong to."""
    check_name(job.name)
    job.registry.check()
    if job.source.derivation:
        from ingest.job.variant import with_variant_files  # few jobs need it, and it loads onnx

        folder = job.registry.backend.writable_repository("deriving").storage.leases.folder(lease) / "variant"
        job = with_variant_files(job, job.source.derivation, folder, host)
    host.report(PhaseBegun("scan"))
    shares = _divide(job, host)
    store = partial(store_share, job, lease)
    stored = host.map(store, shares) if shares[1:] else [store(shares[0], host)]
    _refuse_if_against_policy(job, stored)
    for share in stored if shares[1:] else ():  # a file may have changed after its share ended
        for file in share.local_files:
            file.check_unchanged()
    content = _version_object(job, stored)
    _check_against_sender(job, content.record.manifest)
    refuse_for(size_reasons(job.policy, content.record.manifest.logical_bytes))
    if job.policy.check:
        repository = job.registry.repository
        refuse_for(
            check_reasons(
                Model(Contents(repository.store, repository.history(job.name), content.record, content))
            )
        )
    return Draft(
        content=content,
        lease=lease,
        policy=job.policy,
        labels=job.labels,
        inherited_tags=job.inherited_tags,
        source_bytes=sum(share.source_bytes for share in stored),
        new_bytes=sum(share.new_bytes for share in stored),
        array_etags={digest: tags for share in stored for digest, tags in share.array_etags.items()},
        files=lasting_stamps(file for share in stored for file in share.local_files),
    )


def _divide(job: Job, host: Host) -> list[Share]:
    """The source's files in shares that workers can store side by side, the largest first.

    Parts that name one data file are in one share, which reads that file once.
    """
    source = job.source
    if len(source.parts) == 1:
        others = sorted(source.files.keys() - source.parts) if source.is_bundle else ()
        return [Share(source.parts, tuple(others))]
    opener, groups = SourceOpener(source), dict[str, frozenset[str]]()
    for part in source.parts:
        paths = {part}
        with host.working_on(part), suppress(IngestError):  # storing the part reports what is wrong with it
            paths.update(path_of_data(part, at) for at in locations_in(opener.open(part), job.options.limits))
        group = frozenset(paths.union(*{groups[path] for path in paths & groups.keys()}))
        groups |= dict.fromkeys(group, group)
    rest = frozenset(source.files.keys() - groups.keys())
    sizes = {group: source.size_of(group) for group in {*groups.values(), rest} if group}
    return [
        Share(
            parts=tuple(sorted(group.intersection(source.parts))),
            others=tuple(sorted(group.intersection(source.files).difference(source.parts))),
            number=number,
            version_bytes=sum(sizes.values()),
        )
        for number, group in enumerate(sorted(sizes, key=lambda group: (-sizes[group], min(group))))
    ]


def _refuse_if_against_policy(job: Job, stored: Sequence[StoredShare]) -> None:
    """Raise with all shares' refusals, and with any part that the signature needs and this version lacks."""
    if reasons := [reason for share in stored for reason in share.refusals]:
        parts = {path: part for share in stored for path, part in share.parts.items()}
        history = job.registry.repository.history(job.name)
        refuse_for([*reasons, *signature_reasons(job.policy, history, job.labels.aliases, parts)])


def _version_object(job: Job, stored: Sequence[StoredShare]) -> VersionObject:
    is_bundle = job.source.is_bundle
    parts = dict(sorted((path, part) for share in stored for path, part in share.parts.items()))
    files = _each_once(stored) if is_bundle else stored[0].files
    recipes = list(dict.fromkeys(file.recipe for file in files))
    irs = {path: digest for share in stored for path, digest in share.ir_digests.items()}
    manifest = Manifest(
        **combined_fields(parts, (facts for share in stored for facts in share.facts)),
        name=job.name,
        version=0,
        digest=version_digest(files, irs, is_bundle=is_bundle),
        recipe_digest=digest_of("".join(recipes).encode()) if recipes[1:] else recipes[0],
        logical_bytes=sum(file.size for file in files),
        provenance=provenance_of(job, list(parts.values())),
        arrays=sorted({digest for share in stored for digest in share.tensors}),
        files=files,
        parts=parts if is_bundle else {},
    )
    record = Record(
        manifest,
        holds=sorted({digest for share in stored for digest in share.holds}),
        packs=sorted({digest for share in stored for digest in share.packs}),
        blobs={digest: blob for share in stored for digest, blob in share.blobs.items()},
    )
    return VersionObject.of(record, dict.fromkeys(text for share in stored for text in share.documents))


def _each_once(stored: Sequence[StoredShare]) -> list[File]:
    files: dict[str, File] = {}
    for file in (file for share in stored for file in share.files):
        if files.setdefault(file.path, file).digest != file.digest:
            raise IngestError(Code.SOURCE_CHANGED, f"{file.path} changed while it was being read")
    return [files[path] for path in sorted(files)]


def _check_against_sender(job: Job, manifest: Manifest) -> None:
    """Raise unless a source that has travelled was read just as its sender listed it."""
    source = job.source
    if not (sent := source.digests):
        return
    own = manifest.files[0].path
    read = {file.path: file.digest for file in manifest.files}
    if not source.is_bundle:
        read[OWN_LOCATION] = read.pop(own)
    for path in sorted(sent.keys() | read.keys()):
        if path not in read and source.local_path:  # it lies in the folder, and the job has passed it over
            cause = "it is hidden or temporary" if source.is_bundle else "the model does not name it"
            problem = f"{path} is listed, but would not be stored, as {cause}: send the others without it"
            raise IngestError(Code.LEFT_OUT, problem)
        if path not in read or path not in sent or sent[path] not in (read[path], None):
            problem = f"{path or own} did not arrive as it was sent: add the model again"
            raise IngestError(Code.SOURCE_CHANGED, problem)
