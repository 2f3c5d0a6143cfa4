"""Costs against counts made in other ways: by NumPy, by ONNX's own expansions, and on a real run."""

import shutil

import numpy as np
import pytest

import ingest
from ingest import ops
from ingest.cost import cost_of, count_parameters
from ingest.ir import dims
from tests.support.memory import simulated_peak
from tests.support.models import model, parse
from tests.support.node_cases import cases, in_form
from tests.support.registries import add
from tests.support.rewrites import floats

DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3, "custom": 1}


def graph(inputs, body, outputs="y", opset=23, **weights):
    return parse(model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, domains=DOMAINS, **weights))


def bytes_(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 255, shape, np.uint8)


Q = "float s, uint8 z"
MACS = [
    ("float[n,1,3,4] a, float[5,4,6] b", "y = MatMul(a, b)", 2 * 5 * 3 * 4 * 6),
    ("float[4] a, float[n,4,6] b", "y = MatMul(a, b)", 2 * 4 * 6),
    ("float[4,n] a, float[6,4] b", "y = Gemm<transA = 1, transB = 1>(a, b)", 2 * 4 * 6),
    ("uint8[n,4] a, uint8[4,6] b", "y = MatMulInteger(a, b)", 48),
    (f"uint8[n,4] a, uint8[4,6] b, {Q}", "y = QLinearMatMul(a, s, z, b, s, z, s, z)", 48),
    ("float[n,3,4] a, float[n,5,4] b", 'y = Einsum<equation = "...qd,...kd->...qk">(a, b)', 2 * 3 * 5 * 4),
    ("float[n,3] a, float[3,5] b, float[5,7] c", 'y = Einsum<equation = "ij,jk,kl">(a, b, c)', 30 + 70),
    ("float[n,3,9] a, float[3,5] b", 'y = Einsum<equation = "ijx,jk->ik">(a, b)', 30),
    ("float[n,3] a", 'y = Einsum<equation = "ij->ji">(a)', 0),
    ("float[n,4,9,9] x, float[6,2,3,3] w", "y = Conv<group = 2, strides = [2, 2]>(x, w)", 2 * 6 * 16 * 18),
    ("float[n,4,5] x, float[4,3,2] w", "y = ConvTranspose<group = 2, strides = [2]>(x, w)", 2 * 4 * 5 * 6),
    ("uint8[n,4,5] x, uint8[3,4,2] w", "y = ConvInteger(x, w)", 2 * 3 * 4 * 8),
    (f"uint8[n,4,5] x, uint8[3,4,2] w, {Q}", "y = QLinearConv(x, s, z, w, s, z, s, z)", 2 * 3 * 4 * 8),
    (
        "float[7,n,3] x, float[2,20,3] w, float[2,20,5] r",
        'y = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r)',
        7 * 2 * 2 * 4 * 5 * (3 + 5),
    ),
    ("float[n,7,3] x, float[1,15,3] w, float[1,15,5] r", "y = GRU<layout = 1>(x, w, r)", 14 * 3 * 5 * 8),
    (
        "float[n,4,3,8] q, float[n,2,3,8] k, float[n,2,3,6] v, float[n,2,5,8] a, float[n,2,5,6] b",
        'y, c, d = Attention(q, k, v, "", a, b)',
        2 * 4 * 3 * 8 * (8 + 6),
    ),
    (
        "float[4,n,3] a, float[n,4,6] b",
        "y = com.microsoft.FusedMatMul<transA = 1, transBatchA = 1>(a, b)",
        144,
    ),
    ("float[4,n] a, float[4,6] b", "y = com.microsoft.FusedGemm<transA = 1>(a, b)", 48),
    (f"uint8[n,4] a, uint8[6,4] b, {Q}", "y = com.microsoft.QGemm<transB = 1>(a, s, z, b, s, z)", 48),
    ("float[n,4] a, uint8[4,6] b, float s", "y = com.microsoft.DynamicQuantizeMatMul(a, b, s)", 48),
    ("float[n,5,5,4] x, float[6,3,3,4] w", "y = com.microsoft.NhwcConv(x, w)", 2 * 9 * 6 * 36),
    (
        "float[n,32] a, uint8[6,2,8] b, float[12] s",
        "y = com.microsoft.MatMulNBits<K = 32, N = 6, block_size = 16>(a, b, s)",
        2 * 32 * 6,
    ),
    (
        "float[n,3,8] x, float[8,24] w, float[24] b, float[2,n,2,5,4] past",
        'y, p = com.microsoft.Attention<num_heads = 2>(x, w, b, "", past)',
        6 * 8 * 24 + 2 * 6 * 8 * 8,
    ),
    (
        "float[n,3,8] x, uint8[8,24] w, float[24] b, float s",
        "y = com.microsoft.QAttention<num_heads = 2>(x, w, b, s, s)",
        6 * 8 * 24 + 2 * 6 * 3 * 8,
    ),
    ("float[n,3,8] q, float[n,5,8] k", "y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k)", 480),
    ("float[n,3,2,3,4] q", "y = com.microsoft.MultiHeadAttention<num_heads = 2>(q)", 2 * 6 * 3 * 8),
    (
        "float[n,3,64] q, float[n,1,4,16] past, int32[n] seen, int64[7] mask",
        """s = Shape(mask) t = Cast<to = 6>(s)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            q, "", "", past, past, seen, t)""",
        2 * 6 * 7 * 32,
    ),
    (
        "float[n,8] x, float[n,4] r, float[4,16,8] up, float[4,8,16] down",
        'y = com.microsoft.MoE<k = 3>(x, r, up, "", down)',
        2 * 3 * 2 * 128,
    ),
    (
        "float[n,8] x, float[n,4] r, uint8[4,16,4] up, uint8[4,8,8] down, float[4,16] s, float[4,8] t",
        'y = com.microsoft.QMoE<k = 3>(x, r, up, s, "", down, t)',
        2 * 3 * 2 * 128,
    ),
    ("float[n,3] x", "y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0]>(x)", 6),
    ("float[n,3] x", "a = Softmax(x) y = Mul(a, x)", 0),
]


