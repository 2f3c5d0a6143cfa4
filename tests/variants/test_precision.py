"""Variants at a lower precision, run in onnxruntime beside their parents."""

import sys

import numpy as np
import onnx
import pytest

import ingest
from ingest import Code
from tests.support.judge import all_nodes
from tests.support.models import exported, model
from tests.support.registries import add, original, refused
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

X = {"x": normal(3, 128, size=1)}
ROWS = {"x": normal(2, 5, 128, size=1)}
IMAGE = {"x": normal(1, 16, 8, 8, size=1)}
IDS = {"x": np.array([[3, -1, 50], [0, 7, 7]])}
W, B = normal(128, 96), normal(96)


def dense(body="y = MatMul(x, w)", opset=17, **weights):
    return model(f"g (float[N, 128] x) => (float[N, M] y) {{ {body} }}", opset, **(weights or {"w": W}))


def on(feed, result, body, opset=17, **weights):
    """A model with the input `x`, and the feed for it."""
    kind = "int64" if feed["x"].dtype.kind == "i" else "float"
    shape = ", ".join(["N", *map(str, feed["x"].shape[1:])])
    return model(f"g ({kind}[{shape}] x) => (float[{result}] y) {{ {body} }}", opset, **weights), feed


def as_constant_node(proto):
    tensor = proto.graph.initializer.pop()
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    return proto


BRANCHES = """s = ReduceSum<keepdims=0>(x) zero = Constant<value=float{0}>() c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[N, 96] p) { p = MatMul(x, w) },
               else_branch = b () => (float[N, 96] q) { n = Neg(x) q = MatMul(n, w) }>"""
LOOP = """trips = Constant<value=int64{3}>()
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N, 128] h) => (bool on, float[N, 128] out) {
        on = Identity(go) p = MatMul(h, w) out = Tanh(p) }>"""
LAYERS = {
    "matmul": (dense(), X),
    "opset-9": (dense(opset=9), X),
    "constant-node": (as_constant_node(dense()), X),
    "odd-sizes": on({"x": normal(3, 77, size=1)}, "N, 45", "y = MatMul(x, w)", w=normal(77, 45)),
    "rows": on(ROWS, "N, 5, 96", "p = MatMul(x, w) y = Add(p, b)", w=W, b=B),
    "turned-rows": on(ROWS, "N, 5, 96", "t = Transpose(w) y = MatMul(x, t)", w=normal(96, 128)),
    "gemm": on(X, "N, 96", "y = Gemm<transB=1>(x, w, b)", w=W.T, b=B),
    "scaled-gemm": on(X, "N, 96", "y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", w=W, b=B),
    "tied": on(IDS, "N, 3, 200", "e = Gather(w, x) t = Transpose(w) y = MatMul(e, t)", w=normal(200, 128)),
    "branches": on(X, "N, 96", BRANCHES, w=W),
    "odd-branches": on({"x": normal(3, 77, size=1)}, "N, 96", BRANCHES, w=normal(77, 96)),
    "loop": on(X, "N, 128", LOOP, w=normal(128, 128)),
}
OTHERS = {
    "on-the-left": on({"x": normal(2, 40, 7)}, "N, 300, 7", "y = MatMul(w, x)", w=normal(300, 40)),
    "batched": on(ROWS, "2, 5, 40", "y = MatMul(x, w)", w=normal(2, 128, 40)),
    "einsum": on(X, "N, 96", 'y = Einsum<equation="ni,io->no">(x, w)', w=W),
    "conv": on(IMAGE, "N, 32, 6, 6", "y = Conv(x, w)", 11, w=normal(32, 16, 3, 3)),
    "grouped-conv": on(IMAGE, "N, 64, 6, 6", "y = Conv<group=4>(x, w)", w=normal(64, 4, 3, 3)),
    "transposed-conv": on(IMAGE, "N, 32, 10, 10", "y = ConvTranspose(x, w)", w=normal(16, 32, 3, 3)),
    "lstm": on(
        ROWS,
        "N, 2, 5, 16",
        'y = LSTM<hidden_size=16, direction="bidirectional">(x, w, r)',
        w=normal(2, 64, 128),
        r=normal(2, 64, 16),
    ),
    "gru": on(
        ROWS, "1, 5, 32", '"", y = GRU<hidden_size=32>(x, w, r)', w=normal(1, 96, 128), r=normal(1, 96, 32)
    ),
    "normalised-weight": on(
        IMAGE, "N, 32, 6, 6", "v = Mul(w, k) y = Conv(x, v)", w=normal(32, 16, 3, 3), k=np.float32(2)
    ),
    "doubles": on(X, "N, 96", "v = Cast<to=1>(w) y = MatMul(x, v)", w=W.astype(float)),
    "table": on(IDS, "N, 3, 128", "y = Gather(w, x)", w=normal(100, 128)),
    "narrow-table": on(IDS, "N, 3, 4, 10", "y = Gather(w, x)", 11, w=normal(100, 4, 10)),
    "columns": on(IDS, "40, N, 3", "y = Gather<axis=1>(w, x)", w=normal(40, 100)),
}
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


