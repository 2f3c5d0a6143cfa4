"""An If that squeezes a dim of 1 is decided only if a later node cannot take its other result."""

import numpy as np
import pytest

from tests.support.judge import assert_faithful, run
from tests.support.models import model, op_types, output_types, parse
from tests.support.rewrites import floats

SQUEEZE = "t () => (a) { last = Constant<value_ints=[-1]>()  a = Squeeze(x, last) }"
KEEP = "e () => (b) { b = Identity(x) }"
LSTM = 'u = Unsqueeze(s, zero)  "", y = LSTM<hidden_size=2>(u, w, r)'
BATCHED = f"""
    dims = Shape(s)  rank = Size(dims)  flat = Equal(rank, two)
    v = If(flat) <
        then_branch = f () => (c) {{ c = Identity(s) }},
        else_branch = g () => (d) {{ d = Unsqueeze(s, zero) }}
    >
    {LSTM.replace("(s,", "(v,")}"""
"""As PyTorch exports an LSTMCell, which also takes an input without a batch."""


def squeezing(after, negated=False):
    then, otherwise = (KEEP, SQUEEZE) if negated else (SQUEEZE, KEEP)
    return model(
        f"""g (float[N,3,T] x) => (y) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 two = {{2}}> {{
            size = Shape<start=2>(x)  is_one = Equal(size, one)  is_more = Not(is_one)
            s = If({"is_more" if negated else "is_one"}) <then_branch = {then}, else_branch = {otherwise}>
            {after}
        }}""",
        w=floats(1, 8, 3),
        r=floats(1, 8, 2),
    )


@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (LSTM, "float32[1, N, 2]"),
        (BATCHED, "float32[1, N, 2]"),
        ("y = Gemm<transB=1>(s, s)", "float32[N, N]"),
    ],
)
def test_it_is_a_squeeze_if_no_other_rank_can_run(after, expected, negated):
    source = squeezing(after, negated)
    graph = parse(source)
    assert "If" not in op_types(graph)
    assert output_types(graph) == [expected]
    assert_faithful(source, *({"x": floats(batch, 3, 1)} for batch in (1, 2, 5)))
    for steps in (0, 2, 3):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(source, {"x": floats(2, 3, steps)})


@pytest.mark.parametrize(
    "after",
    [
        "y = Relu(s)",
        """y = If(is_one) <
            then_branch = f () => (c) { c = Gemm<transB=1>(s, s) }, else_branch = g () => (d) { d = Neg(s) }
        >""",
    ],
)
def test_it_stays_if_both_ranks_can_run(after):
    source = squeezing(after)
    assert parse(source).outputs[0].rank is None
    assert_faithful(source, *({"x": np.ones((2, 3, steps), np.float32)} for steps in (1, 2, 3)))


def test_a_loop_that_may_run_no_trip_proves_nothing():
    source = squeezing("""
        trips = Size(s)  none = Sub(trips, trips)
        y = Loop(none, "", x) <body = b (int64 i, bool go, float[N,3,T] v) => (bool on, float[N,3,T] next) {
            on = Identity(go)  g = Gemm<transB=1>(s, s)  sum = ReduceSum<keepdims=0>(g)  next = Add(v, sum)
        }>""")
    assert_faithful(source, {"x": floats(2, 3, 2)})


def test_a_node_that_no_output_needs_proves_nothing():
    assert "If" in op_types(parse(squeezing("dead = Gemm<transB=1>(s, s)  y = Relu(s)")))


def test_it_stays_without_the_pass():
    assert "If" in op_types(parse(squeezing(LSTM), disable=("known-branch",)))
