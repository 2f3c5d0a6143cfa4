"""Each rewrite where it holds, and beside it the nearest case where it does not."""

import numpy as np
import pytest

from ingest.ir import DType
from tests.support.judge import run
from tests.support.models import op_types, parse, round_trip
from tests.support.rewrites import SIZES, assert_becomes, graph_of

END = (1 << 63) - 1
X, IMAGE = "float[n,m] x", "float[2,n,4,4] x"
TURN = "b = Transpose<perm=[0,2,1]>(a)"
SPLIT = "s = Shape<end=2>(x) t = Concat<axis=0>(s, k) y = Reshape(x, t)"

# Inputs, nodes, constants, and the operators that are left. Exp stands before or behind what should go.
NO_OPS = [
    (X, "a = Cast<to=1>(x) y = Exp(a)", {}, "Exp"),
    (X, "a = CastLike(x, k) y = Exp(a)", {"k": 1.0}, "Exp"),
    (X, "y = CastLike(x, k)", {"k": 1}, "Cast"),
    (X, "s = Shape(x) a = Reshape(x, s) y = Exp(a)", {}, "Exp"),
    ("float[n,m] x, float[m,n] z", "s = Shape(z) y = Reshape<allowzero=1>(x, s)", {}, "Shape Reshape"),
    (X, "a = Flatten(x) y = Exp(a)", {}, "Exp"),
    (X, "a = Expand(x, k) y = Exp(a)", {"k": [1, 1]}, "Exp"),
    (X, "y = Expand(x, k)", {"k": [1, 1, 1]}, "Expand"),
    (X, "a = Tile(x, k) y = Exp(a)", {"k": [1, 1]}, "Exp"),
    (X, "a = Transpose<perm=[0,1]>(x) y = Exp(a)", {}, "Exp"),
    ("float[n,n] x", "y = Transpose(x)", {}, "Transpose"),
    ("float[1,n,1] x", "a = Transpose(x) y = Exp(a)", {}, "Exp"),
    (X, "a = Slice(x, i, j) y = Exp(a)", {"i": [0], "j": [END]}, "Exp"),
    (X, "y = Slice(x, i, j)", {"i": [0], "j": [1000]}, "Slice"),
    (X, "y = Slice(x, i, j, k, i)", {"i": [-1], "j": [-END], "k": [0]}, "Slice"),
    ("float[3] x", "a = Gather(x, k) y = Exp(a)", {"k": [0, 1, 2]}, "Exp"),
    ("float[3] x", "y = Gather(x, k)", {"k": [0, 2, 1]}, "Gather"),
    (X, "a = Pad(x, k) y = Exp(a)", {"k": [0, 0, 0, 0]}, "Exp"),
    ("float[3] x", "y = Pad(x, k)", {"k": [1, -1]}, "Pad"),
    (X, "a = Concat<axis=0>(x) b = Sum(a) c = Max(b) y = Exp(c)", {}, "Exp"),
    ("float[n,2] x, float[0,2] e", "a = Concat<axis=0>(e, x) y = Exp(a)", {}, "Exp"),
    (X, "a = Split<num_outputs=1>(x) y = Exp(a)", {}, "Exp"),
    ("float[n,1] x", "a = ReduceSum(x, k) y = Exp(a)", {"k": [1]}, "Exp"),
    ("float[n,1] x", "y = ReduceL2(x, k)", {"k": [1]}, "ReduceL2"),
    (X, "a = Clip(x, i, j) y = Exp(a)", {"i": -np.inf, "j": np.inf}, "Exp"),
    (IMAGE, "a = MaxPool<kernel_shape=[1,1]>(x) y = Exp(a)", {}, "Exp"),
    (IMAGE, "y = MaxPool<kernel_shape=[1,1], strides=[2,2]>(x)", {}, "MaxPool"),
    (IMAGE, "a = Resize(x, , k) y = Exp(a)", {"k": [1.0] * 4}, "Exp"),
    (IMAGE, 'y = Resize<mode="linear">(x, , k)', {"k": [1, 1, 1.2, 1.2]}, "Resize"),
    (X, "a, unused = Dropout(x) y = Exp(a)", {}, "Exp"),
    (X, "a, y = Dropout(x)", {}, "Dropout"),
    (X, "y = Dropout<seed=1>(x, i, j)", {"i": 0.5, "j": True}, "Dropout"),
]
OPERANDS = [
    (X, "a = Mul(k, x) b = Div(a, k) c = Pow(b, k) y = Exp(c)", {"k": 1.0}, "Exp"),
    (X, "y = Div(k, x)", {"k": 1.0}, "Div"),
    (X, "a = Add(k, x) b = Sub(a, k) y = Exp(b)", {"k": [[0.0]]}, "Exp"),
    (X, "y = Sub(k, x)", {"k": 0.0}, "Sub"),
    (X, "a = Add(x, k) y = Log(a)", {"k": 1e-9}, "Add Log"),
    ("float[3] x", "y = Add(x, k)", {"k": np.zeros((2, 3), np.float32)}, "Add"),
    ("float[n] x", "y = Mul(x, k)", {"k": [1.0, 1.0]}, "Mul"),
    ("float[3] x", "y = Mul(x, k)", {"k": [1.0, 1.0, 2.0]}, "Mul"),
    (X, "a = Neg(x) b = Add(a, k) y = Reciprocal(b)", {"k": 0.0}, "Neg Add Reciprocal"),
    (X, "a = Add(x, k) y = Pow(a, j)", {"k": 0.0, "j": -1.0}, "Add Pow"),
    (
        X,
        "a = Add(x, k) b = Transpose(a) c = Neg(b) y = Reciprocal(c)",
        {"k": 0.0},
        "Add Transpose Neg Reciprocal",
    ),
    (X, "a = Add(x, k) b = Exp(a) y = Reciprocal(b)", {"k": 0.0}, "Exp Reciprocal"),
    (X, "s = Shape(x) z = ConstantOfShape(s) a = Add(x, z) y = Exp(a)", {}, "Exp"),
    ("bool[n] x", "a = And(x, i) b = Or(a, j) y = Not(b)", {"i": True, "j": False}, "Not"),
    ("float[n] x, float[n] z", "a = Where(k, x, z) y = Exp(a)", {"k": True}, "Exp"),
    ("float[1] x, float[n] z", "y = Where(k, x, z)", {"k": True}, "Where"),
    ("bool[n] c, float[n] x", "d = Not(c) y = Where(d, x, k)", {"k": 2.0}, "Where"),
    ("float[n,m] x, float[m] z", "s = Shape(x) a = Expand(z, s) y = Add(x, a)", {}, "Add"),
    ("float[n,m] x, float[m] z", "s = Shape(x) a = Expand(z, s) y = Add(z, a)", {}, "Shape Expand Add"),
    (X, "a = Relu(x) b = Relu(a) c = Floor(b) y = Round(c)", {}, "Relu Floor"),
    (X, "a = Clip(x, i) b = Clip(a, i) y = Clip(b, j)", {"i": 0.0, "j": 1.0}, "Clip Clip"),
    (X, "a = Neg(x) b = Neg(a) c = Max(b, x) y = Exp(c)", {}, "Exp"),
]
CHAINS = [
    (IMAGE, "a = Transpose<perm=[0,2,3,1]>(x) y = Transpose(a)", {}, "Transpose"),
    (IMAGE, "a = Transpose<perm=[0,2,3,1]>(x) b = Transpose<perm=[0,3,1,2]>(a) y = Exp(b)", {}, "Exp"),
    (X, "a = Unsqueeze(x, k) b = Squeeze(a, k) y = Exp(b)", {"k": [1]}, "Exp"),
    (X, "a = Unsqueeze(x, i) y = Unsqueeze(a, j)", {"i": [0], "j": [2]}, "Unsqueeze"),
    ("float[1,n,1,m] x", "a = Squeeze(x, i) y = Squeeze(a, j)", {"i": [0], "j": [1]}, "Squeeze"),
    (IMAGE, "a = Reshape(x, i) y = Reshape(a, j)", {"i": [2, -1], "j": [-1, 8]}, "Reshape"),
    ("float[n,m,4] x", "a = Flatten<axis=2>(x) y = Reshape(a, k)", {"k": [0, 2, 2]}, "Reshape"),
    (X, f"a = Unsqueeze(x, i) {TURN} y = Squeeze(b, i)", {"i": [0]}, "Transpose"),
    (
        IMAGE,
        f"a = Reshape(x, i) {TURN} y = Reshape(b, j)",
        {"i": [-1, 4, 4], "j": [2, -1, 4, 4]},
        "Transpose",
    ),
    (
        IMAGE,
        f"a = Reshape(x, i) {TURN} y = Reshape(b, j)",
        {"i": [-1, 4, 4], "j": [-1, 2, 4, 4]},
        "Reshape Transpose Reshape",
    ),
    (
        IMAGE,
        f"a = Reshape(x, i) {TURN} y = Reshape(b, j)",
        {"i": [-1, 2, 8], "j": [2, -1, 4, 4]},
        "Reshape Transpose Reshape",
    ),
    ("float[2,3] x", "y = Reshape(x, k)", {"k": [3, 2]}, "Reshape"),
    ("float[2,1,3] x", "y = Reshape(x, k)", {"k": [1, 2, 3]}, "Transpose"),
    (X, "a = Cast<to=11>(x) b = Cast<to=1>(a) y = Exp(b)", {}, "Exp"),
    (X, "a = Cast<to=7>(x) y = Cast<to=1>(a)", {}, "Cast Cast"),
    (X, "a = Cast<to=10>(x) y = Cast<to=1>(a)", {}, "Cast Cast"),
    (X, "a = Cast<to=16>(x) b = Cast<to=1>(a) c = Cast<to=16>(b) y = Cast<to=1>(c)", {}, "Cast Cast"),
    ("float16[n] x", "a = Cast<to=16>(x) y = Cast<to=10>(a)", {}, "Cast Cast"),
    ("int16[n] x", "a = Cast<to=16>(x) y = Cast<to=1>(a)", {}, "Cast Cast"),
    ("int64[n] x", "a = Cast<to=11>(x) y = Cast<to=7>(a)", {}, "Cast Cast"),
    ("int8[n] x", "a = Cast<to=7>(x) y = Cast<to=2>(a)", {}, "Cast"),
    ("int8[n] x", "a = Cast<to=2>(x) y = Cast<to=7>(a)", {}, "Cast Cast"),
    (X, "a = Slice(x, i, j, i) y = Slice(a, i, j)", {"i": [1], "j": [-1]}, "Slice"),
    (X, "a = Slice(x, i, j, i) y = Slice(a, i, k, i)", {"i": [1], "j": [4], "k": [END]}, "Slice"),
    (X, "a = Slice(x, i, j, i) y = Slice(a, i, j, i)", {"i": [1], "j": [-1]}, "Slice Slice"),
    (X, "a = Slice(x, i, j, i) y = Squeeze(a, i)", {"i": [1], "j": [2]}, "Gather"),
    (X, "a = Gather(x, i) y = Unsqueeze(a, j)", {"i": -1, "j": [0]}, "Gather"),
    (X, "a = Concat<axis=1>(x, x) y = Concat<axis=-1>(a, x)", {}, "Concat"),
    (X, "a = Concat<axis=1>(x, x) y = Concat<axis=0>(a, a)", {}, "Concat Concat"),
]
SHAPES = [
    ("float[n,m,16] x", SPLIT, {"k": [4, 4]}, "Reshape"),
    ("float[n,m,16] x", SPLIT, {"k": [-1, 4]}, "Reshape"),
    (
        "float[n,16] x",
        "s = Shape<end=1>(x) t = Concat<axis=0>(k, s) y = Reshape(x, t)",
        {"k": [16]},
        "Reshape",
    ),
    (
        "float[n,m,3] x, float[n,3,m] z",  # [0, 3, -1] would fail where n is 0
        "s = Shape(z) y = Reshape<allowzero=1>(x, s)",
        {},
        "Shape Reshape",
    ),
    (X, "s = Shape(x) a = Gather(s, i) y = Unsqueeze(a, j)", {"i": 1, "j": [0]}, "Shape"),
    (X, "a = Exp(x) i = Shape(x) j = Shape(a) y = Mul(i, j)", {}, "Shape Mul"),
]
DUPLICATES = [
    ("float[n] x, float[n] z", "a = Mul(x, z) b = Mul(z, x) y = Sub(a, b)", {}, "Mul Sub"),
    ("float[n] x, float[n] z", "a = Sub(x, z) b = Sub(z, x) y = Mul(a, b)", {}, "Sub Sub Mul"),
    (X, "a = Mul(x, i) b = Mul(x, j) y = Sub(a, b)", {"i": 2.0, "j": 2.0}, "Mul Sub"),
    (X, "a = Mul(x, i) b = Mul(x, j) y = Sub(a, b)", {"i": 0.0, "j": -0.0}, "Mul Mul Sub"),
    (X, "a = Elu<alpha=0.0>(x) b = Elu<alpha=-0.0>(x) y = Sub(a, b)", {}, "Elu Elu Sub"),
    (X, "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", {}, "RandomNormalLike " * 2 + "Sub"),
]