@pytest.mark.parametrize(
    ("body", "op_type"),
    [
        ("m = Constant<value=float{-1e9}>() y = Add(p, m)", "Add"),
        ("y = Add(p, mask)", "Add"),
        ("e = Constant<value=float{1e-12}>() a = Abs(p) b = Add(a, e) y = Div(p, b)", "Div"),
        ("y = Mul(p, p)", "Mul"),
        ("y = ReduceSum(p)", "ReduceSum"),
        ("y = Softmax(p)", "Softmax"),
        ("f = Constant<value=float{1000.5}>() a = Mul(p, f) y = Sin(a)", "Mul"),
        ("f = Constant<value=float{300.0}>() a = Mul(p, f) i = Cast<to=7>(a) y = Cast<to=1>(i)", "Mul"),
    ],
)
def test_float16_leaves_what_it_would_spoil(registry, body, op_type):
    mask = np.where(np.arange(300) % 2, np.finfo(np.float32).min, 0).astype(np.float32)
    parent = dense(f"h = MatMul(x, w) p = Relu(h) {body}", w=normal(128, 300), mask=mask)
    parent.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "K"
    variant, _ = derived(registry, parent, compute="float16", check=False)
    assert (result_dtypes(variant, "MatMul"), result_dtypes(variant, op_type)) == (["float16"], ["float32"])
    assert np.isfinite(outputs(variant, X)[0]).all()


def test_float16_casts_only_at_the_ends_of_a_run(registry):
    body = 'c = Conv(x, w) r = Relu(c) y = Resize(r, "", s)'
    parent, feed = on(IMAGE, "N, 32, 8, 8", body, w=normal(32, 16, 3, 3), s=np.float32([1, 1, 4 / 3, 4 / 3]))
    variant, _ = derived(registry, parent, compute="float16")
    assert [node.op_type for node in variant.graph.node] == ["Cast", "Conv", "Relu", "Resize", "Cast"]
    assert error(parent, variant, feed) < 1e-3


@pytest.mark.parametrize("steps", [{"compute": "float16"}, {"weights": "float16"}], ids=str)
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("width", [96, 300])
@pytest.mark.parametrize("centred", ["u = ReduceMean<axes=[-1]>(h) d = Sub(h, u)", "d = Identity(h)"])
@pytest.mark.parametrize(
    ("first", "feed"), [("MatMul(x, w)", ROWS), ("Gather(w, x)", IDS)], ids=["product", "table"]
)
def test_a_normalisation_loads_in_a_default_session(registry, steps, opset, width, centred, first, feed):
    body = f"""h = {first} {centred} two = Constant<value=float{{2}}>() e = Constant<value=float{{1e-5}}>()
        p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) a = Add(v, e) s = Sqrt(a) n = Div(d, s)
        m = Mul(n, gain) y = Add(m, bias)"""
    weights = {"w": normal(128, width), "gain": normal(width, size=1), "bias": normal(width)}
    parent, _ = on(feed, f"N, T, {width}", body, opset, **weights)
    variant, _ = derived(registry, parent, check=False, **steps)
    assert max(error(parent, one, feed) for one in (variant, exported(registry.open("v").graph))) < 2e-3


