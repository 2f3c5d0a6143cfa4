"""Variants at a lower precision, run in onnxruntime beside their parents."""

import numpy as np
import onnx
import pytest

import ingest
from tests.support.judge import all_nodes
from tests.support.models import exported
from tests.support.registries import original
from tests.support.variant_models import LAYERS, OTHERS, ROWS, W, X, dense, on
from tests.support.variants import (
    derive,
    derived,
    error,
    initializers,
    normal,
    outputs,
    result_dtypes,
    stored_dtype,
)

STEPS = [
    ({"weights": "float16"}, 1e-3, 0.55),
    ({"compute": "float16"}, 2e-3, 0.55),
    ({"weights": "int8"}, 0.02, 0.45),
    ({"weights": "int4"}, 0.2, 0.5),
    ({"compute": "float16", "weights": "int8"}, 0.02, 0.45),
    ({"compute": "float16", "weights": "int4"}, 0.2, 0.5),
]


IN_INTEGERS = [
    ({"compute": "int8"}, 0.03, 0.35),
    ({"compute": "int8", "weights": "float16"}, 0.03, 0.35),
    ({"compute": "int8", "weights": "int4"}, 0.2, 0.35),
]


CASES = [(name, *step) for name in LAYERS for step in STEPS + IN_INTEGERS]


CASES += [(name, *step) for name in OTHERS for step in STEPS]


@pytest.mark.parametrize(("name", "steps", "most", "share"), CASES, ids=lambda each: str(each))
def test_a_variant_is_smaller_and_near_its_parent(registry, name, steps, most, share):
    parent, feed = (LAYERS | OTHERS)[name]
    variant, record = derived(registry, parent, inputs=feed, **steps)
    assert variant.ByteSize() < share * parent.ByteSize()
    assert {node.domain for node in all_nodes(variant.graph)} == {""}
    assert record.error == pytest.approx(error(parent, variant, feed), rel=1e-3)
    assert 0 < record.error < most
    assert error(parent, variant, feed, optimised=False) < most
    assert error(parent, export := exported(registry.open("v").graph), feed) < most
    assert export.ByteSize() < 1.1 * share * parent.ByteSize()
    assert registry.open("v").parameters == registry.open("m").parameters


@pytest.mark.parametrize("steps", [each[0] for each in STEPS + IN_INTEGERS], ids=str)
def test_an_empty_batch_and_a_row_of_zeros(registry, steps):
    variant, _ = derived(registry, dense(), **steps)
    assert outputs(variant, {"x": X["x"][:0]})[0].shape == (0, 96)
    assert not outputs(variant, {"x": X["x"] * np.float32([[1], [0], [1]])})[0][1].any()


@pytest.mark.parametrize(
    ("name", "steps", "opset", "dtype"),
    [
        ("opset-9", {"compute": "float16"}, 9, "float16"),
        ("opset-9", {"compute": "int8"}, 11, "int8"),
        ("conv", {"weights": "int8"}, 13, "int8"),
        ("conv", {"weights": "int4"}, 13, "int8"),
        ("conv", {"compute": "float16", "weights": "int8"}, 19, "int8"),
        ("narrow-table", {"weights": "int4"}, 11, "int8"),
        ("odd-sizes", {"weights": "int8"}, 17, "int8"),
        ("matmul", {"weights": "int8"}, 21, "int8"),
        ("matmul", {"weights": "int8", "policy": ingest.Policy(max_opset=17)}, 17, "int8"),
        ("matmul", {"weights": "int4"}, 21, "int4"),
        ("tied", {"weights": "int4"}, 21, "int8"),
    ],
    ids=str,
)
def test_the_opset_is_the_lowest_that_will_do(registry, name, steps, opset, dtype):
    variant, _ = derived(registry, (LAYERS | OTHERS)[name][0], **steps)
    assert (variant.opset_import[0].version, stored_dtype(variant, "w")) == (opset, dtype)


@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_a_table_is_gathered_as_it_is_stored(registry, weights):
    variant, _ = derived(registry, OTHERS["table"][0], weights=weights)
    assert [node.op_type for node in variant.graph.node if "w" in node.input] == ["Gather"]


def test_one_huge_row_leaves_the_others_their_precision(registry):
    variant, _ = derived(registry, dense(), compute="int8")
    assert result_dtypes(variant, "MatMulInteger") == ["int32"]
    x = X["x"] * np.float32([[1e4], [1], [1]])
    np.testing.assert_allclose(outputs(variant, {"x": x})[0][1:], x[1:] @ W, atol=0.06)


def test_the_values_of_an_attention_get_8_bits(registry):
    body = """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) t = Transpose<perm=[0, 2, 1]>(k)
        s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"""
    parent, _ = on(ROWS, "N, 5, 96", body, **{f"w{c}": normal(128, 96, seed=ord(c)) for c in "qkv"})
    variant, _ = derived(registry, parent, weights="int4")
    assert [stored_dtype(variant, f"w{c}") for c in "qkv"] == ["int4", "int4", "int8"]


def test_a_negligible_weight_is_not_quantised(registry):
    parent = dense("a = MatMul(x, small) y = MatMul(a, w)", small=normal(128, 8), w=normal(8, 32768))
    variant, _ = derived(registry, parent, weights="int8")
    assert (stored_dtype(variant, "small"), stored_dtype(variant, "w")) == ("float32", "int8")


@pytest.mark.parametrize("name", ["matmul", "gemm", "turned-rows", "tied", "branches", "conv"])
@pytest.mark.parametrize("first", [{"weights": "float16"}, {"compute": "float16"}], ids=str)
def test_a_float16_variant_can_be_quantised(registry, name, first):
    parent, feed = (LAYERS | OTHERS)[name]
    derived(registry, parent, **first)
    for steps in [
        {"weights": "int8"},
        {"weights": "int4"},
        *[{"compute": "int8"}] * (name in ("matmul", "gemm")),
    ]:
        derive(registry, "v", "again", **steps)
        variant = onnx.load_from_string(original(registry, "again"))
        assert variant.ByteSize() < 0.35 * parent.ByteSize()
        assert error(parent, variant, feed) < 0.15


def test_quantised_weights_can_compute_in_float16(registry):
    derived(registry, dense(), weights="int8")
    derive(registry, "v", "half", compute="float16")
    variant = onnx.load_from_string(original(registry, "half"))
    assert (stored_dtype(variant, "w"), result_dtypes(variant, "MatMul")) == ("int8", ["float16"])


def test_a_shared_weight_is_in_the_file_once(registry):
    variant, _ = derived(registry, LAYERS["branches"][0], weights="int4")
    assert variant.SerializeToString().count(initializers(variant)["w"].raw_data) == 1
