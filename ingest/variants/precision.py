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
from ingest.progress import OnProgress, PhaseBegun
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


class PrecisionChange:
    """Converts the weights of one graph as it is made, and then gives the graph that has them."""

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
        self._last = Measurement(None)
        """That of the last candidate that `_holds` has run as it would be published."""

    def idle_steps(self) -> dict[str, IngestError]:
        """The steps that would change nothing here, as flags, each with the error that says why."""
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
        return Converted(self._converted(self._lowest), unmeasured="the check was turned off")

    def checked(self, samples: Sequence[tuple[str, Feed]]) -> Converted:
        """The graph whose error, on the samples or on generated inputs, is finite and within the bound."""
        self._report(PhaseBegun("measure"))
        meter, choice = Meter(self._graph, samples, self._file), self._lowest
        if not self._holds(meter, choice):
            choice = self._search(meter)
        error, _, reshaped = self._last
        unmeasured = f"rounding changes the shape of {reshaped!r}" if reshaped else ""
        if error is None and not reshaped:
            unmeasured = "there is no float output"
            if self._steps.max_error is not None:
                raise IngestError(Code.CANNOT_CHECK, f"the error has no bound, since {unmeasured}")
        kept = kept_nodes(self._lowest, choice)
        return Converted(self._converted(choice), None if unmeasured else error, unmeasured, kept)

    def _search(self, meter: Meter) -> Choice:
        bound, first = self._steps.bound, self._last
        if bound is not None and not self._allows(noise := meter.noise()):
            problem = f"{_described(noise)} when only onnxruntime's optimiser is turned off"
            remedy = f"give other inputs or a larger --max-error, {NO_CHECK}"
            raise IngestError(
                Code.INACCURATE, f"no variant can stay within {bound}: the parent's {problem}; {remedy}"
            )
        self._report(PhaseBegun("search"))
        choice = choice_within(
            math.inf if bound is None else bound,
            {unit: self._plan.treatments(unit) for unit in self._lowest},
            lambda some: self._cost(meter.measure(self._converted(some, emulated=True))),
            lambda candidate: self._holds(meter, candidate),
        )
        if not choice:
            wanted = "keeps the outputs finite" if bound is None else f"stays within {bound}"
            problem = (
                f"no variant with anything converted {wanted}. With all converted, the {_described(first)}"
            )
            raise IngestError(Code.INACCURATE, problem)
        return choice

    def _holds(self, meter: Meter, choice: Choice) -> bool:
        has_half = any(treatment.compute == "float16" for treatment in choice.values())
        for emulated in (True, False) if has_half else (False,):
            self._last = meter.measure(self._converted(choice, emulated=emulated))
            if not self._allows(self._last):
                return False
        return True

    def _cost(self, found: Measurement) -> float:
        return math.inf if found.reshaped and self._steps.bound is not None else found.error or 0.0

    def _allows(self, found: Measurement) -> bool:
        cost, bound = self._cost(found), self._steps.bound
        return math.isfinite(cost) and (bound is None or cost <= bound)

    def _converted(self, choice: Choice, *, emulated: bool = False) -> Graph:
        return converted_graph(
            self._graph, choice, self._plan.half, self._file, self._limits, emulated=emulated
        )


def _described(found: Measurement) -> str:
    if found.reshaped:
        return f"output {found.reshaped!r} changes its shape"
    change = "is no longer finite" if found.error == math.inf else f"moves by {found.error:.3g}"
    return f"output {found.worst!r} {change}"
