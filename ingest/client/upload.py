"""Sends a model's files to a service, which ingests them itself, and follows its job. All of it blocks."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import compress
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from ingest.client.connection import Busy, Connection, ReportedError, model_route
from ingest.client.splices import LEAST_BYTES
from ingest.client.upload_tar import UploadTar
from ingest.errors import Code, IngestError, ModelWarning
from ingest.logs import log
from ingest.net.retry import CONNECT_SECONDS, STALL_SECONDS, TransientError
from ingest.net.tar import MEDIA_TYPE
from ingest.progress import OnProgress, PhaseBegun, Progress
from ingest.registry.catalog import Catalog
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.manifest import Manifest
from ingest.registry.outcome import Outcome
from ingest.wire.files import SourceFile

UNNAMED_SOURCE = "<upload>"
"""What a service calls the source of an upload whose sender has not named one."""
_CANCEL_SECONDS = 2
_SLOWEST_SPLICING = 10 << 20
"""In bytes a second. The service is silent while it splices, so the timeout allows for that."""
_LONGEST_TAGS = 4000
"""In characters of the query. Proxies commonly refuse a URL of over 8 KiB."""


class _RemoteJob(msgspec.Struct):
    """What a client needs of a service's job."""

    id: str
    status: str
    aliases: list[str] = []
    tags: dict[str, str] = {}
    phase: str | None = None
    version: int | None = None
    new_bytes: int = 0
    warnings: list[ModelWarning] = []
    error: ReportedError | None = None


class Upload:
    """One model on its way to a service, whose registry `catalog` reads.

    `files` are a bundle's by path, or else a model's own file and then its data files. The job's events come
    in the answer to the upload. If that breaks off, and the replica that is asked next does not know the job,
    the files are sent again, which at worst gives `unchanged`.
    """

    def __init__(
        self,
        service: Connection,
        catalog: Catalog,
        name: str,
        files: Mapping[str, SourceFile],
        labels: NewLabels,
        *,
        is_bundle: bool,
        on_progress: OnProgress = lambda progress: None,
    ) -> None:
        self._service, self._catalog, self._name, self._labels = service, catalog, name, labels
        self._files, self._on_progress = files, on_progress
        self._tar = UploadTar(files)
        tags = [f"{key}={value}" for key, value in labels.tags.items()]
        self._query = {
            **({"bundle": "true"} if is_bundle else {"file": next(iter(files))}),
            "list": self._tar.list_path,
            "alias": labels.aliases,
            "tag": tags if len(quote("&tag=".join(tags))) <= _LONGEST_TAGS else [],
            "wait": "true",
        }
        self._job: _RemoteJob | None = None
        """The job's last state, once the service has accepted the files."""
        self._is_stopped = False

    def run(self) -> tuple[Outcome, NewLabels]:
        """Wait until the job has ended, and raise if it has failed.

        Also returns the labels that the job does not confirm, which the caller must still give the version.
        """
        job = self._send_what_is_lacking()
        if job.status == "cancelled":
            raise IngestError(Code.UNAVAILABLE, f"the job was cancelled at {self._service.url}")
        if job.error:
            raise self._service.error_of(job.error)
        history = self._catalog.history(self._name)
        if (manifest := history.manifest(job.version or 0)) is None:
            raise history.removed(job.version or 0)
        self._check_stored(manifest)
        size = sum(file.size for file in self._files.values())
        is_new = job.status == "published"
        outcome = Outcome(
            "published" if is_new else "unchanged", manifest, size, job.new_bytes, {}, job.warnings
        )
        aliases = tuple(alias for alias in self._labels.aliases if alias not in job.aliases)
        tags = dict(self._labels.tags.items() - job.tags.items())
        return outcome, msgspec.structs.replace(self._labels, aliases=aliases, tags=tags)

    def _check_stored(self, manifest: Manifest) -> None:
        """A service may be too old to heed the list of files. A manifest of format 1 lists none."""
        stored = {file.path: file.digest for file in manifest.files}
        if stored and (differing := stored.items() ^ self._tar.digests.items()):
            problem = f"{manifest.ref} at {self._service.url} lacks {min(differing)[0]} as it was sent"
            raise IngestError(Code.UNSUPPORTED, f"{problem}: remove that version, and upgrade the service")

    def stop(self) -> None:
        """Have `run` end at its next chunk or answer. This does not block, and any thread may call it."""
        self._is_stopped = True

    def cancel_job(self) -> None:
        """Ask the service to cancel the job, if its id is known. A failure is ignored."""
        if self._job is not None:
            with suppress(IngestError, TransientError):
                route = f"/v1/jobs/{self._job.id}"
                self._service.call_once("DELETE", route, _RemoteJob, timeout=_CANCEL_SECONDS)

    def _report(self, progress: Progress) -> None:
        if self._is_stopped:
            self.cancel_job()  # the job's id may have arrived only after the stop
            raise CancelledError
        self._on_progress(progress)

    def _send_what_is_lacking(self) -> _RemoteJob:
        """Leave out the large stored tensors that the service has. If one is damaged there, send all."""
        ranges = (each for file in self._files.values() for each in file.stored_ranges())
        large = [*{each.array for each in ranges if each.length >= LEAST_BYTES}]
        if known := set(compress(large, self._catalog.storage.map(self._catalog.store.holds, large))):
            try:
                return self._send(known)
            except IngestError as error:
                if self._job or error.code not in (Code.INVALID_REQUEST, Code.UNAVAILABLE):
                    raise
        return self._send(set())

    def _send(self, known: set[str]) -> _RemoteJob:
        self._backoff = self._service.backoff()
        self._tar.leave_out(known)
        return self._backoff.retry(self._attempt)

    def _attempt(self) -> _RemoteJob:
        if self._job is not None:
            try:
                return self._follow("GET", f"/v1/jobs/{self._job.id}/events")
            except IngestError as error:
                if error.code is not Code.UNKNOWN_JOB:
                    raise
                self._job = None
        splicing_seconds = self._tar.spliced_bytes / _SLOWEST_SPLICING
        request = {
            "params": self._query,
            "headers": {"Content-Type": MEDIA_TYPE, "Content-Length": str(self._tar.size)},
            "timeout": httpx2.Timeout(STALL_SECONDS + splicing_seconds, connect=CONNECT_SECONDS),
        }
        while True:
            self._report(PhaseBegun("upload"))
            try:
                return self._follow(
                    "PUT", model_route(self._name), content=self._tar.chunks(self._report), **request
                )
            except Busy as busy:
                log.warning("waiting for the service", model=self._name, reason=str(busy))
                time.sleep(max(busy.retry_after, 1))

    def _follow(self, method: str, path: str, **arguments: Any) -> _RemoteJob:
        """The job's last state, from an answer that streams its states."""
        with self._service.request(method, path, **arguments) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                before, job = self._job, self._service.decoded(event.data, _RemoteJob)
                self._job = job
                if job.status not in ("queued", "running"):
                    return job
                if before is not None:  # a proxy may end every answer long before the job does
                    self._backoff.failures = 0
                if before is None or before.phase != job.phase:
                    self._report(PhaseBegun(job.phase or "queued"))
        raise TransientError("the service stopped before the job had ended")
