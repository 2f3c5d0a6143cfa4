"""Runs the original and the IR side by side."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ingest.check.comparison import contradictions, difference
from ingest.check.inputs import Feed, checked_feed, generated_feeds
from ingest.check.report import Divergence, Report, Run
from ingest.check.runner import Runner, RuntimeRefusal
from ingest.errors import Code, IngestError
from ingest.ir import Graph
from ingest.registry import Model
from ingest.registry.session import import_onnxruntime

_GENERATED_RUNS = 3


def check_model(
    model: Model,
    feeds: Sequence[Mapping[str, Any]] = (),
    *,
    sizes: Mapping[str, int] | None = None,
    tolerance: float = 1e-3,
    seed: int = 0,
) -> Report:
    """Compare on `feeds`, or else on generated inputs whose dims have `sizes` where it names them."""
    if not tolerance >= 0:
        raise IngestError(Code.INVALID_OPTION, f"the tolerance must be 0 or more, not {tolerance}")
    import_onnxruntime()
    graph, ref = model.graph, model.manifest.ref
    given = [checked_feed(graph.inputs, feed) for feed in feeds]
    with tempfile.TemporaryDirectory() as folder:
        original, export = Path(folder, "original", "model.onnx"), Path(folder, "export", "model.onnx")
        model.export(original, original=True)
        model.export(export)
        trial = _Trial(graph, Runner(original), Runner(export), tolerance)
        try:
            trial.original.load()
        except RuntimeRefusal as error:
            raise IngestError(
                Code.CANNOT_CHECK, f"onnxruntime cannot load {ref}'s original: {error}"
            ) from None
        runs = trial.runs(
            given or generated_feeds(graph.inputs, sizes or {}, seed), len(given) or _GENERATED_RUNS
        )
    refusals = [run.refusal for run in runs if run.refusal]
    if given and refusals:
        raise IngestError(Code.CANNOT_CHECK, f"{ref}'s original does not run on these inputs: {refusals[0]}")
    if len(refusals) == len(runs):
        message = f"{ref}'s original runs on no generated input, so give inputs or sizes: {refusals[0]}"
        raise IngestError(Code.CANNOT_CHECK, message)
    return Report(runs)


class _Trial:
    def __init__(self, graph: Graph, original: Runner, export: Runner, tolerance: float) -> None:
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
        for feed in feeds:
            runs.append(self._run(feed, traces=not any(run.divergence for run in runs)))
            if sum(run.refusal is None for run in runs) == wanted:
                break
        return runs

    def _run(self, feed: Feed, traces: bool) -> Run:
        run = Run({name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)})
        try:
            old = self.original.outputs(feed)
        except RuntimeRefusal as error:
            run.refusal = str(error)
            return run
        try:
            new = self._export.outputs(feed)
            run.outputs = [difference(name, old[name], new.get(name), self._tolerance) for name in old]
            shapes = self._export.shapes(tuple(v.name for v in self._values if v.producer is not None), feed)
            run.contradictions = contradictions([*self._inputs, *self._values], run.inputs | shapes)
            if traces and not all(output.agrees for output in run.outputs):
                run.divergence = self._divergence(feed)
        except RuntimeRefusal as error:
            run.failure = str(error)
        return run

    def _divergence(self, feed: Feed) -> Divergence | None:
        shared = [value for value in self._values if value.name in self.original.names]
        names = [value.name for value in shared]
        old, new = (runner.values(names, feed) if names else {} for runner in (self.original, self._export))
        for value in shared:
            found = difference(value.name, old[value.name], new[value.name], self._tolerance)
            if not found.agrees:
                return Divergence(found, None if value.producer is None else value.producer.op.op_type)
        return None
