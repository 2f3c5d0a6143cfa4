"""The expansions that read, select and write elements by index."""

import numpy as np
import onnxruntime as ort
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, parse

REDUCTIONS = ("add", "mul", "max", "min")


def within(size, *shape):
    """Indices of both signs into an axis. The axis's size and their own may be names of dims."""

    def draw(sizes, rng):
        limit = sizes.get(size, size)
        return rng.integers(-limit, max(limit, 1), [sizes.get(dim, dim) for dim in shape])

    return draw


def lengths(sizes, rng):
    return rng.integers(0, sizes["t"] + 1, sizes["n"])


def repeated_rows(sizes, rng):
    """Never empty ones, on which onnxruntime's Unique crashes."""
    return rng.integers(-1, 2, (3, sizes["m"] or 2, 2))[[2, 0, 1, 0, 2, 2]]


WRITTEN_OUT = [
    ("float[n,2] x, int64[k,1] i", "GatherND(x, i)", {"i": within("n", "k", 1)}),
    ("float[3,n,2] x, int64[k,2] i", "GatherND(x, i)", {"i": within("n", "k", 2)}),
    ("float[3,2] x, int64[2] i", "GatherND(x, i)", {"i": [-1, -2]}),
    ("float[n,2,3,4] x, int64[n,2,k,1] i", "GatherND(x, i, batch_dims=2)", {"i": within(3, "n", 2, "k", 1)}),
    ("float[n] x, int32[k] i", "GatherElements(x, i)", {"i": within("n", "k")}),
    ("float[n,m,3] x, int32[n,k,2] i", "GatherElements(x, i, axis=-2)", {"i": within("m", "n", "k", 2)}),
    ("float[n,m] x, bool[k] c", "Compress(x, c)", {}),
    ("float[n,m] x, bool[k] c", "Compress(x, c, axis=-1)", {}),
    ("float[t,n,2] x, int64[n] s", "ReverseSequence(x, s)", {"s": lengths}),
    ("float[n,t] x, int64[n] s", "ReverseSequence(x, s, batch_axis=0, time_axis=1)", {"s": lengths}),
    ("float[2,n,m] x, int64 k", "Trilu(x, k, upper=0)", {}),
    ("float[n,m] x", "Trilu(x, MAX)", {}),
    ("bool[n,1] c, float[m] a, float[n,m] b", "Where(c, Div(a, 0.0), b)", {}),
    ("bool[n] c", "Where(c, 0.0, -inf)", {}),
    ("bool[n] c, int64[n] a", "Where(c, a, MIN)", {}),
    ("float[n,m] x", "Unique(x, outputs=4)", {}),
    ("int64[n,m] x", "Unique(x, sorted=0, outputs=3)", {}),
    ("float[6,m,2] x", "Unique(x, axis=0, outputs=4)", {"x": repeated_rows}),
    ("bool[2,9] x", "Unique(Cast(x, to=INT64), axis=-1, sorted=0, outputs=4)", {}),
    (
        "float[n,3] x, int32[n,2] i, float[n,2] u",
        "ScatterElements(x, i, u, axis=1)",
        {"i": within(3, "n", 2)},
    ),
    *(
        (
            f"float[n,3] x, int64[{count},2] i, float[{count},2] u",
            f"ScatterElements(x, i, u, reduction='{reduction}')",
            {"i": within("n", count, 2)},
        )
        for reduction, count in zip(REDUCTIONS, ("k", 9, 1, "k"), strict=True)
    ),
    ("float[3] x, float[2] u", "ScatterElements(x, [2, 0], u, reduction='add')", {}),
    ("float[3] x, float[3] u", "ScatterElements(x, [2, 0, -1], u, reduction='add')", {}),
]

SHORT_LISTS = [
    ("float[n,m] x", "Gather(x, -1, axis=1)", "Slice Reshape"),
    ("float[n,5] x", "Gather(x, [4, 2, 0, 1, 1, -2, -1, 0], axis=-1)", "Slice Concat"),
    ("float[n,5] x", "Gather(x, [[0, 1], [-1, -3]], axis=1)", "Slice Concat Reshape"),
    ("float[4,n] x, float[2,n] u", "ScatterND(x, [[1], [-2]], u)", "Slice Concat"),
    ("float[2,3] x, float[2] u", "ScatterND(x, [[1, 0], [0, 2]], u)", "Gather Concat Reshape"),
    ("float[4,3] x, float[2,3] u", "ScatterND(x, [[1], [1]], u, reduction='add')", "ScatterElements"),
    ("float[2,3] x", "GatherElements(x, [[2, 0], [-1, 1]], axis=1)", "Gather Reshape"),
    ("float[n,3] x", "Compress(x, [True, False, True], axis=1)", "Gather"),
    ("float[n,100,300] x", "Trilu(x, -1)", "Where"),
    ("float[n,400] x", "Gather(x, grid(2, 200), axis=1)", "Slice Concat Reshape"),
    ("float[2,3] x", "Gather(x, [])", "Slice"),
    ("float[2,3] x, int64[2,0] i", "GatherND(x, i)", "Reshape Gather"),
]


@pytest.mark.parametrize(("inputs", "formula", "given"), WRITTEN_OUT)
def test_it_is_written_out(inputs, formula, given):
    original = build(inputs, formula)
    assert_written_out(original, feeds_for(original, **given))


