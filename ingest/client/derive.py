"""Has a service derive a variant. docs/http-api.md specifies the request."""

from __future__ import annotations

import msgspec

from ingest.client.connection import Connection, model_route
from ingest.client.service_job import JobState, ServiceJob
from ingest.derivation import SAMPLE_BYTES, Derivation, DeriveRequest
from ingest.errors import Code, IngestError
from ingest.progress import OnProgress, PhaseBegun
from ingest.registry.format.labels import NewLabels
from ingest.registry.repository import Repository


class RemoteDerivation(ServiceJob):
    """A variant that the service makes of a version that it has."""

    def __init__(
        self,
        service: Connection,
        repository: Repository,
        name: str,
        derivation: Derivation,
        labels: NewLabels,
        on_progress: OnProgress,
    ) -> None:
        super().__init__(service, repository, name, labels, on_progress)
        self._route = f"{model_route(derivation.parent.ref)}/-/derive"
        if sum(len(sample.npz) for sample in derivation.samples) > SAMPLE_BYTES:
            problem = (
                f"a service takes samples of {SAMPLE_BYTES >> 20} MiB in all: give fewer, or compress them"
            )
            raise IngestError(Code.LIMIT_EXCEEDED, problem)
        self._request = DeriveRequest(
            **msgspec.structs.asdict(derivation.steps),
            name=name,
            inputs=[sample.npz for sample in derivation.samples],
            check=derivation.check,
            aliases=[*labels.aliases],
            tags=labels.tags,
        )

    def _start(self) -> JobState:
        self._report(PhaseBegun("upload"))
        body, headers = msgspec.json.encode(self._request), {"Content-Type": "application/json"}
        return self._follow("POST", self._route, params={"wait": "true"}, content=body, headers=headers)
