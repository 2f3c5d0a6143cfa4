"""Activation functions, against their definitions in float64 or against onnxruntime."""

import numpy as np
import pytest

import ingest
from ingest.codegen import CORE
from tests.support.expansions import FLOATS, INTEGERS, assert_lowers, assert_written_out, drawn
from tests.support.extremes import assert_holds, extreme_feed, models_of
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, model, parse


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elu(x, alpha):
    return np.where(x < 0, alpha * np.expm1(x), x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("formula", "definition"),
    [
        ("Sigmoid(x)", sigmoid),
        ("Elu(x, alpha=0.5)", lambda x: elu(x, 0.5)),
        ("Selu(x, alpha=2.0, gamma=0.75)", lambda x: 0.75 * elu(x, 2)),
        ("Celu(x)", lambda x: elu(x, 1)),
        ("Celu(x, alpha=0.25)", lambda x: np.where(x < 0, elu(x * 4, 0.25), x)),
        ("Softplus(x)", lambda x: np.logaddexp(x, 0)),
        ("Mish(x)", lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("Swish(x, alpha=2.0)", lambda x: x * sigmoid(2 * x)),
        ("SwiGLU(x, Sign(x))", lambda x: abs(x) * sigmoid(x)),
        ("Shrink(x, bias=0.25)", lambda x: np.where(abs(x) > 0.5, x - np.sign(x) / 4, 0)),
    ],
)
def test_it_is_accurate_where_onnxruntime_cancels_or_overflows(formula, definition, dtype):
    original = build(f"{dtype}[n] x", formula, 28)
    x = extreme_feed(original)["x"]
    with np.errstate(all="ignore"):
        expected = definition(x.astype(np.float64)).astype(x.dtype)
    assert_holds(original, CORE, expected=expected, floor=np.finfo(x.dtype).tiny * 1e3, opset=13)


@pytest.mark.parametrize(
    "formula",
    [
        "Relu(x)",
        "LeakyRelu(x)",
        "LeakyRelu(x, alpha=-2.0)",
        "PRelu(x, y)",
        "ThresholdedRelu(x, alpha=0.3)",
        "Softsign(x)",
        "HardSigmoid(x)",
        "HardSwish(x)",
    ],
)
def test_it_holds_in_the_core(formula):
    for original in models_of(formula, [*FLOATS, "int8", "int64"], 18):
        assert_holds(original)


SHORT_LIST = "Add Clip Mul Relu Sigmoid"


@pytest.mark.parametrize(
    ("formula", "to"),
    [
        ("Relu(x)", "Clip"),
        ("LeakyRelu(x, alpha=0.2)", "PRelu"),
        ("LeakyRelu(x, alpha=0.2)", "Max Mul"),
        ("LeakyRelu(x, alpha=3.0)", SHORT_LIST),
        ("PRelu(x, [0.1])", "LeakyRelu"),
        ("PRelu(x, [[0.0], [-0.5], [2.0]])", SHORT_LIST),
        ("HardSwish(x)", SHORT_LIST),
        ("Selu(x)", "Elu Mul"),
        ("Elu(x)", "Add Clip Exp Mul Tanh"),
        ("Gelu(x)", "Add Erf Mul"),
        ('Gelu(x, approximate="tanh")', SHORT_LIST),
        ('Gelu(x, approximate="tanh")', "Add Mul Tanh"),
    ],
)
def test_it_holds_in_a_short_list(formula, to):
    (original,) = models_of(formula, ["float"])
    assert_holds(original, to.split(), floor=1e-6)


def test_gelu_keeps_the_steps_that_runtimes_fuse():
    export = assert_lowers(build("float[n] x", 'Gelu(x, approximate="tanh")'), opset=17)
    assert {node.op_type for node in export.graph.node} == {"Add", "Mul", "Pow", "Tanh"}


def test_geglu_is_gelu_times_the_value():
    inputs = "float[n] x, float[n] y"
    export = exported(parse(build(inputs, 'GeGLU(x, y, approximate="tanh")', 29)), 13, operators=CORE)
    feed = {"x": np.linspace(-6, 6, 13, dtype=np.float32), "y": np.arange(13, dtype=np.float32)}
    expected = run(build(inputs, 'Mul(Gelu(x, approximate="tanh"), y)'), feed)
    np.testing.assert_allclose(run(export, feed), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("attributes", ["bias=2.0, lambd=2.5", "bias=0.5, lambd=1.0"])
def test_shrink_of_integers(attributes):
    for dtype in INTEGERS:
        assert_lowers(build(f"{dtype}[40] x", f"Shrink(x, {attributes})"), to=CORE)


@pytest.mark.parametrize(
    "formula", ["Dropout(x)", "Dropout(x, ratio, False, outputs=2)", "Dropout(x, 0.0, trains, outputs=2)"]
)
def test_dropout_that_drops_nothing(formula):
    original = build("float[n,2] x, float ratio, bool trains", formula)
    feed = {"ratio": np.array(0.5, np.float32), "trains": np.array(True)}
    assert_written_out(original, [feed | {"x": np.ones((n, 2), np.float32)} for n in (0, 3)])


def test_dropout_that_may_train_is_refused():
    original = build("float[n] x, bool trains", "Dropout(x, 0.5, trains)")
    with pytest.raises(ingest.IngestError, match="it may train"):
        exported(parse(original), operators=CORE)


def contributed(call):
    text = f"g (float[n,m,6] x, float[6] bias) => (float[n,m,?] y) {{ y = com.microsoft.{call} }}"
    return model(text, 17, domains={"com.microsoft": 1})


@pytest.mark.parametrize(
    "call",
    ["Gelu(x)", "BiasGelu(x, bias)", "FastGelu(x)", "FastGelu(x, bias)", "QuickGelu<alpha=1.5>(x)"],
)
def test_onnxruntimes_own_activations(call):
    assert_lowers(contributed(call), standard=True)
    assert_lowers(contributed(call), to=CORE, opset=13)


def test_those_that_onnxruntime_has_only_for_gpus():
    rng = np.random.default_rng(0)
    x, bias = (drawn(np.dtype("float32"), shape, rng) for shape in ((2, 3, 6), (6,)))
    value, gate = np.split(x + bias, 2, -1)
    (gelu,) = run(build("float[n,m,3] x", "Gelu(x)"), {"x": gate})
    for call, expected in {
        "BiasSplitGelu(x, bias)": value * gelu,
        "BiasAdd(x, bias, x)": x + bias + x,
    }.items():
        (found,) = run(exported(parse(contributed(call)), standard=True), {"x": x, "bias": bias})
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
