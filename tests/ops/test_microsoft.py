"""onnxruntime's own operators."""

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from ingest import ops
from ingest.ir.operator import attribute_fields
from ingest.ops import catalog
from tests.support.rows import NOT_EMPTY, Row, assert_agrees, assert_refused

HIDDEN = "float[B,S,8] x, float[8] g"
SCALE = "float s = {0.5}, uint8 z = {1}"
BYTES = "uint8[N,2,H,W] x"


def row(inputs, body, constants="", **options):
    before, _, call = body.rpartition(" = ")
    return Row(17, inputs, f"{before} = com.microsoft.{call}", constants, **options)


GROUPED = "GroupQueryAttention<num_heads=2, kv_num_heads=1>"
GATED = 'k=2, activation_type="swiglu", swiglu_fusion=1'
LENGTHS = """
    shape = Shape<start=1>(mask)
    total = Cast<to=6>(shape)
    last = Sub(total, one)
"""
ROWS = [
    Row(17, HIDDEN, "y, spread = SimplifiedLayerNormalization(x, g)"),
    *(row(HIDDEN, f"y = {call}") for call in ("Gelu(x)", "QuickGelu(x)", "FastGelu(x, g)", "BiasGelu(x, g)")),
    row(HIDDEN, "y, mean, spread, total = SkipLayerNormalization(x, x, g, g)"),
    row(HIDDEN, "y, mean, spread, total = SkipSimplifiedLayerNormalization(x, x, g)"),
    row(
        "int32[B,S] i, float[9,4] w, float[4] g",
        "y, index, total = EmbedLayerNormalization(i, , w, w, , g, g, i)",
    ),
    row("float[B,S,32] x, uint8[8,1,16] w, float[8] s", "y = MatMulNBits<K=32, N=8, block_size=32>(x, w, s)"),
    *(
        row(
            f"uint8[4,{2 * bits}] w, int64[B,S] i, float[4,1] s",
            f"y = GatherBlockQuantized<bits={bits}, block_size=16>(w, i, s)",
        )
        for bits in (4, 8)
    ),
    row(
        "float[B,S,32] x, uint8[128] w, float[8] s",
        "y = MatMulBnb4<K=32, N=8, block_size=32, quant_type=1>(x, w, s)",
    ),
    row(
        "int32[B,S] i, uint8[9,4] w, uint8[4] g",
        "y, index = QEmbedLayerNormalization(i, , w, w, , g, g, i, s, s, , s, s, z, z, , z, z)",
        SCALE,
    ),
    row(
        "uint8[B,S,8] x, uint8[8,24] w, float[24] b, float[2,B,2,P,4] p",
        "y, present = QAttention<num_heads=2, unidirectional=1>(x, w, b, s, s, , z, z, p)",
        SCALE,
        sizes=NOT_EMPTY,
    ),
    row("float[N,3] a, float[M,3] b", "y = CDist(a, b)"),
    row(
        "float[N,8] x, float[N,2] r, float[2,16,8] up, float[2,8,8] down",
        f"y = MoE<{GATED}>(x, r, up, , down)",
        sizes=NOT_EMPTY,
    ),
    row(
        "float[N,8] x, float[N,2] r, uint8[2,16,4] up, float[2,16] s, uint8[2,8,4] down, float[2,8] t",
        f"y = QMoE<{GATED}>(x, r, up, s, , down, t)",
        sizes=NOT_EMPTY,
    ),
    row("uint8[N,H,W,2] x", "y = NhwcMaxPool<kernel_shape=[2,1], strides=[2,3]>(x)", sizes=NOT_EMPTY),
    row("float[B,3,N] a, float[B,M,3] b", "y = FusedMatMul<transA=1, transB=1>(a, b)"),
    row("float[N,2,5,3] a, float[2,5,3,M] b", "y = FusedMatMul<transBatchA=1, transBatchB=0>(a, b)"),
    row("float[3] a, float[M,3] b", "y = FusedMatMul<transA=1, transB=1>(a, b)"),
    row("float[N,3] a, float[M,3] b", 'y = FusedGemm<transB=1, activation="Relu">(a, b)'),
    row("float[N,2,H,W] x, float[3,2,2,2] w", 'y = FusedConv<activation="Relu", strides=[2,1]>(x, w)'),
    row("float[B,S,3] a, uint8[3,2] b", "y = DynamicQuantizeMatMul(a, b, s, z)", SCALE),
    row("uint8[B,S,3] a, uint8[3,2] b", "y = MatMulIntegerToFloat(a, b, s, s)", SCALE),
    row(
        "float[S,B,3] x, uint8[1,3,8] w, uint8[1,2,8] r",
        "y, h, c = DynamicQuantizeLSTM<hidden_size=2>(x, w, r, , , , , , s, z, s, z)",
        "float[1] s = {0.5}, uint8[1] z = {0}",
        sizes=NOT_EMPTY,
    ),
    row(
        f"{HIDDEN}, float[8,24] w, float[24] b, float[2,B,2,P,4] p",
        "y, present = Attention<num_heads=2>(x, w, b, , p)",
    ),
    row(
        f"{HIDDEN}, float[8,14] w, float[14] b",
        "y = Attention<num_heads=2, qkv_hidden_sizes=[4,4,6]>(x, w, b)",
    ),
    row(f"{HIDDEN}, float[B,T,8] k, float[B,T,6] v", "y = MultiHeadAttention<num_heads=2>(x, k, v)"),
    row(f"{HIDDEN}, float[B,2,T,4] k", "y = MultiHeadAttention<num_heads=2>(x, k, k)"),
    row(f"{HIDDEN}, float[B,2,P,4] p", "y, k, v = MultiHeadAttention<num_heads=2>(x, x, x, , , , p, p)"),
    *(
        row(
            f"float[1,1,{width}] q, float[1,1,8] k, float[1,1,P,8] p, float[1,{total}] mask",
            f"{LENGTHS} y, a, b = {GROUPED}(q, {rest}, p, p, last, total)",
            "int32 one = {1}",
            sizes=(3, 4, 7),
        )
        for width, rest in [(16, "k, k"), (32, ", ")]
        for total in (2, 4)
    ),
    row("float[B,S,8] x, int64[B,S] i, float[16,2] c", "y = RotaryEmbedding(x, i, c, c)"),
    row("float[N] x", "y = QuantizeLinear(x, s, z)", SCALE),
    row(BYTES, "y = DequantizeLinear(x, s, z)", SCALE),
    *(
        row(BYTES, f"y = QLinear{name}(x, s, z, s, z)", SCALE, sizes=NOT_EMPTY)
        for name in [
            "Sigmoid",
            "LeakyRelu",
            "Softmax<opset=13>",
            "GlobalAveragePool",
            "GlobalAveragePool<channels_last=1>",
            "AveragePool<kernel_shape=[2,2], strides=[2,2]>",
            "AveragePool<kernel_shape=[2,1], channels_last=1>",
        ]
    ),
    *(
        row("uint8[N,1] a, uint8[M] b", f"y = QLinear{name}(a, s, z, b, s, z, s, z)", SCALE)
        for name in ("Add", "Mul")
    ),
    row("bool[N,1] c, uint8[M] a", "y = QLinearWhere(c, a, s, z, a, s, z, s, z)", SCALE),
    row("uint8[N,2] a, uint8[M,2] b", "y = QLinearConcat<axis=0>(s, z, a, s, z, b, s, z)", SCALE),
    row(
        "uint8[N,H,W,2] x, uint8[3,2,2,2] w",
        "y = QLinearConv<channels_last=1>(x, s, z, w, s, z, s, z)",
        SCALE,
    ),
    *(
        row("uint8[N,3] a, uint8[2,3] b", f"y = QGemm<transB=1>(a, s, z, b, s, z{rest})", SCALE)
        for rest in ("", ", , s, z")
    ),
]
INVALID = [
    (
        row(
            "float[2,16] x, uint8[8,1,16] w, float[8] s", "y = MatMulNBits<K=32, N=8, block_size=32>(x, w, s)"
        ),
        "inner dims",
    ),
    (row(HIDDEN, "y = MultiHeadAttention<num_heads=0>(x, x, x)"), "num_heads"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("NhwcConv<strides=[2,1]>(x, w)", "float32[N, H // 2, W - 2, 6]"),
        ("GroupNorm<groups=2, activation=1>(x, g, g)", "float32[N, H, W, 4]"),
        ("SkipGroupNorm<groups=2, activation=0>(x, g, g, x)", "float32[N, H, W, 4]"),
        ("BiasAdd(t, g, t)", "float32[N, H, 4]"),
    ],
)
def test_types_of_operators_that_only_a_gpu_runs(call, kind):
    graph = row("float[N,H,W,4] x, float[N,H,4] t, float[6,2,3,4] w, float[4] g", f"y = {call}").graph()
    assert str(graph.outputs[0].type) == kind


@pytest.mark.parametrize("cls", [c for c in catalog.built_in() if c.domain == "com.microsoft"])
def test_fields_are_onnxruntimes_attributes(cls):
    schema = next(s for s in get_all_operator_schema() if (s.domain, s.name) == (cls.domain, cls.__name__))
    assert {name for name, _, _ in attribute_fields(cls)} >= schema.attributes.keys()


def test_a_shared_name_finds_the_class_of_its_domain():
    graph = Row(20, "float[2] x", "a = Gelu(x)\n y = com.microsoft.Gelu(a)").graph()
    assert [type(node.op) for node in graph.nodes] == [ops.Gelu, ops.microsoft.Gelu]
