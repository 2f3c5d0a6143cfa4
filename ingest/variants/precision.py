"""Lowers one graph's precision as far as its bound allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ingest.check.inputs import Feed
from ingest.derivation import KeptNode, Steps
from ingest.errors import Code, IngestError
from ingest.ir import Graph
from ingest.options import Limits
from ingest.progress import BytesDone, OnProgress, PhaseBegun
from ingest.variants.converter import converted_graph
from ingest.variants.encodings import Quantized
from ingest.variants.meter import NO_CHECK, Measurement, Meter
from ingest.variants.plan import Choice, Plan, kept_nodes
from ingest.variants.search import choice_within
from ingest.variants.weight_file import WeightFile, identity


class Converted(NamedTuple):
    """A graph at a lower precision."""

    graph: Graph
    error: float | None = None
    unmeasured: str = ""
    """Why there is no error."""
    kept: Sequence[KeptNode] = ()
    inputs: str = ""
    """On which inputs the error was measured: given or generated."""
    differing: str = ""
    """An output that has changed, and has no error since it holds no floats."""


class PrecisionChange:
    """The lossy steps on one graph. Making one converts its weights, which shows what the steps can do."""

    def __init__(
        self,
        graph: Graph,
        steps: Steps,
        file: WeightFile,
        limits: Limits,
        highest_opset: int | None,
        report: OnProgress,
    ) -> None:
        self._graph, self._steps, self._file, self._limits, self._report = graph, steps, file, limits, report
        report(PhaseBegun("convert"))
        self._plan = Plan(graph, steps, file, report, highest_opset)
        self._lowest = self._plan.lowest()
        self.refusals = self._refusals()
        """The steps that would change nothing here, as flags, each with the error that says why."""
        self.is_idle = len(self.refusals) == (steps.compute is not None) + (steps.weights is not None)

    def _refusals(self) -> dict[str, IngestError]:
        steps, plan, idle = self._steps, self._plan, {}
        changed = [
            (weight, encoding)
            for unit, treatment in self._lowest.items()
            for weight in unit.weights
            if (encoding := treatment.encodings.get(identity(weight.data)))
        ]
        if steps.compute and not any(treatment.compute for treatment in self._lowest.values()):
            is_float16 = steps.compute == "float16"
            idle[f"--compute {steps.compute}"] = (
                "no float32 node can compute in float16" if is_float16 else "no product has a float matrix"
            )
        if steps.weights == "float16":
            if not any(weight.role or not plan.quantized_dtype for weight, _ in changed):
                idle["--weights float16"] = "no weight of over 1 KiB is wider than float16 and fits it"
        elif steps.weights and not any(isinstance(encoding, Quantized) for _, encoding in changed):
            idle[f"--weights {steps.weights}"] = "no layer has a float matrix, table or kernel of over 1 KiB"
        return {step: self._refusal(step, reason) for step, reason in idle.items()}

    def _refusal(self, step: str, reason: str) -> IngestError:
        if dtype := self._plan.quantized_dtype:
            problem = f"the model is already quantised to {dtype}: derive from its float source"
            return IngestError(Code.UNSUPPORTED, f"{step} would change nothing, since {problem}")
        if any(value.default for value in self._graph.inputs):
            reason += (
                ". An input's default is no weight, unless the model is added with --enable freeze-inputs"
            )
        return IngestError(Code.INVALID_OPTION, f"{step} would change nothing, since {reason}")

    def unchecked(self) -> Converted:
        return Converted(self._candidate(self._lowest))

    def checked(self, samples: Sequence[tuple[str, Feed]]) -> Converted:
        """The graph whose error, on the samples or on generated inputs, is finite and within the bound."""
        self._report(PhaseBegun("measure"))
        self._report(BytesDone(0, None))
        meter, choice = Meter(self._graph, samples, self._file), self._lowest
        if not self._allows(found := self._measured(meter, choice)):
            choice, found = self._search(meter, found)
        unmeasured = f"rounding changes the shape of {found.reshaped!r}" if found.reshaped else ""
        if found.error is None and not found.reshaped:
            unmeasured = "no output has a finite float other than 0"
            if self._steps.max_error is not None:
                raise IngestError(Code.CANNOT_CHECK, f"the error cannot be bounded, since {unmeasured}")
        return Converted(
            self._candidate(choice),
            error=None if unmeasured else found.error,
            unmeasured=unmeasured,
            kept=kept_nodes(self._lowest, choice, self._plan.half_in(choice)),
            inputs="given" if samples else "generated",
            differing=found.differing,
        )

    def _search(self, meter: Meter, first: Measurement) -> tuple[Choice, Measurement]:
        """A choice that meets the bound, with its measurement. `first` is that of the lowest precision."""
        bound, last = self._steps.bound, first
        if bound is not None and not self._allows(noise := meter.noise()):
            cause = f"the parent's {_described(noise)} when only onnxruntime's optimiser is turned off"
            remedy = f"give other inputs or a larger --max-error, {NO_CHECK}"
            problem = f"no variant can stay within {_with_percent(bound)}"
            raise IngestError(Code.INACCURATE, f"{problem}: {cause}; {remedy}")

        def cost(some: Choice) -> float:
            """Here a node computes in float16 even if the one that it follows does not."""
            graph = converted_graph(
                self._graph, some, self._plan.half, self._file, self._limits, emulated=True
            )
            return self._cost(meter.measure(graph))

        def is_within(candidate: Choice) -> bool:
            nonlocal last
            return self._allows(last := self._measured(meter, candidate))

        self._report(PhaseBegun("search"))
        choice = choice_within(
            math.inf if bound is None else bound,
            {unit: self._plan.treatments(unit) for unit in self._lowest},
            cost,
            is_within,
        )
        if not (any(treatment.encodings for treatment in choice.values()) or self._plan.half_in(choice)):
            wanted = "keeps the outputs finite" if bound is None else f"stays within {_with_percent(bound)}"
            problem = f"no variant with anything converted {wanted}"
            raise IngestError(Code.INACCURATE, f"{problem}. With all converted, the {_described(first)}")
        return choice, last

    def _measured(self, meter: Meter, choice: Choice) -> Measurement:
        """That of the candidate as it would be published, unless it already fails in emulated float16."""
        if self._plan.half_in(choice):
            found = meter.measure(self._candidate(choice, emulated=True))
            if not self._allows(found):
                return found
        return meter.measure(self._candidate(choice))

    def _cost(self, found: Measurement) -> float:
        return math.inf if found.reshaped and self._steps.bound is not None else found.error or 0.0

    def _allows(self, found: Measurement) -> bool:
        cost, bound = self._cost(found), self._steps.bound
        return math.isfinite(cost) and (bound is None or cost <= bound)

    def _candidate(self, choice: Choice, *, emulated: bool = False) -> Graph:
        half = self._plan.half_in(choice)
        return converted_graph(self._graph, choice, half, self._file, self._limits, emulated=emulated)


def _described(found: Measurement) -> str:
    if found.reshaped:
        return f"output {found.reshaped!r} changes its shape"
    change = (
        "is no longer finite" if found.error == math.inf else f"moves by {_with_percent(found.error or 0)}"
    )
    return f"output {found.worst!r} {change}"


def _with_percent(error: float) -> str:
    """The command line takes an error as a fraction, and the web page as a percentage."""
    return f"{error:.3g} ({100 * error:.3g}%)"