def test_float16_without_a_product(registry):
    variant, _ = derived(registry, dense("a = Mul(x, w) y = Relu(a)", w=normal(128)), compute="float16")
    assert result_dtypes(variant, "Relu") == ["float16"]


@pytest.mark.parametrize("steps", [{"compute": "float16"}, {"weights": "float16"}])
@pytest.mark.parametrize("size", [1e6, 1e-7])
def test_a_weight_outside_the_range_of_float16_stays(registry, steps, size):
    parent = dense("a = MatMul(x, w) y = MatMul(a, odd)", w=W, odd=normal(96, 96, size=size))
    variant, _ = derived(registry, parent, check=False, **steps)
    assert (stored_dtype(variant, "w"), stored_dtype(variant, "odd")) == ("float16", "float32")


@pytest.mark.parametrize("more", [{}, {"weights": "int8"}])
def test_an_overflow_that_a_cpu_hides_is_found(registry, more):
    weights = {
        "w": normal(128, 96, size=30),
        "up": normal(96, 96, size=300),
        "down": normal(96, 96, size=1e-3),
    }
    body = "a = MatMul(x, w) b = MatMul(a, up) y = MatMul(b, down)"
    variant, record = derived(registry, dense(body, **weights), compute="float16", inputs=X, **more)
    assert result_dtypes(variant, "MatMul") == ["float16", "float32", "float32"]
    assert [kept.weight for kept in record.kept] == ["up", "down"]


def chain_with_a_delicate_layer(count=12, delicate=7):
    """The inputs of 0 hide huge rows of one weight, which leave its others almost no codes."""
    weights = {f"w{i}": normal(128, 128, seed=i, size=128**-0.5) for i in range(count)}
    weights[f"w{delicate - 1}"][:, ::16] = 0
    weights[f"w{delicate}"][::16] *= 500
    nodes = " ".join(f"x{i + 1} = MatMul(x{i or ''}, w{i})" for i in range(count))
    return dense(f"{nodes} y = Identity(x{count})", **weights)


def test_the_costliest_node_goes_up_until_the_bound_holds(registry):
    parent = chain_with_a_delicate_layer()
    assert derived(registry, parent, weights="int8", inputs=X)[1].error > 0.3
    variant, record = derived(registry, parent, weights="int8", inputs=X, max_error=0.05)
    assert error(parent, variant, X) <= 0.05
    assert [str(kept) for kept in record.kept] == ["x8 (w7) in float32 with float16 weights"]
    assert [stored_dtype(variant, f"w{i}") for i in (6, 7, 8)] == ["int8", "float16", "int8"]


def test_int4_goes_up_by_way_of_int8(registry):
    parent = chain_with_a_delicate_layer()
    variant, record = derived(registry, parent, weights="int4", inputs=X, max_error=0.2)
    assert record.error == pytest.approx(error(parent, variant, X), rel=1e-3)
    assert record.error <= 0.2
    assert {stored_dtype(variant, f"w{i}") for i in range(12)} == {"int4", "int8", "float16"}


def test_a_bound_that_cannot_hold(registry):
    add(registry, dense())
    with refused(Code.INACCURATE, "no variant with anything converted stays within 1e-05.*'y' moves by 0.0"):
        derive(registry, weights="int8", max_error=1e-5)
    assert [manifest.name for manifest in registry.list()] == ["m"]


