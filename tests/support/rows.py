"""One-line models for tables, checked against onnxruntime at many sizes."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import onnx

from tests.support.judge import agree, grade_values, run, session
from tests.support.models import model, parse, refusal, round_trip

NOT_EMPTY = (1, 2, 3, 4, 5, 8)
"""For kernels of onnxruntime that crash on an empty input."""
_MOST_FEEDS = 40


class Row(NamedTuple):
    """A graph in ONNX's text syntax. Its outputs are those of its last line."""

    opset: int
    inputs: str
    body: str
    constants: str = ""
    resolved: bool = True
    sizes: tuple = (0, *NOT_EMPTY)
    ml: int = 3

    def __str__(self):
        return f"{self.opset} {self.inputs} {self.body.splitlines()[-1].strip()}"[:150]

    def model(self):
        outputs = self.body.splitlines()[-1].partition("=")[0]
        constants = self.constants and f"<{self.constants}>"
        domains = {"ai.onnx.ml": self.ml, "com.microsoft": 1}
        used = {name: version for name, version in domains.items() if name in self.body}
        return model(
            f"g ({self.inputs}) => ({outputs}) {constants} {{ {self.body} }}", self.opset, domains=used
        )

    def graph(self):
        return parse(self.model())

    def run(self, feed):
        return run(self.model(), feed)


def _feeds(source, sizes):
    """Inputs at a seeded sample of the sizes of the symbols. Integers are 0 or 1, and floats lie between."""
    kinds = {info.name: info.type.tensor_type for info in source.graph.input}
    names = sorted({dim.dim_param for kind in kinds.values() for dim in kind.shape.dim} - {""})
    choices = list(itertools.product(sizes, repeat=len(names)))
    random.Random(0).shuffle(choices)
    rng = np.random.default_rng(0)

    def filled(kind, given):
        shape = [given.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = rng.random(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        return (values.astype(str) if dtype.kind == "O" else values).astype(dtype)

    for chosen in choices[:_MOST_FEEDS]:
        yield {name: filled(kind, dict(zip(names, chosen, strict=True))) for name, kind in kinds.items()}


def assert_agrees(row):
    """Wherever onnxruntime runs the row, its export gives the same outputs and has no wrong type."""
    source = row.model()
    assert row.graph().warnings == []
    export = round_trip(source)
    old, new = session(source), session(export)
    accepted = []
    for feed in _feeds(source, row.sizes):
        try:
            expected = old.run(None, feed)
        except Exception:  # onnxruntime's errors share no base class
            continue
        assert agree(expected, new.run(None, feed)), feed
        accepted.append(feed)
    assert accepted, "onnxruntime accepts no sizes"
    grades = grade_values(export, accepted)
    assert set(grades.values()) <= ({"resolved"} if row.resolved else {"resolved", "ranked"}), grades


def assert_refused(row, problem):
    """The row is refused in words that name its node. One of onnxruntime's own is kept, with a warning."""
    if "com.microsoft" in row.body:
        (report,) = row.graph().warnings
    else:
        report = refusal(row.model())
        assert report.code == "invalid-node"
    assert row.model().graph.node[-1].op_type in report.message
    assert problem in report.message


def exported_outputs(row, **feed):
    return run(round_trip(row.model()), feed)
