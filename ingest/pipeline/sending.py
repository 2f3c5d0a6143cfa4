"""The `Runner` of a pipeline whose registry is a service: it uploads each model, and waits for its job."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio import from_thread, to_thread

from ingest.errors import Code, IngestError
from ingest.options import Options
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order
from ingest.processes.messages import Named
from ingest.processes.pool import WorkerPool
from ingest.progress import OnProgress, Progress
from ingest.registry.uploading import RemoteJob, Sent, Upload
from ingest.sources.inputs import Bundle
from ingest.storage.service import ServiceStorage

if TYPE_CHECKING:
    from ingest.wire.sources import FileSource

_WORK = "ingest.pipeline.sending_work"
_CHUNK_BYTES = 4 << 20
_LOCAL_OPTIONS = ("data_roots", "limits")


def check_defaults(options: Options, compress: bool) -> None:
    """Refuse the options that would change a version, since a service ingests with its own."""
    default = Options()
    names = (name for name in Options.__struct_fields__ if name not in _LOCAL_OPTIONS)
    changed = (name for name in names if getattr(options, name) != getattr(default, name))
    if given := next(changed, "compress" if compress else None):
        problem = f"a service ingests with its own options, so `{given}` cannot be given here"
        raise IngestError(Code.INVALID_OPTION, f"{problem}: set it where the service runs")


def chunks_of(file: FileSource) -> Iterator[bytes]:
    for start in range(0, file.size, _CHUNK_BYTES):
        yield file.read(start, _CHUNK_BYTES)
    file.check_unchanged()


class ServiceRunner:
    """The `Runner` that uploads each model to a service. `pool` only finds the files that a model names."""

    def __init__(self, service: ServiceStorage, pool: WorkerPool) -> None:
        self.jobs = pool.jobs
        self._service = service
        self._pool = pool
        self._places = anyio.Semaphore(2 * pool.jobs)  # so that some send while others wait for their jobs

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def run(self, order: Order, on_progress: OnProgress) -> Result:
        def report(progress: Progress) -> None:
            from_thread.check_cancelled()
            from_thread.run_sync(on_progress, progress)

        check_defaults(order.options, order.compress)
        if order.input.form == "graph":
            problem = "a service takes nobody's word for an IR: export the graph, and add the file"
            raise IngestError(Code.UNSUPPORTED, problem)
        async with self._places:
            started_ns = time.time_ns()
            async with self._pool.slots:
                files = await self._pool.run(order.task(Named(_WORK, "files_to_send", (order,)), on_progress))
            assert isinstance(files, dict)
            sent = [Sent(path, file.size, partial(chunks_of, file)) for path, file in files.items()]
            upload = Upload(
                self._service,
                order.name,
                sent,
                is_bundle=isinstance(order.input.form, Bundle),
                on_progress=report,
            )
            try:
                ended = await to_thread.run_sync(upload.run, abandon_on_cancel=True)
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True):
                    await to_thread.run_sync(upload.cancel)
                raise
            except IngestError as error:
                raise IngestError(error.code, error.message.replace("<upload>", order.source)) from None
            return await to_thread.run_sync(self._result, order, ended, files, started_ns)

    def _result(
        self, order: Order, ended: RemoteJob, files: dict[str, FileSource], started_ns: int
    ) -> Result:
        stamps = {str(file.path): file.stamp for file in files.values()}
        result = Result(
            source=order.source,
            name=order.name,
            status="published" if ended.status == "published" else "unchanged",
            version=ended.version,
            digest=ended.digest,
            warnings=ended.warnings,
            source_bytes=sum(file.size for file in files.values()),
            new_bytes=ended.new_bytes,
            saved_bytes=ended.saved_bytes,
            files=order.lasting(stamps),
        )
        receipt = receipts.receipt_of(order, ended.digest or "", stamps, ended.warnings, started_ns)
        receipts.keep(order.registry, receipt, order.name, ended.version or 0)
        return result
