"""An input of unknown rank, as an If with unlike branches gives, where the operator implies the rank."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers
from tests.support.formulas import build

STATE, IMAGE = (1, 2, 2), (2, 2, 3, 4)


@pytest.mark.parametrize(
    ("formula", "unknown", "known"),
    [
        (
            "LSTM(x, w, r, b, None, h, c, hidden_size=2, outputs=3)",
            {"x": (3, 2, 4), "h": STATE, "c": STATE},
            {"w": (1, 8, 4), "r": (1, 8, 2), "b": (1, 16)},
        ),
        (
            "GRU(x, w, r, b, hidden_size=2)",
            {"x": (3, 2, 4), "w": (1, 6, 4), "r": (1, 6, 2), "b": (1, 12)},
            {},
        ),
        ("GridSample(x, g)", {"g": (2, 3, 1, 2)}, {"x": IMAGE}),
        ("AffineGrid(t, [2, 1, 3, 4])", {"t": (2, 2, 3)}, {}),
        ("Conv(x, w, b)", {"w": (3, 2, 2, 2), "b": (3,)}, {"x": IMAGE}),
        ("Resize(x, None, [1., 1, 2, 2])", {"x": IMAGE}, {}),
        ("RoiAlign(x, Abs(r), [0, 1], sampling_ratio=2)", {"x": IMAGE, "r": (2, 4)}, {}),
        ("Gemm(a, b, transA=1)", {"a": (2, 3), "b": (2, 4)}, {}),
    ],
)
def test_the_operator_implies_the_rank(formula, unknown, known):
    inputs = [f"float[] {name}" for name in unknown] + [f"float{[*s]} {name}" for name, s in known.items()]
    original, rng = build(", ".join(inputs), formula), np.random.default_rng(0)
    feed = {name: rng.random(shape, np.float32) for name, shape in (unknown | known).items()}
    assert_lowers(original, [feed], to=CORE - {original.graph.node[-1].op_type})
