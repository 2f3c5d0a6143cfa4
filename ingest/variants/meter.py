"""Runs candidates for a variant beside their parent, in onnxruntime's default session."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import NamedTuple

from ingest.check.comparison import difference, float_arrays, relative_error
from ingest.check.inputs import Feed
from ingest.check.runner import FileRunner, Results, RuntimeRefusal
from ingest.check.typical import typical_runs
from ingest.errors import Code, IngestError
from ingest.export import linked_onnx
from ingest.ir import Graph
from ingest.options import Dialect
from ingest.storage.files import writing
from ingest.variants.opsets import at_lowest_opset
from ingest.variants.weight_file import WeightFile

NO_CHECK = "or derive with --no-check"


class Measurement(NamedTuple):
    """How far a candidate's outputs are from the parent's, on all samples."""

    error: float | None
    """The largest among the float outputs. Infinite if one is no longer finite, and None if there is none."""
    worst: str = ""
    """The output that has it."""
    reshaped: str = ""
    """An output that has another shape, and so no error."""
    differing: str = ""
    """An output that differs, and has no error since it holds no floats."""


class Meter:
    """Has the outputs of `parent` on the `samples`, each with its label, or else on generated inputs."""

    def __init__(self, parent: Graph, samples: Sequence[tuple[str, Feed]], file: WeightFile) -> None:
        self._parent = parent
        self._file = file
        self._runs: list[tuple[Feed, Results]] = []
        try:
            (runner := runner_of(parent, file)).load()
        except RuntimeRefusal as error:
            problem = f"onnxruntime cannot load the parent: {error}"
            raise IngestError(Code.CANNOT_CHECK, f"{problem}. You can still derive with --no-check") from None
        for label, feed in samples:
            try:
                self._runs.append((feed, runner.outputs(feed)))
            except RuntimeRefusal as error:
                raise IngestError(Code.CANNOT_CHECK, f"the parent does not run on {label}: {error}") from None
        try:
            self._runs = self._runs or typical_runs(parent, runner.dim_names, runner.outputs, {}, seed=0)
        except RuntimeRefusal as error:
            problem = f"the parent runs on no generated input: {error}"
            raise IngestError(Code.CANNOT_CHECK, f"{problem}. Give inputs, {NO_CHECK}") from None

    def measure(self, candidate: Graph) -> Measurement:
        try:
            return self._compared(runner_of(candidate, self._file))
        except RuntimeRefusal as error:
            problem = f"onnxruntime runs the parent, but not the variant: {error}"
            raise IngestError(Code.UNSUPPORTED, problem) from None

    def noise(self) -> Measurement:
        """How far the parent's own outputs move with the optimiser off, which only rounds differently."""
        try:
            return self._compared(runner_of(self._parent, self._file, optimised=False))
        except RuntimeRefusal:
            return Measurement(None)

    def _compared(self, runner: FileRunner) -> Measurement:
        errors, reshaped, differing = [], "", ""
        for feed, expected in self._runs:
            for name, found in runner.outputs(feed).items():
                if not [*float_arrays(old := expected[name])]:
                    differing = differing if difference(name, old, found, 0).agrees else name
                    continue
                try:
                    if (error := relative_error(old, found)) is not None:
                        errors.append((error, name))
                except ValueError:
                    reshaped = name
        largest, worst = max(errors) if errors else (None, "")
        return Measurement(largest, worst, reshaped, differing)


def runner_of(graph: Graph, file: WeightFile, *, optimised: bool = True) -> FileRunner:
    """The graph as a variant would be written, with all its weights in `file`."""
    gc.collect()  # a worker's collector is off, and the last candidate's graphs are garbage
    path = file.file.path.with_name("candidate.onnx")
    content = at_lowest_opset(
        graph, lambda opset: linked_onnx(graph, file.locate, dialect=Dialect(opset), inferred_types=False)
    )
    with writing(path.parent):
        path.write_bytes(content)
    runner = FileRunner(path)
    runner.start(optimised)
    return runner
