"""Products and convolutions of quantised tensors, written out. Integers must come out exactly."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers
from tests.support.quantized import F32, I8, U8, codes, one_node, scales, wide_feeds

X, Y = (F32(0.0213), U8(121)), (F32(0.731), U8(130))
SMALL = 63  # onnxruntime's product of uint8 and int8 saturates on some processors if weights are larger
W, FILTERS, BIAS = codes(I8, 8, 5, peak=SMALL), codes(I8, 4, 2, 3, 3, peak=SMALL), codes(np.int32, 4)
WINDOW = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}

CASES = [
    ("MatMulInteger", ["uint8[b,n,8]", W], {}),
    ("MatMulInteger", ["uint8[n,7]", "uint8[7,5]", U8([3]), codes(U8, 5)], {}),
    ("MatMulInteger", ["int8[8]", W, I8(-3), I8(2)], {}),
    ("ConvInteger", ["uint8[n,4,5,5]", codes(U8, 4, 2, 3, 3), U8(7), U8(200)], WINDOW),
    ("ConvInteger", ["int8[n,2,6]", codes(I8, 3, 2, 2)], {"dilations": [2]}),
    ("QLinearMatMul", ["uint8[n,8]", *X, W, scales(), I8(0), *Y], {}),
    ("QLinearMatMul", ["uint8[2,n,8]", *X, codes(U8, 8, 5), scales(5), codes(U8, 5), *Y], {}),
    ("QLinearConv", ["uint8[n,4,5,5]", *X, FILTERS, scales(4), I8([0] * 4), *Y, BIAS], WINDOW),
    ("QLinearConv", ["uint8[n,2,4,4]", *X, FILTERS, scales(4), I8([3] * 4), *Y], {}),
    ("ms.QLinearConv", ["uint8[n,5,5,2]", *X, FILTERS, scales(), I8(1), *Y, BIAS], {"channels_last": 1}),
    ("ms.MatMulIntegerToFloat", ["uint8[n,8]", W, X[0], scales(5), X[1], I8([1] * 5), scales(5)], {}),
    ("ms.DynamicQuantizeMatMul", ["float[b,n,8]", W, scales(5)], {}),
    ("ms.DynamicQuantizeMatMul", ["float[n,8]", codes(U8, 8, 5), scales(), U8(99), scales(5)], {}),
    ("ms.QGemm", ["uint8[n,8]", *X, W.T, scales(5), I8([0] * 5), codes(np.int32, 5), *Y], {"transB": 1}),
    ("ms.QGemm", ["uint8[8,n]", *X, W, scales(), I8(2), codes(np.int32, 1)], {"transA": 1, "alpha": 0.7}),
]


@pytest.mark.parametrize(("name", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_products(name, operands, attributes):
    original = one_node(name, *operands, **attributes)
    feeds = wide_feeds(original)
    assert_lowers(original, feeds, to=CORE, tolerance=1e-6)
    assert_lowers(original, feeds, standard=True, opset=11, tolerance=1e-6)


def test_filters_of_an_unknown_size():
    original = one_node("ConvInteger", "uint8[1,c,5]", "uint8[2,c,2]", U8(7), U8(9), pads=[1, 0])
    assert_lowers(original, wide_feeds(original)[:2], to=CORE)  # with no channels, onnxruntime gives garbage


@pytest.mark.parametrize(
    ("channels", "convolutions"), [(258, 1), (259, 2), (4100, 2), (20000, 6), (33000, 0)]
)
def test_a_convolutions_sums_are_exact_beyond_the_integers_of_float32(channels, convolutions):
    weight = U8(255) - codes(U8, 2, channels, 1, peak=1)
    original = one_node("ConvInteger", f"uint8[1,{channels},9]", weight)
    export = assert_lowers(original, [{"x0": U8(255) - codes(U8, 1, channels, 9, peak=2)}], to=CORE)
    assert sum(node.op_type == "Conv" for node in export.graph.node) == convolutions


@pytest.mark.parametrize(
    ("steps", "direction", "channels", "has_state"),
    [("t", "forward", (), False), (3, "reverse", (16,), True), ("t", "bidirectional", (16,), True)],
)
def test_dynamic_lstm(steps, direction, channels, has_state):
    count = 1 + (direction == "bidirectional")
    w, r = codes(I8, count, 5, 16, peak=20), codes(I8, count, 4, 16, peak=20)
    state, grid = f"float[{count},2,4]", (scales(count, *channels), np.zeros((count, *channels), I8))
    optional = [scales(count, 32), None, state, state, scales(count, 12)] if has_state else [None] * 5
    operands = f"float[{steps},2,5]", w, r, *optional, *grid, *grid
    original = one_node("ms.DynamicQuantizeLSTM", *operands, outputs=3, hidden_size=4, direction=direction)
    feeds = wide_feeds(original)[:2]
    assert_lowers(original, feeds, standard=True)
    assert_lowers(original, feeds, to=CORE, opset=13)


@pytest.mark.parametrize(("terms", "products"), [(258, 1), (259, 2), (20000, 6), (33000, 1), ("k", 1)])
def test_a_matrix_products_sums_are_exact_beyond_the_integers_of_float32(terms, products):
    original = one_node("MatMulInteger", f"uint8[9,{terms}]", f"uint8[{terms},2]")
    count = 999 if terms == "k" else terms
    feed = {"x0": U8(255) - codes(U8, 9, count, peak=2), "x1": U8(255) - codes(U8, count, 2, peak=1)}
    export = assert_lowers(original, [feed], to=CORE)
    assert sum(node.op_type == "MatMul" for node in export.graph.node) == products
