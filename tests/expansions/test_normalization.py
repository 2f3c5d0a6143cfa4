"""The normalisations and Softmax."""

import numpy as np
import pytest

import ingest
from ingest.codegen import CORE
from tests.support.expansions import FLOATS, assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, parse

CHANNELS = "T[4] s, T[4] b"
DYNAMIC = {"Shape", "Range", "If", "Loop"}
CASES = [
    ("T[n,4,w] x", "Softmax(x, axis=1), LogSoftmax(x)"),
    ("T[n,4,w] x", "LpNormalization(x, axis=1), LpNormalization(x, p=1)"),
    ("T[n,4,w,2] x", "LRN(x, size=3, alpha=0.5, bias=2.0), LRN(x, size=5, beta=0.5)"),
    ("T[n,4,w,2] x", "MeanVarianceNormalization(Add(x, CastLike(grid(2) * 9, x)), axes=[0, 2, 3])"),
    (f"T[n,4,3] x, {CHANNELS}", "InstanceNormalization(x, s, b)"),
    (f"T[n,4,w,3] x, {CHANNELS}", "GroupNormalization(x, s, b, num_groups=2)"),
    (f"T[n,4,w] x, {CHANNELS}", "BatchNormalization(x, s, b, Neg(b), Abs(s), epsilon=0.1)"),
    (f"T[3,4] x, {CHANNELS}", "BatchNormalization(x, s, b, Neg(b), Abs(s), training_mode=1, outputs=3)"),
    (f"T[n,w,4] x, {CHANNELS}", "LayerNormalization(x, s, b, axis=1, outputs=3)"),
    (f"T[n,w,4] x, {CHANNELS}", "RMSNormalization(x, s)"),
]


@pytest.mark.parametrize(("inputs", "formula"), CASES)
def test_it_is_written_out(inputs, formula):
    for original in in_dtypes(inputs, formula, 23, FLOATS):
        assert_lowers(original, to=CORE)


@pytest.mark.parametrize(("inputs", "formula"), CASES)
def test_static_sizes_need_no_shape_even_at_opset_11(inputs, formula):
    (original,) = in_dtypes(inputs.replace("n,", "2,").replace(",w", ",3"), formula, 23, ["float"])
    assert_lowers(original, to=CORE - DYNAMIC, opset=11)


@pytest.mark.parametrize(
    "formula",
    [
        "InstanceNormalization({}, s, b)",
        "BatchNormalization({}, s, b, b, Abs(s))",
        "GroupNormalization({}, s, b, num_groups=2)",
    ],
)
def test_an_input_of_unknown_rank(formula):
    original = build(
        "float[48] x, int64[k] shape, float[4] s, float[4] b", formula.format("Reshape(x, shape)")
    )
    assert_lowers(original, feeds_for(original, shape=[2, 4, 3, 2])[:1], to=CORE)


def test_onnxruntime_can_fuse_a_layer_of_half_floats_again():
    assert_written_out(build("float16[2,4] x, float16[4] s, float16[4] b", "LayerNormalization(x, s, b)"))


def test_softmax_at_the_extremes():
    original = build("float[5,2] x", "Softmax(x), LogSoftmax(x)")
    x = [[-np.inf, 0], [-np.inf, -np.inf], [np.inf, 1], [1e30, -1e30], [np.nan, 1]]
    assert_written_out(original, feeds_for(original, x=x))


def test_a_large_mean_does_not_cancel():
    export = exported(parse(build("float[2] x", "MeanVarianceNormalization(x, axes=[0])")), operators=CORE)
    np.testing.assert_allclose(*run(export, {"x": np.float32([9999, 10001])}), [-1, 1])


def test_a_huge_neighbourhood_is_refused():
    with pytest.raises(ingest.IngestError, match="too many nodes"):
        exported(parse(build("float[1,2,3,3] x", "LRN(x, size=1000001)")), operators=CORE)


def test_constant_statistics_are_folded():
    original = build("float[n,2,h,w] x", "BatchNormalization(x, [1.0, 2], [3.0, 4], [5.0, 6], [7.0, 8])")
    assert len(assert_lowers(original, to={"Add", "Mul"}).graph.node) == 3


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip", [None, (2, 4), (2, 1, 1, 4), (2, 3, 5, 4)])
def test_the_group_norms_of_onnxruntime(channels_last, skip):
    """It has no kernel for them on a CPU."""
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 3, 5, 4), "gamma": (4,), "beta": (4,)} | ({"skip": skip, "bias": (4,)} if skip else {})
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    total = feed["x"] + (feed["skip"].reshape(2, *skip[1:-1] or (1, 1), 4) + feed["bias"] if skip else 0)
    groups = total.reshape(2, 15, 2, 2)
    standard = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(
        groups.var((1, 3), keepdims=True) + 1e-5
    )
    y = standard.reshape(total.shape) * feed["gamma"] + feed["beta"]
    expected = [y / (1 + np.exp(-y)), total] if skip else [y]

    def laid_out(array):
        return array if channels_last or array.ndim < 4 else array.transpose(0, 3, 1, 2)

    feed = {name: laid_out(array) for name, array in feed.items()}
    inputs = ", ".join(f"float{[*array.shape]} {name}" for name, array in feed.items())
    options = (
        f"groups=2, activation={int(bool(skip))}, channels_last={channels_last}, outputs={len(expected)}"
    )
    original = build(inputs, f"microsoft.{'Skip' * bool(skip)}GroupNorm({', '.join(feed)}, {options})")
    for found, wanted in zip(run(exported(parse(original), standard=True), feed), expected, strict=True):
        np.testing.assert_allclose(found, laid_out(wanted), atol=1e-5, strict=True)
