"""Old opsets of the basic families: the export computes what the old form means."""

import numpy as np
import pytest

from ingest import ops
from tests.support.formulas import build, parse
from tests.support.judge import run
from tests.support.models import round_trip

X = np.linspace(-6, 9, 18, dtype=np.float32).reshape(2, 3, 3)
SLOPES = np.float32([1, 2, 3])
DECLARATIONS = ["float[2,3,3] x", "float[N,C,W] x", "float[] x"]


@pytest.mark.parametrize("inputs", DECLARATIONS)
@pytest.mark.parametrize(
    ("opset", "formula"),
    [
        (10, "Clip(x, max=6.0), Clip(x, min=-1.5), Clip(x)"),
        (10, "Pad(x, pads=[0, 1, 0, 0, 0, 2], value=1.5)"),
        (
            10,
            "Pad(x, pads=[0, 0, 1, 0, 0, 1], mode='edge', value=3.0)",
        ),
        (11, "Split(x, outputs=2)"),
        (11, "Split(x, axis=-1, split=[1, 2], outputs=2)"),
        (13, "Split(x, axis=1, outputs=3)"),
        (9, "Slice(x, starts=[1], ends=[99]), Slice(x, starts=[-2, 0], ends=[3, 1], axes=[2, 1])"),
        (11, "Squeeze(Unsqueeze(x, axes=[0, -1]), axes=[-1]), Squeeze(Unsqueeze(x, axes=[1]))"),
        (11, "ReduceSum(x, axes=[1]), ReduceSum(x), ReduceLogSumExp(x, axes=[-1], keepdims=0)"),
        (17, "ReduceSum(x, [1]), ReduceMean(x, axes=[0, 2]), ReduceMax(x, keepdims=0)"),
        (9, "TopK(x, k=2, axis=1, outputs=2)"),
        (9, "Scatter(x, [[[2]]], [[[7.0]]], axis=1)"),
        (9, "OneHot(Cast(x, to=INT64), [4], [0.0, 1.0])"),
        (7, "PRelu(x, [1.0, 2.0, 3.0]), Selu(x)"),
    ],
)
def test_as_onnxruntime_runs_the_old_form(inputs, opset, formula):
    model = build(inputs, formula, opset)
    for found, expected in zip(run(round_trip(model), {"x": X}), run(model, {"x": X}), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("inputs", DECLARATIONS)
@pytest.mark.parametrize(
    ("opset", "formula", "expected"),
    [
        (6, "Add(x, [1.0, 2.0, 3.0], broadcast=1, axis=1)", X + SLOPES[:, None]),
        (6, "Sub(x, [1.0, 2.0, 3.0], broadcast=1)", X - SLOPES),
        (6, "Mul(x, [1.0, 2.0], broadcast=1, axis=0)", X * SLOPES[:2, None, None]),
        (6, "Div(x, [[2.0]], broadcast=1, axis=2)", X / 2),
        (1, "Less(x, [1.0, 2.0, 3.0], broadcast=1, axis=-2)", np.less(X, SLOPES[:, None])),
        (6, "PRelu(x, [1.0, 2.0, 3.0])", np.where(X < 0, X * SLOPES[:, None], X)),
        (6, "PRelu(x, [2.0])", np.where(X < 0, X * 2, X)),
        (5, "Selu(x, consumed_inputs=[0])", 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
        (1, "Clip(x, min=0.0)", np.maximum(X, 0)),
        (1, "Cast(x, to='DOUBLE')", X.astype(np.float64)),
        (1, "Cast(x, to='INT32')", X.astype(np.int32)),
        (1, "Reshape(x, shape=[0, -1])", X.reshape(2, 9)),
        (1, "Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "Tile(x, 2.0, 1.0)", np.tile(X, (1, 2, 1))),
        (1, "Split(x, [1.0, 2.0], axis=1, outputs=2)[1]", X[:, 1:]),
        (1, "Pad(x, paddings=[0, 1, 0, 0, 0, 2])", np.pad(X, [(0, 0), (1, 0), (0, 2)])),
    ],
)
def test_as_numpy_computes_the_old_form(inputs, opset, formula, expected):
    (found,) = run(round_trip(build(inputs, formula, opset)), {"x": X})
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_an_even_split_states_its_number_of_outputs():
    (node,) = parse("float[6] x", "Split(x, outputs=2)", 11).nodes
    assert node.op == ops.Split(num_outputs=2)
    assert [value.shape for value in node.outputs] == [(3,), (3,)]


def test_the_value_of_a_pad_takes_the_dtype_of_the_data():
    (node,) = parse("double[2] x", "Pad(x, pads=[1, 0], value=1.5)", 10).nodes
    np.testing.assert_array_equal(node.inputs[2].numpy(), np.float64(1.5), strict=True)


def test_an_old_clip_lets_the_infinity_of_half_floats_pass():
    model, feed = build("float16[2] x", "Clip(x, min=0.0)", 10), {"x": np.float16([-1, np.inf])}
    assert run(round_trip(model), feed)[0].tolist() == run(model, feed)[0].tolist() == [0, np.inf]


def test_an_old_clip_holds_doubles_to_the_range_of_float32():
    (found,) = run(round_trip(build("double[2] x", "Clip(x, min=0.0)", 10)), {"x": np.array([-1, 1e300])})
    assert found.tolist() == [0, np.finfo(np.float32).max]
