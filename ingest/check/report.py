"""What a check finds."""

import msgspec


class Difference(msgspec.Struct):
    """How far one value of the IR is from the original's."""

    name: str
    agrees: bool = True
    largest: float = 0.0
    relative: float = 0.0
    """`largest` as a share of the original's largest magnitude."""
    mismatch: str | None = None
    """What differs, where no number can say it."""

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return not self.agrees, self.mismatch is not None, self.largest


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
    inputs: dict[str, tuple[int, ...]]
    """The shapes of the tensors that were fed."""
    refusal: str | None = None
    """Why the original does not run on them. Such a run proves nothing either way."""
    failure: str | None = None
    """Why the IR does not, though the original does."""
    outputs: list[Difference] = []
    contradictions: list[Contradiction] = []
    divergence: Divergence | None = None

    @property
    def passed(self) -> bool:
        return not self.failure and not self.contradictions and all(one.agrees for one in self.outputs)


class Report(msgspec.Struct):
    runs: list[Run]

    @property
    def passed(self) -> bool:
        return all(run.passed for run in self.runs)

    @property
    def outputs(self) -> list[Difference]:
        """Each output at its worst."""
        columns = zip(*(run.outputs for run in self.runs if run.outputs), strict=True)
        return [max(column, key=lambda one: one.severity) for column in columns]
