"""What a commit made of a draft."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from ingest.derivation import Variant
from ingest.errors import IngestError, ModelWarning
from ingest.events import Result, log_result
from ingest.registry.format.manifest import Manifest
from ingest.storage.stamps import Stamp
from ingest.tensor_store.arrays import ETags


class Footprint(NamedTuple):
    """What a version consists of in the storage."""

    object_digest: str
    holds: list[str]
    array_etags: dict[str, ETags]
    """The tags that the writer saw of each array, by its digest. A receipt lists only the other arrays."""


class Outcome(msgspec.Struct, frozen=True):
    """The version that a model ended up as: a new one, or the latest one if that was the same."""

    status: Literal["published", "unchanged"]
    manifest: Manifest
    source_bytes: int
    new_bytes: int
    """What was added to the store."""
    files: dict[str, Stamp | None] = {}
    """The local files that were read, by absolute path. One that can change unnoticed has no stamp."""
    warnings: list[ModelWarning] = []
    """The warnings of this run. An unchanged version keeps its own."""
    footprint: Footprint | None = None
    """Known if the version was written just now. It saves a receipt the cost of reading the version back."""
    variant: Variant | None = None
    """What this run has derived and measured. An unchanged version keeps its own record."""

    def result(self, source: str, files: tuple[str, ...] = ()) -> Result:
        manifest = self.manifest
        weight_bytes = sum(weight.nbytes for weight in manifest.weights) if self.status == "published" else 0
        return Result(
            source=source,
            name=manifest.name,
            status=self.status,
            version=manifest.version,
            digest=manifest.digest,
            warnings=self.warnings,
            source_bytes=self.source_bytes,
            new_bytes=self.new_bytes,
            saved_bytes=max(0, weight_bytes - self.new_bytes),
            files=files,
            variant=self.variant,
        )


def logged(source: str, name: str, publish: Callable[[], Outcome]) -> Outcome:
    """Call `publish`, and log its result as a pipeline does for each model."""
    started = time.monotonic()
    try:
        outcome = publish()
    except IngestError as error:
        log_result(Result.failure(source, name, error), started)
        raise
    log_result(outcome.result(source), started)
    return outcome
