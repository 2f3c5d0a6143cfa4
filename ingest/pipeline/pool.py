"""Runs jobs in warm worker processes, at most `jobs` at a time."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Protocol

import anyio

from ingest.errors import Code, IngestError
from ingest.options import Limits
from ingest.pipeline import messages
from ingest.pipeline.events import Result
from ingest.pipeline.process import WorkerGone, WorkerProcess
from ingest.pipeline.tasks import background, entered_in_thread
from ingest.registry.registry import Registry
from ingest.registry.staging import Staging

log = logging.getLogger("ingest")

OnProgress = Callable[[messages.Progress], None]

_STARTED_EARLY = 2
_START_SECONDS = 300
_WATCH_SECONDS = 0.05
_BLOATED_BYTES = 512 << 20  # a process seldom gives memory back, so one that has grown this far is replaced


class Runner(Protocol):
    """Where a pipeline's jobs run."""

    jobs: int
    """How many run at once. It is read after `start`."""

    async def start(self) -> None: ...

    async def run(self, job: messages.Job, on_progress: OnProgress) -> Result:
        """Wait for a free place and ingest the model, or raise IngestError."""

    async def aclose(self) -> None:
        """Called when no `run` is under way, also if `start` failed."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool:
    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._slots = anyio.Semaphore(jobs)
        self._idle: list[WorkerProcess] = []
        self._registry: Registry | None = None

    async def start(self) -> None:
        for _ in range(min(self.jobs, _STARTED_EARLY)):
            self._idle.append(WorkerProcess())

    async def aclose(self) -> None:
        for worker in self._idle:
            worker.kill()
        while self._idle:
            await self._idle.pop().aclose()

    async def run(self, job: messages.Job, on_progress: OnProgress) -> Result:
        if self._registry is None or str(self._registry.path) != job.registry:
            self._registry = Registry(job.registry)  # kept, since a new one sweeps the staging area first
        lease = Staging(self._registry)
        async with self._slots, entered_in_thread(lease) as staging:
            result = await self._ask(messages.Ingest(job, str(staging.path)), job, on_progress)
        assert isinstance(result, Result)
        return result

    async def _ask(self, request: object, job: messages.Job, on_progress: OnProgress) -> Result | bytes:
        """Have a worker do `request`. The caller holds a slot."""
        worker = await self._engage(request, job.name)
        reusable = False
        try:
            done, reusable = await self._attend(worker, job, on_progress)
            if output := worker.take_output():
                log.debug("worker output", extra={"model": job.name, "output": output})
        except WorkerGone:
            raise await worker.crash(job.name) from None
        finally:
            if reusable:
                self._idle.append(worker)
            else:
                await worker.aclose()
        if done.traceback:
            log.error("internal error", extra={"model": job.name, "traceback": done.traceback})
        if isinstance(done.value, IngestError):
            raise done.value
        return done.value

    async def _engage(self, request: object, name: str) -> WorkerProcess:
        """A worker that has taken `request`. One that died while it was idle is not the model's fault."""
        while True:
            spare = bool(self._idle)
            worker = self._idle.pop() if spare else WorkerProcess()
            engaged = False
            try:
                with anyio.fail_after(_START_SECONDS):
                    await worker.send(request)
                    engaged = isinstance(await worker.receive(), messages.Started)
                    return worker
            except WorkerGone:
                if not spare:
                    raise await worker.crash(name) from None
            except TimeoutError:
                raise IngestError(Code.WORKER_CRASHED, "the worker process did not start") from None
            finally:
                if not engaged:
                    await worker.aclose()

    async def _attend(
        self, worker: WorkerProcess, job: messages.Job, on_progress: OnProgress
    ) -> tuple[messages.Done, bool]:
        """Serve a busy worker until it is done. Returns its last word, and whether it is fit for more.

        A job borrows only a slot that is free, and never waits for one, so jobs cannot deadlock.
        """
        borrowed: set[int] = set()
        unanswered: set[int] = set()
        guard = _Guard(worker, job.options.limits)

        async def lend(errand: messages.Errand) -> None:
            answer = await self._ask(messages.Help(errand.task, job.operators), job, on_progress)
            assert isinstance(answer, bytes)
            borrowed.remove(errand.ticket)
            self._slots.release()
            await worker.send(messages.Answer(errand.ticket, answer))
            unanswered.remove(errand.ticket)

        try:
            async with background() as tasks:
                tasks.start_soon(guard.watch)
                while not isinstance(message := await worker.receive(), messages.Done):
                    if isinstance(message, messages.Borrow):
                        if free := self._slots.value > 0:
                            self._slots.acquire_nowait()
                            borrowed.add(message.ticket)
                        tasks.start_soon(worker.send, messages.Grant(free))
                    elif isinstance(message, messages.Errand):
                        unanswered.add(message.ticket)
                        tasks.start_soon(lend, message)
                    else:
                        on_progress(message)
        finally:
            for _ in borrowed:
                self._slots.release()
        # An answer that was cut off would garble the channel.
        return message, not unanswered and guard.resident < _BLOATED_BYTES


class _Guard:
    """Holds a worker to the limits on time and memory from outside, which native code cannot prevent."""

    def __init__(self, worker: WorkerProcess, limits: Limits) -> None:
        self._worker = worker
        self._limits = limits
        self.resident = 0

    async def watch(self) -> None:
        with anyio.move_on_after(self._limits.seconds):
            while True:
                await anyio.sleep(_WATCH_SECONDS)
                self.resident = self._worker.resident_bytes()
                self._limits.check("memory_bytes", self.resident, "the worker's memory")
        message = f"the model takes longer than the limit of {self._limits.seconds:g} s (limits.seconds)"
        raise IngestError(Code.LIMIT_EXCEEDED, message)