@pytest.mark.parametrize(("inputs", "body", "expected"), MACS, ids=[row[1][:50] for row in MACS])
def test_multiply_accumulates(inputs, body, expected):
    made = graph(inputs, body)
    sized = cost_of(made, {"n": 2})
    assert (sized.macs, sized.uncounted) == (expected, [])
    assert dims.evaluate(cost_of(made).macs, {"n": 2}) == expected


def test_every_node_case_is_counted_and_attention_costs_what_its_expansion_does():
    compared = 0
    for name, case in cases().items():
        if "_expanded" not in name:
            found = cost_of(parse(in_form(case, "static")[0], simplify=False))
            if name.startswith("test_attention_") and (twin := cases().get(f"{name}_expanded")):
                written_out = cost_of(parse(in_form(twin, "static")[0], disable=("attention",)))
                if not written_out.uncounted:
                    assert found.macs == written_out.macs, name
                    compared += 1
            assert found.macs is not None or found.uncounted, name
    assert compared >= 50


PRODUCT = "{0} () => ({0}y) {{ {0}y = MatMul(x, {0}) }}"
STEP = "body = b (int64 i, bool c, float[n,4] v) => (d, u) { d = %s u = MatMul(v, w) }"


def test_an_if_counts_its_dearer_branch():
    body = f"y = If(c) <then_branch = {PRODUCT.format('w')}, else_branch = {PRODUCT.format('v')}>"
    made = graph("bool c, float[n,4] x, float[4,m] v", body, w=floats(4, 6))
    assert [cost_of(made, {"n": 2, "m": m}).macs for m in (1, 9)] == [48, 72]
    assert str(cost_of(made, {"n": 1}).macs) == "max(4 * m, 24)"
    assert cost_of(made).parameters == 24


def test_sizes_decide_a_branch_on_a_shape():
    body = """s = Shape<start = 1>(x) c = Equal(s, one)
        a = If(c) <then_branch = t () => (p) { p = Squeeze(x, one) },
                   else_branch = e () => (q) { q = Neg(x) }>
        y = MatMul(a, w)"""
    made = graph("float[4,n] x", body, one=[1], w=floats(4, 6))
    assert cost_of(made).macs is None
    assert [cost_of(made, {"n": n}).macs for n in (1, 4)] == [24, 96]


