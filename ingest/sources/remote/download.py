"""Downloads a model or a bundle, and data files as soon as the scan behind a download finds their names."""

import errno
import re
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

import aiofiles
import aiofiles.os
import anyio

from ingest.errors import Code, IngestError, naming
from ingest.job.source import Source
from ingest.net.retry import Backoff, StartOver, with_retries
from ingest.options import Limits
from ingest.progress import BytesDone, OnProgress
from ingest.registry.format.manifest import path_in_bundle
from ingest.sources.bundles import local_bundle
from ingest.sources.remote_files import RemoteBundle, RemoteFile, Transfer
from ingest.sources.selection import is_onnx
from ingest.storage.files import unique_name
from ingest.tasks import first_error
from ingest.wire.locations import data_locations
from ingest.wire.scanner import Payload
from ingest.wire.stream import spool

_FILES_AT_ONCE = 4
_WRITE_BYTES = 1 << 20
_REPORT_SECONDS = 0.1
_NO_PATH = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


async def download(
    source: RemoteFile | RemoteBundle, folder: Path, limits: Limits, on_progress: OnProgress
) -> tuple[Source, dict[str, str]]:
    """Puts the files in `folder` as they lie at the source, all of one state. Also gives their versions."""
    backoff = Backoff(source.url)
    while True:
        # A new folder each time, since a cancelled try may still have a write under way.
        await aiofiles.os.mkdir(own := folder / unique_name())
        try:
            attempt = _Download(own, limits, on_progress)
            return await (attempt.model(source) if isinstance(source, RemoteFile) else attempt.bundle(source))
        except StartOver as fault:
            await anyio.to_thread.run_sync(shutil.rmtree, own, True)
            await anyio.sleep(backoff.pause_after(fault))


class _Download:
    """Fetches the files of one model or bundle into `folder`."""

    def __init__(self, folder: Path, limits: Limits, on_progress: OnProgress) -> None:
        self._folder = folder
        self._limits = limits
        self._on_progress = on_progress
        self._transfers: dict[str, Transfer] = {}
        """By path in the folder. A lone model's own file has the empty path."""
        self._places = anyio.Semaphore(_FILES_AT_ONCE)
        self._next_report = 0.0

    async def model(self, model: RemoteFile) -> tuple[Source, dict[str, str]]:
        path = self._folder / unique_name()  # which no data file has
        self._transfers[""] = transfer = Transfer(model)

        def fetch_data(location: str) -> None:
            if location not in self._transfers:
                _check_location(location)
                self._transfers[location] = Transfer(model.beside(location))
                tasks.start_soon(self._fetch_data, location)

        with first_error():
            async with anyio.create_task_group() as tasks:
                await self._spool(transfer, path, fetch_data)
        return Source.local_model(path), await self._versions()

    async def bundle(self, bundle: RemoteBundle) -> tuple[Source, dict[str, str]]:
        def fetch(path: str) -> None:
            if path in bundle.listed and path not in self._transfers:  # reading a part tells what it lacks
                self._transfers[path] = Transfer(bundle.listed[path].file)
                self._transfers[path].size = bundle.listed[path].size
                tasks.start_soon(fetch_part if path in parts else self._save, path)

        async def fetch_part(part: str) -> None:
            def fetch_data(location: str) -> None:
                if path := path_in_bundle(part, location):
                    fetch(path)

            async with self._places:
                with _creating(part), naming(part):
                    await aiofiles.os.makedirs((self._folder / part).parent, exist_ok=True)
                    await self._spool(self._transfers[part], self._folder / part, fetch_data)

        parts = set(filter(is_onnx, bundle.files))
        with first_error():
            async with anyio.create_task_group() as tasks:
                for path in bundle.files:
                    fetch(path)
        return local_bundle(self._folder, bundle.files, self._folder), await self._versions()

    async def _spool(self, transfer: Transfer, path: Path, on_location: Callable[[str], None]) -> None:
        """Download an ONNX file, and tell of each data file as soon as the scan finds its name."""
        seen = 0

        def follow(_: int, payloads: list[Payload]) -> None:
            nonlocal seen
            self._report()
            fresh, seen = payloads[seen:], len(payloads)
            for location in data_locations(fresh):
                on_location(location)

        async with aclosing(transfer.chunks()) as chunks:
            follow(0, (await spool(chunks, path, self._limits, follow)).payloads)

    async def _save(self, location: str) -> None:
        path = self._folder / location
        async with self._places, aclosing(self._transfers[location].chunks()) as chunks:
            with _creating(location):
                await aiofiles.os.makedirs(path.parent, exist_ok=True)
                async with aiofiles.open(path, "xb") as file:
                    async for batch in _batched(chunks):
                        await file.write(batch)
                        self._report()

    async def _fetch_data(self, location: str) -> None:
        try:
            await self._save(location)
        except IngestError as error:
            if error.code is Code.NOT_FOUND:
                raise IngestError(Code.DATA_MISSING, f"the data file {location!r} is missing") from None
            raise

    async def _versions(self) -> dict[str, str]:
        """Once all has arrived, the version of each file, if a later run can go by them."""
        self._next_report = 0.0
        self._report()
        if len(transfers := self._transfers) > 1:
            with first_error():
                async with anyio.create_task_group() as tasks:
                    for transfer in transfers.values():
                        tasks.start_soon(self._check_unchanged, transfer)
        versions = {
            path: t.version for path, t in transfers.items() if t.version and t.file.has_lasting_version
        }
        return versions if len(versions) == len(transfers) else {}

    async def _check_unchanged(self, transfer: Transfer) -> None:
        """Start over if the file has changed, or an upload could give one version the weights of another."""
        file = transfer.file
        async with self._places:
            if transfer.version and await with_retries(file.url, file.version) != transfer.version:
                raise StartOver(f"{file.url} changed during the download")

    def _report(self) -> None:
        if (now := anyio.current_time()) >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            transfers = self._transfers.values()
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


@contextmanager
def _creating(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_PATH:
            raise _no_path(location) from None
        raise


def _no_path(location: str) -> IngestError:
    return IngestError(Code.INVALID_TENSOR, f"the file's name {location!r} is not a path")
