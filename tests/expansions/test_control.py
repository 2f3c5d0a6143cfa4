"""The expansions of Scan, Loop, and the operators on sequences and optional values."""

import numpy as np
import pytest

import ingest
from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, assert_written_out, drawn, feeds_for
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, model, parse


def scan(length, width="m"):
    return model(f"""g (float[{width}] s, float[{length},{width}] a, float[{width},{length}] b, float w)
        => (float[?] last, float[?,?] y, float[?,?] z) {{
        last, y, z = Scan<num_scan_inputs=2, scan_input_axes=[0, -1], scan_input_directions=[0, 1],
            scan_output_axes=[-1, 0], scan_output_directions=[1, 0],
            body = step (float[?] h, float[?] p, float[?] q) => (float[?] next, float[?] u, float[?] v) {{
                u = Mul(h, w)
                v = Sub(p, q)
                next = Add(u, v)
            }}>(s, a, b)
    }}""")


def loop(trips, condition="Identity(going)"):
    return model(f"""g (float[n] x) => (float[?] last, int64[?] counts) <int64 trips = {{{trips}}}> {{
        last, counts = Loop<body = b (int64 i, bool going, float[?] v) => (bool on, float[?] w, int64 c) {{
            on = {condition}
            w = Concat<axis=0>(v, x)
            size = Size(w)
            c = Mul(size, i)
        }}>(trips, "", x)
    }}""")


def scan_feed(length, width):
    shapes = {"s": [width], "a": [length, width], "b": [width, length], "w": []}
    rng = np.random.default_rng(0)
    return {name: drawn(np.dtype(np.float32), shape, rng) for name, shape in shapes.items()}


def test_a_scan_is_a_loop():
    assert_written_out(scan("t"), [scan_feed(3, 4), scan_feed(1, 1)])  # onnxruntime crashes at a size of 0


def test_a_scan_of_nothing_keeps_its_sizes():
    results = run(exported(parse(scan("t")), operators=CORE), scan_feed(0, 2))
    assert [result.shape for result in results] == [(2,), (2, 0), (0, 2)]


def test_a_short_scan_needs_no_control_flow():
    assert_lowers(scan(3, 2), to=["Add", "Sub", "Mul", "Slice", "Reshape", "Concat", "Transpose"])


@pytest.mark.parametrize("trips", [1, 3])
def test_a_short_loop_is_unrolled(trips):
    assert_written_out(loop(trips))


@pytest.mark.parametrize("original", [loop(10_000), loop(3, "Less(i, i)")], ids=["long", "may stop"])
def test_other_loops_are_refused(original):
    with pytest.raises(ingest.IngestError, match="Loop"):
        exported(parse(original), operators=CORE - {"Loop"})


def test_a_sequence_map_is_a_loop():
    original = model("""g (float[n,2] x, float[2] y) => (seq(float[1,2]) a, seq(int64[2]) b) {
        rows = SplitToSequence(x)
        a, b = SequenceMap<body = f (float[1,2] row, float[2] other) => (float[1,2] sum, int64[2] shape) {
            sum = Add(row, other)
            shape = Shape(row)
        }>(rows, y)
    }""")
    assert_written_out(original)


@pytest.mark.parametrize(
    ("inputs", "formula", "given"),
    [
        ("int32[n] x, int32[2,m] y", "SequenceConstruct(x, y, x)", {}),
        ("float[n,2] x", "SequenceErase(SplitToSequence(x))", {}),
        ("float[n,2] x, int32 p", "SequenceErase(SplitToSequence(x), p)", {"p": -2}),
        ("float[n,2] x", "SequenceErase(SplitToSequence(x), 0)", {}),
        ("float[n,m] x", "SplitToSequence(x, axis=-1, keepdims=0)", {}),
        ("float[n,3] x", "SplitToSequence(x, axis=1, keepdims=0)", {}),
        ("float[n,5] x", "SplitToSequence(x, 2, axis=1)", {}),
        ("float[n,2] x, int32 s", "SplitToSequence(x, s)", {"s": 2}),
        ("float[n,5] x, int64[2] s", "SplitToSequence(x, s, axis=1, keepdims=0)", {"s": [4, 1]}),
        ("float[5,n] x, int64[k] s", "SplitToSequence(x, s)", {"s": [2, 0, 3]}),
        ("float[n] x, float[m] y", "ConcatFromSequence(SequenceConstruct(x, y), axis=0)", {}),
        ("float[n] x", "ConcatFromSequence(SequenceConstruct(x, Neg(x)), axis=-1, new_axis=1)", {}),
        ("float[n,m] x", "ConcatFromSequence(SplitToSequence(x), axis=-1, new_axis=1)", {}),
        ("float[n,m] x", "ConcatFromSequence(SplitToSequence(x), axis=1)", {}),
        ("float[n,m] x", "ConcatFromSequence(SplitToSequence(x, 2), axis=0)", {}),
        ("float[n] x", "OptionalHasElement(x)", {}),
        ("float[n] x", "OptionalGetElement(x)", {}),
        ("float[n] x", "OptionalGetElement(Optional(x))", {}),
    ],
)
def test_it_is_written_out(inputs, formula, given):
    original = build(inputs, formula)
    assert_written_out(original, feeds_for(original, **given))


@pytest.mark.parametrize(
    "formula",
    [
        "SequenceAt(SplitToSequence(x, axis=1, keepdims=0), -1)",
        "SequenceAt(SplitToSequence(x, [1, 2], axis=1), 1)",
        "ConcatFromSequence(SequenceInsert(SplitToSequence(x, 2, axis=1), x), axis=1)",
        "ConcatFromSequence(SequenceInsert(SequenceConstruct(x, Add(x, x)), x), axis=0)",
    ],
)
def test_a_short_sequence_is_not_built(formula):
    assert_lowers(build("float[n,3] x", formula), to=["Add", "Slice", "Reshape", "Concat"])


def test_an_optional_input_is_refused():
    original = build("optional(float[2]) x", "OptionalHasElement(x)")
    with pytest.raises(ingest.IngestError, match="known only at run time"):
        exported(parse(original), operators=CORE)
