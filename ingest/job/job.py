"""One model to ingest."""

from __future__ import annotations

import msgspec

from ingest.job.source import Source
from ingest.options import NO_POLICY, Options, Policy
from ingest.processes.messages import Operators
from ingest.registry.format.labels import NO_LABELS, NewLabels
from ingest.registry.registry import Registry


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """A source, a name and options. A worker turns it into a draft."""

    registry: Registry
    source: Source
    name: str
    origin: str
    """What the manifest records as the source. It holds no secret."""
    options: Options = Options()
    compress: bool = False
    policy: Policy = NO_POLICY
    labels: NewLabels = NO_LABELS
    inherited_tags: dict[str, str] = {}
    """Those of the version that it comes from, which only a new version gets."""
    actor: str | None = None
    operators: Operators = Operators()
    """The operator classes that the caller has registered, for a worker to register too."""
    rebuilt_from: int | None = None
