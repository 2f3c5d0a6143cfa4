"""What the pipeline asks of a worker for one model, and what it gets back."""

import msgspec

from ingest.options import Options
from ingest.pipeline.events import Result
from ingest.processes.messages import Operators
from ingest.registry.publishing import Pending
from ingest.sources.inputs import Input


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """One model to ingest. It names everything by absolute path and holds no tensor."""

    registry: str
    input: Input
    source: str
    """As the caller wrote it."""
    origin: str
    """As the manifest records it."""
    name: str
    options: Options
    compress: bool
    operators: Operators
    receipt: str | None
    """The settings under which a later run may skip the model, if its files outlast the job."""
    progress: bool
    """Whether anybody listens. Reports cost the pipeline more than all else about a small model."""


class Written(msgspec.Struct, frozen=True):
    """A new version that the pipeline has yet to publish."""

    version: Pending
    result: Result
    """What to report, unless another publisher takes the number first."""
    receipt: str | None
    """Its path in the job's folder."""
