"""Matrix products, recurrent layers and attention."""

import numpy as np
import pytest

from tests.support.rows import NOT_EMPTY, Row, assert_agrees, assert_refused, exported_outputs

ROWS = [
    *(
        Row(13, f"float[{a}] a, float[{b}] b", "y = MatMul(a, b)")
        for a, b in [("K", "K"), ("N,K", "K"), ("K", "B,K,2"), ("A,1,N,3", "B,3,2"), ("A,N,3", "B,3,2")]
    ),
    Row(10, "uint8[B,N,3] a, uint8[3,2] b", "y = MatMulInteger(a, b)"),
    Row(7, "float[3,N] a, float[M,3] b, float[1] c", "y = Gemm<transA=1, transB=1, alpha=2.0>(a, b, c)"),
    Row(13, "float[N,3] a", "y = Gemm<transB=2>(a, a)"),
    Row(13, "float[N,3,3] x", "y = Det(x)"),
    *(
        Row(12, "float[A,N,3] a, float[B,3,M] b", f'y = Einsum<equation="{equation}">(a, b)', sizes=NOT_EMPTY)
        for equation in ["...ij,...jk", "bij, bjk -> bki", "aij,bjk", "...ij,...jk->k...", "aij,bjk->"]
    ),
    Row(12, "float[B,N,N] a", 'y = Einsum<equation="...ii->...i">(a)'),
    Row(
        7,
        "float[S,B,3] x, float[2,8,3] w, float[2,8,2] r",
        'y, h, c = LSTM<hidden_size=2, direction="bidirectional">(x, w, r)',
        sizes=NOT_EMPTY,
    ),
    Row(
        7,
        "float[S,B,3] x, float[1,6,3] w, float[1,6,2] r",
        "y, h = GRU<hidden_size=2, linear_before_reset=1>(x, w, r)",
        sizes=NOT_EMPTY,
    ),
    Row(
        7,
        "float[S,B,3] x, float[1,2,3] w, float[1,2,2] r",
        'y, h = RNN<hidden_size=2, activations=["Relu"]>(x, w, r)',
    ),
    Row(
        23,
        "float[B,S,8] q, float[B,T,4] k, float[B,T,6] v",
        "y = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v)",
    ),
    Row(
        23, "float[B,2,S,4] q, float[B,2,S,4] k, float[B,2,P,4] p", "y, a, b, c = Attention(q, k, k, , p, p)"
    ),
]
INVALID = [
    (Row(13, "float[2,2] a, float b", "y = Gemm(a, b)"), "B must have rank 2"),
    (Row(13, "float[2] a, float[2,2] b", "y = Gemm(a, b)"), "A must have rank 2"),
    (Row(13, "float[2,2] a, float[3] c", "y = Gemm(a, a, c)"), "dims of C"),
    (Row(13, "float[2,3] a", "y = MatMul(a, a)"), "inner dims"),
    (Row(13, "float[2,3] a", 'y = Einsum<equation="ij,jk">(a)'), "2 terms"),
    (Row(13, "float[2,3] a", 'y = Einsum<equation="i.j">(a)'), "no term"),
    (Row(13, "float[2,3] a", 'y = Einsum<equation="ij->k">(a)'), "label"),
    (Row(13, "float[2,3] x, float[1,2,3] w", "y = RNN<hidden_size=2>(x, w, w)"), "X must have rank 3"),
    (Row(23, "float[1,2,4] q", "y = Attention(q, q, q)"), "heads"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        ("int32", "MatMul(a, b)"),
        ("float", "MatMul(a, b)"),
        ("float", "Gemm<transA=1, alpha=0.5, beta=2.0>(a, b, b)"),
        ("float", 'Einsum<equation="ij,kj">(a, b)'),
        ("float", "Softmax<axis=0>(a)"),
        ("float", "LogSoftmax(a)"),
    ],
)
def test_constants_fold_to_what_onnxruntime_computes(dtype, call):
    row = Row(13, "", f"y = {call}", f"{dtype}[2,2] a = {{1,-2,3,4}}, {dtype}[2,2] b = {{5,6,-7,8}}")
    assert {node.op.op_type for node in row.graph().nodes} <= {"Identity"}
    assert_agrees(row)


@pytest.mark.parametrize(
    ("old", "new", "inputs"),
    [
        ("Gemm<broadcast=1>(x, w, r)", "Gemm(x, w, r)", {"x": [2, 3], "w": [3, 2], "r": [2]}),
        (
            'GRU<hidden_size=1, output_sequence=1, direction="foward">(x, w, r)',
            "GRU<hidden_size=1>(x, w, r)",
            {"x": [2, 1, 2], "w": [1, 3, 2], "r": [1, 3, 1]},
        ),
    ],
)
def test_attributes_of_the_first_opset_are_dropped(old, new, inputs):
    signature = ", ".join(f"float{shape} {name}" for name, shape in inputs.items())
    feeds = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in inputs.items()}
    expected = Row(14, signature, f"y = {new}").run(feeds)
    np.testing.assert_allclose(
        exported_outputs(Row(1, signature, f"y = {old}"), **feeds), expected, rtol=1e-5
    )
