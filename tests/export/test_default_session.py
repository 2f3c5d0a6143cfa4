"""Exports that onnxruntime's optimiser or its kernels would break, against the original."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingest
from tests.support.formulas import build
from tests.support.judge import agree, all_nodes, judge, run, session
from tests.support.models import exported, model, parse, through_json


def floats(*shape, dtype=np.float32):
    return np.random.default_rng([7, *shape]).standard_normal(shape).astype(dtype)


def codes(*shape):
    return np.random.default_rng([3, *shape]).integers(-63, 64, shape).astype(np.int8)


def kinds(proto):
    return [node.op_type for node in all_nodes(proto.graph)]


def by_default(proto, feed):
    return session(proto, optimised=True).run(None, feed)


def faithful(original, opset, feed, **options):
    """The export, which must also give what the original means when it runs in a default session."""
    export = exported(through_json(parse(original, **options)), opset)
    assert judge(original, export, [feed]).faults == []
    assert agree(run(original, feed), by_default(export, feed))
    return export


def pair(x, scale=0.05, zero="int8(1)"):
    return f"DequantizeLinear(QuantizeLinear({x}, {scale}, {zero}), {scale}, {zero})"


@pytest.mark.parametrize("opset", [21, 23])
@pytest.mark.parametrize(
    "formula",
    [
        f"Reshape({pair('x')}, [-1])",
        f"MaxPool({pair('x')}, kernel_shape=[2, 2])",
        f"Slice({pair('x')}, [1], [2], [1])",
        f"Unsqueeze(Identity(Mul({pair('x')}, 1.0)), [0])",
        pair(f"Sigmoid(Transpose({pair('x')}))"),
    ],
)
def test_int8_moves_at_a_chosen_opset(formula, opset):
    for simplify in (True, False):
        faithful(build("float[n,2,4,4] x", formula, 13), opset, {"x": floats(2, 2, 4, 4)}, simplify=simplify)


@pytest.mark.parametrize(
    "formula",
    [
        pair(f"Transpose({pair('x')})"),
        pair("Transpose(Relu(x))"),
        f"Transpose({pair('x', zero='uint8(128)')})",
        "Add(x, Transpose(DequantizeLinear(int8(grid(4, 1)), 0.5, int8(0))))",
    ],
)
def test_a_harmless_neighbour_gets_no_barrier(formula):
    assert "Max" not in kinds(faithful(build("float[n,4] x", formula, 13), 21, {"x": floats(2, 4)}))


@pytest.mark.parametrize(("scale", "stays"), [(0.03, True), (0.05, False)])
def test_two_unlike_quantizations_do_not_come_to_meet(scale, stays):
    original = build("float[8,4] x", pair(f"Reshape({pair('x')}, [8, 4])", scale), 13)
    assert ("Reshape" in kinds(faithful(original, None, {"x": floats(8, 4)}))) == stays


def test_a_barrier_keeps_every_value_and_is_added_once():
    original = build("float[3,4] x, float[3] v", "MatMul(Transpose(x), v)")
    x = np.float32([[-np.inf, np.inf, np.nan, 1], [1, 1, 1, 2], [1, 1, 1, 3]])
    feed = {"x": x, "v": np.ones(3, np.float32)}
    export = exported(parse(exported(parse(original))))
    assert kinds(export) == ["Transpose", "Max", "MatMul"]
    np.testing.assert_array_equal(by_default(export, feed)[0], x.sum(0))


@pytest.mark.parametrize("barrier", ["Max", "Min", "Concat", None])
def test_a_barrier_is_one_of_the_listed_operators(barrier):
    graph = parse(build("float[3,4] x, float[3] v", "MatMul(Transpose(x), v)"))
    feed = {"x": floats(3, 4), "v": floats(3)}
    if barrier is None:
        with pytest.raises(ingest.IngestError, match="add Max to the list"):
            exported(graph, operators=["Transpose", "MatMul"])
    else:
        export = exported(graph, operators=["Transpose", "MatMul", barrier])
        assert kinds(export) == ["Transpose", barrier, "MatMul"]
        assert agree([feed["x"].T @ feed["v"]], by_default(export, feed))


@pytest.mark.parametrize(
    ("formula", "source", "opset"),
    [
        ("MatMul(Neg(Neg(Transpose(x))), v)", 13, None),
        ("MatMul(Reshape(Transpose(x), [4, 3]), v)", 13, "source"),
        ("MatMul(Cast(Transpose(x), to=11), Cast(v, to=11))", 13, None),
        ("MatMul(Softmax(x, axis=0), [1.0, 2.0, 3.0, 4.0])", 13, 11),
        ("Einsum(x, v, equation='ij,i->j')", 13, 11),
    ],
)
def test_a_transposed_matrix_times_a_vector(formula, source, opset):
    faithful(build("float[3,4] x, float[3] v", formula, source), opset, {"x": floats(3, 4), "v": floats(3)})


SPELLED_OUT = """g (float16[n,8] x) => (float[n,8] y) {
    h = Cast<to=1>(x) u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) p = Pow(d, two)
    v = ReduceMean<axes=[-1]>(p) a = Add(v, epsilon) s = Sqrt(a) q = Div(d, s)
    m = Mul(q, gain) y = Add(m, bias) }"""


@pytest.mark.parametrize(("opset", "written"), [(None, 13), (16, 16), (17, 17), (21, 21)])
def test_a_cast_into_a_spelled_out_normalisation(opset, written):
    numbers = {"two": np.float32(2), "epsilon": np.float32(1e-5)}
    original = model(SPELLED_OUT, 13, gain=floats(8), bias=floats(8) + 1, **numbers)
    export = faithful(original, opset, {"x": floats(2, 8, dtype=np.float16)})
    assert (export.opset_import[0].version, "Max" in kinds(export)) == (written, written >= 17)


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("int32", np.int32)])
def test_a_cast_into_a_normalisation_that_is_written_out(name, dtype):
    original = build(f"{name}[n,4] x", "LayerNormalization(Cast(x, to=1), [1.0, 2.0, 3.0, 4.0], [0.5] * 4)")
    faithful(original, 13, {"x": (9 * floats(2, 4)).astype(dtype)})


def quantized_layer(text, opset=13, **weights):
    body = f"""q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {text}
        o = QuantizeLinear(c, step, z) y = DequantizeLinear(o, step, z)"""
    numbers = {"s": np.float32(1 / 32), "step": np.float32(1 / 16), "z": np.uint8(128)}
    return model(f"g (float[n,16,5,5] x) => (float[] y) {{ {body} }}", opset, **numbers, **weights)


@pytest.mark.parametrize("opset", [11, 12])
def test_a_weight_with_uneven_scales_is_not_quantized_again(opset):
    original = quantized_layer(
        "w = DequantizeLinear<axis=0>(k, scales) c = Conv(d, w)",
        k=codes(16, 16, 3, 3),
        scales=np.geomspace(1e-4, 1e-2, 16).astype(np.float32),
    )
    faithful(original, opset, {"x": floats(2, 16, 5, 5)})


@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize("zeros", [None, np.int8([0]), np.int8([-3, 5]), np.uint8([0, 9])])
@pytest.mark.parametrize(("layer", "axis"), [("Conv", 0), ("ConvTranspose", -3)])
def test_a_filter_with_a_scale_for_each_channel_rounds_as_in_the_source(layer, axis, zeros, channels):
    """The batch is so large that a sum in another order would move some output across a step."""
    k = codes(channels, 16, 3, 3) if layer == "Conv" else codes(16, channels, 3, 3)
    given = {} if zeros is None else {"zeros": np.resize(zeros, channels)}
    original = quantized_layer(
        f"w = DequantizeLinear<axis={axis}>({', '.join(['k', 'scales', *given])}) c = {layer}(d, w)",
        k=k if zeros is None or zeros.dtype == np.int8 else np.abs(k).astype(np.uint8),
        scales=np.geomspace(1e-3, 1e-2, channels).astype(np.float32),
        **given,
    )
    export, feed = exported(parse(original), 11), {"x": floats(2000, 16, 5, 5)}
    np.testing.assert_array_equal(by_default(export, feed), run(original, feed))
    assert "Max" not in kinds(export)


FILTER = {"k": codes(16, 16, 3, 3), "scales": np.geomspace(1e-3, 1e-2, 16).astype(np.float32)}
BY_CHANNEL = "w = DequantizeLinear<axis=0>(k, scales)"


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        (
            f"k = QuantizeLinear<axis=0>(real, scales) {BY_CHANNEL} c = Conv(d, w)",
            {"real": floats(16, 16, 3, 3)},
        ),
        (f"{BY_CHANNEL} v = Reshape(w, dims) c = Conv(d, v)", {"k": codes(16, 144), "dims": [16, 16, 3, 3]}),
        (f"{BY_CHANNEL} v = Transpose<perm=[1, 0, 2, 3]>(w) c = Conv(d, v)", {"k": FILTER["k"]}),
    ],
)
def test_a_filter_that_is_computed_rounds_as_in_the_source(text, weights):
    original, feed = quantized_layer(text, scales=FILTER["scales"], **weights), {"x": floats(2000, 16, 5, 5)}
    np.testing.assert_array_equal(by_default(exported(parse(original), 11), feed), run(original, feed))


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("is_quantized_in_graph", [False, True])
@pytest.mark.parametrize("scales", [FILTER["scales"], np.float32(0.013)], ids=["channel", "tensor"])
@pytest.mark.parametrize("code", [ml_dtypes.int4, np.int16])
def test_a_filter_of_a_newer_dtype_rounds_as_in_the_source(code, scales, is_quantized_in_graph, opset):
    text, weights = f"{BY_CHANNEL} c = Conv(d, w)", {"k": (FILTER["k"] // 8).astype(code)}
    if is_quantized_in_graph:
        text = f"k = QuantizeLinear<axis=0>(real, scales, zeros) {text}"
        weights = {"real": floats(16, 16, 3, 3) / 30, "zeros": np.zeros(scales.shape, code)}
    original, feed = quantized_layer(text, 21, scales=scales, **weights), {"x": floats(2000, 16, 5, 5)}
    np.testing.assert_array_equal(by_default(exported(parse(original), opset), feed), run(original, feed))


@pytest.mark.parametrize(("outside", "inside"), [(BY_CHANNEL, ""), ("", BY_CHANNEL)])
def test_a_filter_in_a_subgraph_rounds_as_in_the_source(outside, inside):
    text = f"""{outside}  top = ReduceMax<keepdims=0>(x)  any = Greater(top, s)
        c = If(any) <then_branch = a () => (float[] u) {{ {inside} u = Conv(d, w) }},
                     else_branch = b () => (float[] v) {{ v = Identity(d) }}>"""
    original, feed = quantized_layer(text, **FILTER), {"x": floats(2000, 16, 5, 5)}
    np.testing.assert_array_equal(by_default(exported(parse(original), 11), feed), run(original, feed))


def test_a_filter_is_computed_for_a_list_that_cannot_scale_it():
    original = quantized_layer(f"{BY_CHANNEL} c = Conv(d, w)", **FILTER)
    export = exported(parse(original), 11, operators="QuantizeLinear DequantizeLinear Conv Max")
    assert agree(run(original, feed := {"x": floats(2, 16, 5, 5)}), run(export, feed))


@pytest.mark.parametrize("layer", ["y = Conv(x, w)", "q = QuantizeLinear(x, s) y = MatMul(x, w)"])
def test_any_other_weight_is_left_for_the_runtime_to_fold(layer):
    text = f"g (float[16,16,3,3] x) => (float[] y) {{ {BY_CHANNEL} {layer} }}"
    original = model(text, 13, s=np.float32(1), **FILTER)
    assert "DequantizeLinear" not in kinds(exported(parse(original, simplify=False), 11))


@pytest.mark.parametrize("opset", [None, "source", 11])
def test_folding_does_not_put_a_float_conv_between_quantized_values(opset):
    original = quantized_layer(
        "p = Conv(d, w) e = Sub(p, mean) c = Div(e, spread)",
        w=floats(4, 16, 3, 3),
        mean=floats(4, 1, 1),
        spread=np.float32([2, 4, 8, 16]).reshape(4, 1, 1),
    )
    faithful(original, opset, {"x": floats(2, 16, 5, 5)}, enable=("fold-into-conv",))


def test_a_float_conv_that_the_source_has_between_quantized_values_runs_as_it_did():
    original, feed = quantized_layer("c = Conv(d, w)", w=floats(4, 16, 3, 3) / 9), {"x": floats(2, 16, 5, 5)}
    np.testing.assert_array_equal(by_default(exported(parse(original)), feed), by_default(original, feed))


@pytest.mark.parametrize(
    ("product", "opset"),
    [
        ('y = Einsum<equation="ij,jk->ik">(x, w)', 11),
        ('y = Einsum<equation="ij,kj->ik">(x, w)', 11),
        ("v = Reshape(w, shape) y = MatMul(x, v)", None),
    ],
)
def test_a_dequantized_weight_does_not_come_to_meet_a_product(product, opset):
    text = f"g (float[n,32] x) => (float[n,32] y) {{ w = DequantizeLinear(k, s) {product} }}"
    original = model(text, 13, k=codes(32, 32), s=np.float32(0.1), shape=[32, 32])
    faithful(original, opset, {"x": floats(2, 32)})


@pytest.mark.parametrize(
    "product",
    [
        "Gemm<alpha=2.0>(x, w)",
        "Gemm<transA=1>(x, w)",
        "Gemm<transB=1>(x, w)",
        "Gemm<beta=2.0>(x, w, bias)",
        "Gemm(x, w, s)",
    ],
)
def test_a_gemm_that_the_optimiser_leaves_exact_stays_so_as_a_matmul(product):
    text = f"g (float[32,32] x) => (float[32,32] y) {{ w = DequantizeLinear(k, s) y = {product} }}"
    original = model(text, 13, k=codes(32, 32), s=np.float32(0.1), bias=floats(32))
    export = exported(parse(original), operators="MatMul DequantizeLinear Max Mul Add Transpose")
    assert judge(original, export, [{"x": floats(32, 32)}]).faults == []
    assert kinds(exported(parse(original))) == ["DequantizeLinear", "Gemm"]


@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_dequantized_weight_in_a_subgraph(product, dtype):
    """The inner If, which a pass removes, keeps the source's two nodes apart."""
    kind = "float" if dtype is np.float32 else "float16"
    text = f"""g ({kind}[n,32] x, bool c) => ({kind}[n,16] y) {{
        y = If(c) <else_branch = e () => ({kind}[n,16] u) {{ u = MatMul(x, plain) }},
          then_branch = t () => ({kind}[n,16] v) {{
            w = DequantizeLinear(k, s)  shape = Shape(x)  rank = Size(shape)  always = Cast<to=9>(rank)
            v = If(always) <then_branch = a () => ({kind}[n,16] p) {{ p = {product}(x, w) }},
                            else_branch = b () => ({kind}[n,16] q) {{ q = MatMul(x, plain) }}> }}> }}"""
    original = model(text, k=codes(32, 16), s=dtype(0.1), plain=floats(32, 16, dtype=dtype))
    export = faithful(original, None, {"x": floats(2, 32, dtype=dtype), "c": np.array(True)})
    assert kinds(export).count("If") == 1


