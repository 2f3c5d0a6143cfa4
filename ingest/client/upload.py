"""Sends a model's files to a service, which ingests them itself, and follows its job. All of it blocks."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from urllib.parse import quote

import httpx2

from ingest.client.connection import Connection, model_route
from ingest.client.service_job import JobState, ServiceJob
from ingest.client.splices import LEAST_BYTES
from ingest.client.upload_tar import UploadTar
from ingest.derivation import Variant
from ingest.errors import Code, IngestError
from ingest.net.retry import CONNECT_SECONDS
from ingest.net.tar import MEDIA_TYPE
from ingest.progress import OnProgress, PhaseBegun
from ingest.registry.format.labels import NewLabels
from ingest.registry.format.manifest import Manifest
from ingest.registry.outcome import Outcome
from ingest.registry.repository import Repository
from ingest.wire.files import SourceFile

UNNAMED_SOURCE = "<upload>"
"""What a service calls the source of an upload whose sender has not named one."""
_SLOWEST_SPLICING = 10 << 20
"""In bytes a second. The service is silent while it splices, so the timeout allows for that."""
_LONGEST_TAGS = 4000
"""In characters of the query. Proxies commonly refuse a URL of over 8 KiB."""


class Upload(ServiceJob):
    """A model's files on their way to a service.

    `files` are a bundle's by path, or else a model's own file and then its data files.
    """

    def __init__(
        self,
        service: Connection,
        repository: Repository,
        name: str,
        files: Mapping[str, SourceFile],
        labels: NewLabels,
        *,
        is_bundle: bool,
        variant: Variant | None = None,
        on_progress: OnProgress = lambda progress: None,
    ) -> None:
        super().__init__(service, repository, name, labels, on_progress)
        self._files = files
        self._tar = UploadTar(files, variant)
        tags = [f"{key}={value}" for key, value in labels.tags.items()]
        self._query = {
            **({"bundle": "true"} if is_bundle else {"file": next(iter(files))}),
            "list": self._tar.list_path,
            "alias": labels.aliases,
            "tag": tags if len(quote("&tag=".join(tags))) <= _LONGEST_TAGS else [],
            "wait": "true",
        }

    def run(self) -> tuple[Outcome, NewLabels]:
        outcome, labels = super().run()
        self._check_stored(outcome.manifest)
        return outcome, labels

    def _check_stored(self, manifest: Manifest) -> None:
        """A service may be too old to heed the list of files. A manifest of format 1 lists none."""
        stored = {file.path: file.digest for file in manifest.files}
        if stored and (differing := stored.items() ^ self._tar.digests.items()):
            problem = f"{manifest.ref} at {self._service.url} lacks {min(differing)[0]} as it was sent"
            raise IngestError(Code.UNSUPPORTED, f"{problem}: remove that version, and upgrade the service")

    def _last_state(self) -> JobState:
        """Leave out the large stored tensors that the service has. If one is damaged there, send all."""
        ranges = (each for file in self._files.values() for each in file.stored_ranges())
        large = [*{each.array for each in ranges if each.length >= LEAST_BYTES}]
        if known := set(compress(large, self._repository.storage.map(self._repository.store.holds, large))):
            try:
                return self._send(known)
            except IngestError as error:
                if self._job or error.code not in (Code.INVALID_REQUEST, Code.UNAVAILABLE):
                    raise
        return self._send(set())

    def _send(self, known: set[str]) -> JobState:
        self._tar.leave_out(known)
        return super()._last_state()

    def _start(self) -> JobState:
        splicing_seconds = self._backoff.deadline.extra_seconds = self._tar.spliced_bytes / _SLOWEST_SPLICING
        self._report(PhaseBegun("upload"))
        return self._follow(
            "PUT",
            model_route(self._name),
            content=self._backoff.deadline.sending(self._tar.chunks(self._report)),
            params=self._query,
            headers={"Content-Type": MEDIA_TYPE, "Content-Length": str(self._tar.size)},
            timeout=httpx2.Timeout(self._service.timeout.seconds + splicing_seconds, connect=CONNECT_SECONDS),
        )