@pytest.mark.parametrize(
    ("inputs", "body", "constants", "expected"), NO_OPS + OPERANDS + CHAINS + SHAPES + DUPLICATES
)
def test_what_is_left(inputs, body, constants, expected):
    # A seeded Dropout moves on with each run, and the judge runs a model more than once per input.
    assert_becomes(graph_of(inputs, body, **constants), expected, SIZES[:1] if "seed" in body else SIZES)


@pytest.mark.parametrize(
    ("dtype", "views", "expected"),
    [
        (DType.INT4, "b = Transpose<perm=[1,0,2]>(a) c = Transpose<perm=[1,2,0]>(b)", "Transpose"),
        (DType.FLOAT8_E4M3FN, "b = Reshape(a, i) c = Reshape(b, j)", "Reshape"),
    ],
)
def test_narrow_dtypes_keep_the_views_that_onnxruntime_has(dtype, views, expected):
    body = f"a = Cast<to={dtype.value}>(x) {views} y = Cast<to=1>(c)"
    assert_becomes(graph_of("float[1,4,1] x", body, i=[2, 2], j=[1, 4]), f"Cast {expected} Cast")


def test_random_nodes_of_constants_are_not_folded():
    proto = graph_of("", "a = Bernoulli(p) b = Bernoulli(p) y = Sub(a, b)", p=[0.5] * 4)
    assert op_types(parse(proto)) == ["Bernoulli", "Bernoulli", "Sub"]


