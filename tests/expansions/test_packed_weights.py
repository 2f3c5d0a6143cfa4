"""onnxruntime's operators for weights in blocks, as ONNX's own."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import ingest
from ingest.codegen import CORE, lowered
from tests.support.expansions import assert_lowers, feeds_for
from tests.support.judge import agree, run, session
from tests.support.models import exported, parse
from tests.support.quantized import F16, F32, I4, U4, U8, codes, one_node, scales
from tests.support.registries import add


def nbits(bits=4, k=64, n=40, zero=None, groups=None, bias=False, real=F32, **attributes):
    blocks, kind = -(-k // 32), "float16" if real is F16 else "float"
    zeros = {"packed": codes(U8, n, -(-blocks * bits // 8)), "float": scales(n, blocks, dtype=real) * 50}
    weight = codes(U8, n, blocks, 4 * bits), scales(n * blocks, dtype=real), zeros.get(zero), groups
    return one_node(
        "ms.MatMulNBits",
        f"{kind}[b,n,{k}]",
        *weight,
        *[scales(n)] * bias,
        K=k,
        N=n,
        bits=bits,
        block_size=32,
        **attributes,
    )


PRODUCTS = {
    "plain": {},
    "2 bits": {"bits": 2, "zero": "packed"},
    "8 bits": {"bits": 8, "zero": "packed", "bias": True},
    "a ragged block": {"k": 70, "zero": "packed"},
    "float zero points": {"k": 70, "zero": "float"},
    "groups": {"zero": "float", "groups": codes(U8, 64, peak=1).astype(np.int32)},
    "float16": {"real": F16, "n": 1},
}


@pytest.mark.parametrize("form", PRODUCTS)
@pytest.mark.parametrize("dialect", [{}, {"opset": 11}, {"to": CORE, "opset": 25}], ids=["21", "11", "core"])
def test_matmul_nbits(form, dialect):
    assert_lowers(nbits(**PRODUCTS[form]), standard=True, **dialect)


def test_groups_with_packed_zero_points():
    """onnxruntime ignores those zero points, so the oracle is the same weight without `g_idx`."""
    grouped, plain = nbits(zero="packed", groups=np.arange(64, dtype=np.int32) // 32), nbits(zero="packed")
    feed = feeds_for(plain)[0]
    assert agree(run(plain, feed), run(exported(parse(grouped), standard=True), feed))


def test_a_projection_that_is_left_out():
    operands = "float[n,32]", np.zeros((3, 0, 16), U8), F32([]), None, None, scales(3)
    assert_lowers(one_node("ms.MatMulNBits", *operands, K=32, N=3, block_size=32), standard=True)


def test_the_packed_bytes_become_a_narrow_weight():
    original = nbits()
    weights = {
        tensor.data_type: tensor
        for tensor in exported(parse(original), standard=True).graph.initializer
        if len(tensor.raw_data) > 1024
    }
    assert weights[onnx.TensorProto.UINT4].raw_data == original.graph.initializer[0].raw_data


def in_branches(model):
    """The model's node in both branches of an If, with its weights left outside."""
    graph = model.graph
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch))
    graph.input.append(helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, []))
    graph.output[0].name = "y"
    return model


@pytest.mark.parametrize("form", ["plain", "8 bits", "a ragged block", "float16"])
@pytest.mark.parametrize("placed", [lambda model: model, in_branches], ids=["main graph", "subgraph"])
def test_where_the_original_rounds_its_activations(form, placed):
    original = placed(nbits(**PRODUCTS[form] | {"n": 300}, accuracy_level=4))
    exact, export = placed(nbits(**PRODUCTS[form] | {"n": 300})), exported(parse(original), standard=True)
    feed = feeds_for(original)[0]
    assert agree(run(exact, feed), run(export, feed))
    by_default = session(export, optimised=True).run(None, feed)
    assert agree(run(original, feed), by_default) or agree(run(exact, feed), by_default)


@pytest.mark.parametrize("opset", [13, 21])
def test_a_tied_weight_is_written_once(opset):
    original = nbits(n=4000)
    original.graph.node.append(original.graph.node[0])
    original.graph.node[1].input[0], original.graph.node[1].output[0] = "other", "y1"
    original.graph.input.add(name="other", type=original.graph.input[0].type)
    original.graph.output.add(name="y1")
    export = assert_lowers(original, feeds_for(original)[:1], standard=True, opset=opset)
    assert sum(len(tensor.raw_data) >= 4000 * 32 for tensor in export.graph.initializer) == 1


def test_a_prepacked_weight_is_refused():
    with pytest.raises(ingest.IngestError, match="the layout of its weight is not known"):
        exported(parse(nbits(weight_prepacked=1)), standard=True)


FLOAT8 = codes(I4, 40, 48).astype(F32).astype(ml_dtypes.float8_e4m3fn)
TABLES = {
    "bytes": (codes(U8, 40, 24), scales(40, 3), None, {}),
    "bytes with zero points": (codes(U8, 40, 24), scales(40, 3, dtype=F16), codes(U8, 40, 2), {}),
    "2 bits": (codes(U8, 40, 12), scales(40, 3), codes(U8, 40, 1), {"bits": 2}),
    "8 bits": (codes(U8, 40, 2, 20), scales(40, 2, 2), None, {"bits": 8, "quantize_axis": -1}),
    "int4": (codes(I4, 40, 72), scales(40, 5), codes(I4, 40, 5), {}),
    "blocks of rows": (codes(U4, 40, 6), scales(3, 6), codes(U4, 3, 6), {"quantize_axis": 0}),
    "columns": (codes(I4, 20, 40), scales(2, 40), None, {"quantize_axis": 0, "gather_axis": 1}),
    "float8": (FLOAT8, scales(1, 1), None, {"block_size": 0}),
}


@pytest.mark.parametrize("form", TABLES)
def test_gather_block_quantized(form):
    data, scale, zero, attributes = TABLES[form]
    original = one_node(
        "ms.GatherBlockQuantized", data, "int32[b,n]", scale, zero, **{"block_size": 16} | attributes
    )
    feeds = [*feeds_for(original), {"x1": np.int32([[39, -40, 17, 40, -41]])}]
    assert_lowers(original, feeds, to=CORE, tolerance=0)
    assert_lowers(original, feeds, standard=True, opset=11, tolerance=0)


@pytest.mark.parametrize(("kind", "k", "n"), [(0, 32, 20), (1, 32, 20), (1, 7, 5)])
def test_matmul_bnb4(kind, k, n):
    weight = codes(U8, -(-k * n // 2)), scales(-(-k * n // 16))
    original = one_node("ms.MatMulBnb4", f"float[n,{k}]", *weight, K=k, N=n, block_size=16, quant_type=kind)
    assert_lowers(original, [*feeds_for(original), {"x0": np.eye(k, dtype=F32)}], to=CORE, tolerance=1e-6)


def test_a_stored_weight_is_viewed_in_exports_and_in_lowered_graphs(registry, tmp_path):
    original = nbits(n=300)
    add(registry, original)
    stored, feed = registry.open("m"), feeds_for(original)[0]
    stored.export(tmp_path / "standard.onnx", standard=True)
    add(registry, lowered(stored.graph, CORE), "core")
    for runner in (session(onnx.load(tmp_path / "standard.onnx")), registry.open("core").session()):
        assert agree(run(original, feed), runner.run(None, feed))