@pytest.mark.parametrize("opset", [None, "source", 21, 23])
def test_a_fused_group_norm_keeps_its_variance_beside_a_large_mean(opset):
    plain = "InstanceNormalization(Reshape(x, [0, 2, -1]), [1.0, 1.0], [0.0, 0.0])"
    original = build("float[n,4,8] x", f"Mul(Reshape({plain}, Shape(x)), float32(grid(4, 1)))", 13)
    assert parse(original, enable=("fuse",)).nodes[-1].op.op_type == "GroupNormalization"
    faithful(original, opset, {"x": floats(2, 4, 8) + 1000}, enable=("fuse",))


def test_a_group_norm_of_the_source_stays():
    original = build(
        "float[n,2,8] x", "GroupNormalization(Mul(x, Sigmoid(x)), [1.0] * 2, [0.0] * 2, num_groups=2)"
    )
    assert kinds(exported(parse(original, enable=("fuse",)))) == ["Swish", "GroupNormalization"]


@pytest.mark.parametrize("opset", [None, 13, 16, 19])
@pytest.mark.parametrize(
    "formula",
    [
        "LayerNormalization({x}, Cast([1.1, 2.3, 3.7, 4.9], to=16), Cast([0.3] * 4, to=16))",
        "Reshape({x}, Gather(Shape(x), [1, 0, 2]), allowzero=1)",
        "ReduceLogSumExp({x}, [1])",
        "ReduceLogSumExp({x}, noop_with_empty_axes=1)",
    ],
)
def test_bfloat16_is_written_out_in_float32(formula, opset):
    original = build("float[b,s,4] x", f"Cast({formula.format(x='Cast(x, to=16)')}, to=1)", 18)
    export, feed = exported(parse(original), opset), {"x": floats(2, 3, 4)}
    assert judge(original, export, [feed], tolerance=2**-8).same
    assert agree(run(original, feed), by_default(export, feed), 2**-8)


