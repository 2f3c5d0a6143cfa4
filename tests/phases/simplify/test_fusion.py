"""What `fuse` takes, what it leaves, and that the results stay, at the source's opset and at a new one."""

import math

import numpy as np
import pytest

import ingest
from ingest import ops
from tests.support import zoo
from tests.support.judge import judge
from tests.support.models import exported, op_types, parse, through_json
from tests.support.rewrites import feeds, floats, graph_of

LOWEST = float(np.finfo(np.float32).min)
SIZES = [{"n": 2, "m": 5}, {"n": 1, "m": 1}, {"n": 3, "m": 4}]
CONSTANTS = {
    "zero": 0.0,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "half": 0.5,
    "sixth": 1 / 6,
    "eps": 1e-3,
    "root2": math.sqrt(2),
    "over_root2": math.sqrt(0.5),
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
    "minus_half": -0.5,
    "eighth": 0.125,
    "lowest": LOWEST,
    "rough": 1.414,
    "wide_half": [[[[0.5]]]],
    "gamma": floats(8),
    "beta": floats(8, seed=1),
    "last": [-1],
    "first": [1],
    "third": [2],
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "i4": [4],
    "i8": [8],
}


def fused(inputs, body, settings=SIZES, opset=18, tolerance=1e-4, given=None, **weights):
    """The graph after `fuse`, whose exports must give the original's results."""
    words = set(body.translate(str.maketrans("(),", "   ")).split())
    proto = graph_of(
        inputs, body, opset=opset, **{k: v for k, v in (CONSTANTS | weights).items() if k in words}
    )
    graph = through_json(parse(proto, enable=("fuse",)))
    for target in ("source", 23):
        trials = given or feeds(proto, settings)
        assert judge(proto, exported(graph, target), trials, tolerance, rounded=True).faults == []
    return graph


ERF = "a = Div(x, root2) e = Erf(a) g = Add(e, one)"
TANH = "t = Tanh(u) g = Add(one, t) h = Mul(x, half) y = Mul(h, g)"
ACTIVATIONS = [
    (f"{ERF} p = Mul(x, g) y = Mul(p, half)", ops.Gelu()),
    (f"{ERF} p = Mul(half, g) y = Mul(x, p)", ops.Gelu()),
    (f"{ERF} p = Mul(x, g) y = Div(p, two)", ops.Gelu()),
    ("a = Mul(x, over_root2) e = Erf(a) h = Mul(e, half) g = Add(half, h) y = Mul(x, g)", ops.Gelu()),
    (
        f"c = Pow(x, three) k = Mul(c, cubic) s = Add(x, k) u = Mul(s, slope) {TANH}",
        ops.Gelu(approximate="tanh"),
    ),
    (
        f"a = Mul(x, slope) b = Mul(cubic, x) c = Mul(b, x) s = Add(c, one) u = Mul(a, s) {TANH}",
        ops.Gelu(approximate="tanh"),
    ),
    ("s = Sigmoid(x) y = Mul(s, x)", ops.Swish()),
    ("a = Mul(x, two) s = Sigmoid(a) y = Mul(x, s)", ops.Swish(alpha=2.0)),
    ("s = HardSigmoid<alpha=0.1666667>(x) y = Mul(x, s)", ops.HardSwish()),
    ("a = Add(x, three) c = Clip(a, zero, six) p = Mul(x, c) y = Div(p, six)", ops.HardSwish()),
    ("a = Add(x, three) c = Clip(a, zero, six) p = Mul(c, sixth) y = Mul(x, p)", ops.HardSwish()),
]


@pytest.mark.parametrize(("body", "op"), ACTIVATIONS)
def test_activations(body, op):
    assert [node.op for node in fused("float[n,m] x", body).nodes] == [op]


