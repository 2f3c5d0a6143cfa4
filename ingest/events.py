"""What a pipeline reports: events while it works on a model, and a result at the end."""

import logging
import time
from typing import Any, Literal, TypeAlias

import msgspec

from ingest.derivation import Variant
from ingest.errors import IngestError, ModelWarning
from ingest.logs import log
from ingest.plain import Plain

__all__ = ["Bytes", "Event", "Finished", "Phase", "Queued", "Result"]


class Result(Plain, msgspec.Struct, frozen=True, kw_only=True):
    """What became of one model."""

    source: str
    name: str
    status: Literal["published", "unchanged", "failed"]
    version: int | None = None
    digest: str | None = None
    warnings: list[ModelWarning] = []
    error: IngestError | None = None
    skipped: bool = False
    """The source was known to be unchanged, and was not read."""
    source_bytes: int = 0
    new_bytes: int = 0
    """What was written to the store."""
    saved_bytes: int = 0
    """The bytes of a new version's weights that took no room, being shared or compressed."""
    files: tuple[str, ...] = ()
    """The absolute paths of a local model's files, its external data included."""
    variant: Variant | None = None
    """For a variant, whose size is `source_bytes`: its parent, its steps and its error."""

    @classmethod
    def failure(cls, source: str, name: str, error: IngestError) -> "Result":
        """The result of a model that failed. Its error is `error` with the source before the message."""
        named = IngestError(error.code, f"{source}: {error.message}")
        named.__cause__ = error.__cause__
        return cls(source=source, name=name, status="failed", error=named)

    def as_json(self) -> dict[str, Any]:
        return self.row()

    def row(self) -> dict[str, Any]:
        """The result as `add --json` prints it."""
        row: dict[str, Any] = {
            "source": self.source,
            "name": self.name,
            "status": self.status,
            "version": self.version,
            "digest": self.digest,
            "warnings": [{"code": str(w.code), "message": w.message} for w in self.warnings],
            "error": self.error and {"code": str(self.error.code), "message": self.error.message},
        }
        if self.variant:
            row |= {"logical_bytes": self.source_bytes, "variant": msgspec.to_builtins(self.variant)}
        return row


def log_result(result: Result, started: float | None = None) -> None:
    """The one record of a finished model. `started` is when its work began, by `time.monotonic`."""
    if log.is_enabled(logging.INFO):
        row = result.row()
        row["model"] = row.pop("name")  # a log record has a `name` of its own
        seconds = 0 if started is None else round(time.monotonic() - started, 3)
        log.info(result.status, **row, bytes=result.source_bytes, new_bytes=result.new_bytes, seconds=seconds)


class _Event(msgspec.Struct, frozen=True):
    job: int
    """The same in all events of one model, and in no others of this pipeline."""
    name: str


class Queued(_Event, frozen=True):
    """A model has been found, and waits for its turn."""

    source: str
    size: int | None
    """A first estimate of the model's bytes, if there is one."""


class Phase(_Event, frozen=True):
    """A phase of the work on a model has begun."""

    phase: str


class Bytes(_Event, frozen=True):
    """How far the weights are stored or, in the phase `fetch`, how much has arrived."""

    done: int
    total: int | None


class Finished(_Event, frozen=True):
    """The last event of a model."""

    result: Result


Event: TypeAlias = Queued | Phase | Bytes | Finished
