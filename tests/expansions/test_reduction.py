"""The reductions, the running sums and products, and the losses."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import EVERY, assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, parse

ROWS = [[-np.inf] * 3, [np.inf, 0, 1], [0, 0, 0], [-1e30, 200, 200], [1e-30, -np.inf, -1e-30]]
REDUCTIONS = ["Mean", "Min", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_over_any_axes(name):
    forms = ["x", "x, [-1, 0], keepdims=0", "x, [1]", "x, [], noop_with_empty_axes=1", "x, axes, keepdims=0"]
    original = build("float[a,b,2] x, int64[2] axes", ", ".join(f"Reduce{name}({form})" for form in forms))
    assert_written_out(original, feeds_for(original, axes=[1, -1]))


@pytest.mark.parametrize("name", [*REDUCTIONS, "Max"])
@pytest.mark.slow
def test_a_reduction_in_each_dtype(name):
    operand = "Add(Abs(x), CastLike(1, x))" if name.startswith("Log") else "x"
    for original in in_dtypes("T[a,3] x", f"Reduce{name}({operand}, [1])"):
        assert_lowers(original, to=CORE | {"ReduceMin"} - {"ReduceMax"} if name == "Max" else CORE)


@pytest.mark.parametrize(
    ("inputs", "formula", "x"),
    [
        ("float[5,3] x", "ReduceMin(x, [1]), ReduceMean(x, [1]), ArgMin(x, axis=1), Hardmax(x)", ROWS),
        ("float[5,3] x", "ReduceLogSumExp(x, [1])", ROWS),
        ("float16[3] x", "ReduceMean(x), ReduceL2(x), ReduceLogSum(x)", [3e4, 3e4, 3e4]),
        ("int32[3] x", "ReduceMean(x)", [2**31 - 1] * 3),
        ("int32[3] x", "ReduceL2(x)", [10**6, 0, -(10**6)]),
        ("int8[3] x", "ReduceMin(x), ArgMin(x)", [127, -128, 0]),
        ("uint8[3] x", "ReduceMin(x), ArgMin(x)", [255, 0, 1]),
    ],
)
def test_the_extremes(inputs, formula, x):
    original = build(inputs, formula)
    assert_lowers(original, feeds_for(original, x=x), to=CORE)


LAYOUT = {"Reshape", "Transpose"}


@pytest.mark.parametrize(
    ("inputs", "formula", "operators"),
    [
        ("float[n,3,4,5] x", "ReduceMean(x, [2, 3])", {"GlobalAveragePool"}),
        ("float[n,3,4,5] x", "ReduceMean(x, [1], keepdims=0)", {"GlobalAveragePool", *LAYOUT}),
        ("float[n,3] x", "ReduceMean(x, [1])", {"MatMul", "Div"}),
        ("float[n,3] x", "ReduceSum(x, [1])", {"ReduceMean", "Mul"}),
        ("float[n,m] x", "ReduceSum(x)", CORE - {"ReduceSum", "MatMul"} | {"ReduceMean"}),
        ("int32[2,3,4] x", "ReduceSum(x, [0, 2]), ReduceSum(x, keepdims=0)", {"MatMul", *LAYOUT}),
        ("float[n,m] x", "ReduceSum(x, [0]), ReduceSum(x, noop_with_empty_axes=1)", CORE - {"ReduceSum"}),
        ("float[n,m] x", "ReduceMax(x, [1])", {"ReduceMin", "Neg"}),
        ("int32[n,7] x", "ArgMax(x, axis=1)", {"ArgMin", "Sub"}),
        ("float[n,7] x", "ArgMax(x, axis=1), ArgMin(x, axis=-1, keepdims=0)", {"TopK", "Reshape"}),
        ("float[n,7] x", "ArgMax(x, axis=1, select_last_index=1)", {"TopK", "Slice", "Sub"}),
        ("float[n,m,2] x", "Hardmax(x, axis=1), Hardmax(x)", CORE),
        ("float[n,11] x", "CumSum(x, 1, exclusive=1, reverse=1)", {"Pad", "Slice", "Add"}),
    ],
)
def test_a_short_list(inputs, formula, operators):
    assert_lowers(build(inputs, formula), to=operators)


@pytest.mark.parametrize("name", ["CumSum", "CumProd"])
@pytest.mark.parametrize("shape", ["a,b,2", "2,3,4"])
def test_running_totals(name, shape):
    formula = f"{name}(x, 1), {name}(x, -1, reverse=1), {name}(x, axis, exclusive=1)"
    for original in in_dtypes(f"T[{shape}] x, int32 axis", formula, 26, ["float", "int64"]):
        assert_lowers(original, feeds_for(original, axis=-2), to=CORE - {name})


@pytest.mark.parametrize("call", ["CumSum({}, 1, exclusive=1)", "Hardmax({}, axis=1)", "LRN({}, size=3)"])
def test_onnxruntime_can_move_transposes_past_the_padding(call):
    swap = "Transpose({}, perm=[0, 2, 1, 3])"
    original = build("float[2,4,h,2] x", swap.format(call.format(swap.format("x"))))
    assert_lowers(original, feeds_for(original, never_empty="h"), to=EVERY - {call.partition("(")[0]})


def test_a_running_product_overflows_only_where_its_result_does():
    original = build("float[n] x", "CumProd(x, 0)", 26)
    assert_lowers(original, [{"x": np.float32([0, 1e30, 1e30, 1e30])}], to=CORE)


@pytest.mark.parametrize("shape", ["a,b", "6,3"])
def test_a_running_log_sum_exp(shape):
    x = np.float32([*ROWS, [1, np.nan, np.inf]])
    export = exported(parse(build(f"float[{shape}] x", "LogCumSumExp(x, axis=-1)", 29)), 21, operators=CORE)
    for part in [x, x.T, x[:, :1], x[:, :0], x[:0]] if shape == "a,b" else [x]:
        with np.errstate(invalid="ignore"):
            expected = np.logaddexp.accumulate(part, 1)
        np.testing.assert_allclose(*run(export, {"x": part}), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize(
    "options", ["None", "reduction='none'", "w, reduction='sum'", "ignore_index=1", "w, ignore_index=2"]
)
def test_a_loss(name, options):
    original = build("float[n,3,d] x, int32[n,d] y, float[3] w", f"{name}(x, y, {options})")
    feeds = feeds_for(
        original, y=lambda sizes, rng: rng.integers(0, 3, [sizes["n"], sizes["d"]]), w=[1, 2, 4]
    )
    assert_written_out(original, feeds)


@pytest.mark.parametrize("name", ["Sum", "Prod", "Max", "Mean"])
def test_axes_at_run_time_where_the_opset_wants_an_attribute(name):
    original = build(
        "float[a,b,2] x, int64[2] axes", f"Reduce{name}(x, axes), Reduce{name}(x, axes, keepdims=0)"
    )
    assert_lowers(original, feeds_for(original, axes=[-1, 0]), opset=11)


@pytest.mark.parametrize("opset", [11, 13])
def test_at_a_lower_opset(opset):
    formula = "ReduceLogSumExp(x, [1]), ReduceMean(x, [0]), Hardmax(x), CumProd(x, 0)"
    assert_lowers(
        build("float[a,b] x", formula, 26),
        to=EVERY - {"ReduceLogSumExp", "ReduceMean", "Hardmax"},
        opset=opset,
    )
