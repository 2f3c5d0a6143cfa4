"""Takes a source to a machine that cannot see it, by way of the registry's storage."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from anyio import to_thread
from blake3 import blake3
from msgspec.structs import replace

from ingest.buffers import Buffer
from ingest.errors import Code, IngestError
from ingest.job.job import Job
from ingest.job.source import Source
from ingest.storage.base import Storage
from ingest.storage.files import writing
from ingest.storage.leases import STAGING
from ingest.storage.stamps import Stamp
from ingest.tasks import entered_in_thread
from ingest.wire.files import LocalFile, SourceFile, lasting_stamps


class Shipment(msgspec.Struct, frozen=True):
    """A job whose source lies in the registry's storage, on its way to another machine."""

    job: Job
    """Its source has the digests of the files, but not the files."""
    keys: dict[str, str]
    """Each file's object, by its path in the source."""
    stamps: dict[str, Stamp | None]
    """The stamps of the original files on the sending machine, for the receipt."""


def stamps_of(full_source: Source) -> dict[Path, Stamp] | None:
    """The stamp of each file of a source from `source_to_send`. None unless all are files on the disk."""
    local = [file for file in full_source.files.values() if isinstance(file, LocalFile)]
    return {file.path: file.stamp for file in local} if len(local) == len(full_source.files) else None


def has_same_files(stamps: Mapping[Path, Stamp]) -> bool:
    """Whether this machine has the very files that another has stamped, at the same paths."""
    try:
        return all(Stamp.of(os.stat(path)) == stamp for path, stamp in stamps.items())
    except OSError:
        return False


@asynccontextmanager
async def shipped(job: Job, full_source: Source) -> AsyncIterator[Shipment]:
    """Put the job's files in the storage, under a lease that deletes them when the block ends."""
    files = full_source.open_files()
    catalog = job.registry.backend.writable_catalog("a cluster")
    async with entered_in_thread(catalog.lease()) as lease:
        keys = {path: f"{STAGING}/{lease.id}/source/{number}" for number, path in enumerate(files)}
        digests = {
            path: await to_thread.run_sync(_put, catalog.storage, keys[path], files[path]) for path in files
        }
        sent = Source({}, full_source.parts, digests=digests)
        yield Shipment(replace(job, source=sent), keys, lasting_stamps(files.values()))


def _put(storage: Storage, key: str, file: SourceFile) -> str:
    """Returns the digest of what was sent."""

    def chunks() -> Iterator[Buffer]:
        hasher.reset()  # a retry starts from the beginning
        for chunk in file.chunks():
            hasher.update(chunk)
            yield chunk

    hasher = blake3()
    storage.put_stream(key, chunks, file.size)
    return hasher.hexdigest()


@asynccontextmanager
async def received(shipment: Shipment) -> AsyncIterator[Job]:
    """The job, with a local copy of its source."""
    job = shipment.job
    async with entered_in_thread(job.registry.temporary_folder()) as folder:
        files = {path: folder / str(number) for number, path in enumerate(shipment.keys)}
        for path, key in shipment.keys.items():
            await to_thread.run_sync(_download, job, key, files[path])
        yield replace(job, source=replace(job.source, files=files))


def _download(job: Job, key: str, path: Path) -> None:
    if (chunks := job.registry.catalog.storage.stream(key)) is None:
        problem = (
            f"a worker does not find the source in {job.registry.url}: all machines must share the registry"
        )
        raise IngestError(Code.CLUSTER_UNAVAILABLE, problem)
    with writing(path.parent), open(path, "xb") as file:
        file.writelines(chunks)
