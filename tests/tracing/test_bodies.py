"""If, Loop, Scan and SequenceMap with Python functions."""

import numpy as np
import pytest

import ingest
from ingest import ops
from tests.support.models import op_types, output_types
from tests.support.tracing import assert_close, floats, outputs_of, traced

X = floats(3, 4)


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_branches_capture_through_several_levels(outer, inner):
    def model(x, a, b, w):
        def nested():
            return ops.If(then_branch=lambda: x @ w, else_branch=lambda: x)(b), 1

        return ops.If(then_branch=nested, else_branch=lambda: (w, 2))(a)

    w = floats(4, 4)
    graph = ingest.trace(model, {"x": ("float32", ["n", 4]), "a": (bool, []), "b": (bool, [])}, {"w": w})
    y, which = outputs_of(graph, x=X, a=outer, b=inner)
    assert_close(y, (X @ w if inner else X) if outer else w)
    assert which == (1 if outer else 2)
    assert [type(node.op) for node in graph.walk()] == [
        ops.If,
        ops.If,
        ops.Linear,
        ops.Identity,
        ops.Identity,
    ]


def test_a_known_condition_runs_one_branch():
    graph = traced(lambda x: ops.If(then_branch=lambda: -x, else_branch=pytest.fail)(x.ndim == 2), x=X)
    assert op_types(graph) == ["Neg"]


def test_a_carried_value_may_grow():
    def model(x, n):
        return ops.Loop(body=lambda i, going, rows: (going, ops.Concat(axis=0)(rows, x), i * 2))(n, True, x)

    graph = ingest.trace(model, {"x": ("float32", [3, 4]), "n": ("int64", [])})
    rows, doubled = outputs_of(graph, x=X, n=2)
    assert_close(rows, np.tile(X, (3, 1)))
    assert doubled.tolist() == [0, 2]
    assert isinstance(graph.outputs[0].shape[0], ingest.ir.Expr) and graph.outputs[0].shape[1] == 4


def test_a_loop_may_end_on_a_condition_and_fill_a_sequence():
    def model(x):
        def halve(i, going, x, seen):
            return x > 2, x / 2, ops.SequenceInsert()(seen, x)

        return ops.ConcatFromSequence(axis=0, new_axis=True)(
            ops.Loop(body=halve)(None, True, x, ops.SequenceEmpty()())[1]
        )

    assert outputs_of(traced(model, x=np.float32(8)), x=np.float32(8))[0].tolist() == [8, 4, 2]


@pytest.mark.parametrize(("most", "going"), [(4, None), (4, True), (None, True), (9, True)])
def test_a_loop_on_constants_is_evaluated(most, going):
    def step(i, going, a, b):
        return i < 3, b, a + b, a * np.ones((2, 2), np.float32)

    def model():
        a, b, history = ops.Loop(body=step)(most, going, 1.0, 1.0)
        assert (a, b) == (5, 8)
        assert_close(history, np.array([1, 1, 2, 3], np.float32)[:, None, None] * np.ones((2, 2), np.float32))
        return a

    assert ingest.trace(model).nodes == []


def test_scan_and_sequence_map():
    def model(x):
        _, sums = ops.Scan(body=lambda total, row: (total + row,) * 2, num_scan_inputs=1)(x[0] * 0, x)
        rows = ops.SequenceMap(body=lambda row: -row)(ops.SplitToSequence()(sums))
        return ops.ConcatFromSequence(axis=0)(rows)

    graph = ingest.trace(model, {"x": ("float32", ["n", 4])})
    assert output_types(graph) == ["float32[n, 4]"]
    assert_close(*outputs_of(graph, x=X), -X.cumsum(0))
