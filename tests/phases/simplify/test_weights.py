"""What is evaluated ahead of time, and what happens to stored weights."""

import numpy as np
import pytest

from tests.support.judge import assert_faithful
from tests.support.models import op_types, parse
from tests.support.rewrites import assert_becomes, floats, graph_of

W = floats(30, 20)
FOLD = {"enable": ("fold-into-conv",)}


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        ("y = Mul(w, k)", {"k": 2.0}, "Mul"),
        ("y = Cast<to=11>(w)", {}, "Cast"),
        ("a = Transpose(w) y = Neg(a)", {}, "Neg"),
        ("a = Reshape(w, k) y = Neg(a)", {"k": [-1]}, "Neg"),
        ("a = Slice(w, i, j) y = Concat<axis=0>(a, w)", {"i": [1], "j": [20]}, ""),
        ('y = ScatterND<reduction="add">(w, i, k)', {"i": [[0, 0]], "k": [1.0]}, "ScatterND"),
        ("y = DequantizeLinear(q, k)", {"q": np.ones((50, 50), np.uint8), "k": 0.5}, "DequantizeLinear"),
        ("a = Range(i, j, k) b = Cast<to=1>(a) y = Sin(b)", {"i": 0, "j": 1000, "k": 1}, ""),
    ],
)
def test_stored_weights_are_only_ever_moved(body, constants, expected):
    assert_becomes(graph_of("", body, w=W, **constants), expected)


def test_a_huge_result_stays_a_node():
    assert op_types(parse(graph_of("", "y = ConstantOfShape(k)", k=[100_000] * 2))) == ["ConstantOfShape"]


@pytest.mark.parametrize(("enable", "expected"), [((), ["Mul", "MatMul"]), (("freeze-inputs",), ["Linear"])])
def test_a_default_is_no_constant_unless_frozen(enable, expected):
    proto = graph_of("float[n,30] x, float k, float[30,20] w", "a = Mul(x, k) y = MatMul(a, w)", k=1.0, w=W)
    assert op_types(parse(proto, enable=enable)) == expected
    assert_faithful(proto, {"x": floats(2, 30)}, enable=enable)


CONVOLUTIONS = [
    ("c = Conv(x, w)", (6, 4, 3, 3)),
    ("c = Conv<group=2>(x, w, b)", (6, 2, 3, 3)),
    ("c = ConvTranspose(x, w, b)", (4, 6, 3, 3)),
    ("c = ConvTranspose<group=2>(x, w)", (4, 3, 3, 3)),
]
AFTER = [
    ("y = BatchNormalization(c, b, b, b, v)", "y", ""),
    ("a = Mul(k, c) d = Add(a, k) e = Div(d, one) y = Sub(e, k)", "y", ""),
    ("y = Sub(k, c)", "y", " Sub"),
    ("y = Mul(c, b)", "y", " Mul"),  # along the width
    ("y = Mul(c, wide)", "y", " Mul"),
    ("y = Div(c, zero)", "y", " Div"),
    ("y = Mul(c, k)", "y, c", " Mul"),
    ("y, i, j = BatchNormalization<training_mode=1>(c, b, b, mean, v)", "y", " BatchNormalization"),
]


@pytest.mark.parametrize(("convolution", "shape"), CONVOLUTIONS)
@pytest.mark.parametrize(("after", "outputs", "left"), AFTER)
def test_folding_into_convolutions(convolution, shape, after, outputs, left):
    constants = {"w": floats(*shape), "b": floats(6), "v": floats(6) ** 2, "k": floats(6, 1, 1, seed=1)}
    constants |= {"mean": floats(6), "one": [3.0], "zero": 0.0, "wide": floats(1, 1, 6, 1, 1)}
    kind = "ConvTranspose" if "Transpose" in convolution else "Conv"
    proto = graph_of(
        f"float[2,4,5,{8 if kind == 'Conv' else 4}] x", f"{convolution} {after}", outputs, **constants
    )
    assert_becomes(proto, kind + left, [{}], **FOLD)
    assert parse(proto).nodes[0].inputs[1].numpy().tobytes() == constants["w"].tobytes()
