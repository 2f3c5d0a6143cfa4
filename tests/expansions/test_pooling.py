"""The pools, written out."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import EVERY, assert_lowers, assert_written_out, in_dtypes
from tests.support.formulas import build
from tests.support.images import MOVES, assert_image_operator, at_sizes, quick

IMAGE = "float[n,2,h,w] x"
WINDOWS = [
    "kernel_shape=[2,2], strides=[2,2]",
    "kernel_shape=[3,3], strides=[2,1], pads=[1,2,0,1]",
    "kernel_shape=[3,2], strides=[3,2], pads=[1,0,2,1], ceil_mode=1",
    "kernel_shape=[2,3], strides=[1,2], dilations=[3,2], pads=[0,1,0,2], ceil_mode=1",
    "kernel_shape=[4,3], strides=[1,2], auto_pad='SAME_UPPER'",
    "kernel_shape=[2,4], strides=[2,3], auto_pad='SAME_LOWER'",
    "kernel_shape=[7,1], strides=[1,3], auto_pad='VALID'",
]


@pytest.mark.parametrize("window", quick(WINDOWS, 3))
@pytest.mark.parametrize(
    ("call", "lists"),
    [
        ("MaxPool(x, {})", ["Max", "Gather ReduceMax"]),
        ("MaxPool(x, {}, outputs=2)", []),
        ("AveragePool(x, {})", ["Conv Mul", "Add Mul", "Gather ReduceSum Mul"]),
        ("AveragePool(x, {}, count_include_pad=1)", ["Conv Mul"]),
        pytest.param("LpPool(x, {})", ["Conv Mul Sqrt"], marks=pytest.mark.slow),
    ],
)
def test_windows(call, lists, window):
    assert_image_operator(IMAGE, call.format(window), *lists)


@pytest.mark.parametrize(
    ("inputs", "formula", "lists"),
    [
        (IMAGE, "GlobalAveragePool(x)", ["ReduceMean", "AveragePool"]),
        (IMAGE, "GlobalMaxPool(x)", ["ReduceMax", "MaxPool"]),
        (IMAGE, "GlobalLpPool(x, p=3)", []),
        ("float[n,2,h] x", "AveragePool(x, kernel_shape=[3])", ["Conv"]),
        ("float[n,2,w] x", "LpPool(x, kernel_shape=[3], p=1, pads=[1,1])", ["Abs Add"]),
        ("float[n,d,w] x", "AveragePool(x, kernel_shape=[1], strides=[4], auto_pad='SAME_UPPER')", ["Mul"]),
        ("float[n,2,d,h,w] x", "MaxPool(x, kernel_shape=[2,1,3], storage_order=1, outputs=2)", []),
        (IMAGE, "MaxUnpool(*MaxPool(x, kernel_shape=[2,2], outputs=2), kernel_shape=[2,2])", []),
        (IMAGE, "MaxUnpool(*MaxPool(x, kernel_shape=[2,2], outputs=2), Shape(x), kernel_shape=[2,2])", []),
    ],
)
def test_other_pools(inputs, formula, lists):
    assert_image_operator(inputs, formula, *lists)


@pytest.mark.parametrize("call", ["MaxPool(x, {})", "MaxPool(x, {}, outputs=2)", "AveragePool(x, {})"])
def test_dtypes(call):
    for original in in_dtypes("T[1,2,5] x", call.format("kernel_shape=[3], pads=[2,1]")):
        assert_written_out(original)


@pytest.mark.parametrize(
    "formula", ["AveragePool(x, kernel_shape=[4])", "LpPool(Div(x, Sqrt(x)), kernel_shape=[4])"]
)
def test_half_floats_do_not_overflow(formula):
    assert_written_out(build("float16[1,1,4] x", formula), [{"x": np.full((1, 1, 4), 6e4, np.float16)}])


@pytest.mark.parametrize("formula", ["GlobalMaxPool(x)", "MaxPool(x, kernel_shape=[2,2])"])
def test_an_input_of_unknown_rank(formula):
    feed = {"x": np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)}
    assert_lowers(build("float[] x", formula), [feed], to=CORE)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_dilated_average_is_one_conv_below_opset_19(opset):
    original = build("float[n,2,7,7] x", "AveragePool(x, kernel_shape=[2,2], dilations=[2,2])", 19)
    assert [node.op_type for node in assert_lowers(original, opset=opset).graph.node] == ["Conv"]


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("window", ["[101], pads=[50,7]", "[22], strides=[3], dilations=[2], ceil_mode=1"])
def test_a_long_window_takes_few_slices(name, window):
    original = build("float[n,2,120] x", f"{name}(x, kernel_shape={window})")
    assert len(assert_lowers(original, to=[*MOVES, "Max", "Add", "Mul"]).graph.node) < 40


def test_a_long_window_is_not_gathered():
    export = assert_lowers(build("float[1,1,w] x", "MaxPool(x, kernel_shape=[99], pads=[49,49])"), to=CORE)
    assert "Gather" not in {node.op_type for node in export.graph.node}


@pytest.mark.parametrize(
    "formula",
    [
        "GlobalAveragePool(x)",
        "ReduceMean(x, [2,3])",
        "AveragePool(x, kernel_shape=[40,40], strides=[8,8])",
    ],
)
def test_a_mean_stores_no_large_weight(formula):
    assert assert_lowers(build("float[1,48,48,48] x", formula), to=CORE).ByteSize() < 5000


def test_an_average_with_static_and_computed_divisors():
    original = build(
        "float[n,1,1,w] x", "AveragePool(x, kernel_shape=[2,2], strides=[2,2], auto_pad='SAME_UPPER')"
    )
    assert_lowers(original, at_sizes(original, [{"n": 2, "w": 3}]), to=EVERY - {"AveragePool"}, opset=11)


def test_symbolic_sizes_need_no_shape():
    original = build(IMAGE, "MaxPool(x, kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1)")
    assert_lowers(original, to=[*MOVES, "Max"])