MEAN = "mean = ReduceMean(x, last) d = Sub(x, mean)"
ROOT = "v = ReduceMean(sq, last) ve = Add(v, eps) r = Sqrt(ve)"
AFFINE = "s = Mul(z, gamma) y = Add(s, beta)"
INVERSE = (
    "mean = GlobalAveragePool(x) d = Sub(x, mean) sq = Mul(d, d) v = GlobalAveragePool(sq) ve = Add(v, eps)"
)
INVERSE += " r = Sqrt(ve) i = Reciprocal(r) k = Mul(i, gamma) xk = Mul(x, k)"
NORMALIZATIONS = {
    "pytorch": (f"{MEAN} sq = Pow(d, two) {ROOT} z = Div(d, r) {AFFINE}", "LayerNormalization"),
    "bare": (f"{MEAN} sq = Mul(d, d) {ROOT} y = Div(d, r)", "LayerNormalization"),
    "bias only": (f"{MEAN} sq = Mul(d, d) {ROOT} z = Div(d, r) y = Add(beta, z)", "LayerNormalization"),
    "shared": (
        f"{MEAN} sq = Mul(d, d) {ROOT} z = Div(d, r) s = Mul(z, gamma) y = Add(s, z)",
        "LayerNormalization Mul Add",
    ),
    "tensorflow": (f"{INVERSE} mk = Mul(mean, k) o = Sub(beta, mk) y = Add(xk, o)", "LayerNormalization"),
    "no centre": (f"{INVERSE} neg = Neg(mean) o = Mul(neg, k) y = Add(xk, o)", "LayerNormalization"),
    "flax": (
        """a = ReduceSum<keepdims=0>(x, last) mean = Mul(a, eighth) xx = Mul(x, x)
        b = ReduceSum<keepdims=0>(xx, last) ms = Mul(b, eighth) mm = Mul(mean, mean) w = Sub(ms, mm)
        v = Max(zero, w) vk = Unsqueeze(v, last) ve = Add(vk, eps) i = Pow(ve, minus_half) k = Mul(i, gamma)
        mk = Unsqueeze(mean, last) d = Sub(x, mk) s = Mul(d, k) y = Add(s, beta)""",
        "LayerNormalization",
    ),
    "keras": (
        f"""size = Shape(x) u = Reshape(x, rows) count = Shape<start=1, end=2>(u) ones = Expand(one, count)
        zeros = Expand(zero, count) mean = ReduceMean(u, others) d = Sub(u, mean) flat = Squeeze(mean, others)
        total = ReduceSumSquare<keepdims=0>(d, others) v = Mul(total, eighth)
        b = BatchNormalization<epsilon=0.001>(u, ones, zeros, flat, v) z = Reshape(b, size) {AFFINE}""",
        "LayerNormalization",
    ),
    "llama": (f"sq = Pow(x, two) {ROOT} i = Div(one, r) z = Mul(x, i) y = Mul(gamma, z)", "RMSNormalization"),
    "gemma": (
        f"sq = Mul(x, x) {ROOT} i = Reciprocal(r) z = Mul(x, i) g = Add(one, w) y = Mul(z, g)",
        "Add RMSNormalization",
    ),
    "shifted rms": (f"sq = Pow(x, two) {ROOT} z = Div(x, r) {AFFINE}", "RMSNormalization Add"),
}


@pytest.mark.parametrize(("body", "expected"), NORMALIZATIONS.values(), ids=NORMALIZATIONS)
def test_normalizations(body, expected):
    inputs = "float[n,m,8] x" + (", float[8] w" if "(one, w)" in body else "")
    assert " ".join(op_types(fused(inputs, body, rows=[1, -1, 8, 1], others=[0, 2, 3]))) == expected


def test_a_normalization_of_another_axis_is_done_between_transposes():
    body = f"{MEAN} sq = Pow(d, two) {ROOT} z = Div(d, r) {AFFINE}".replace("last", "first")
    graph = fused("float[n,8,m,3] x", body, gamma=floats(8, 1, 1), beta=floats(1, 8, 1, 1))
    assert op_types(graph) == ["Transpose", "LayerNormalization", "Transpose"]


def test_casts_around_a_normalization_become_its_own():
    body = f"x = Cast<to=1>(h) sq = Pow(x, two) {ROOT} z = Div(x, r) c = Cast<to=10>(z) y = Mul(gamma, c)"
    assert op_types(fused("float16[n,8] h", body, gamma=floats(8).astype(np.float16))) == ["RMSNormalization"]
    body = f"{MEAN} w = Cast<to=11>(d) sq = Mul(w, w) {ROOT} z = Div(w, r) y = Cast<to=10>(z)"
    assert op_types(fused("float16[n,8] x", body, eps=np.array(1e-3))) == ["LayerNormalization"]


GROUPED = (
    "u = Reshape(x, groups) i = InstanceNormalization(u, ones, zeros) size = Shape(x) z = Reshape(i, size)"
)


