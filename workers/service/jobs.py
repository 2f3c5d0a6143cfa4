"""Accepts jobs, runs each one in the pipeline, and records its outcome."""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import anyio
import msgspec
from anyio import from_thread, to_thread
from anyio.abc import TaskGroup

from ingest import Code, IngestError, Pipeline, Result
from ingest.client.upload import UNNAMED_SOURCE
from ingest.derivation import DeriveRequest
from ingest.errors import tolerating
from ingest.events import log_result
from ingest.pipeline.derivations import derivation_of
from ingest.pipeline.uploaded import uploaded_source
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.manifest import MODEL_PATH
from ingest.tasks import clean_up_in_thread
from workers.config import ServiceSettings
from workers.logs import log
from workers.service import uploads
from workers.service.allowance import Allowance
from workers.service.board import Board, ended, new_job
from workers.service.messages import invalid
from workers.service.schema import Job
from workers.service.spool import Spool, SpooledJob

_MARKS_KEPT = 1000


class _ActiveJob:
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.outcome: Job
        self.over = anyio.Event()


def _refused(job: Job, error: IngestError) -> Result:
    """The result of a job that fails before it reaches the pipeline, logged as the pipeline's are."""
    log_result(result := Result.failure(job.source, job.name, error))
    return result


class Jobs:
    """The queue of a service's jobs.

    Cancelling `tasks` leaves the unfinished jobs in the spool, for the next start.
    """

    def __init__(
        self, settings: ServiceSettings, pipeline: Pipeline, spool: Spool, board: Board, tasks: TaskGroup
    ) -> None:
        self._settings = settings
        self._pipeline = pipeline
        self._spool = spool
        self._board = board
        self._tasks = tasks
        self._allowance = Allowance(settings)
        self._runs: dict[str, _ActiveJob] = {}
        self._cancelled_marks = deque[tuple[str | None, str | None]](maxlen=_MARKS_KEPT)
        """The actor and the mark of each upload that is to be cancelled when it arrives."""
        self._arriving = 0
        self._upload_threads = anyio.CapacityLimiter(settings.queue)  # so that slow ones block nothing else
        self._places = anyio.Semaphore(2 * pipeline.jobs)
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def resume(self) -> None:
        for record in await to_thread.run_sync(self._spool.recover):
            if record.job.finished:
                self._board.post(record.job)
            else:
                self._start(record)

    async def upload(
        self,
        name: str,
        pull: Callable[[], Coroutine[Any, Any, bytes]],
        request: uploads.UploadRequest,
        labels: NewLabels,
        *,
        source: str | None,
        mark: str | None,
    ) -> Job:
        def receive() -> SpooledJob:
            folder, limit = self._spool.folder(job.id), self._settings.upload_bytes
            store = self._pipeline.registry.repository.store
            try:
                model, digests, variant = uploads.receive(
                    partial(from_thread.run, pull), folder, limit, request, store
                )
                job.total_bytes = sum(file.stat().st_size for file in uploads.files_in(folder))
                self._spool.save(record := SpooledJob(job, upload=model, digests=digests, variant=variant))
            except BaseException:
                self._spool.forget(job.id)
                raise
            return record

        with self._place_in_queue():
            shown = source or UNNAMED_SOURCE
            job = new_job(name, shown, "upload", bundle=request.bundle, labels=labels, mark=mark)
            return self._start(await to_thread.run_sync(receive, limiter=self._upload_threads))

    async def submit(self, source: str, name: str | None, labels: NewLabels, *, bundle: bool) -> Job:
        with self._place_in_queue():
            allowed = await to_thread.run_sync(self._allowance.check, source, bundle)
            if not (name or allowed.name):
                remedy = ", to be taken whole as one model" if bundle else ""
                raise IngestError(Code.INVALID_NAME, f"{allowed.shown} needs a `name`{remedy}")
            record = SpooledJob(
                new_job(name or allowed.name, allowed.shown, "source", bundle=bundle, labels=labels),
                source=source,
            )
            await to_thread.run_sync(self._spool.save, record)
            return self._start(record)

    async def derive(self, ref: str, request: DeriveRequest, labels: NewLabels) -> Job:
        """The job keeps to the version that `ref` names now."""
        with self._place_in_queue():
            derivation = await to_thread.run_sync(
                derivation_of,
                self._pipeline.registry,
                ref,
                request.name,
                request.steps,
                request.inputs,
                request.check,
            )
            job = new_job(request.name, derivation.parent.ref, "variant", bundle=False, labels=labels)
            await to_thread.run_sync(self._spool.save, record := SpooledJob(job, derive=request))
            return self._start(record)

    async def cancel(self, identity: str) -> Job:
        job = self._board.get(identity)
        if job.finished:
            return job
        if (run := self._runs.get(identity)) is None:
            raise invalid("the job belongs to the watched folder, and cannot be cancelled")
        run.scope.cancel()
        await run.over.wait()
        return run.outcome

    async def cancel_marked(self, actor: str, mark: str) -> None:
        self._cancelled_marks.append((actor, mark))
        for job in [job for job in self._board.jobs.values() if (job.actor, job.mark) == (actor, mark)]:
            await self.cancel(job.id)

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        self._board.check_open()
        if len(self._runs) + self._arriving >= self._settings.queue:
            raise IngestError(
                Code.QUEUE_FULL,
                f"the queue is full with {self._settings.queue} jobs (service.queue): try again later",
            )
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def _start(self, record: SpooledJob) -> Job:
        self._runs[record.job.id] = run = _ActiveJob()
        if (record.job.actor, record.job.mark) in self._cancelled_marks:
            run.scope.cancel()
        self._board.post(record.job)
        self._tasks.start_soon(self._run, record, run)
        return msgspec.structs.replace(record.job)

    async def _run(self, record: SpooledJob, run: _ActiveJob) -> None:
        job, result = record.job, None
        # Versions of one name are published in the order in which they were accepted.
        turn = self._turns.setdefault(job.name, anyio.Lock())
        with run.scope:
            async with turn, self._places:
                result = await self._ingest(record)
        run.outcome = ended(job, result)
        await clean_up_in_thread(partial(self._record_outcome, run.outcome))
        del self._runs[job.id]
        run.over.set()
        await self.finish(run.outcome)

    async def _ingest(self, record: SpooledJob) -> Result:
        job, folder = record.job, self._spool.folder(record.job.id)
        arguments: dict[str, Any] = {
            "name": job.name,
            "aliases": job.aliases,
            "tags": job.tags,
            "actor": job.actor,
            "on_event": partial(self._board.advance, job),
        }
        add: Callable[..., Awaitable[Result]] = partial(self._pipeline.add, **arguments)
        try:
            if request := record.derive:
                arguments |= msgspec.structs.asdict(request.steps)
                return await self._pipeline.derive(
                    job.source, inputs=request.inputs, check=request.check, **arguments
                )
            if record.upload is not None:
                return await self._ingest_upload(add, record, record.upload)
            try:  # again, since a link or the configuration may have changed while the job waited
                allowed = await to_thread.run_sync(self._allowance.check, record.source or "", job.bundle)
            except IngestError as error:
                return _refused(job, error)
            return await add(allowed.source, bundle=job.bundle, allow_url=self._allowance.allows_url)
        except IngestError as error:
            message = error.message.replace(f"{folder}/", "").replace(str(folder), job.source)
            if record.upload not in (None, MODEL_PATH) and not job.bundle:  # a tar or a form has named it
                message = message.replace(UNNAMED_SOURCE, str(record.upload))
            problem = IngestError(error.code, message)
            return Result(source=job.source, name=job.name, status="failed", error=problem)
        except Exception as error:
            log.exception("internal error", model=job.name)
            problem = IngestError(Code.INTERNAL, f"unexpected {type(error).__name__}")
            return Result.failure(job.source, job.name, problem)

    async def _ingest_upload(
        self, add: Callable[..., Awaitable[Result]], record: SpooledJob, model: str
    ) -> Result:
        """The result has a warning if the version lacks files of the upload."""

        def stored() -> list[str]:
            return [*self._pipeline.registry.open(f"{result.name}@{result.version}").files]

        job, folder = record.job, self._spool.folder(record.job.id)
        try:
            source = await to_thread.run_sync(
                uploaded_source, folder, model, record.digests, job.bundle, record.variant
            )
        except IngestError as error:
            return _refused(job, error)
        # An upload may use only the data files that came with it.
        options = msgspec.structs.replace(self._pipeline.options, data_roots=())
        result = await add(source, options=options, origin=job.source, force=True)
        with tolerating(Code.UNKNOWN_MODEL):  # the version may have been removed at once
            more = await to_thread.run_sync(uploads.left_out, folder, model, job.bundle, stored)
            result = msgspec.structs.replace(result, warnings=[*result.warnings, *more])
        return result

    def _record_outcome(self, job: Job) -> None:
        try:
            self._spool.save(SpooledJob(job))
        except IngestError as error:  # a full disk, which the upload's removal relieves
            log.warning("the end of a job was not recorded", job=job.id, cause=error.message)
            self._spool.forget(job.id)
        self._spool.drop_upload(job.id)

    async def finish(self, job: Job) -> None:
        for identity in self._board.finish(job):
            await to_thread.run_sync(self._spool.forget, identity)
