"""The expansions that reshape, copy, repeat and generate tensors."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import model

WRITTEN_OUT = [
    ("float[n,4] x", "Unsqueeze(x, [0, -1])", {}),
    ("float[n,m] x", "Unsqueeze(x, [3, 0])", {}),
    ("float[n,m] x, int64[2] a", "Unsqueeze(x, a)", {"a": [-1, 1]}),
    ("float[6] x, int64[k] s", "Unsqueeze(Reshape(x, s), [-2])", {"s": [2, 3]}),
    ("float[n,1,m] x", "Squeeze(x, [-2])", {}),
    ("float[n,1,m] x", "Squeeze(x)", {}),
    ("float[1,1] x", "Squeeze(x)", {}),
    ("float[1,n,1] x, int64[1] a", "Squeeze(x, a)", {"a": [-1]}),
    ("float[1,2,1] x, int64[k] a", "Squeeze(x, a)", {"a": lambda sizes, _: [0][: sizes["k"]]}),
    ("float[n,2,3] x", "Flatten(x)", {}),
    ("float[n,m,k] x", "Flatten(x, axis=-1)", {}),
    ("float[n,m] x", "Flatten(x, axis=0)", {}),
    ("float[6] x, int64[k] s", "Flatten(Reshape(x, s), axis=2)", {"s": [2, 3]}),
    ("float[n,2,m] x", "Size(x)", {}),
    ("float[6] x, int64[k] s", "Size(Reshape(x, s))", {"s": [2, 3]}),
    ("float[n,m] x", "ConstantOfShape(Shape(x))", {}),
    ("int64[k] s", "ConstantOfShape(s, value=tensor(int8([-3])))", {"s": lambda n, _: [2] * n["k"]}),
    ("float[n,1,m] x", "Tile(x, [2, 3, 1])", {}),
    ("float[n,2] x", "Tile(x, [1, 0])", {}),
    ("float[n,m] x, int64[2] r", "Tile(x, r)", {"r": lambda sizes, _: [sizes["m"], 2]}),
    ("float[n,m] x", "EyeLike(x, k=1)", {}),
    ("float[3,2] x", "EyeLike(x, k=-1, dtype=INT32)", {}),
    ("int64[n,2] i", "OneHot(i, 4, [-inf, 2.0])", {}),
    ("int64[n,2] i, int64[1] d, int64[2] v", "OneHot(i, d, v, axis=0)", {"d": [3]}),
    ("float[n,2] i", "OneHot(Floor(i), 3.0, [0.0, 1.0], axis=-2)", {}),
    ("float[n,8,h,w] x", "DepthToSpace(x, blocksize=2)", {}),
    ("float[n,18,2,3] x", "DepthToSpace(x, blocksize=3, mode='CRD')", {}),
    ("float[n,c,4,6] x", "SpaceToDepth(x, blocksize=2)", {}),
    ("int32 s", "Range(s, Add(s, int32(4)), int32(2))", {}),
    ("int64 s, int64 e", "[Range(s, e, -2), Range(s, e, 3), Range(s, e, 1)]", {"s": 7, "e": -2}),
    ("int64 s, int64 e", "[Range(s, e, -2), Range(s, e, 3), Range(s, e, 1)]", {"s": -3, "e": 5}),
    ("float e", "[Range(-7.0, e, 0.25), Range(0.0, e, 1.0)]", {"e": 2.6}),
    ("float e", "Range(0.0, e, 0.1)", {"e": 0.3}),
    ("float[n] x", "Range(Size(x), Add(Size(x), 3), 1)", {}),
]

SHORT_LISTS = [
    ("float[n,m] x", "Unsqueeze(x, [1])", "Reshape Transpose"),
    ("float[1,n,m] x", "Squeeze(x, [0])", "Reshape Transpose"),
    ("float[n,m] x", "Size(x)", "Shape Gather Mul"),
    ("float[2,3] x", "Shape(x)", "Reshape"),
    ("float[n,8,2,3] x", "DepthToSpace(x, blocksize=2)", "Reshape Transpose"),
    ("float[n,2,3] x", "Reshape(x, [-1, 6])", "Flatten"),
    ("float[1,2,1,3] x", "Reshape(x, [2, 1, 3, 1])", "Squeeze Unsqueeze"),
    ("float[n,2] x", "Tile(x, [2, 131])", "Concat"),
    ("float[n,2] x", "Tile(x, [0, 2])", "Concat Slice"),
    ("float[n,1] x", "Expand(x, [2, 1, 3])", "Reshape Tile"),
    ("float[2,1] x", "Expand(x, [4, 2, 3])", "Reshape Concat"),
    ("float[n,1] x", "Expand(x, [2, 1, 3])", "Mul"),
    ("bool[n,1] x", "Expand(x, [1, 1, 3])", "And"),
    ("float[n,1] x, float[k,n,m] y", "Expand(x, Shape(y))", "Shape ConstantOfShape Mul"),
    ("float[k] x", "Expand(x, [2, 3])", " ".join(sorted(CORE - {"Expand"} | {"Tile"}))),
    ("float[3] x", "Add(x, Range(0.5, 2.0, 0.5))", "Add"),
    ("float[n] x", "Range(0, Size(x), 1)", "Size Reshape Max Expand CumSum"),
]


@pytest.mark.parametrize(("inputs", "formula", "given"), WRITTEN_OUT)
def test_it_is_written_out(inputs, formula, given):
    original = build(inputs, formula)
    assert_written_out(original, feeds_for(original, **given))


@pytest.mark.parametrize(("inputs", "formula", "operators"), SHORT_LISTS, ids=lambda text: text[:40])
def test_a_short_list_is_enough(inputs, formula, operators):
    assert_lowers(build(inputs, formula), to=operators.split())


@pytest.mark.parametrize("operator", ["Reshape", "Cast", "Concat", "Transpose", "Mul", "Add"])
def test_a_copy_keeps_every_bit(operator):
    x = np.array([[-0.0, 0.0, np.nan, -np.inf]], np.float32)
    export = assert_lowers(build("float[n,4] x", "[Identity(x), Identity([1.5])]"), to=[operator])
    assert run(export, {"x": x})[0].tobytes() == x.tobytes()


def test_a_fill_of_bfloat16_runs():
    original = model(
        "g (int64[2] s) => (float[?,?] y)"
        " { b = ConstantOfShape<value=bfloat16[1] {16320}>(s) y = Cast<to=1>(b) }"
    )
    assert_lowers(original, [{"s": np.array([2, 3])}], to=CORE)


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["Tile(x, [2, 3])", "Expand(x, [2, 1, 3])", "Identity(x)", "EyeLike(x)"])
def test_every_dtype(formula):
    for original in in_dtypes("T[n,1] x", formula):
        assert_written_out(original)
