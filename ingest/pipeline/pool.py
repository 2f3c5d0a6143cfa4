"""Runs jobs in warm worker processes, at most `jobs` at a time."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from ingest.errors import Code, IngestError
from ingest.options import Limits
from ingest.pipeline import messages
from ingest.pipeline.events import Result
from ingest.pipeline.leases import Leases
from ingest.pipeline.process import WorkerGone, WorkerProcess
from ingest.pipeline.publisher import GROUP_SIZE, Publisher
from ingest.pipeline.tasks import background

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


def most_under_way(jobs: int) -> int:
    """Enough models that one group can gather while another is being published."""
    return 2 * (jobs + GROUP_SIZE)


class WorkerPool:
    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._slots = anyio.Semaphore(jobs, fast_acquire=True)
        self._idle: list[WorkerProcess] = []
        self._leases = Leases()
        self._publisher = Publisher()
        self._unpublished = 0

    async def start(self) -> None:
        for _ in range(min(self.jobs, _STARTED_EARLY)):
            self._idle.append(WorkerProcess())

    async def aclose(self) -> None:
        for worker in self._idle:
            worker.kill()
        while self._idle:
            await self._idle.pop().aclose()

    async def run(self, job: messages.Job, on_progress: OnProgress) -> Result:
        async with self._leases.behind(self._slots, job.registry) as (staging, free_slot):
            result = await self._ask(messages.Ingest(job, str(staging.path)), job, on_progress)
            if isinstance(result, messages.Written):
                result = await self._publish(job.registry, result, free_slot)
        assert isinstance(result, Result)
        return result

    async def _publish(
        self, registry: str, written: messages.Written, free_slot: Callable[[], None]
    ) -> Result:
        """Each unpublished version holds a descriptor, so workers stop when the disk falls far behind."""
        self._unpublished += 1
        try:
            more_to_come = False
            if self._unpublished <= most_under_way(self.jobs):
                more_to_come = self._leases.waiting[registry] > 0
                free_slot()
            return await self._publisher.publish(registry, written, more_to_come=more_to_come)
        finally:
            self._unpublished -= 1

    async def _ask(self, request: object, job: messages.Job, on_progress: OnProgress) -> object:
        """Have a worker do `request`. The caller holds a slot."""
        worker = await self._engage(request, job.name)
        guard, reusable = _Guard(worker, job.options.limits), False
        try:
            done = await self._attend(worker, guard, job, on_progress)
            reusable = guard.resident < _BLOATED_BYTES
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
                    await worker.connect()
                    worker.send(request)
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
        self, worker: WorkerProcess, guard: _Guard, job: messages.Job, on_progress: OnProgress
    ) -> messages.Done:
        """Serve a busy worker until it is done.

        A job borrows only a slot that is free, and never waits for one, so jobs cannot deadlock.
        """
        borrowed: set[int] = set()

        async def lend(errand: messages.Errand) -> None:
            answer = await self._ask(messages.Help(errand.task, job.operators), job, on_progress)
            assert isinstance(answer, bytes)
            borrowed.remove(errand.ticket)
            self._slots.release()
            worker.send(messages.Answer(errand.ticket, answer))

        async def next_request() -> messages.Done | messages.Errand:
            while not isinstance(message := await guard.receive(), messages.Done | messages.Errand):
                if isinstance(message, messages.Borrow):
                    if free := self._slots.value > 0:
                        self._slots.acquire_nowait()
                        borrowed.add(message.ticket)
                    worker.send(messages.Grant(free))
                else:
                    on_progress(message)
            return message

        try:
            if isinstance(message := await next_request(), messages.Done):
                return message  # as most jobs do, which so save the cost of a task group
            async with background() as tasks:
                while isinstance(message, messages.Errand):
                    tasks.start_soon(lend, message)
                    message = await next_request()
            return message
        finally:
            for _ in borrowed:
                self._slots.release()


class _Guard:
    """Holds a worker to the limits on time and memory from outside, which native code cannot prevent."""

    def __init__(self, worker: WorkerProcess, limits: Limits) -> None:
        self._worker = worker
        self._limits = limits
        self._start = self._checked = time.monotonic()
        self.resident = 0

    async def receive(self) -> Any:
        """The worker's next message, unless it passes a limit first."""
        while True:
            if (now := time.monotonic()) - self._checked >= _WATCH_SECONDS:
                self._checked = now
                self._check()
            with anyio.move_on_after(_WATCH_SECONDS):
                return await self._worker.receive()

    def _check(self) -> None:
        self.resident = self._worker.resident_bytes()
        self._limits.check("memory_bytes", self.resident, "the worker's memory")
        if self._checked - self._start > self._limits.seconds:
            problem = f"the model takes longer than the limit of {self._limits.seconds:g} s (limits.seconds)"
            raise IngestError(Code.LIMIT_EXCEEDED, problem)
