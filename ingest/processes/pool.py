"""Runs tasks in warm worker processes, at most `jobs` at a time."""

from __future__ import annotations

import logging
import os
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Limits
from ingest.processes import messages
from ingest.processes.conversation import Conversation, help_with
from ingest.processes.process import WorkerGone, WorkerProcess
from ingest.progress import OnProgress
from ingest.tasks import background

log = logging.getLogger("ingest")

_STARTED_EARLY = 2
_START_SECONDS = 300
_WATCH_SECONDS = 0.05
_BLOATED_BYTES = 512 << 20  # a process seldom gives memory back, so one that has grown this far is replaced


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Task(msgspec.Struct, frozen=True):
    """Something for a worker to do, and the limits that it is held to."""

    call: Callable[[Conversation], object]
    name: str
    """The model, for the log."""
    limits: Limits
    operators: messages.Operators
    on_progress: OnProgress | None = None


class WorkerPool:
    """`preload` names the module that each worker imports before it takes a task."""

    def __init__(self, jobs: int, preload: str) -> None:
        self.jobs = jobs
        self.slots = anyio.Semaphore(jobs, fast_acquire=True)
        self._preload = preload
        self._idle: list[WorkerProcess] = []

    def start(self) -> None:
        for _ in range(min(self.jobs, _STARTED_EARLY)):
            self._idle.append(WorkerProcess(self._preload))

    async def aclose(self) -> None:
        for worker in self._idle:
            worker.kill()
        while self._idle:
            await self._idle.pop().aclose()

    async def run_in_slot(self, task: Task) -> object:
        """What `task` returns in a worker. The caller holds one of `slots`."""
        call = pickle.dumps(task.call, pickle.HIGHEST_PROTOCOL)
        request = messages.Request(call, task.operators, task.on_progress is not None)
        worker = await self._engage(request, task.name)
        guard, reusable = _Guard(worker, task.limits), False
        try:
            done = await self._attend(worker, guard, task)
            reusable = guard.resident < _BLOATED_BYTES
            if output := worker.take_output():
                log.debug("worker output", extra={"model": task.name, "output": output})
        except WorkerGone:
            raise await worker.crash(task.name) from None
        finally:
            if reusable:
                self._idle.append(worker)
            else:
                await worker.aclose()
        if done.traceback:
            log.error("internal error", extra={"model": task.name, "traceback": done.traceback})
        if isinstance(done.value, IngestError):
            raise done.value
        return done.value

    async def _engage(self, request: object, name: str) -> WorkerProcess:
        """A worker that has taken `request`. One that died while it was idle is not the model's fault."""
        while True:
            spare = bool(self._idle)
            worker = self._idle.pop() if spare else WorkerProcess(self._preload)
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

    async def _attend(self, worker: WorkerProcess, guard: _Guard, task: Task) -> messages.Done:
        """Serve a busy worker until it is done.

        A job borrows only a slot that is free, and never waits for one, so jobs cannot deadlock.
        """
        borrowed: set[int] = set()

        async def lend(errand: messages.Errand) -> None:
            answer = await self.run_in_slot(
                msgspec.structs.replace(task, call=partial(help_with, errand.task))
            )
            assert isinstance(answer, bytes)
            borrowed.remove(errand.ticket)
            self.slots.release()
            worker.send(messages.Answer(errand.ticket, answer))

        async def next_request() -> messages.Done | messages.Errand:
            while not isinstance(message := await guard.receive(), messages.Done | messages.Errand):
                if isinstance(message, messages.Borrow):
                    if free := self.slots.value > 0:
                        self.slots.acquire_nowait()
                        borrowed.add(message.ticket)
                    worker.send(messages.Grant(free))
                elif task.on_progress:
                    task.on_progress(message)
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
                self.slots.release()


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
