"""Takes a job to another machine, with the digests of its files: only those bytes are published there.

That machine reads the files in place if it has them. Otherwise they travel through the registry's storage.
"""

import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import msgspec
from anyio import from_thread, to_thread
from blake3 import blake3
from msgspec.structs import replace

from ingest.errors import Code, IngestError
from ingest.job.job import Job
from ingest.job.source import Source
from ingest.pipeline.runner import Runner
from ingest.registry.outcome import Outcome
from ingest.storage.files import writing
from ingest.storage.leases import STAGING
from ingest.storage.stamps import Stamp
from ingest.tasks import entered_in_thread
from ingest.wire.files import LocalFile, SourceFile, lasting_stamps


class InPlace(msgspec.Struct, frozen=True):
    """A job whose source lies at the sender's paths, which another machine may or may not share."""

    job: Job
    stamps: dict[Path, Stamp]
    """The sender's. They show that reading is worth a try, but prove nothing: a cloned disk has them too."""

    async def run(self, runner: Runner) -> Outcome | None:
        """None if this machine does not have the sender's files."""
        if not await to_thread.run_sync(self._has_stamps):
            return None
        try:
            return await runner.run(self.job, None)
        except IngestError:
            if await to_thread.run_sync(self._has_digests):  # else the error is about other files
                raise
            return None

    def _has_stamps(self) -> bool:
        try:
            return all(Stamp.of(os.stat(path)) == stamp for path, stamp in self.stamps.items())
        except OSError:
            return False

    def _has_digests(self) -> bool:
        try:
            return _digests(self.job.source.open_files()) == self.job.source.digests
        except IngestError:
            return False


class Shipment(msgspec.Struct, frozen=True):
    """A job whose source lies in the registry's storage, on its way to another machine."""

    job: Job
    """Its source has the digests of the files, but not the files."""
    keys: dict[str, str]
    """Each file's object, by its path in the source."""

    async def run(self, runner: Runner) -> Outcome:
        job = self.job
        async with entered_in_thread(job.registry.temporary_folder()) as folder:
            files = {path: folder / str(number) for number, path in enumerate(self.keys)}
            for path, key in self.keys.items():
                await to_thread.run_sync(_download, job, key, files[path])
            return await runner.run(replace(job, source=replace(job.source, files=files)), None)


Submit = Callable[[InPlace | Shipment], Awaitable[Outcome | None]]
"""Calls the argument's `run` on another machine."""


async def run_elsewhere(job: Job, full_source: Source, submit: Submit) -> Outcome:
    """Run the job in place if that works, and else ship it. `full_source` is from `source_to_send`."""
    files = full_source.open_files()
    digests, outcome = await to_thread.run_sync(_digests, files), None
    listed = Source({}, full_source.parts, digests=digests, derivation=full_source.derivation)
    local = {path: file for path, file in files.items() if isinstance(file, LocalFile)}
    if len(local) == len(files):
        source = replace(listed, files={path: file.path for path, file in local.items()})
        stamps = {file.path: file.stamp for file in local.values()}
        outcome = await submit(InPlace(replace(job, source=source), stamps))
    if outcome is None:
        repository = job.registry.backend.writable_repository("a cluster")
        async with entered_in_thread(repository.lease()) as lease:  # its end deletes the objects
            keys = {path: f"{STAGING}/{lease.id}/source/{number}" for number, path in enumerate(files)}
            for path, file in files.items():
                await to_thread.run_sync(repository.storage.put_stream, keys[path], file.chunks, file.size)
            outcome = await submit(Shipment(replace(job, source=replace(listed, is_private=True)), keys))
    assert outcome is not None
    return replace(outcome, files=lasting_stamps(files.values()))  # a receipt is about this machine's files


def _digests(files: Mapping[str, SourceFile]) -> dict[str, str]:
    """The digests of one state of all files. This blocks, on a worker thread of the event loop."""
    digests = {}
    for path, file in files.items():
        hasher = blake3()
        for chunk in file.chunks():
            from_thread.check_cancelled()
            hasher.update(chunk)
        digests[path] = hasher.hexdigest()
    for file in [*files.values()][:-1]:  # one may have changed while the later ones were read
        file.check_unchanged()
    return digests


def _download(job: Job, key: str, path: Path) -> None:
    if (chunks := job.registry.repository.storage.stream(key)) is None:
        problem = (
            f"a worker does not find the source in {job.registry.url}: all machines must share the registry"
        )
        raise IngestError(Code.CLUSTER_UNAVAILABLE, problem)
    with writing(path.parent), open(path, "xb") as file:
        file.writelines(chunks)
