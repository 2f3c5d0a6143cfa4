"""Ingests a version's source again, which is read out of the registry itself."""

from msgspec.structs import replace

from ingest.job.job import Job
from ingest.job.source import Source
from ingest.job.tasks import draft_job
from ingest.options import Options, Policy
from ingest.processes import operators
from ingest.processes.host import Host
from ingest.registry.commit import commit_one
from ingest.registry.model import Model
from ingest.registry.outcome import Outcome
from ingest.registry.policy import checked_policy
from ingest.registry.registry import Registry


def rebuild_job(
    registry: Registry, model: Model, options: Options | None, compress: bool, policy: Policy | None
) -> Job:
    """With no `options`, the job has those of the version."""
    if model.manifest.is_bundle:
        source = Source(model.files, tuple(model.parts))
    else:
        own, *data_files = model.original_files()
        source = Source.lone_model(own, {file.location: file for file in data_files})
    return Job(
        registry=registry,
        source=replace(source, variant=model.manifest.provenance.variant),
        name=model.name,
        origin=model.manifest.provenance.source,
        options=options or model.options,
        compress=compress,
        policy=checked_policy(policy),
        inherited_tags=model.tags,
        operators=operators.packed(),
        rebuilt_from=model.version,
    )


def run_here(job: Job, host: Host | None = None) -> Outcome:
    """Make a job's draft and commit it, all in this process and so with no limits on time and memory."""
    job.registry.create()
    repository = job.registry.backend.writable_repository("ingesting")
    with repository.lease() as lease:
        return commit_one(repository, draft_job(job, lease.id, host or Host()))