def test_a_loop_counts_its_trips():
    body = f'k = Size(t) y = Loop(k, "", x) <{STEP % "Identity(c)"}>'
    assert str(cost_of(graph("float[n,4] x, float[m] t", body, w=floats(4, 4))).macs) == "16 * m * n"
    scan = (
        "y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], body = b (v) => (u) { u = MatMul(v, w) }>"
    )
    assert cost_of(graph("float[3,m,4] x", scan, w=floats(4, 5)), {"m": 7}).macs == 7 * 60


@pytest.mark.parametrize(
    ("body", "operators", "has_peak"),
    [
        (f'y = Loop(k, "", a) <{STEP % "Identity(c)"}>', ["Loop"], True),
        (f"y = Loop(five, yes, a) <{STEP % 'Less(i, k)'}>", ["Loop"], True),
        ("b = Compress<axis = 0>(a, keep) y = MatMul(b, w)", ["Compress", "Linear"], False),
        ("y = custom.Op(a)", ["custom.Op"], False),
    ],
)
def test_what_depends_on_data_is_named(body, operators, has_peak):
    inputs, weights = "float[n,4] x, int64 k, bool[n] keep", {"w": floats(4, 4), "five": 5, "yes": True}
    found = cost_of(graph(inputs, f"a = MatMul(x, w) {body}", **weights), {"n": 2})
    assert (found.macs, found.uncounted, found.peak_bytes is not None) == (32, operators, has_peak)
    assert cost_of(graph(inputs, f"a = Neg(x) {body}", **weights)).macs is None


def test_a_users_class_may_have_a_rule(monkeypatch):
    monkeypatch.setattr(ops.catalog, "_registered", {})

    @ops.register
    class Plain(ops.Op):
        domain = "custom"

        def infer(self, x: ops.Tensor) -> ops.Tensor:
            return x

    @ops.register
    class Dear(Plain):
        def macs(self, x):
            return 3 * x.count

    found = cost_of(graph("float[n,4] x", "a = custom.Dear(x) y = custom.Plain(a)"))
    assert (str(found.macs), found.uncounted) == ("12 * n", ["custom.Plain"])


ROTATION = """c = Gather(cos, i) s = Gather(sin, i) a, b = Split<axis = 1, num_outputs = 2>(x) m = Neg(b)
    t = Concat<axis = 1>(m, a) p = Mul(x, c) q = Mul(t, s) y = Add(p, q)"""