def test_group_normalization():
    affine = {
        "gamma": floats(8, 1, 1),
        "beta": floats(8, 1, 1, seed=1),
        "groups": [0, 2, -1],
        "zeros": [0.0, 0.0],
    }
    graph = fused("float[n,8,m,3] x", f"{GROUPED} {AFFINE}", ones=[1.0, 1.0], **affine)
    assert op_types(graph) == ["GroupNormalization"] and graph.nodes[0].op.num_groups == 2
    assert "GroupNormalization" not in op_types(
        fused("float[n,8,m,3] x", f"{GROUPED} {AFFINE}", ones=[1.0, 2.0], **affine)
    )


def test_keras_group_normalization():
    body = """size = Shape(x) all = ConstantOfShape<value = float[1] {1}>(size) w = Reshape(all, split)
        u = Reshape(x, split) count = ReduceSum(w, axes) none = Equal(count, zero)
        wu = Mul(w, u) a = ReduceSum(wu, axes) b = Div(a, count) mean = Where(none, zero, b)
        d = Sub(u, mean) sq = Mul(d, d) ws = Mul(w, sq) e = ReduceSum(ws, axes) f = Div(e, count)
        v = Where(none, zero, f) ve = Add(v, eps) r = Sqrt(ve) i = Reciprocal(r) k = Mul(i, gamma)
        uk = Mul(u, k) mk = Mul(mean, k) o = Sub(beta, mk) z = Add(uk, o) y = Reshape(z, size)"""
    weights = {
        "split": [0, 0, 0, 2, 4],
        "axes": [1, 2, 4],
        "gamma": floats(2, 4),
        "beta": floats(2, 4, seed=1),
    }
    for shape in ("n,m,3,8", "2,5,3,8"):
        graph = fused(f"float[{shape}] x", body, **weights)
        assert op_types(graph) == ["Transpose", "GroupNormalization", "Transpose"]


LEFT_ALONE = [
    "a = Div(x, rough) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)",
    f"{ERF} y = Mul(x, g)",
    f"{ERF} p = Mul(x, g) y = Mul(p, wide_half)",
    f"{ERF} p = Mul(x, g) h = Mul(p, half) y = Add(h, e)",
    "s = HardSigmoid(x) y = Mul(x, s)",
    "a = Add(x, two) c = Clip(a, zero, six) p = Mul(x, c) y = Div(p, six)",
    "a = Add(x, one) s = Sigmoid(a) y = Mul(x, s)",
    f"{MEAN} sq = Pow(d, two) v = ReduceMean(sq, last) r = Sqrt(v) re = Add(r, eps) y = Div(d, re)",
    f"{MEAN} sq = Pow(d, two) s = ReduceSum(sq, last) v = Div(s, six) r = Sqrt(v) y = Div(d, r)",
    f"{MEAN} sq = Pow(d, two) {ROOT} y = Div(x, r)",
    f"mean = ReduceMean(x, last) d = Sub(mean, x) sq = Pow(d, two) {ROOT} y = Div(d, r)",
    "sq = Pow(x, two) v = ReduceMean<keepdims=0>(sq, last) r = Sqrt(v) y = Div(x, r)",
    "sq = Pow(x, two) v = ReduceMean(sq, first) r = Sqrt(v) t = Reshape(r, turned) y = Div(x, t)",
    "sq = Pow(x, two) v = ReduceMean(sq, last) r = Sqrt(v) y = Mul(x, r)",
]


@pytest.mark.parametrize("body", LEFT_ALONE)
def test_near_misses_stay(body):
    assert "fuse" not in fused("float[8,8,8] x", body, turned=[8, 8, 1]).passes


def test_float64_keeps_its_precision():
    assert "fuse" not in fused("double[n] x", "s = Sigmoid(x) y = Mul(s, x)").passes
    body = f"x = Cast<to=11>(h) sq = Mul(x, x) {ROOT} z = Div(x, r) y = Cast<to=1>(z)"
    assert "fuse" not in fused("float[n,8] h", body, eps=np.array(1e-3)).passes


def test_the_default_opset_rises_only_if_the_model_still_loads():
    for first, opset in (("Neg", 24), ("RandomNormalLike", 21)):
        proto = graph_of("float[n] w", f"x = {first}(w) s = Sigmoid(x) y = Mul(s, x)")
        export = exported(parse(proto, enable=("fuse",)))
        assert export.opset_import[0].version == opset
        assert judge(proto, export, feeds(proto)).faults == []


