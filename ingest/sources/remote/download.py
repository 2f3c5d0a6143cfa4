"""Downloads a model, and its data files as soon as the scan behind the download finds their names."""

import errno
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from ingest.errors import Code, IngestError
from ingest.options import Limits
from ingest.progress import BytesDone, OnProgress
from ingest.sources.inputs import Input
from ingest.sources.remote.files import RemoteFile, Transfer, with_retries
from ingest.storage.faults import Backoff, StartOver
from ingest.storage.files import unique_name
from ingest.tasks import first_error
from ingest.wire.locations import data_locations
from ingest.wire.scanner import Payload
from ingest.wire.stream import spool

_DATA_FILES_AT_ONCE = 4
_WRITE_BYTES = 1 << 20
_REPORT_SECONDS = 0.1
_NO_PATH = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


async def download(model: RemoteFile, folder: Path, limits: Limits, on_progress: OnProgress) -> Input:
    """Leaves the files in `folder` as they lie at the source, all from one state of it."""
    backoff = Backoff(model.url)
    while True:
        # A new folder each time, since a cancelled try may still have a write under way.
        await anyio.Path(own := folder / unique_name()).mkdir()
        try:
            return await _Download(model, own, on_progress).run(limits)
        except StartOver as fault:
            await anyio.to_thread.run_sync(shutil.rmtree, own, True)
            await anyio.sleep(backoff.pause_after(fault))


class _Download:
    def __init__(self, model: RemoteFile, folder: Path, on_progress: OnProgress) -> None:
        self._model = Transfer(model)
        self._folder = folder
        self._on_progress = on_progress
        self._data: dict[str, Transfer] = {}
        self._places = anyio.Semaphore(_DATA_FILES_AT_ONCE)
        self._payloads_seen = 0
        self._next_report = 0.0

    async def run(self, limits: Limits) -> Input:
        path = self._folder / unique_name()  # which no data file has
        with first_error():
            async with anyio.create_task_group() as tasks, aclosing(self._model.chunks()) as chunks:

                def on_spooled(_: int, payloads: list[Payload]) -> None:
                    self._report()
                    self._follow(payloads, tasks)

                self._follow((await spool(chunks, path, limits, on_spooled)).payloads, tasks)
        self._next_report = 0.0
        self._report()
        transfers = {"": self._model, **self._data}
        if self._data:
            with first_error():
                async with anyio.create_task_group() as tasks:
                    for transfer in transfers.values():
                        tasks.start_soon(self._check_unchanged, transfer)
        versions = {location: t.version for location, t in transfers.items() if t.version}
        is_lasting = self._model.file.has_lasting_version and len(versions) == len(transfers)
        return Input(str(path), versions=versions if is_lasting else None)

    def _follow(self, payloads: list[Payload], tasks: TaskGroup) -> None:
        fresh, self._payloads_seen = payloads[self._payloads_seen :], len(payloads)
        for location in data_locations(fresh):
            if location not in self._data:
                _check_location(location)
                self._data[location] = Transfer(self._model.file.beside(location))
                tasks.start_soon(self._fetch_data, location)

    async def _fetch_data(self, location: str) -> None:
        path = anyio.Path(self._folder, location)
        try:
            async with self._places, aclosing(self._data[location].chunks()) as chunks:
                await path.parent.mkdir(parents=True, exist_ok=True)
                async with await path.open("xb") as file:
                    async for batch in _batched(chunks):
                        await file.write(batch)
                        self._report()
        except IngestError as error:
            if error.code is Code.NOT_FOUND:
                raise IngestError(Code.DATA_MISSING, f"the data file {location!r} is missing") from None
            raise
        except OSError as error:
            if error.errno in _NO_PATH:
                raise _no_path(location) from None
            raise

    async def _check_unchanged(self, transfer: Transfer) -> None:
        """Else an upload in the meantime could give one version the weights of another."""
        file = transfer.file
        async with self._places:
            if transfer.version and await with_retries(file.url, file.version) != transfer.version:
                raise StartOver(f"{file.url} changed during the download")

    def _report(self) -> None:
        if (now := anyio.current_time()) >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            transfers = [self._model, *self._data.values()]
            sizes = [transfer.size for transfer in transfers if transfer.size is not None]
            total = sum(sizes) if len(sizes) == len(transfers) else None
            self._on_progress(BytesDone(sum(transfer.done for transfer in transfers), total))


async def _batched(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytearray]:
    """Each write is a trip to a thread, which costs more than a packet does."""
    batch = bytearray()
    async for chunk in chunks:
        batch += chunk
        if len(batch) >= _WRITE_BYTES:
            yield batch
            batch = bytearray()
    yield batch


def _check_location(location: str) -> None:
    """Some servers take a backslash for a slash. No data root helps: those are for local models."""
    if location.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", location):
        raise IngestError(Code.DATA_OUTSIDE, f"the data file {location!r} lies outside the model's folder")
    if "\0" in location:
        raise _no_path(location)


def _no_path(location: str) -> IngestError:
    return IngestError(Code.INVALID_TENSOR, f"the data file's name {location!r} is not a path")