PARAMETERS = {
    "sizes and scalars": (
        "a = Reshape(x, k) b = Mul(a, h) y = Add(b, w)",
        {"k": [-1, 2, 4], "h": np.float32(2), "w": floats(4)},
        4,
    ),
    "one output": ("a = MatMul(x, w) y = Add(a, b)", {"w": floats(8, 1), "b": floats(1)}, 9),
    "tied": ("e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)", {"w": floats(50, 8)}, 400),
    "stored twice": ("a = MatMul(x, w) y = MatMul(a, v)", {"w": floats(8, 8), "v": floats(8, 8)}, 64),
    "per channel": (
        "d = DequantizeLinear(w, s, z) m = MatMul(x, d) e = DequantizeLinear<axis = 0>(b, s) y = Add(m, e)",
        {"w": bytes_(8, 6), "s": floats(6), "z": bytes_(6), "b": np.arange(6, dtype=np.int32)},
        54,
    ),
    "dynamic": (
        """q, xs, xz = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, xz, z) f = Cast<to = 1>(m)
        t = Mul(xs, s) y = Mul(f, t)""",
        {"w": bytes_(8, 6), "s": floats(6), "z": bytes_(6)},
        48,
    ),
    "packed and tied": (
        """r = Reshape(w, k) e = com.microsoft.GatherBlockQuantized<block_size = 16>(r, i, s)
        y = com.microsoft.MatMulNBits<K = 32, N = 100, block_size = 16>(e, w, s)""",
        {"w": bytes_(100, 2, 8), "s": floats(100, 2), "k": [100, 16]},
        3200,
    ),
    "rotary caches": (ROTATION, {"cos": floats(64, 8), "sin": floats(64, 8, seed=1)}, 0),
    "learned positions": ("p = Gather(w, i) y = Add(x, p)", {"w": floats(64, 8)}, 512),
    "a mask": (
        "r = Gather(m, i) c = Cast<to = 9>(r) y = Where(c, x, x)",
        {"m": np.tril(np.ones((8, 8), np.float32))},
        0,
    ),
    "gathered into more": (
        "g = Gather(w, k) r = Reshape(x, s) y = Add(r, g)",
        {"w": floats(9, 2), "k": np.arange(16) % 9, "s": [-1, 16, 2]},
        18,
    ),
    "a class token": ("e = Expand(w, k) y = Concat<axis = 0>(x, e)", {"w": floats(1, 8), "k": [8, 8]}, 8),
    "tiled into the store": ("e = Tile(w, k) y = MatMul(x, e)", {"w": floats(8, 2), "k": [1, 100]}, 16),
    "cut short": ("p = Slice(w, a, b) y = Add(x, p)", {"w": floats(64, 8), "a": [0], "b": [1]}, 512),
    "single elements": (
        "p = Gather(w, a) q = Gather(w, b) m = Mul(x, p) y = Add(m, q)",
        {"w": floats(2), "a": 0, "b": 1},
        2,
    ),
    "split": (
        "a, b = Split<num_outputs = 2>(w) m = MatMul(x, a) y = MatMul(m, b)",
        {"w": floats(16, 8)},
        128,
    ),
    "joined to itself": (
        "c = Concat<axis = 1>(w, v, w) y = MatMul(x, c)",
        {"w": floats(8, 3), "v": floats(8, 2)},
        40,
    ),
    "whole and in part": (
        "p = Gather(w, k) e = Gather(w, i) y = Add(e, p)",
        {"w": floats(50, 8), "k": [3]},
        400,
    ),
    "reshaped and not": ("u = Unsqueeze(w, k) a = Mul(x, u) y = Add(a, w)", {"w": floats(8), "k": [0]}, 8),
    "negated and not": ("u = Neg(w) a = MatMul(x, u) y = MatMul(a, w)", {"w": floats(8, 8)}, 64),
    "filled": ("z = ConstantOfShape(k) y = Concat<axis = 0>(x, z)", {"k": [3, 8]}, 0),
    "a table alone": ("y = Gather(w, i)", {"w": floats(50, 8)}, 400),
}
CAST = "c = Cast<to = 1>(w)"
DEQUANTIZED = {
    "scale": f"{CAST} d = Mul(c, s) m = MatMul(x, d)",
    "scale first": f"{CAST} d = Mul(s, c) m = MatMul(x, d)",
    "divisor": f"{CAST} d = Div(c, s) m = MatMul(x, d)",
    "zero point": f"{CAST} f = Cast<to = 1>(z) u = Sub(c, f) d = Mul(s, u) m = MatMul(x, d)",
    "offset": f"{CAST} u = Mul(c, s) d = Add(u, o) m = MatMul(x, d)",
    "scaled product": f"{CAST} p = MatMul(x, c) m = Mul(p, s)",
    "then a gain": f"{CAST} d = Mul(c, s) p = MatMul(x, d) m = Mul(p, b)",
}
for n in (6, 100, 600):  # all of it is folded, only some, or none
    given = {"w": bytes_(8, n), "z": bytes_(n, seed=1)} | {k: floats(n, seed=ord(k)) for k in "sob"}
    for name, body in DEQUANTIZED.items():
        last = "Relu(m)" if "gain" in name else "Add(m, b)"
        PARAMETERS[f"{name}, {n}"] = (f"{body} y = {last}", given, 9 * n)
for n in (5, 8, 500):
    table, body = floats(n, 8), "e = Gather(w, i) y = MatMul(e, t)"
    other = np.vstack([table[:1], floats(n - 1, 8, seed=1)])
    PARAMETERS[f"stored transposed, {n}"] = (body, {"w": table, "t": table.T}, 8 * n)
    PARAMETERS[f"only starts alike, {n}"] = (body, {"w": table, "t": other.T}, 16 * n)
