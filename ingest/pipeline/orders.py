"""What the pipeline asks of a worker for one model, and what it gets back."""

from collections.abc import Iterable

import msgspec

from ingest.errors import ModelWarning
from ingest.options import NO_POLICY, Options, Policy
from ingest.pipeline.events import Result
from ingest.processes.messages import Named, Operators
from ingest.processes.task import Task
from ingest.progress import BytesDone, OnProgress, PhaseBegun, Progress
from ingest.registry.publishing import Pending
from ingest.registry.registry import Registry
from ingest.sources.inputs import Input
from ingest.wire.stamp import Stamp


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """One model to ingest. It names everything by absolute path and holds no tensor."""

    registry: Registry
    input: Input
    source: str
    """The source as the caller wrote it."""
    origin: str
    """The source as the manifest records it."""
    name: str
    options: Options
    compress: bool
    operators: Operators
    receipt: str | None
    """The settings under which a later run may skip the model, if its files outlast the job."""
    progress: bool
    """Whether anybody listens. Reports cost the pipeline more than all else about a small model."""
    policy: Policy = NO_POLICY
    actor: str | None = None

    def lasting(self, files: Iterable[str]) -> tuple[str, ...]:
        """The files that were read, unless they were only a download or a spool."""
        return () if self.receipt is None or self.input.versions else tuple(files)

    def task(self, call: Named, on_progress: OnProgress) -> Task:
        return Task(
            call, self.name, self.options.limits, self.operators, on_progress if self.progress else None
        )


class Share(msgspec.Struct, frozen=True):
    """What one worker stages of a bundle."""

    parts: tuple[str, ...]
    files: tuple[str, ...]
    size: int


class Receipt(msgspec.Struct, omit_defaults=True):
    """Which files gave a version."""

    settings: str
    digest: str
    model: bytes
    """Paths are bytes, since they need not be UTF-8."""
    files: list[tuple[bytes, Stamp]]
    versions: dict[str, str] | None = None
    warnings: list[ModelWarning] | None = None
    """Where they are not the version's own."""
    state: str = ""
    """A digest of the stamps of the version's arrays."""
    content: str = ""
    """A digest of the version's object, if the writer had that at hand."""


class Unpublished(msgspec.Struct, frozen=True):
    """A new version that the pipeline has yet to publish."""

    version: Pending
    result: Result
    """What to report, unless another publisher takes the number first."""
    receipt: Receipt | None


class Tried(msgspec.Struct):
    """What a lot made of one of its models."""

    result: Result | Unpublished | None = None
    """None if the model has to run alone."""
    progress: list[Progress] = []
    """It is told only if there is a result."""

    def on_phase(self, phase: str) -> None:
        self.progress.append(PhaseBegun(phase))

    def on_bytes(self, done: int, total: int) -> None:
        if done == total:
            self.progress.append(BytesDone(done, total))