def test_a_node_that_makes_an_output_infinite_goes_up_without_a_bound(registry):
    divisors = np.ones((96, 96), np.float32)
    divisors[:, 0] = 1e-3  # which rounds to 0
    body = "a = MatMul(x, w) row = Gather(divisors, first) y = Div(a, row)"
    weights = {"w": W, "divisors": divisors}
    text = f"g (float[N, 128] x, int64[1] first) => (float[N, 96] y) {{ {body} }}"
    feed = X | {"first": np.array([0])}
    variant, record = derived(registry, model(text, **weights), weights="int8", inputs=feed)
    assert np.isfinite(outputs(variant, feed)[0]).all()
    assert [kept.weight for kept in record.kept] == ["divisors"]


def test_an_error_that_cannot_be_measured_is_not_stated(registry):
    labels = model("g (float[N, 128] x) => (int64[N, 1] y) { p = MatMul(x, w) y = ArgMax<axis=1>(p) }", w=W)
    _, record = derived(registry, labels, weights="int8")
    assert (record.error, record.note.split(";")[0]) == (
        None,
        "not measured, since no output has a finite float other than 0",
    )
    with refused(Code.CANNOT_CHECK, "no output has a finite float"):
        derive(registry, weights="int8", max_error=0.1)
    body = (
        "p = MatMul(x, w) z = Constant<value=float{0}>() c = Greater(p, z) i = NonZero(c) y = Cast<to=1>(i)"
    )
    _, record = derived(
        registry, model(f"g (float[N, 128] x) => (float[2, K] y) {{ {body} }}", w=W), weights="int4"
    )
    assert (record.error, record.note) == (None, "not measured, since rounding changes the shape of 'y'")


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


@pytest.mark.parametrize(
    ("first", "second", "code", "message"),
    [
        ({"weights": "int8"}, {"weights": "int4"}, Code.UNSUPPORTED, "already quantised to int8"),
        ({"weights": "int4"}, {"weights": "float16"}, Code.UNSUPPORTED, "already quantised to int4"),
        ({"compute": "int8"}, {"compute": "float16"}, Code.UNSUPPORTED, "already quantised"),
        ({"weights": "float16"}, {"weights": "float16"}, Code.INVALID_OPTION, "would change nothing"),
        ({"compute": "float16"}, {"compute": "float16"}, Code.INVALID_OPTION, "would change nothing"),
    ],
    ids=str,
)
def test_a_step_that_would_change_nothing(registry, first, second, code, message):
    derived(registry, dense(), **first)
    with refused(code, message):
        derive(registry, "v", "again", **second)


def test_a_model_with_nothing_to_convert(registry):
    add(registry, OTHERS["conv"][0])
    with refused(Code.INVALID_OPTION, "--compute int8 would change nothing, since no product"):
        derive(registry, compute="int8", weights="int8")
    overridable = dense()
    overridable.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))
    add(registry, overridable)
    with refused(Code.INVALID_OPTION, "--enable freeze-inputs"):
        derive(registry, weights="int8")


def test_a_shared_weight_is_in_the_file_once(registry):
    variant, _ = derived(registry, LAYERS["branches"][0], weights="int4")
    assert variant.SerializeToString().count(initializers(variant)["w"].raw_data) == 1


def test_without_onnxruntime(registry, monkeypatch):
    add(registry, dense())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with refused(Code.UNSUPPORTED, r"onnx-ingest\[check\]', or derive with --no-check"):
        derive(registry, weights="int8")
    assert derive(registry, weights="int8", check=False).variant.error is None
    assert derive(registry, dims={"N": 2}).status == "published"


