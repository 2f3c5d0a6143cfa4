"""Arithmetic, logic, bits and functions, each at the extremes of every dtype."""

import numpy as np
import pytest

import ingest
from ingest.codegen import CORE
from tests.support.expansions import FLOATS, INTEGERS, assert_lowers, assert_written_out
from tests.support.extremes import assert_holds, extreme_feed, extremes, models_of
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, parse

SOME = ("float", "float16", "int8", "uint64", "bool")
IN_CORE = [
    *(f"{name}(x, y)" for name in ("Greater", "GreaterOrEqual", "LessOrEqual", "Or", "Xor", "Max", "Min")),
    *(f"{name}(x, y)" for name in ("BitwiseOr", "BitwiseXor", "Sub")),
    *(f"{name}(x)" for name in ("Reciprocal", "Ceil", "Floor", "Round", "IsNaN", "IsInf", "BitwiseNot")),
    *(f"{name}(x)" for name in ("Tan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Tanh")),
    *(f"{name}(x)" for name in ("Sqrt", "Abs", "Neg", "Clip")),
    "IsInf(x, detect_negative=0)",
    "IsInf(x, detect_positive=0)",
    "IsInf(x, detect_negative=0, detect_positive=0)",
    'BitShift(x, y, direction="LEFT")',
    'BitShift(x, y, direction="RIGHT")',
    "Mean(x, y, x)",
    "Sum(x, y, Neg(y))",
    "Sum(x)",
    "Where(c, x, y)",
    "Pow(x, 3)",
    "Pow(x, -2.0)",
]


@pytest.mark.parametrize("formula", IN_CORE)
def test_it_holds_in_the_core(formula):
    for model in models_of(formula, SOME):
        assert_holds(model)


@pytest.mark.slow
@pytest.mark.parametrize("formula", [*IN_CORE, "BitwiseAnd(x, y)"])
def test_it_holds_in_every_dtype_and_in_old_opsets(formula):
    for model in models_of(formula):
        for opset in (11, 17):
            assert_holds(model, CORE - {model.graph.node[-1].op_type}, opset=opset)


@pytest.mark.parametrize(
    ("formula", "dtype", "to"),
    [
        ("Less(x, y)", "float", "Greater"),
        ("LessOrEqual(x, y)", "float", "GreaterOrEqual"),
        ("Equal(x, y)", "float", "And LessOrEqual"),
        ("Equal(x, y)", "int32", "And Less Not"),
        ("Equal(x, y)", "bool", "Not Xor"),
        ("Not(x)", "bool", "Equal"),
        ("Not(x)", "bool", "Add Cast"),
        ("And(x, y)", "bool", "Not Or"),
        ("And(x, y)", "bool", "Cast Mul"),
        ("Or(x, y)", "bool", "Add Cast"),
        ("Xor(x, y)", "bool", "Cast Sub"),
        ("Where(c, [0.0, 1e-9], [3e38, -1e4])", "float", "Add Cast Mul"),
        ("Where(c, 0.0, -inf)", "float", "Cast Gather"),
        ("BitwiseAnd(x, y)", "int8", "Add Cast Div Mod Mul"),
        ("BitwiseAnd(int8(15), x)", "int8", "Mod"),
        ('BitShift(x, uint8(4), direction="RIGHT")', "uint8", "Div"),
        ('BitShift(x, uint8([[1], [7]]), direction="LEFT")', "uint8", "Mul"),
        ("Sub(x, y)", "uint8", "Add Mul"),
        ("Sub(x, y)", "float", "Add Mul"),
        ("Neg(x)", "int64", "Sub"),
        ("Abs(x)", "float", "Add Mul Relu"),
        ("Abs(x)", "float", "Add Clip Mul"),
        ("Max(0.0, x)", "float", "Relu"),
        ("Max(x, [-1.5])", "float", "Clip"),
        ("Min(x, 6.0)", "float", "Clip"),
        ("Min(x, y)", "float", "Max Neg"),
        ("Max(x, y)", "float", "Min Neg"),
        ("Clip(x, 0.0, 6.0)", "float", "Min Relu"),
        ("Clip(x, 2.0, -1.0)", "float", "Max Min"),
        ("Clip(x, [1.0], inf)", "float", "Max"),
        ("Clip(x, None, 5)", "int64", "Min"),
        ("Clip(x, int8(-1), int8(5))", "int8", "Cast Less Where"),
        ("Floor(x)", "float", "Ceil Neg"),
        ("Reciprocal(x)", "float", "Pow"),
        ("Div(1.0, x)", "float", "Reciprocal"),
        ("Div(x, [[3.0], [-1e30]])", "float", "Mul"),
        ("Floor(Div(x, 0.25))", "float", "Floor Mul"),
        ("Less(Tanh(Div(x, 3.0)), 0.0)", "float", "Less Mul Tanh"),
        ("Cast(Cast(Div(x, 3.0), to=11), to=FLOAT)", "float", "Cast Mul"),
        ("Tanh(x)", "double", "Add Clip Div Mul Sigmoid"),
        ("Pow(x, 2)", "float16", "Mul"),
        ("Pow(x, 0.5)", "float", "Add Max Mul Sqrt"),
        ("Pow(x, -0.5)", "double", "Abs Add Div Max Mul Sqrt"),
    ],
)
def test_it_holds_in_a_short_list(formula, dtype, to):
    (model,) = models_of(formula, [dtype])
    assert_holds(model, to.split())


