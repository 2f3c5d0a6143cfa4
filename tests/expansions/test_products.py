"""Matrix products, Einsum and the determinant."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import FLOATS, assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, parse


def lowered_results(inputs, formula, opset, **feed):
    """For a node that onnxruntime cannot run itself."""
    return run(exported(parse(build(inputs, formula, opset)), 21, operators=CORE), feed)


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        ("T[m,k] a, T[k,n] b, T[n] c", "Gemm(a, b, c), Gemm(a, b)"),
        ("T[k,m] a, T[n,k] b, T[m,1] c", "Gemm(a, b, c, alpha=0.5, beta=-2.0, transA=1, transB=1)"),
    ],
)
def test_gemm(inputs, formula):
    for original in in_dtypes(inputs, formula, dtypes=FLOATS):
        assert_lowers(original, to=CORE)


def test_gemm_ignores_a_bias_times_zero_and_scales_before_it_overflows():
    original = build("float16[1,1] a, float16[1] c", "Gemm(a, a, c, alpha=0.001, beta=0.0)")
    assert_written_out(original, feeds_for(original, a=[[1000]], c=[np.nan]))


@pytest.mark.parametrize(("alpha", "expected"), [(2.0, 19), (0.5, 5)])
def test_gemm_of_integers(alpha, expected):
    (y,) = lowered_results("int32[1,1] a", f"Gemm(a, a, int32([1]), alpha={alpha})", 21, a=np.int32([[3]]))
    np.testing.assert_array_equal(y, np.int32([[expected]]), strict=True)


@pytest.mark.parametrize(
    ("a", "b"), [("n,3", "3,m"), ("n,2,3", "3,4"), ("3", "3,4"), ("n,3", "3"), ("3", "3")]
)
def test_matmul_as_gemm(a, b):
    assert_lowers(build(f"float[{a}] a, float[{b}] b", "MatMul(a, b)"), to={"Gemm", "Reshape"})


def test_a_classifiers_head_as_convolutions():
    head = "Gemm(Flatten(GlobalAveragePool(x)), float32(grid(400, 3)), float32(grid(400)), transB=1)"
    assert_lowers(build("float[n,3,2,5] x", head), to={"Conv", "Reshape", "Add"})


def test_a_linear_layer_as_gemm():
    original = build("float[n,2,3] x", "Add(MatMul(x, float32(grid(3, 4))), float32(grid(4)))")
    assert_lowers(original, to={"Gemm", "Reshape", "Add"})


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii->i", "n,n"),
        ("ii", "n,n"),
        ("iji,ki->kj", "n,m,n 2,n"),
        ("iii->i", "n,n,n"),
        ("...ii->...i", "m,2,n,n"),
        ("ij,jk->ik", "n,1 m,2"),
        ("bij,bjk->bik", "1,n,2 m,2,3"),
        ("...ij,...j->...i", "m,1,n,2 1,3,2"),
        ("i,j->ji", "n m"),
        ("ij,ij->ij", "n,1 n,m"),
        ("i,i", "n n"),
        ("abc,cd,bde->ea", "n,2,m m,3 2,3,2"),
        ("abcd,cdef->abef", "n,2,m,2 m,2,3,n"),
    ],
)
def test_einsum(equation, shapes):
    names = "xyz"[: len(shapes.split())]
    inputs = ", ".join(f"T[{shape}] {name}" for shape, name in zip(shapes.split(), names, strict=True))
    formula = f"Einsum({', '.join(names)}, equation={equation!r})"
    rng = np.random.default_rng(0)
    for dtype in ("float16", "int64"):
        export = exported(parse(build(inputs.replace("T", dtype), formula)), operators=CORE)
        for n, m in ["34", "14", "31", "04", "30"]:  # onnxruntime's Einsum crashes at a size of 0
            sizes = [[*map(int, s.split(","))] for s in shapes.replace("n", n).replace("m", m).split()]
            feed = {
                name: rng.integers(-2, 3, size).astype(dtype) for name, size in zip(names, sizes, strict=True)
            }
            np.testing.assert_array_equal(
                *run(export, feed), np.einsum(equation, *feed.values()), strict=True
            )
    static = inputs.replace("n", "3").replace("m", "4").replace("T", "float")
    assert_lowers(build(static, formula), to={"MatMul", "Mul", "ReduceSum", "Reshape", "Transpose", "Slice"})


def test_einsum_broadcasts_a_size_that_is_known_only_at_run_time():
    original = build("float[2,n] x, float[m,2] y", "Einsum(x, y, equation='ij,jk')")
    feeds = feeds_for(original)
    assert {(feed["x"].shape[1], len(feed["y"])) for feed in feeds} >= {(1, 4), (3, 1)}
    assert_lowers(original, feeds, to=CORE)


@pytest.mark.parametrize("shape", ["n,n", "m,2,n,n", "m,4,4", "12,12", "1,1"])
def test_determinant(shape):
    assert_lowers(build(f"float[{shape}] x", "Det(x)"), to=CORE)


def test_determinant_pivots():
    x = [
        [[0, 1, 0], [0, 0, 1], [1, 0, 0]],
        [[1e-20, 1, 1], [1, 1, 2], [1, 2, 1]],
        [[0, 1, 2], [0, 3, 4], [0, 5, 6]],
    ]
    original = build("float[3,3,3] x", "Det(x)")
    assert_lowers(original, feeds_for(original, x=x), to=CORE - {"Loop", "Shape", "Range"})


@pytest.mark.parametrize(("rows", "choices"), [(4, 2), (1, 1), (0, 2), (3, 0)])
def test_grouped_matmul(rows, choices):
    rng = np.random.default_rng(0)
    x, w, b = (rng.standard_normal(shape, np.float32) for shape in [(rows, 3), (5, 2, 3), (5, 2)])
    groups = rng.integers(0, 5, (rows, choices))
    inputs = "float[m,3] x, float[5,2,3] w, int64[m,s] groups, float[5,2] b"
    (y,) = lowered_results(
        inputs, "GroupedMatMul(x, w, groups, b, transB=1)", 29, x=x, w=w, groups=groups, b=b
    )
    np.testing.assert_allclose(y, np.einsum("mk,msnk->msn", x, w[groups]) + b[groups], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("shapes", "formula"),
    [
        ("2,3,n 4,3", "FusedMatMul(a, b, alpha=0.5, transA=1, transB=1)"),
        ("3 n,3", "FusedMatMul(a, b, transA=1, transB=1)"),
        ("n,2,5,3 4,2,5,3", "FusedMatMul(a, b, transBatchA=1, transBatchB=1, transB=1)"),
        ("n,3 4,3", "FusedGemm(a, b, [1.0], beta=2.0, transB=1, activation='Relu')"),
        ("n,3 3,4", "FusedGemm(a, b, activation='LeakyRelu', activation_alpha=0.3)"),
        ("n,3 3,4", "FusedGemm(a, b, activation='Selu', activation_alpha=0.3, activation_gamma=2.0)"),
        ("n,3 m,3", "CDist(a, b, metric='euclidean')"),
        ("n,3 m,3", "CDist(a, b, metric='sqeuclidean')"),
    ],
)
def test_the_products_of_onnxruntime(shapes, formula):
    original = build("float[{}] a, float[{}] b".format(*shapes.split()), f"microsoft.{formula}")
    assert_lowers(original, standard=True)


def test_a_product_with_gelu():
    """onnxruntime has no kernel for it on a CPU."""
    x = np.float32([[1, -2], [0.5, 0]])
    (y,) = lowered_results("float[2,2] x", "microsoft.GemmFastGelu(x, x, [1.0, 2])", 21, x=x)
    z = x @ x + [1, 2]
    np.testing.assert_allclose(
        y, z / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))), atol=1e-6
    )
