"""What the programs that ingest many models share: the pipeline that the settings ask for, and the tally."""

import time
from collections import Counter
from typing import Any

import msgspec

from ingest import Code, IngestError, Pipeline, Result
from workers.config import Settings

_EXAMPLES = 3


def make_pipeline(settings: Settings) -> Pipeline:
    runner = None
    if settings.scheduler:
        try:
            from workers.cluster import ClusterRunner
        except ModuleNotFoundError as error:
            remedy = "pip install 'onnx-ingest[cluster]'"
            raise IngestError(Code.INVALID_OPTION, f"a scheduler needs {error.name}: {remedy}") from None
        runner = ClusterRunner(settings.scheduler, settings.jobs)
    return Pipeline(
        settings.open_registry(),
        jobs=settings.jobs,
        options=settings.options(),
        compress=settings.compress,
        runner=runner,
        policy=settings.policy,
    )


class Failures(msgspec.Struct):
    """The models of a run that failed with one code."""

    count: int = 0
    examples: list[str] = []
    """The first few sources."""


class Tally:
    """A run in numbers."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.failures: dict[str, Failures] = {}
        """By error code."""
        self.skipped = 0
        self.read_bytes = 0
        self.new_bytes = 0
        self.saved_bytes = 0
        self.left_out: list[str] = []
        """The files that lay with the models and were not stored."""
        self._start = time.monotonic()

    def add(self, result: Result) -> None:
        self.statuses[result.status] += 1
        self.skipped += result.skipped
        self.read_bytes += result.source_bytes
        self.new_bytes += result.new_bytes
        self.saved_bytes += result.saved_bytes
        if result.error:
            group = self.failures.setdefault(str(result.error.code), Failures())
            group.count += 1
            if len(group.examples) < _EXAMPLES:
                group.examples.append(result.source)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def row(self) -> dict[str, Any]:
        return {
            "models": self.statuses.total(),
            **{status: self.statuses[status] for status in ("published", "unchanged", "failed")},
            "skipped": self.skipped,
            "read_bytes": self.read_bytes,
            "new_bytes": self.new_bytes,
            "saved_bytes": self.saved_bytes,
            "seconds": round(self.seconds, 3),
            "failures": msgspec.to_builtins(self.failures),
            "left_out": {"count": len(self.left_out), "examples": self.left_out[:_EXAMPLES]},
        }
