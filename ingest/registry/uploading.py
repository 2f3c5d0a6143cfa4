"""Sends a model's files to a service, which ingests them itself, and follows its job. All of it blocks."""

from __future__ import annotations

import logging
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
import msgspec

from ingest.errors import Code, IngestError, ModelWarning
from ingest.progress import BytesDone, OnProgress, PhaseBegun
from ingest.registry.splicing import HEADER, Splicing
from ingest.storage.faults import CONNECT_SECONDS, STALL_SECONDS, PassingFault
from ingest.storage.service import Busy, ReportedError, ServiceStorage

log = logging.getLogger("ingest")

_END = bytes(2 * tarfile.BLOCKSIZE)
_CANCEL_SECONDS = 2
_SLOWEST_SPLICING = 10 << 20  # bytes a second, during which the service takes and says nothing


class Sent(NamedTuple):
    """One file of an upload. `chunks` raises before it ends unless all of it was as it should be."""

    path: str
    size: int
    chunks: Callable[[], Iterable[bytes | memoryview]]
    splicing: Splicing | None = None
    """What `size` and `chunks` leave out."""


class RemoteJob(msgspec.Struct):
    """What a client needs of a service's job."""

    id: str
    status: str
    phase: str | None = None
    version: int | None = None
    digest: str | None = None
    new_bytes: int = 0
    saved_bytes: int = 0
    warnings: list[ModelWarning] = []
    error: ReportedError | None = None


def model_route(ref: str) -> str:
    """A name of dots alone would be taken for a step in the path."""
    return "/v1/models/" + (quote(ref, safe="@") if ref.strip(".") else "%2E" * len(ref))


class Upload:
    """One model on its way to a service.

    `files` are a bundle's, or else a model's own file and then its data files. The job's events come in the
    answer to the upload. If that breaks off, and the replica that is asked next does not know the job, the
    files are sent again, which at worst gives `unchanged`.
    """

    def __init__(
        self,
        service: ServiceStorage,
        name: str,
        files: Sequence[Sent],
        *,
        is_bundle: bool,
        on_progress: OnProgress,
    ) -> None:
        for file in files:
            if (path := PurePosixPath(file.path)).is_absolute() or ".." in path.parts:
                problem = (
                    f"the data file {file.path!r} lies outside the model's folder, so no service takes it"
                )
                raise IngestError(Code.DATA_OUTSIDE, problem)
        self._service, self._name, self._files, self._on_progress = service, name, files, on_progress
        self._query = {"wait": "true"} | ({"bundle": "true"} if is_bundle else {"file": files[0].path})
        self.job: RemoteJob | None = None
        """The job's last state, once the service has accepted the files."""
        self._backoff = service.backoff()

    def run(self) -> RemoteJob:
        """The job once it has succeeded."""
        job = self._backoff.retry(self._attempt)
        if job.status == "cancelled":
            raise IngestError(Code.UNAVAILABLE, f"the job was cancelled at {self._service.url}")
        if job.error:
            raise self._service.error_of(job.error)
        return job

    def cancel(self) -> None:
        """Have the job end, if the service can be reached at once and knows it. Any thread may call this."""
        if self.job is not None:
            with suppress(IngestError, PassingFault):
                self._service.call_once(
                    "DELETE", f"/v1/jobs/{self.job.id}", RemoteJob, timeout=_CANCEL_SECONDS
                )

    def _attempt(self) -> RemoteJob:
        if self.job is not None:
            try:
                return self._follow("GET", f"/v1/jobs/{self.job.id}/events")
            except IngestError as error:
                if error.code is not Code.UNKNOWN_JOB:
                    raise
                self.job = None
        headers = [*map(_header, (None, *self._files))]
        size = sum(map(len, headers)) + sum(_padded(file.size) for file in self._files) + len(_END)
        spliced = sum(file.splicing.nbytes for file in self._files if file.splicing)
        request = {
            "params": self._query,
            "headers": {"Content-Type": "application/x-tar", "Content-Length": str(size)},
            "timeout": httpx2.Timeout(STALL_SECONDS + spliced / _SLOWEST_SPLICING, connect=CONNECT_SECONDS),
        }
        while True:
            self._on_progress(PhaseBegun("upload"))
            try:
                return self._follow("PUT", model_route(self._name), content=self._tar(headers), **request)
            except Busy as busy:
                log.warning("waiting for the service", extra={"model": self._name, "reason": str(busy)})
                time.sleep(max(busy.retry_after, 1))

    def _tar(self, headers: list[bytes]) -> Iterator[bytes]:
        done, total = 0, sum(file.size for file in self._files)
        yield headers[0]
        for header, file in zip(headers[1:], self._files, strict=True):
            yield header
            for chunk in file.chunks():
                yield bytes(chunk)
                self._on_progress(BytesDone(done := done + len(chunk), total))
            yield bytes(_padded(file.size) - file.size)
        yield _END

    def _follow(self, method: str, path: str, **arguments: Any) -> RemoteJob:
        with self._service.request(method, path, **arguments) as response:
            rest = b""
            for chunk in response.iter_bytes():  # not by `iter_lines`, which also splits at U+2028 in a name
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and (job := self._note(line[5:])):
                        return job
        raise PassingFault("the service stopped before the job had ended")

    def _note(self, event: bytes) -> RemoteJob | None:
        """The job, if it has ended."""
        before, job = self.job, self._service.decoded(event, RemoteJob)
        self.job = job
        if job.status not in ("queued", "running"):
            return job
        if before is not None:  # a proxy may end every answer long before the job does
            self._backoff.failures = 0
        if before is None or before.phase != job.phase:
            self._on_progress(PhaseBegun(job.phase or "queued"))
        return None


def _padded(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def _header(file: Sent | None) -> bytes:
    """None stands for the member `.`, which says that no folder wraps the files."""
    member = tarfile.TarInfo(file.path if file else ".")
    member.type, member.size = (tarfile.REGTYPE, file.size) if file else (tarfile.DIRTYPE, 0)
    if file and file.splicing:
        member.pax_headers = {HEADER: msgspec.json.encode(file.splicing).decode()}
    return member.tobuf()
