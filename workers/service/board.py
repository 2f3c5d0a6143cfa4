"""The state of the service's jobs in memory, for those who read, follow or count them."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import anyio
import msgspec

from ingest import Code, IngestError, events
from ingest.registry.format.labels import NO_LABELS, NewLabels
from ingest.storage.files import unique_name
from workers.service.metrics import Metrics
from workers.service.schema import Job, JobKind, Problem, Status

_KEPT = 1000
_PACE_SECONDS = 0.1


def new_job(
    name: str,
    source: str,
    kind: JobKind,
    *,
    bundle: bool,
    labels: NewLabels = NO_LABELS,
    mark: str | None = None,
) -> Job:
    """Ids sort by age. The job's actor is that of `labels`."""
    identity = f"{time.time_ns():016x}{unique_name()[:8]}"
    return Job(
        id=identity,
        name=name,
        source=source,
        kind=kind,
        bundle=bundle,
        aliases=[*labels.aliases],
        tags=labels.tags,
        actor=labels.actor,
        mark=mark,
        created=datetime.now(UTC),
    )


def ended(job: Job, result: events.Result | None) -> Job:
    """The job with its result, or without one as cancelled."""
    job = msgspec.structs.replace(job, status="cancelled", phase=None, finished=datetime.now(UTC))
    if result is not None:
        job.status, job.version, job.digest = result.status, result.version, result.digest
        job.new_bytes, job.saved_bytes = result.new_bytes, result.saved_bytes
        job.variant = result.variant
        job.warnings, job.error = result.warnings, Problem.of(result.error) if result.error else None
    return job


class Board:
    """The jobs of one running service, and the waits of those who follow them."""

    def __init__(self, registry: str) -> None:
        self._registry = registry
        self.jobs: dict[str, Job] = {}
        self.metrics = Metrics()
        self.metrics.queued.set_function(lambda: self._count("queued"))
        self.metrics.running.set_function(lambda: self._count("running"))
        self._is_closing = False
        self._waits: set[anyio.CancelScope] = set()
        self._finished: list[str] = []
        self._phases: dict[str, tuple[str, float]] = {}
        self._changed = anyio.Event()
        self._revision = 0
        self._revisions: dict[str, int] = {}

    def _count(self, status: Status) -> int:
        return sum(job.status == status for job in self.jobs.values())

    def get(self, identity: str) -> Job:
        if identity not in self.jobs:
            raise IngestError(Code.UNKNOWN_JOB, f"there is no job {identity!r}")
        return self.jobs[identity]

    def post(self, job: Job) -> None:
        """Show a new job, or a change in one."""
        job.error = job.error and job.error.hiding(self._registry)
        if job.finished:
            self._finished.append(job.id)
        self._show(job)

    def outdate(self, identity: str) -> None:
        """Set `outdated` on a finished job, if the board still has it."""
        if job := self.jobs.get(identity):
            self._show(msgspec.structs.replace(job, outdated=True))

    def _show(self, job: Job) -> None:
        self.jobs[job.id] = job
        self._revision += 1
        self._revisions[job.id] = self._revision
        self._wake()

    def advance(self, job: Job, event: events.Event) -> None:
        if isinstance(event, events.Queued):
            job.total_bytes = job.total_bytes or event.size
        elif isinstance(event, events.Phase):
            self._end_phase(job)
            self._phases[job.id] = event.phase, time.monotonic()
            job.status, job.phase = "running", event.phase
        elif isinstance(event, events.Bytes):
            job.done_bytes, job.total_bytes = event.done, event.total
        else:
            self._end_phase(job)
            result = event.result
            amounts = {"read": result.source_bytes, "stored": result.new_bytes, "saved": result.saved_bytes}
            for kind, amount in amounts.items():
                self.metrics.bytes.labels(kind).inc(amount)
        self.post(job)

    def _end_phase(self, job: Job) -> None:
        if begun := self._phases.pop(job.id, None):
            self.metrics.phases.labels(begun[0]).observe(time.monotonic() - begun[1])

    def finish(self, job: Job) -> list[str]:
        """Show a job that has `ended`. Returns the old ones that are now forgotten."""
        self._end_phase(job)
        self.metrics.models.labels(job.status).inc()
        self.post(job)
        forgotten, self._finished = self._finished[:-_KEPT], self._finished[-_KEPT:]
        for identity in forgotten:
            del self.jobs[identity], self._revisions[identity]
        return forgotten

    def check_open(self) -> None:
        if self._is_closing:
            raise IngestError(Code.UNAVAILABLE, "the service is shutting down")

    @contextmanager
    def while_open(self) -> Iterator[None]:
        """A wait that closing ends with the error of `check_open`."""
        self.check_open()
        with anyio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)
        self.check_open()

    def close(self) -> None:
        """End all following and waiting."""
        self._is_closing = True
        for scope in self._waits:
            scope.cancel()
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def follow(
        self, only: str | None = None, repeat_seconds: float | None = None
    ) -> AsyncIterator[Job]:
        """All jobs, and then those that change; or one until it ends.

        A slow reader skips states, so nothing piles up for it. After `repeat_seconds` with no news,
        the last state is given again.
        """
        seen = 0
        while not self._is_closing:
            changed = self._changed
            followed = self.jobs if only is None else self.jobs.keys() & {only}
            news = [self.jobs[identity] for identity in followed if self._revisions[identity] > seen]
            is_over = only is not None and all(self.jobs[identity].finished for identity in followed)
            seen = self._revision
            for job in news:
                yield job
            if is_over:
                return
            await anyio.sleep(_PACE_SECONDS)
            with anyio.move_on_after(repeat_seconds) as silence:
                await changed.wait()
            if silence.cancelled_caught:
                seen = 0