@pytest.mark.parametrize(("inputs", "formula", "operators"), SHORT_LISTS)
def test_a_short_list_is_enough(inputs, formula, operators):
    assert_lowers(build(inputs, formula), to=operators.split())


@pytest.mark.parametrize(
    ("inputs", "formula", "index"),
    [
        ("float[n,3,4] x, int64[n,2,1] i", "GatherND(x, i, batch_dims=1)", within(3, "n", 2, 1)),
        (
            "float[3,n] x, int64[k,1] i, float[k,n] u",
            "ScatterND(x, i, u, reduction='add')",
            within(3, "k", 1),
        ),
        ("float[2] x, int64[k] i, float[k] u", "ScatterElements(x, i, u, reduction='max')", within(2, "k")),
    ],
)
def test_it_goes_down_to_opset_11(inputs, formula, index):
    original = build(inputs, formula)
    assert_lowers(original, feeds_for(original, i=index), opset=11)


@pytest.mark.parametrize(
    "formula", ["TensorScatter(c, u)", "TensorScatter(c, u, i)", "TensorScatter(c, u, i, mode='circular')"]
)
def test_a_cache_is_updated(formula):
    original = build("float[n,2,6,4] c, float[n,2,k,4] u, int64[n] i", formula, 24)
    feeds = feeds_for(
        original, i=lambda sizes, _: np.arange(sizes["n"]) * (5 if "circular" in formula else 1)
    )
    assert_lowers(original, feeds, to=CORE)
    assert_lowers(original, feeds, opset=13)


@pytest.mark.parametrize(
    ("dtype", "x", "updates", "expected"),
    [
        ("double", [1.5e308, 1, 7], [1.5e308, 2, 6], [1.5e308, 3, 7]),
        ("int64", [2**63 - 1, -1, 7], [2**63 - 3, -2, -1], [2**63 - 2, -2, 7]),
        ("uint8", [255, 1, 7], [254, 1, 3], [254, 1, 7]),
    ],
)
def test_a_mean_does_not_overflow(dtype, x, updates, expected):
    original = build(
        f"{dtype}[3] x, int64[3] i, {dtype}[3] u", "ScatterElements(x, i, u, reduction='mean')", 29
    )
    feed = {"x": np.array(x, dtype), "i": np.array([0, 1, -2]), "u": np.array(updates, dtype)}
    assert run(exported(parse(original), opset=21), feed)[0].tolist() == expected


def test_no_update_is_lost_on_several_threads():
    original = build("float[2] x, int64[k] i, float[k] u", "ScatterElements(x, i, u, reduction='add')")
    options, count = ort.SessionOptions(), 200_000
    options.intra_op_num_threads = 4
    session = ort.InferenceSession(exported(parse(original), operators=CORE).SerializeToString(), options)
    feed = {"x": np.zeros(2, np.float32), "i": np.arange(count) % 2, "u": np.ones(count, np.float32)}
    assert session.run(None, feed)[0].tolist() == [count / 2] * 2


def test_unique_counts_all_nans_as_one():
    original = build("float[n] x", "Unique(x, outputs=4)")
    feed = {"x": np.array([np.nan, 1, np.inf, np.nan, -np.inf, 1], np.float32)}
    found = run(exported(parse(original), operators=CORE), feed)
    for result, expected in zip(found, np.unique(feed["x"], True, True, True), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "formula",
    [
        "GatherND(x, [[[1]], [[0]]])",
        "GatherND(x, [[1, 2], [0, 1]])",
        "Compress(x, [False, True, True], axis=1)",
        "ReverseSequence(x, [2, 1, 2])",
        "ScatterND(x, [[1], [0]], x)",
        "Slice(x, [-1], [MIN], [-2], [-2])",
        "SplitToSequence(x, keepdims=0)",
    ],
)
def test_every_string_of_a_gathered_slice_is_kept(formula):
    original = build("string[2,3,4] x", formula)
    feed = {"x": np.arange(24).reshape(2, 3, 4).astype(str).astype(object)}
    assert_lowers(original, [feed], to=CORE - {original.graph.node[-1].op_type})


def test_booleans_are_chosen_by_logic():
    original = build("bool[2,1,1] c, bool[2,1] a, bool[2] b", "Where(c, a, b)")
    feed = {name: np.array([True, False]).reshape(2, *[1] * n) for n, name in enumerate("bac")}
    (found,) = run(exported(parse(original), operators=["And", "Not"]), feed)
    np.testing.assert_array_equal(found, np.where(feed["c"], feed["a"], feed["b"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        ("bool[n] c, T[n] a, T[n] b", "Where(c, a, b)"),
        ("T[n] x", "Unique(x, outputs=4)"),
        ("T[n,n] x", "Trilu(x)"),
        *(
            ("T[2] x, T[4] u", f"ScatterElements(x, [1, 0, 1, 1], u, reduction='{one}')")
            for one in REDUCTIONS
        ),
    ],
)
def test_every_dtype(inputs, formula):
    for original in in_dtypes(inputs, formula):
        if feeds := feeds_for(original):  # onnxruntime lacks some reductions, and says so only when it runs
            assert_written_out(original, feeds)
