"""What a check finds."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ingest.plain import Plain


class Difference(msgspec.Struct):
    """How far one value of the IR is from the original's."""

    name: str
    agrees: bool = True
    largest: float = 0.0
    relative: float = 0.0
    """The worst error of an element, as a share of its magnitude or the largest that is not a mask's."""
    mismatch: str | None = None
    """What differs, where no number can say it."""
    error: float | None = None
    """Between two versions, the norm of a float output's difference over that of the reference."""

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return not self.agrees, self.mismatch is not None, self.error or self.largest


class Contradiction(msgspec.Struct):
    """A shape that the IR states and a run disproves."""

    name: str
    stated: str
    found: tuple[int, ...]


class Divergence(msgspec.Struct):
    """The first value that the original and the IR both name, and disagree on."""

    difference: Difference
    operator: str | None
    """What makes it in the IR; None for a constant."""


class Run(msgspec.Struct):
    """What the original and the export did on one set of inputs."""

    inputs: dict[str, tuple[int, ...]]
    """The shapes of the tensors that were fed."""
    refusal: str | None = None
    """Why the original does not run on them. Such a run proves nothing either way."""
    failure: str | None = None
    """Why the IR does not, though the original does."""
    outputs: list[Difference] = []
    contradictions: list[Contradiction] = []
    divergence: Divergence | None = None
    default_failure: str | None = None
    """Why the IR does not run in a default session, whose optimiser is on, though the original does."""
    default_outputs: list[Difference] = []

    @classmethod
    def on(cls, feed: Mapping[str, Any]) -> "Run":
        return cls({name: given.shape for name, given in feed.items() if hasattr(given, "shape")})

    @property
    def passed(self) -> bool:
        agrees = all(one.agrees for one in (*self.outputs, *self.default_outputs))
        return agrees and not (self.failure or self.default_failure or self.contradictions)


class Report(Plain, msgspec.Struct):
    """The runs of one check. It is true if there are any, and all passed."""

    runs: list[Run]
    parts: dict[str, "Report"] = {}
    """For a bundle of several parts, the report of each."""

    def __bool__(self) -> bool:
        return self.passed

    @property
    def passed(self) -> bool:
        return bool(self.runs) and all(run.passed for run in self.runs)

    @property
    def error(self) -> float | None:
        """Between two versions, the largest error of any output in any run. None if one has a mismatch."""
        outputs = [one for run in self.runs for one in run.outputs]
        if any(one.mismatch for one in outputs) or any(run.failure for run in self.runs):
            return None
        return max((one.error for one in outputs if one.error is not None), default=None)

    @property
    def outputs(self) -> list[Difference]:
        """Each output at its worst. A default session counts only where it disagrees."""
        if self.parts:
            return [output for report in self.parts.values() for output in report.outputs]
        rows = [run.outputs for run in self.runs if run.outputs]
        rows += [run.default_outputs for run in self.runs if not all(o.agrees for o in run.default_outputs)]
        columns = zip(*rows, strict=True)
        return [max(column, key=lambda one: one.severity) for column in columns]
