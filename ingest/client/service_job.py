"""Starts a job in a service, and follows it to its end. All of it blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import httpx2
import msgspec

from ingest.cancellation import Cancelled, is_cancelled, pause
from ingest.client.connection import Busy, Connection, ReportedError
from ingest.derivation import Variant
from ingest.errors import Code, IngestError, ModelWarning
from ingest.logs import log
from ingest.net.deadlines import cleaning_up
from ingest.net.retry import TransientError
from ingest.progress import BytesDone, OnProgress, PhaseBegun, Progress
from ingest.registry.format.labels import NewLabels
from ingest.registry.outcome import Outcome
from ingest.registry.repository import Repository


class JobState(msgspec.Struct):
    """What a client needs of a service's job."""

    id: str
    status: str
    aliases: list[str] = []
    tags: dict[str, str] = {}
    phase: str | None = None
    done_bytes: int = 0
    total_bytes: int | None = None
    version: int | None = None
    new_bytes: int = 0
    warnings: list[ModelWarning] = []
    error: ReportedError | None = None
    variant: Variant | None = None


class ServiceJob(ABC):
    """One model on its way into a service's registry, which `repository` reads.

    The job's events come in the answer to the request that starts it. If that breaks off, and the replica
    that is asked next does not know the job, it is started again, which at worst gives `unchanged`.
    """

    def __init__(
        self,
        service: Connection,
        repository: Repository,
        name: str,
        labels: NewLabels,
        on_progress: OnProgress,
    ) -> None:
        self._service, self._repository, self._name, self._labels = service, repository, name, labels
        self._on_progress = on_progress
        self._job: JobState | None = None
        """The job's last state, once the service has accepted it."""

    @abstractmethod
    def _start(self) -> JobState:
        """Make the request that starts the job, and `_follow` it."""

    def run(self) -> tuple[Outcome, NewLabels]:
        """Wait until the job has ended, and raise if it has failed.

        Also returns the labels that the job does not confirm, which the caller must still give the version.
        """
        job = self._last_state()
        if job.status == "cancelled":
            raise IngestError(Code.UNAVAILABLE, f"the job was cancelled at {self._service.url}")
        if job.error:
            raise self._service.error_of(job.error)
        history = self._repository.history(self._name)
        if (manifest := history.manifest(job.version or 0)) is None:
            raise history.removed(job.version or 0)
        outcome = Outcome(
            "published" if job.status == "published" else "unchanged",
            manifest,
            manifest.logical_bytes,
            job.new_bytes,
            warnings=job.warnings,
            variant=job.variant,
        )
        aliases = tuple(alias for alias in self._labels.aliases if alias not in job.aliases)
        tags = dict(self._labels.tags.items() - job.tags.items())
        return outcome, msgspec.structs.replace(self._labels, aliases=aliases, tags=tags)

    def _cancel_job(self) -> None:
        """Ask the service to cancel the job, if its id is known. A failure is ignored."""
        if self._job is not None:
            with cleaning_up():
                self._service.call("DELETE", f"/v1/jobs/{self._job.id}", JobState)

    def _report(self, progress: Progress) -> None:
        if is_cancelled():
            self._cancel_job()  # the job's id may have arrived only after the cancellation
            raise Cancelled
        self._on_progress(progress)

    def _last_state(self) -> JobState:
        """Start the job and follow it to its end, with retries."""
        self._backoff = self._service.backoff()
        try:
            return self._backoff.retry(self._attempt)
        except Cancelled:
            self._cancel_job()
            raise

    def _attempt(self) -> JobState:
        if self._job is not None:
            try:
                return self._follow("GET", f"/v1/jobs/{self._job.id}/events")
            except IngestError as error:
                if error.code is not Code.UNKNOWN_JOB:
                    raise
                self._job = None
        while True:
            try:
                return self._start()
            except Busy as busy:
                log.warning("waiting for the service", model=self._name, reason=str(busy))
                self._backoff.deadline.extra_seconds = seconds = max(busy.retry_after, 1)
                self._backoff.deadline.note_answer()
                pause(seconds)

    def _follow(self, method: str, path: str, headers: Mapping[str, str] = {}, **arguments: Any) -> JobState:
        """The job's last state, from an answer that streams its states, also while they stay the same."""
        headers = {**headers, "Repeat-Seconds": str(self._service.timeout.seconds / 4)}
        with self._service.request(method, path, headers=headers, **arguments) as response:
            for event in self._backoff.deadline.receiving(httpx2.EventSource(response, max_event_size=None)):
                self._backoff.deadline.extra_seconds = 0
                before, job = self._job, self._service.decoded(event.data, JobState)
                self._job = job
                if job.status not in ("queued", "running"):
                    return job
                if before is not None:  # a proxy may end every answer long before the job does
                    self._backoff.failures = 0
                if before is None or before.phase != job.phase:
                    self._report(PhaseBegun(job.phase or "queued"))
                if job.phase == "convert":  # the bytes of an upload have been counted as they were sent
                    self._report(BytesDone(job.done_bytes, job.total_bytes))
        raise TransientError("the service stopped before the job had ended")