def test_fuse_is_off_by_default():
    assert op_types(parse(graph_of("float[n] x", "s = Sigmoid(x) y = Mul(s, x)"))) == ["Sigmoid", "Mul"]


HALVES = "a = Slice(x, i0, i4, last) b = Slice(x, i4, i8, last)"
NEIGHBOURS = "a = Slice(x, i0, i8, last, i2) b = Slice(x, i1, i8, last, i2)"
TABLES = "cos = Cos(both) sin = Sin(both)"
TURN = "xc = Mul(x, cos) ts = Mul(turned, sin) y = Add(xc, ts)"
ROTATE_HALF = f"nb = Neg(b) turned = Concat<axis=-1>(nb, a) {TURN}"
PAIRS = "cos = Cos(f) sin = Sin(f) ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(b, cos) sa = Mul(sin, a)"
PAIRS += " p = Sub(ac, bs) q = Add(bc, sa)"


def woven(result, first, second):
    return f"""{result}1 = Unsqueeze({first}, last) {result}2 = Unsqueeze({second}, last)
        {result}3 = Concat<axis=-1>({result}1, {result}2) {result} = Reshape({result}3, heads)"""


ROTATIONS = {
    "llama": f"both = Concat<axis=-1>(f, f) {TABLES} {HALVES} {ROTATE_HALF}",
    "split": f"both = Concat<axis=-1>(f, f) {TABLES} a, b = Split<axis=-1, num_outputs=2>(x) {ROTATE_HALF}",
    "halves": f"{HALVES} {PAIRS} y = Concat<axis=-1>(p, q)",
    "gpt-j": f"""{woven("both", "f", "f")} {TABLES} {NEIGHBOURS} nb = Neg(b)
        {woven("turned", "nb", "a")} {TURN}""",
    "neighbours": f"{NEIGHBOURS} {PAIRS} {woven('y', 'p', 'q')}",
    "unbound": f"""u = Reshape(x, twos) a = Gather<axis=-1>(u, s0) b = Gather<axis=-1>(u, s1)
        {PAIRS} {woven("y", "p", "q")}""",
}


@pytest.mark.parametrize("shapes", [("n,3,m,8", "1,1,m,4"), ("n,3,m,8", "n,1,m,4"), ("n,m,3,8", "1,m,1,4")])
@pytest.mark.parametrize("body", ROTATIONS.values(), ids=ROTATIONS)
def test_rotations(body, shapes):
    inputs = "float[{}] x, float[{}] f".format(*shapes)
    found = op_types(fused(inputs, body, heads=[0, 0, 0, 8], twos=[0, 0, 0, 4, 2], s0=0, s1=1))
    assert found.count("RotaryEmbedding") == 1 and not {"Mul", "Neg"} & {*found}


@pytest.mark.parametrize("is_repeated", [True, False])
def test_a_stored_table_must_repeat_its_angles(is_repeated):
    table = np.concatenate([floats(40, 4), floats(40, 4, seed=not is_repeated)], -1)
    body = f"cos = Gather(table, at) sin = Gather(other, at) {HALVES} {ROTATE_HALF}"
    graph = fused("float[n,3,m,8] x, int64[m] at", body, table=table, other=1 - table)
    assert ("RotaryEmbedding" in op_types(graph)) == is_repeated


def test_tables_that_come_from_outside_stay():
    assert (
        "fuse"
        not in fused("float[n,3,m,8] x, float[m,8] cos, float[m,8] sin", f"{HALVES} {ROTATE_HALF}").passes
    )


SCORES = "kt = Transpose<perm=[0,1,3,2]>(k) raw = MatMul(q, kt)"
MASKINGS = {
    "lowest": ("s = Mul(raw, half) l = Where(keep, s, lowest)", True),
    "small fill": ("drop = Not(keep) l = Where(drop, fill, raw)", True),
    "fill and mask": ("w = Where(keep, raw, lowest) l = Add(w, mask)", True),
    "bias and fill": ("a = Add(raw, bias) l = Where(keep, a, lowest)", True),
    "two masks": ("a = Add(bias, raw) l = Add(a, mask)", True),
    "floor": ("a = Add(raw, mask) l = Max(a, lowest)", True),
    "small fill and mask": ("w = Where(keep, raw, fill) l = Add(w, mask)", False),
    "no mask at all": ("l = Where(keep, raw, minus_half)", False),
}