@pytest.mark.parametrize(("disable", "is_negative"), [((), True), (("add-zero",), False)])
def test_adding_zero_may_leave_the_sign_of_zero(disable, is_negative):
    export = round_trip(graph_of("float[1] x", "y = Add(x, k)", k=0.0), disable=disable)
    assert np.signbit(run(export, {"x": np.array([-0.0], np.float32)})[0][0]) == is_negative


@pytest.mark.parametrize(
    ("body", "outputs", "names"),
    [
        ("y, i = MaxPool<kernel_shape=[2]>(x)", "y", ["y"]),
        ("a, y = MaxPool<kernel_shape=[2]>(x)", "y", ["a", "y"]),
        ("y, mean, z = LayerNormalization(x, k)", "y, z", ["y", "", "z"]),
        ("a, y, c = LSTM<hidden_size=1>(x, w, r)", "y", ["", "y"]),
    ],
)
def test_unused_optional_outputs_go(body, outputs, names):
    weights = {"k": [1.0] * 3, "w": np.ones((1, 4, 3), np.float32), "r": np.ones((1, 4, 1), np.float32)}
    proto = graph_of("float[2,2,3] x", body, outputs, **weights)
    graph = assert_becomes(proto, proto.graph.node[0].op_type)
    assert [value.name for value in graph.nodes[0].outputs] == names


def test_a_node_with_no_outputs_stays_if_dead_code_does():
    proto = graph_of("float[2] x", "a = Relu(x) b = Relu(x) y = Add(a, b)")
    proto.graph.node.add(op_type="Log", domain="example", input=["b"])
    assert op_types(parse(proto, disable=("dead-code",))) == ["Relu", "Add", "Log"]