def test_a_parent_that_does_not_load(registry):
    text = "g (float[N, 128] x) => (float[N, 96] y) { p = MatMul(x, w) y = my.Op(p) }"
    add(registry, model(text, domains={"my": 1}, w=W))
    with refused(Code.CANNOT_CHECK, "cannot load the parent.*--no-check"):
        derive(registry, compute="float16")
    assert derive(registry, compute="float16", check=False).manifest.outputs[0].type == "float32[N, 96]"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"z": X["x"]}, "sample 1: the inputs given are z, but the model takes x"),
        ({"x": X["x"].astype(float)}, r"'x' is float32\[N, 128\], but is given float64\[3, 128\]"),
        ({"x": X["x"].T}, r"'x' is float32\[N, 128\], but is given float32\[128, 3\]"),
        (X["x"], "sample 1 must be a dict of arrays by name"),
        (b"text", "cannot read sample 1 as .npz"),
        ("missing.npz", "cannot read missing.npz"),
    ],
)
def test_samples_that_do_not_fit(registry, sample, message):
    add(registry, dense())
    with pytest.raises(ingest.IngestError, match=message):
        derive(registry, weights="int8", inputs=[sample])


@pytest.mark.parametrize("x", [X["x"][:0], X["x"] * np.nan, X["x"] * 0], ids=["empty", "nan", "zeros"])
def test_a_sample_that_shows_nothing_gives_no_error_of_0(registry, x):
    assert derived(registry, dense(), weights="int4", inputs={"x": x})[1].error is None
    with refused(Code.CANNOT_CHECK):
        derive(registry, weights="int4", inputs={"x": x}, max_error=1e-3)


def test_an_attention_stays_in_float32(registry):
    body = (
        "q = MatMul(x, w) t = Transpose<perm=[0, 2, 1]>(q) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, q)"
    )
    variant, _ = derived(registry, on(ROWS, "N, 5, 96", body, w=W)[0], compute="float16")
    assert result_dtypes(variant, "MatMul") == ["float16", "float32", "float32"]


def test_a_mask_in_an_output_hides_no_error(registry):
    mask = np.where(np.arange(96) == 3, -1e9, 0).astype(np.float32)
    masked = dense("p = MatMul(x, w) r = Relu(p) y = Add(r, mask)", w=W, mask=mask)
    assert derived(registry, masked, weights="int4", inputs=X)[1].error > 0.05


def test_a_label_that_changes_is_noted(registry):
    text = "g (float[N, 128] x) => (float[N, 96] p, int64[N, 1] y) { p = MatMul(x, w) y = ArgMax<axis=1>(p) }"
    _, record = derived(registry, model(text, w=W), weights="int4", inputs={"x": normal(200, 128)})
    assert record.note == "on given inputs; the output 'y' differs too, and holds no floats"


@pytest.mark.parametrize("weights", ["int4", "float16"])
@pytest.mark.parametrize(
    "parent",
    [
        on(IDS, "N, 3, 576", "y = Gather(w, x)", w=normal(100, 576))[0],
        on({"x": normal(1, 1024)}, "N, 96", BRANCHES, w=normal(1024, 96))[0],
    ],
    ids=["table", "branches"],
)
def test_scales_are_no_weights(registry, parent, weights):
    derived(registry, parent, weights="int8")
    with refused(Code.UNSUPPORTED, "already quantised"):
        derive(registry, "v", "again", weights=weights)


def test_angles_stay_exact_as_far_back_as_a_layer(registry):
    body = """v = Mul(w, k) h = MatMul(x, v) a = Mul(h, rates) s = ReduceSum<keepdims=0>(x) c = Greater(s, k)
        y = If(c) <then_branch = t () => (float[N, 300] p) { p = Sin(a) },
                   else_branch = e () => (float[N, 300] q) { q = Abs(a) }>"""
    parent = dense(body, w=normal(128, 300), k=np.float32(2), rates=normal(300, size=100))
    variant, _ = derived(registry, parent, weights="float16", check=False)
    assert (stored_dtype(variant, "w"), stored_dtype(variant, "rates")) == ("float16", "float32")


def test_followers_go_up_with_their_product(registry):
    parent = dense("p = MatMul(x, w) y = Relu(p)", w=normal(128, 96, size=1e4))
    variant, _ = derived(registry, parent, compute="float16", inputs=X)
    assert [node.op_type for node in variant.graph.node] == ["Cast", "MatMul", "Relu"]