def attention_feed(dtype=np.float32, kv_heads=4, hidden=LOWEST):
    """The first rows of the first entry are masked throughout."""
    keep = np.tril(np.ones((2, 1, 5, 5), bool))
    keep[1, :, 3] = False
    mask = np.zeros((2, 1, 1, 5), np.float32)
    mask[0, ..., :2] = hidden
    q, k, v = (
        floats(2, heads, 5, 8, seed=n).astype(dtype) for n, heads in enumerate((4, kv_heads, kv_heads))
    )
    return {"q": q, "k": k, "v": v, "keep": keep, "mask": mask, "bias": floats(1, 4, 5, 5)}


def attention_inputs(dtype="float", kv_heads=4):
    return f"""{dtype}[n,4,m,8] q, {dtype}[n,{kv_heads},m,8] k, {dtype}[n,{kv_heads},m,8] v,
        bool[n,1,m,m] keep, float[n,1,1,m] mask, float[1,4,m,m] bias"""


@pytest.mark.parametrize(("masking", "is_taken"), MASKINGS.values(), ids=MASKINGS)
def test_masks_keep_their_meaning_in_rows_that_they_hide(masking, is_taken):
    body = f"{SCORES} {masking} p = Softmax(l) y = MatMul(p, v)"
    graph = fused(attention_inputs(), body, given=[attention_feed()], fill=-10000.0)
    assert ("Attention" in op_types(graph)) == is_taken != ("Softmax" in op_types(graph))


@pytest.mark.parametrize(
    "masking",
    [
        "w = Cast<to=1>(raw) s = Mul(w, half) l = Add(s, mask)",
        "w = Cast<to=1>(raw) l = Mul(w, half)",
        "w = Where(keep, raw, least) l = Cast<to=1>(w)",
    ],
)
def test_float16_scores(masking):
    body = f"{SCORES} {masking} p = Softmax(l) h = Cast<to=10>(p) y = MatMul(h, v)"
    given, least = [attention_feed(np.float16)], np.array(-65504, np.float16)
    assert "Attention" in op_types(
        fused(attention_inputs("float16"), body, given=given, least=least, tolerance=1e-2)
    )


@pytest.mark.parametrize(("axis", "kv_heads"), [("third", 2), ("first", 4)])
def test_repeated_keys_become_grouped_heads(axis, kv_heads):
    repeats = " ".join(
        f"{x}5 = Unsqueeze({x}, {axis}) {x}e = Expand({x}5, twice) {x}r = Reshape({x}e, size)" for x in "kv"
    )
    body = f"""size = Shape(q) {repeats} {SCORES.replace("(k)", "(kr)")}
        l = Add(raw, mask) p = Softmax(l) y = MatMul(p, vr)"""
    graph = fused(
        attention_inputs(kv_heads=2), body, given=[attention_feed(kv_heads=2)], twice=[1, 2, 2, 1, 1]
    )
    assert [value.shape[1] for value in graph.nodes[-1].inputs[:3]] == [4, kv_heads, kv_heads]
    assert ("Attention" in {node.op_type for node in exported(graph, 23).graph.node}) == (kv_heads == 2)


FUSED_IN_THE_ZOO = {
    "minilm": {"LayerNormalization": 13, "Gelu": 6},
    "minilm-q8": {"LayerNormalization": 13, "Gelu": 6},
    "magika": {"LayerNormalization": 2, "Gelu": 2},
    "ppocr-rec": {"LayerNormalization": 5, "Swish": 7},
    "piper-john": {"Gelu": 24},
    "kokoro": {"Gelu": 12},
}


@pytest.mark.zoo
@pytest.mark.parametrize("name", zoo.NAMES)
def test_published_models(name):
    graph = ingest.parse(zoo.path(name), ingest.Options(enable=("fuse",)))
    expected = FUSED_IN_THE_ZOO.get(name, {})
    assert {op_type: op_types(graph).count(op_type) for op_type in expected} == expected
    # From opset 22 on, onnxruntime has no operator that draws random numbers.
    for target in ("source", 21 if "RandomNormalLike" in op_types(graph) else 23):
        assert zoo.judged(name, exported(graph, target), rounded=True).faults == []