parts = {f"w{n}": floats(8, 1, seed=n) for n in range(70)}
PARAMETERS["many parts"] = (f"c = Concat<axis = 1>({', '.join(parts)}) y = MatMul(x, c)", parts, 560)
PARAMETERS["sparse"] = (body, {"w": np.eye(500, 8, -9, "f4"), "t": np.eye(8, 500, 77, "f4")}, 8000)


@pytest.mark.parametrize(("body", "weights", "expected"), PARAMETERS.values(), ids=PARAMETERS)
@pytest.mark.parametrize("simplify", [True, False])
def test_parameters(body, weights, expected, simplify):
    proto = model(f"g (float[n,8] x, int64[n] i) => (y) {{ {body} }}", domains=DOMAINS, **weights)
    made = parse(proto, simplify=simplify)
    assert cost_of(made).parameters == count_parameters(made, made) == expected


def test_a_registry_keeps_the_count_without_the_weights(tmp_path):
    registry = ingest.Registry(tmp_path)
    for number, (body, weights, _) in enumerate(PARAMETERS.values()):
        proto = model(f"g (float[n,8] x, int64[n] i) => (y) {{ {body} }}", domains=DOMAINS, **weights)
        add(registry, proto, f"m{number}")
    shutil.rmtree(tmp_path / "values")
    for number, (name, (_, _, expected)) in enumerate(PARAMETERS.items()):
        version = registry.open(f"m{number}")
        assert version.manifest.parameters == version.cost().parameters == expected, name


def test_a_transposed_copy_is_found_without_reading_it(monkeypatch):
    table = floats(500, 8)
    monkeypatch.setattr("ingest.wire.tensors.RangeData.chunks", None)
    made = graph("int64[n] i", "e = Gather(w, i) y = MatMul(e, t)", w=table, t=table.T)
    assert (cost_of(made).parameters, cost_of(made).weight_bytes) == (4000, 32000)


def test_weight_bytes_are_as_stored():
    body, weights, _ = PARAMETERS["packed and tied"]
    assert cost_of(graph("int64[n] i", body, **weights)).weight_bytes == 1600 + 800


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 50), (40, 2)])
def test_the_peak_is_that_of_a_real_run(n, m):
    body = """a = MatMul(x, w) b = Relu(a) t = Transpose<perm = [0, 2, 1]>(b) s = MatMul(a, t)
        h = Cast<to = 10>(s) z = ArgMax(h) c = ReduceSum(s, last) y = Add(x, c)"""
    made = graph("float[n,m,4] x", body, "y, z", w=floats(4, 16), last=[-1])
    sizes = {"n": n, "m": m}
    expected = simulated_peak(made, {"x": floats(n, m, 4)})
    assert cost_of(made, sizes).peak_bytes == dims.evaluate(cost_of(made).peak_bytes, sizes) == expected


def test_the_peak_within_a_branch():
    wide = "t () => (p) { big = Concat<axis = 0>(x, x, x) p = ReduceSum(big) }"
    body = f"y = If(c) <then_branch = {wide}, else_branch = e () => (q) {{ q = Neg(x) }}>"
    assert cost_of(graph("bool c, float[n] x", body), {"n": 10}).peak_bytes == 1 + 40 + 120 + 4


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"q": 1}, "there is no dim 'q'.*n, m"),
        ({"n": -1}, "0 or more"),
        ({"n": 2, "m": 3}, "cannot run.*Add"),
    ],
)
def test_unfit_sizes(sizes, message):
    with pytest.raises(ingest.IngestError, match=message):
        cost_of(graph("float[n] a, float[m] b", "y = Add(a, b)"), sizes)


def test_a_stale_declaration_rules_out_no_sizes():
    text = """g (float[n,4] x) => (y) <float[2,4] t> {
        t = custom.Op(x) y = Concat<axis = 1>(t, x) }"""
    assert cost_of(parse(model(text, domains=DOMAINS)), {"n": 3}).uncounted[-1] == "custom.Op"
