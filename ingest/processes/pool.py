"""Runs tasks in warm worker processes, under limits on their number, time and memory."""

from __future__ import annotations

import logging
import pickle
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, cast

import anyio
import msgspec

from ingest.errors import Code, IngestError, naming
from ingest.logs import log
from ingest.options import Limits
from ingest.processes import messages, operators
from ingest.processes.conversation import call_alone, help_with
from ingest.processes.helpers import HelperSlots
from ingest.processes.host import Host
from ingest.processes.launch import STARTED_EARLY
from ingest.processes.process import WorkerGone, WorkerProcess
from ingest.progress import OnProgress, Progress
from ingest.tasks import background

_T = TypeVar("_T")

_SPARE = 2  # idle workers beyond `jobs`, for work that holds no slot
_START_SECONDS = 300
_WATCH_SECONDS = 0.05
_LONGEST_STEP = 0.5  # a longer gap between two looks means that this process was stopped, as by Ctrl-Z
_BLOATED_BYTES = 512 << 20  # a process seldom gives memory back, so one that has grown this far is replaced


class Task(msgspec.Struct, Generic[_T], frozen=True):
    """Something for a worker to do, and the limits that it is held to."""

    call: Callable[[Host], _T]
    """It is pickled, as is its result."""
    name: str
    """The model, for the log."""
    limits: Limits
    operators: messages.Operators
    on_progress: OnProgress | None = None


class WorkerCall(Protocol):
    """Calls a function that pickles, in a worker."""

    async def __call__(self, function: Callable[[], _T], /) -> _T: ...


class WorkerPool:
    """Warm worker processes. `preload` names the module that each imports before it takes a task.

    Work that would keep a core busy holds one of `slots`.
    """

    def __init__(self, jobs: int, preload: str = "ingest") -> None:
        self.jobs = jobs
        self.slots = anyio.Semaphore(jobs, fast_acquire=True)
        self._preload = preload
        self._idle: list[WorkerProcess] = []
        self._is_closed = False

    def start(self) -> None:
        """Have the first workers load before there is work for them."""
        self._is_closed = False
        for _ in range(min(self.jobs, STARTED_EARLY)):
            self._idle.append(WorkerProcess(self._preload))

    async def aclose(self) -> None:
        self._is_closed = True
        for worker in self._idle:
            worker.kill()
        while self._idle:
            await self._idle.pop().aclose()

    async def run(self, task: Task[_T]) -> _T:
        """What `task` returns in a worker."""
        async with self._kept_worker() as run:
            return cast(_T, await run(task))

    @asynccontextmanager
    async def worker(self, name: str, limits: Limits) -> AsyncIterator[WorkerCall]:
        """One worker for a run of calls about the model `name`. Each call is held to `limits`."""
        classes = await anyio.to_thread.run_sync(operators.packed)
        async with self._kept_worker() as run:

            async def call(function: Callable[[], _T], /) -> _T:
                return cast(_T, await run(Task(partial(call_alone, function), name, limits, classes)))

            yield call

    @asynccontextmanager
    async def _kept_worker(self) -> AsyncIterator[Callable[[Task[Any]], Awaitable[object]]]:
        guard: _Guard | None = None
        is_sound = False

        async def run(task: Task[Any]) -> object:
            nonlocal guard, is_sound
            call = pickle.dumps(task.call, pickle.HIGHEST_PROTOCOL)
            request = messages.Request(call, task.name, task.operators, task.on_progress is not None)
            is_sound = False
            if guard is None:
                guard = _Guard(await self._engage(request, task.name), task.limits, self._release_idle)
            else:
                guard.seconds = 0
                guard.worker.send(request)
            try:
                done = await self._attend(guard, task)
            except WorkerGone:
                with naming(guard.subject):
                    raise await guard.worker.crash(task.name) from None
            is_sound = True
            if log.is_enabled(logging.DEBUG) and (output := await guard.worker.output()):
                log.debug("worker output", model=task.name, output=output)
            if isinstance(done.value, IngestError):
                raise done.value
            return done.value

        try:
            yield run
        finally:
            if guard is not None:
                is_wanted = not self._is_closed and len(self._idle) < self.jobs + _SPARE
                if is_wanted and is_sound and guard.resident < _BLOATED_BYTES:
                    self._idle.append(guard.worker)
                else:
                    await guard.worker.aclose()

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

    def _release_idle(self) -> None:
        """A job that takes a while may come to want a helper."""
        for worker in self._idle:
            worker.release()

    async def _warm_worker(self) -> None:
        """Have the idle worker that is taken next be one that has loaded, or has died trying."""
        worker = self._idle.pop() if self._idle else WorkerProcess(self._preload)
        try:
            with suppress(WorkerGone):
                await worker.connect()
        finally:
            self._idle.append(worker)

    async def _attend(self, guard: _Guard, task: Task[Any]) -> messages.Done:
        """Serve a busy worker until it is done."""

        async def next_request() -> messages.Done | messages.Offer | messages.Next:
            while isinstance(message := await guard.receive(), messages.Started | Progress):
                if task.on_progress and not isinstance(message, messages.Started):
                    task.on_progress(message)
            return cast(messages.Done | messages.Offer | messages.Next, message)

        async def run_item(function: bytes, item: bytes) -> bytes:
            call = partial(help_with, function, item)
            return await self.run(Task(call, task.name, task.limits, task.operators, task.on_progress))

        helper_slots = HelperSlots(self.slots, guard.worker.send, self._warm_worker, run_item)
        try:
            async with background() as helpers:
                while not isinstance(message := await next_request(), messages.Done):
                    if isinstance(message, messages.Next):
                        helper_slots.give_turn()
                    else:
                        help_out = helper_slots.open(message)
                        for _ in range(min(len(message.items) - 1, self.jobs)):
                            helpers.start_soon(help_out)
            return message
        finally:
            helper_slots.close()


class _Guard:
    """Holds a worker to the limits on time and memory from outside, which native code cannot prevent."""

    def __init__(self, worker: WorkerProcess, limits: Limits, on_look: Callable[[], None]) -> None:
        self.worker = worker
        self._on_look = on_look
        self.resident = 0
        self.seconds = 0.0
        self.subject = ""
        """The part of its task that the worker is busy with."""
        self._limits = limits
        self._checked = time.monotonic()

    async def receive(self) -> Any:
        """The worker's next message, unless it passes a limit first."""
        while True:
            if (now := time.monotonic()) - self._checked >= _WATCH_SECONDS:
                self.seconds += min(now - self._checked, _LONGEST_STEP)
                self._checked = now
                with naming(self.subject):
                    self._check()
                self._on_look()
            with anyio.move_on_after(_WATCH_SECONDS):
                if not isinstance(message := await self.worker.receive(), messages.Subject):
                    return message
                self.subject, self.seconds = message.text, 0

    def _check(self) -> None:
        self.resident = self.worker.resident_bytes()
        self._limits.check("memory_bytes", self.resident, "the worker's memory")
        if self.seconds > self._limits.seconds:
            problem = f"the model takes longer than the limit of {self._limits.seconds:g} s (limits.seconds)"
            raise IngestError(Code.LIMIT_EXCEEDED, problem)
