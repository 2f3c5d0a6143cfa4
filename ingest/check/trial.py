"""Runs the original and the IR side by side."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import asdict

from ingest.check.comparison import contradictions, difference
from ingest.check.inputs import GENERATED_RUNS, Feed, FeedMaker, checked_feed
from ingest.check.report import Difference, Divergence, Report, Run
from ingest.check.runner import FileRunner, Results, RuntimeRefusal
from ingest.errors import Code, IngestError
from ingest.ir import Graph
from ingest.options import ANY_DIALECT, Dialect, Opset
from ingest.runtime import import_onnxruntime

_OPTIMISER_TOLERANCE = 1e-3  # its rewrites round differently for two spellings of one model
_NOISE_FACTOR = 4


class Checkable(Protocol):
    """An IR with its original, such as a registry's `Model`."""

    @property
    def graph(self) -> Graph: ...

    def export(
        self,
        path: Path,
        *,
        original: bool = False,
        opset: Opset = None,
        standard: bool = False,
        operators: frozenset[str] | None = None,
    ) -> None: ...


def check_model(
    model: Checkable,
    feeds: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    tolerance: float = 1e-3,
    seed: int = 0,
    dialect: Dialect = ANY_DIALECT,
) -> Report:
    """Compare on `feeds`, or else on generated inputs whose dims have `sizes` where it names them."""
    graph = model.graph
    given = [checked_feed(graph.inputs, feed) for feed in given_feeds(feeds, sizes, tolerance)]
    with tempfile.TemporaryDirectory() as folder:
        original, export = Path(folder, "original", "model.onnx"), Path(folder, "export", "model.onnx")
        model.export(original, original=True)
        model.export(export, **asdict(dialect))
        runner = partial(FileRunner, full_accuracy=dialect.limits_operators)  # MatMulNBits may be rewritten
        trial = _Trial(graph, runner(original), runner(export), tolerance)
        try:
            trial.original.load()
        except RuntimeRefusal as error:
            raise IngestError(Code.CANNOT_CHECK, f"onnxruntime cannot load the original: {error}") from None
        tried = given or FeedMaker(graph, trial.original.dim_names, seed).feeds(sizes or {})
        runs = trial.runs(tried, len(given) or GENERATED_RUNS)
    refusals = [run.refusal for run in runs if run.refusal]
    if refusals and (given or len(refusals) == len(runs)):
        raise refused("the original", refusals[0], were_given=bool(given))
    return Report(runs)


def given_feeds(
    feeds: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
    sizes: Mapping[str, int] | None,
    tolerance: float,
) -> list[Mapping[str, Any]]:
    """A check's feeds as a list, unless its arguments are wrong or onnxruntime is missing."""
    if not tolerance >= 0:
        raise IngestError(Code.INVALID_OPTION, f"the tolerance must be 0 or more, not {tolerance}")
    import_onnxruntime()
    given = [feeds] if isinstance(feeds, Mapping) else [*(feeds or ())]
    if given and sizes:
        raise IngestError(Code.INVALID_OPTION, "sizes apply only to generated inputs, not to given ones")
    for name, size in (sizes or {}).items():
        if size < 0:
            raise IngestError(Code.INVALID_OPTION, f"the size of {name!r} must be 0 or more, not {size}")
    return given


def refused(reference: str, refusal: object, *, were_given: bool) -> IngestError:
    """The error for a `reference` that refuses inputs that were given, or all that were generated."""
    problem = (
        "does not run on these inputs"
        if were_given
        else "runs on no generated input, so give inputs or sizes"
    )
    return IngestError(Code.CANNOT_CHECK, f"{reference} {problem}: {refusal}")


class _Trial:
    def __init__(self, graph: Graph, original: FileRunner, export: FileRunner, tolerance: float) -> None:
        self.original = original
        self._export = export
        self._tolerance = tolerance
        self._inputs = graph.inputs
        inputs = set(graph.inputs)
        self._values = [
            v for v in graph.values() if v.dtype.is_native and v.name in export.names and v not in inputs
        ]

    def runs(self, feeds: Iterable[Feed], wanted: int) -> list[Run]:
        runs: list[Run] = []
        accepted: list[tuple[Run, Feed, Results]] = []
        for feed in feeds:
            runs.append(run := Run.on(feed))
            try:
                accepted.append((run, feed, self.original.outputs(feed)))
            except RuntimeRefusal as error:
                run.refusal = str(error)
            if len(accepted) == wanted:
                break
        for run, feed, old in accepted:
            self._compare(run, feed, old, traces=not any(other.divergence for other in runs))
        for runner in (self.original, self._export):
            runner.start(optimised=True)
        for run, feed, old in accepted:
            if not run.failure:
                self._compare_optimised(run, feed, old)
        return runs

    def _compare(self, run: Run, feed: Feed, old: Results, traces: bool) -> None:
        try:
            new = self._export.outputs(feed)
            run.outputs = [difference(name, old[name], new.get(name), self._tolerance) for name in old]
            shapes = self._export.shapes(tuple(v.name for v in self._values if v.producer is not None), feed)
            run.contradictions = contradictions([*self._inputs, *self._values], run.inputs | shapes)
            if traces and not all(output.agrees for output in run.outputs):
                run.divergence = self._divergence(feed)
        except RuntimeRefusal as error:
            run.failure = str(error)

    def _compare_optimised(self, run: Run, feed: Feed, plain: Results) -> None:
        try:
            old = self.original.outputs(feed)
        except RuntimeRefusal:
            return
        try:
            new = self._export.outputs(feed)
        except RuntimeRefusal as error:
            run.default_failure = str(error)
        else:
            run.default_outputs = [self._nearer(name, plain[name], old[name], new.get(name)) for name in old]

    def _nearer(self, name: str, plain: Any, optimised: Any, new: Any) -> Difference:
        """Either of the original's results will do, and their gap shows what rounding can cause."""
        tolerance = max(self._tolerance, _OPTIMISER_TOLERANCE)
        noise = difference(name, plain, optimised, tolerance)
        found = min(
            (difference(name, old, new, tolerance) for old in (optimised, plain)), key=lambda d: d.severity
        )
        is_noise = not found.mismatch and 0 < found.relative <= _NOISE_FACTOR * noise.relative
        found.agrees |= is_noise or noise.mismatch is not None
        return found

    def _divergence(self, feed: Feed) -> Divergence | None:
        shared = [value for value in self._values if value.name in self.original.names]
        names = [value.name for value in shared]
        old, new = (runner.values(names, feed) if names else {} for runner in (self.original, self._export))
        for value in shared:
            found = difference(value.name, old[value.name], new[value.name], self._tolerance)
            if not found.agrees:
                return Divergence(found, None if value.producer is None else value.producer.op.op_type)
        return None
