"""Takes a source to a machine that cannot see it, by way of the registry's bucket."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from anyio import to_thread

from ingest.errors import Code, IngestError
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order
from ingest.pipeline.sending import chunks_of
from ingest.processes.messages import Named
from ingest.processes.pool import WorkerPool
from ingest.registry.manifest import path_in_bundle
from ingest.sources.inputs import Bundle, Input
from ingest.storage.files import writing
from ingest.storage.leases import STAGING
from ingest.tasks import entered_in_thread
from ingest.wire.stamp import Stamp


class Parcel(msgspec.Struct, frozen=True):
    """A source's files in the registry's bucket, on their way to another machine."""

    keys: dict[str, str]
    """Each file's object, by its path beside the model or in the bundle. A lone model's own is first."""
    stamps: dict[str, Stamp]
    """The stamps of the files that were sent, by absolute path."""


def likeness(order: Order) -> object:
    """Equal on two machines if both see the same source, as far as its size and time can tell."""
    try:
        status = os.stat(order.input.path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@asynccontextmanager
async def shipped(order: Order, pool: WorkerPool) -> AsyncIterator[Parcel]:
    """The source's files in the bucket, under a lease that takes them along when it ends."""
    async with pool.slots:
        call = Named("ingest.pipeline.sending_work", "files_to_send", (order,))
        files = await pool.run(order.task(call, lambda progress: None))
    assert isinstance(files, dict)
    if outside := [path for path in files if path_in_bundle("", path) is None]:
        problem = f"the data file {outside[0]!r} is outside the model's folder, and no worker can see it"
        raise IngestError(Code.DATA_OUTSIDE, problem)
    storage = order.registry.catalog.storage
    async with entered_in_thread(order.registry.staging()) as staging:
        keys = {path: f"{STAGING}/{staging.job}/source/{number}" for number, path in enumerate(files)}
        for path, file in files.items():
            await to_thread.run_sync(storage.put_stream, keys[path], partial(chunks_of, file), file.size)
        yield Parcel(keys, {str(file.path): file.stamp for file in files.values()})


@asynccontextmanager
async def unpacked(order: Order, parcel: Parcel) -> AsyncIterator[Order]:
    """The order for a local copy of the parcel."""
    async with entered_in_thread(order.registry.staging()) as staging:
        folder, form = staging.path / "source", order.input.form
        for path, key in parcel.keys.items():
            await to_thread.run_sync(_download, order, key, folder / path)
        if isinstance(form, Bundle):
            where = Input(str(folder), Bundle(str(folder), form.files, str(folder)))
        else:
            where = Input(str(folder if form == "graph" else folder / next(iter(parcel.keys))), form)
        yield msgspec.structs.replace(order, input=where, receipt=None)


def _download(order: Order, key: str, path: Path) -> None:
    storage = order.registry.catalog.storage
    if (chunks := storage.stream(key)) is None:
        raise storage.leases.lost()
    with writing(order.registry.scratch):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            file.writelines(chunks)


def received(order: Order, result: Result, parcel: Parcel | None, started_ns: int) -> Result:
    """Keep a receipt here too: the worker's stays on its own machine. This blocks."""
    with suppress(OSError):
        stamps = parcel.stamps if parcel else {path: Stamp.of(os.stat(path)) for path in result.files}
        if all(stamp.ctime_ns < started_ns for stamp in stamps.values()):
            receipt = receipts.receipt_of(order, result.digest or "", stamps, result.warnings, started_ns)
            receipts.keep(order.registry, receipt, order.name, result.version or 0)
    return msgspec.structs.replace(result, files=order.lasting(parcel.stamps)) if parcel else result