@pytest.mark.parametrize(
    ("formula", "to"),
    [
        ("Floor(Add(Div(x, 49.0), 1.0))", "Add Floor Mul"),  # 49 * (1 / 49) may be below 1
        ("Floor(Reshape(Div(x, 41.0), [-1, 1]))", "Floor Mul Reshape"),
        ("Sign(Sub(Div(x, 41.0), 1.0))", "Mul Sign Sub"),
        ("Div(x, 1e-39)", "Mul"),
        ("Div(x, y)", "Mul Reciprocal"),
        ("Max(x, nan)", "Clip"),
        ("Max(x, [[0.0]])", "Relu"),
        ("Mod(x, y, fmod=1)", "Div Floor Mul Sub"),
        ("Pow(x, 17.0)", "Mul"),
        ("Pow(x, 1.5)", "Mul Sqrt"),
        ("Where(c, x, y)", "Add Cast Mul Sub"),
    ],
)
def test_what_would_not_be_exact_is_refused(formula, to):
    (model,) = models_of(formula, ["float"])
    with pytest.raises(ingest.IngestError, match="cannot hold"):
        exported(parse(model, simplify=False), operators=to.split())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "function"), [("Log1p", np.log1p), ("Expm1", np.expm1), ("Sign", np.sign)])
def test_it_agrees_with_numpy(name, function, dtype):
    """onnxruntime lacks the first two, and loses the sign of a float16 NaN."""
    model = build(f"{dtype}[n] x", f"{name}(x)", 29)
    with np.errstate(all="ignore"):
        assert_holds(model, CORE, expected=function(extreme_feed(model)["x"]), opset=21)


def test_the_sign_of_integers():
    for model in models_of("Sign(x)", INTEGERS):
        assert_holds(model)


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_a_shift_takes_signed_integers_and_any_count(direction):
    for count in ("y", "int8([[-1], [3], [8]])"):
        for model in models_of(f"BitShift(x, {count}, {direction=})", ["int8", "int64"], 28):
            assert_holds(model, CORE, opset=17)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
@pytest.mark.parametrize("function", [np.mod, np.fmod])
def test_a_remainder_of_integers(function, dtype):
    x = extremes(np.dtype(dtype))
    y = x[x != 0, None]
    model = build(f"{dtype}[n] x, {dtype}[m,1] y", f"Mod(x, y, fmod={int(function is np.fmod)})")
    assert_holds(model, feed={"x": x[1:], "y": y}, expected=function(x[1:], y))  # the least / -1 overflows


def test_a_remainder_of_floats_with_the_divisors_sign_in_an_opset_without_it():
    model = build("float[n] x, float[m,1] y", "Mod(x, y)", 28)
    with np.errstate(all="ignore"):
        assert_holds(model, opset=13, expected=np.mod(*extreme_feed(model).values()))


def test_a_choice_between_booleans():
    model = build("bool[k,1,1] c, bool[n] x, bool[m,1] y", "Where(c, x, y)")
    assert_holds(model, ["And", "Not"], expected=np.where(*extreme_feed(model).values()))


def test_bfloat16_is_computed_in_float32_where_the_opset_lacks_it():
    model = build("float[n] x", "Cast(Asin(Sin(Cast(x, to=16))), to=FLOAT)", 22)
    export = exported(parse(model, simplify=False), 21)
    x = np.array([-0.5, 0.125, 1], np.float32)
    assert [node.op_type for node in export.graph.node if node.op_type != "Cast"] == ["Sin", "Asin"]
    np.testing.assert_allclose(run(export, {"x": x})[0], x, rtol=1e-2)


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        ("bool[n,1] c, float[m] x, float y", "Where(c, x, y)"),
        ("float[n,m] x, float low, float[1] high", "Clip(x, low, high)"),
        ("float x, float[1] low", "Clip(x, low)"),
        ("float[n] x, float[m,1] y", "Mean(x, y)"),
        ("float x", "Round(x)"),
    ],
)
def test_it_holds_at_every_size(inputs, formula):
    assert_written_out(build(inputs, formula))


def test_a_product_serves_where_an_opset_has_no_power_of_integers():
    assert_lowers(build("int64[n] x", "Pow(x, 5)"), opset=11)