def test_bfloat16_that_was_made_for_another_runtime_stays():
    original = build("bfloat16[n,4] x", "Gelu(Add(x, x))")
    assert kinds(exported(parse(original))) == ["Add", "Gelu"]


def test_a_dynamically_quantized_model_gets_no_more_fusions():
    text = """g (float[1,2,n,8] q, float[1,2,8,n] k, float[1,n,16] skip) => (uint8[1,n,16] codes, float[] y) {
        shape = Shape(q)  size = Gather(shape, last)  real = Cast<to=1>(size)  root = Sqrt(real)
        scaled = Div(q, root)  scores = MatMul(scaled, k)  weights = Softmax(scores)  mix = MatMul(weights, q)
        length = Abs(shape)  target = Gather(length, order)  sizes = Mul(target, heads)
        rows = Reshape(mix, sizes)  total = Add(rows, skip)  y = LayerNormalization(total, gain, gain)
        codes, scale, zero = DynamicQuantizeLinear(y) }"""
    original = model(text, last=3, order=[0, 2, 3], heads=[1, 1, 2], gain=floats(16))
    original.graph.value_info.append(onnx.helper.make_tensor_value_info("rows", 1, ["a", "b", 16]))
    export = exported(through_json(parse(original)))
    feed = {"q": floats(1, 2, 9, 8), "k": floats(1, 2, 8, 9), "skip": floats(1, 9, 16)}
    assert judge(original, export, [feed]).faults == []
    np.testing.assert_array_equal(by_default(export, feed)[1], by_default(original, feed)[1])
