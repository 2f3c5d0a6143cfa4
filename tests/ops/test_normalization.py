"""Normalisations, the Softmax family and Dropout."""

import numpy as np
import pytest

from ingest import ops
from tests.support.rows import Row, assert_agrees, assert_refused, exported_outputs

ROWS = [
    *(
        Row(opset, f"float[{shape}] x", f"y = {name}{axis}(x)")
        for name in ("Softmax", "LogSoftmax", "Hardmax")
        for opset, shape, axis in [
            (11, "A,B,C", ""),
            (7, "A,B,C", "<axis=0>"),
            (11, "A,B,C", "<axis=-2>"),
            (11, "A,B,1,1", ""),
            (13, "A,B,C", ""),
        ]
    ),
    Row(7, "float[N,2,L] x, float[2] s", "y = BatchNormalization(x, s, s, s, s)"),
    Row(7, "float[N,2,3] x, float[2,3] s", "y = BatchNormalization<spatial=0>(x, s, s, s, s)"),
    Row(
        9,
        "float[3,2,4] x, float[2] s, float[2] m, float[2] v",
        "y, a, b, c, d = BatchNormalization(x, s, s, m, v)",
    ),
    Row(7, "float[N,2,L] x, float[2] s", "y = InstanceNormalization(x, s, s)"),
    Row(17, "float[N,2,3] x, float[2,3] s", "y, mean, spread = LayerNormalization<axis=1>(x, s)"),
    Row(23, "float[N,3] x, float[3] s", "y = RMSNormalization(x, s)"),
    Row(9, "float[2,C,3,3] x", "y = MeanVarianceNormalization(x)"),
    *(Row(opset, "float[N] x", "y, mask = Dropout<ratio=0.3>(x)") for opset in (7, 10)),
    Row(13, "float[N] x", "y, mask = Dropout(x)"),
]
INVALID = [
    (Row(7, "float[2] x", 'y = Dropout<ratio="half">(x)'), "cannot be held as float32"),
    (Row(13, "float[2] x", "y = Softmax<axis=1>(x)"), "out of range"),
    (Row(17, "float[2] x", "y = LayerNormalization<axis=-2>(x, x)"), "out of range"),
    (Row(15, "float[1,3] x, float[2] s", "y = BatchNormalization(x, s, s, s, s)"), "channels"),
    (Row(18, "float[1,2,2] x, float[2] s", "y = GroupNormalization<num_groups=0>(x, s, s)"), "num_groups"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


@pytest.mark.parametrize("signature", ["float[2,3,4] x", "float[] x"])
def test_an_old_softmax_flattens_from_its_axis_on(signature):
    (y,) = exported_outputs(Row(11, signature, "y = Softmax(x)"), x=np.zeros((2, 3, 4), np.float32))
    np.testing.assert_allclose(y, np.full((2, 3, 4), 1 / 12), rtol=1e-6)


def test_an_old_softmax_over_the_last_axis_stays_one_node():
    (node,) = Row(11, "float[A,B,C] x", "y = Softmax<axis=2>(x)").graph().nodes
    assert node.op == ops.Softmax(axis=2)


def test_batch_normalization_per_activation():
    constants = "float[2,2] s = {1,2,3,4}, float[2,2] zero = {0,0,0,0}, float[2,2] one = {1,1,1,1}"
    row = Row(
        7,
        "float[1,2,2] x",
        "y = BatchNormalization<spatial=0, epsilon=0.0>(x, s, zero, zero, one)",
        constants,
    )
    (y,) = exported_outputs(row, x=np.ones((1, 2, 2), np.float32))
    assert y.tolist() == [[[1, 2], [3, 4]]]


def test_a_training_batch_normalization_is_exported_with_all_its_outputs():
    body = "y = BatchNormalization<training_mode=1>(x, s, s, s, s)"
    row = Row(15, "float[2,1] x", body, "float[1] s = {1}")
    (y,) = exported_outputs(row, x=np.array([[1], [3]], np.float32))
    np.testing.assert_allclose(y, [[0], [2]], atol=1e-4)


def test_the_first_group_normalization_scales_whole_groups():
    row = Row(
        18,
        "float[1,C,3] x",
        "y = GroupNormalization<num_groups=2>(x, s, b)",
        "float[2] s = {2,3}, float[2] b = {0,1}",
    )
    x = np.random.default_rng(0).random((1, 4, 3), np.float32)
    groups = x.reshape(2, 6)
    normal = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    (y,) = exported_outputs(row, x=x)
    np.testing.assert_allclose(y, (normal * [[2], [3]] + [[0], [1]]).reshape(x.shape), atol=1e-4)


@pytest.mark.parametrize(("is_test", "values"), [(1, {1}), (0, {0, 2})])
def test_the_first_dropout_trains_unless_told_otherwise(is_test, values):
    (y,) = exported_outputs(
        Row(6, "float[N] x", f"y = Dropout<is_test={is_test}>(x)"), x=np.ones(256, np.float32)
    )
    assert set(y.tolist()) == values


@pytest.mark.parametrize(
    "call", ["Dropout(c, half, yes)", "Bernoulli(c)", "RandomNormalLike(c)", "RandomUniform<shape=[2]>()"]
)
def test_random_nodes_are_neither_merged_nor_folded(call):
    constants = "float[2] c = {0.5,0.5}, float half = {0.5}, bool yes = {1}"
    graph = Row(15, "", f"a = {call}\n b = {call}\n y = Sub(a, b)", constants).graph()
    assert [node.op.pure for node in graph.nodes] == [False, False, True]
