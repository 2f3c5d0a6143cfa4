"""The judge that the other tests rely on finds each kind of fault that is planted for it."""

import numpy as np
import pytest

from tests.support.judge import agree, judge
from tests.support.models import model

X = {"x": np.ones((3, 2), np.float32)}
BODIES = {
    "If": """c = Constant<value = bool {{1}}>()
        y = If(c) <then_branch = t () => (float[n,2] r) <float[{0}] v> {{ v = Neg(x) r = Neg(v) }},
                   else_branch = e () => (float[n,2] s) {{ s = Neg(x) }}>""",
    "Loop": """k = Constant<value = int64 {{2}}>()
        y = Loop(k, "") <body = b (int64 i, bool c) => (bool d, float[n,2] r) <float[{0}] v> {{
            d = Identity(c) v = Neg(x) r = Neg(v) }}>""",
    "Scan": """y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0],
        body = b (float[2] row) => (float[2] r) <float[{0}] v> {{ v = Add(x, row) r = Neg(row) }}>""",
    "SequenceMap": """s = SequenceConstruct(x, x)
        y = SequenceMap(s) <body = b (float[n,2] e) => (float[n,2] r) <float[{0}] v> {{
            v = Neg(e) r = Neg(v) }}>""",
    "If in Loop": """k = Constant<value = int64 {{2}}>()
        y = Loop(k, "", x) <body = b (int64 i, bool c, float[n,2] w) => (bool d, float[n,2] z) {{
            d = Identity(c)
            z = If(c) <then_branch = t () => (float[n,2] r) <float[{0}] v> {{ v = Neg(w) r = Neg(v) }},
                       else_branch = e () => (float[n,2] s) {{ s = Neg(w) }}> }}>""",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
@pytest.mark.parametrize(("dims", "grade"), [("n,2", "resolved"), ("u,2", "ranked"), ("n,n", "wrong")])
def test_values_in_subgraphs_are_graded(body, dims, grade):
    proto = model(f"g (float[n,2] x) => (y) {{ {body.format(dims)} }}")
    assert judge(proto, proto, [X]).grades["v"] == grade


def test_an_unknown_in_a_body_holds_for_one_trip():
    text = """g (float[n,2] x) => (y) { k = Constant<value = int64 {3}>()
        y = Loop(k, "", x) <body = b (int64 i, bool c, float[u,2] w) => (bool d, float[%s,2] z) {
            d = Identity(c) z = Concat<axis = 0>(w, x) }> }"""
    for rows, faults in (('"u + n"', []), ("u", ["z has a wrong type"])):
        assert judge(model(text % rows), model(text % rows), [X]).faults == faults


def test_a_dim_that_divides_by_zero_is_wrong():
    proto = model('g (float[n,2] x) => (float["n // (n - 3)",2] y) { y = Neg(x) }')
    assert judge(proto, proto, [X]).faults == ["y has a wrong type"]


@pytest.mark.parametrize("mask", [-1e4, -1e9, 1e9, -np.inf])
def test_a_mask_hides_nothing(mask):
    assert agree(np.array([1, 2, mask]), np.array([1, 2.001, mask * 1.0001]))
    assert not agree(np.array([1, 2, mask]), np.array([1, 2.1, mask]))


def test_a_candidate_that_only_a_default_session_refuses():
    text = """g (float[1,2,4,4] x) => (y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        p = AveragePool<kernel_shape = [2, 2] %s>(d)
        r = QuantizeLinear(p, s, z) y = DequantizeLinear(r, s, z) }"""
    old, new = (
        model(text % more, s=np.float32(0.05), z=np.uint8(9)) for more in ("", ", dilations = [1, 1]")
    )
    verdict = judge(old, new, [{"x": np.ones((1, 2, 4, 4), np.float32)}])
    assert verdict.same
    assert "dilations" in verdict.default
