"""onnxruntime's attentions and the operators around them, in ONNX's own, against its kernels."""

import numpy as np
import onnx
import pytest

from ingest.codegen import CORE
from tests.support import zoo
from tests.support.expansions import assert_lowers, assert_written_out, drawn, feeds_for, in_dtypes
from tests.support.judge import agree, run
from tests.support.models import exported, model, parse
from tests.support.registries import refused

DIALECTS = [{"to": CORE}, *({"standard": True, "opset": opset} for opset in (13, None, 23))]


def contrib(inputs, line, constants=""):
    outputs, _, call = line.partition(" = ")
    named = ", ".join(filter(None, outputs.replace(" ", "").split(",")))
    text = (
        f"g ({inputs}) => ({named}) {constants and f'<{constants}>'} {{ {outputs} = com.microsoft.{call} }}"
    )
    return model(text, 17, domains={"com.microsoft": 1})


def assert_standard(original, feeds, tolerance=1e-4):
    assert feeds
    for dialect in DIALECTS:
        export = assert_lowers(original, feeds, tolerance=tolerance, **dialect)
        assert [entry.domain for entry in export.opset_import] == [""]


def below(limit, *dims):
    return lambda sizes, rng: rng.integers(0, limit, [sizes.get(dim, dim) for dim in dims])


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("skip", "line"),
    [
        ("b,s,4", "y = SkipLayerNormalization(x, k, g)"),
        ("1,s,4", "y, , , t = SkipLayerNormalization<epsilon=0.1>(x, k, g, h, h)"),
        ("s,4", "y, m, i, t = SkipLayerNormalization(x, k, g, , h)"),
        ("b,s,4", "y, , , t = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, k, g, h)"),
        ("b,s,4", "y, m, i = SkipSimplifiedLayerNormalization(x, k, g)"),
    ],
)
def test_a_normalisation_after_a_skip(dtype, skip, line):
    original = contrib(f"{dtype}[b,s,4] x, {dtype}[{skip}] k, {dtype}[4] g, {dtype}[4] h", line)
    assert_standard(original, feeds_for(original))


IDS = "int32[b,s] i, int32[b,s] m, int32[b,s] p"


@pytest.mark.parametrize(
    ("tables", "line"),
    [
        ("float", "y, n = EmbedLayerNormalization(i, , w, u, , g, h)"),
        ("float", "y, n, t = EmbedLayerNormalization<epsilon=0.1>(i, m, w, u, w, g, h, m, p)"),
        ("uint8", "y, n = QEmbedLayerNormalization(i, m, w, u, w, g, h, m, a, c, c, a, c, z, o, z, o, z)"),
        ("int8", "y, n = QEmbedLayerNormalization(i, , w, u, , g, h, , a, c, , a, c, z, o, , o, z)"),
    ],
)
def test_embeddings_and_their_normalisation(tables, line):
    inputs = f"{IDS}, T[9,4] w, T[7,4] u, T[4] g, T[4] h".replace("T", tables)
    codes = tables.replace("float", "uint8")
    original = contrib(
        inputs, line, f"float a = {{0.5}}, float c = {{0.3}}, {codes} z = {{1}}, {codes} o = {{2}}"
    )
    given = {"i": below(9, "b", "s"), "m": below(2, "b", "s"), "p": below(7, "b", "s")}
    assert_standard(original, feeds_for(original, **given))


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("x", "positions", "width", "settings"),
    [
        ("b,s,16", ("b", "s"), 4, "interleaved=0"),
        ("b,s,16", (1,), 2, "interleaved=1, num_heads=2, rotary_embedding_dim=4"),
        ("b,2,s,8", (1,), 4, "interleaved=1"),
        ("b,2,s,8", ("b", "s"), 2, "num_heads=2, rotary_embedding_dim=4"),
    ],
)
def test_onnxruntimes_rotation(dtype, x, positions, width, settings):
    caches = f"{dtype}[20,{width}] c, {dtype}[20,{width}] d"
    inputs = f"{dtype}[{x}] x, int64[{','.join(map(str, positions))}] p, {caches}"
    original = contrib(inputs, f"y = RotaryEmbedding<{settings}>(x, p, c, d)")
    assert_standard(original, feeds_for(original, p=below(9, *positions)))


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        ("T[b,2,s,8] x, T[b,s,4] c, T[b,s,4] d", "RotaryEmbedding(x, c, d)"),
        (
            "T[b,s,16] x, T[9,2] c, T[9,2] d, int64[b,s] p",
            "RotaryEmbedding(x, c, d, Abs(p), num_heads=2, interleaved=1, rotary_embedding_dim=4)",
        ),
        ("T[b,4,s,2] q, T[b,2,t,2] k, bool[s,t] m", "Attention(q, k, k, m, softcap=2.0)"),
        ("T[b,s,4] q, T[b,t,4] k", "Attention(q, k, k, is_causal=1, q_num_heads=2, kv_num_heads=2)"),
        ("T[b,2,s,2] q, T[b,2,p,2] k", "Attention(q, q, q, None, k, k, is_causal=1, outputs=4)"),
    ],
)
def test_onnxs_own(inputs, formula):
    for original in in_dtypes(inputs, formula, 23):
        assert_written_out(original, feeds := feeds_for(original))
        assert_lowers(original, feeds, opset=13)


@pytest.mark.parametrize(
    ("is_bidirectional", "buckets"),
    [(1, [3, 3, 3, 3, 3, 2, 2, 2, 1, 0, 5, 6, 6, 6, 7]), (0, [7, 7, 6, 6, 5, 4, 3, 2, 1, 0, 0, 0, 0, 0, 0])],
)
def test_t5s_position_bias(is_bidirectional, buckets):
    """onnxruntime has no CPU kernel for it. These are the buckets of the tenth token, by T5's formula."""
    call = f"RelativePositionBias<max_distance=9, is_bidirectional={is_bidirectional}>(table, n, n)"
    original = contrib("float[8,2] table, int64 n", f"y = {call}")
    feed = {"table": np.arange(16, dtype=np.float32).reshape(8, 2), "n": np.array(15)}
    for dialect in ({"standard": True}, {"operators": CORE, "opset": 11}):
        (bias,) = run(exported(parse(original), **dialect), feed)
        assert bias.shape == (1, 2, 15, 15)
        assert bias[0, :, 9].tolist() == [buckets, [8 + bucket for bucket in buckets]]


def lengths(sizes, rng):
    return rng.integers(0, sizes["s"] + 1, sizes["b"])


def ends_and_starts(sizes, rng):
    return np.concatenate([lengths(sizes, rng), rng.integers(0, 2, sizes["b"])])


def kept(*dims):
    """A mask over past and new tokens, whose first row is all padding."""

    def draw(sizes, rng):
        mask = rng.integers(0, 2, [*(sizes[dim] for dim in dims), sizes["s"] + sizes.get("p", 0)])
        mask[:1] = 0
        return mask

    return draw


def over_all_tokens(sizes, rng):
    return rng.standard_normal((1, 2, sizes["s"], sizes["s"] + sizes.get("p", 0)))


PROJECTED = "float[b,s,5] x, float[5,24] w, float[24] c"
PAST = "float[2,b,2,p,4] h"
HEADS = "float[b,s,8] q, float[b,s,8] k, float[b,s,8] v, float[24] c"
PASTS = "float[b,2,p,4] pk, float[b,2,p,4] pv"
CAUSAL = "num_heads=2, unidirectional=1, mask_filter_value=-9.0"
CODES = "uint8[b,s,5] x, int8[5,24] w, float[24] c, float[24] ws, int8[24] wz"


@pytest.mark.parametrize(
    ("inputs", "line", "given"),
    [
        (PROJECTED, "y = Attention<num_heads=2, scale=0.1>(x, w, c)", {}),
        (PROJECTED.replace("float", "float16"), "y = Attention<num_heads=2, unidirectional=1>(x, w, c)", {}),
        (PROJECTED, "y = Attention<num_heads=2, qkv_hidden_sizes=[6,6,12]>(x, w, c)", {}),
        (f"{PROJECTED}, int32[b] m", "y = Attention<num_heads=2>(x, w, c, m)", {"m": lengths}),
        (f"{PROJECTED}, int32[?] m", "y = Attention<num_heads=2>(x, w, c, m)", {"m": ends_and_starts}),
        (
            f"{PROJECTED}, int32[b,?] m, {PAST}",
            "y, z = Attention<num_heads=2, unidirectional=1, mask_filter_value=-3.4028235e38>(x, w, c, m, h)",
            {"m": kept("b")},
        ),
        (
            f"{PROJECTED}, int32[b,s,?] m, float[1,2,s,?] a",
            "y = Attention<num_heads=2, unidirectional=1, mask_filter_value=-3.0>(x, w, c, m, , a)",
            {"m": kept("b", "s"), "a": over_all_tokens},
        ),
        (
            f"{CODES}, int32[b,?] m, {PAST}",
            f"y, z = QAttention<{CAUSAL}>(x, w, c, xs, ws, m, xz, wz, h)",
            {"m": kept("b")},
        ),
        (CODES, "y = QAttention<num_heads=2>(x, w, c, xs, xs)", {}),
        (f"{PROJECTED}, int32[b,1] m", "y = Attention<num_heads=2>(x, w, c, m)", {"m": below(2, "b", 1)}),
        (
            "float[b,s,?] q, float[b,t,?] k",
            "y = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)",
            {
                "q": lambda sizes, rng: rng.random((sizes["b"], sizes["s"], 8)),
                "k": lambda sizes, rng: rng.random((sizes["b"], sizes["t"], 8)),
            },
        ),
        (HEADS, "y, zk, zv = MultiHeadAttention<num_heads=2>(q, k, v, c)", {}),
        (
            "float[b,s,8] q, float[b,t,8] k, float[b,t,6] v, int32[b] m",
            "y = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, , m)",
            {"m": lambda sizes, rng: rng.integers(1, 3, sizes["b"])},
        ),
        (f"{HEADS}, float[b,2,t,4] cached", "y = MultiHeadAttention<num_heads=2>(q, cached, cached, c)", {}),
        (
            f"{HEADS}, {PASTS}, int32[b,?] m, float[1,2,s,?] a",
            f"y, zk, zv = MultiHeadAttention<{CAUSAL}>(q, k, v, c, m, a, pk, pv)",
            {"m": kept("b"), "a": over_all_tokens},
        ),
    ],
)
def test_an_attention_with_padding(inputs, line, given):
    original = contrib(inputs, line, "float xs = {0.02}, uint8 xz = {3}")
    assert_standard(original, feeds_for(original, "bst", **given))


STEPS = {
    "a prompt": (3, 0, [3, 3]),
    "a prompt with padding": (4, 0, [2, 4]),
    "a prompt into a buffer": (3, 8, [3, 1]),
    "one token alone": (1, 0, [1]),
    "the next token": (1, 5, [6, 6]),
    "rows of other lengths": (1, 5, [3, 6]),
    "the next token in a buffer": (1, 9, [2, 7]),
    "a later prompt": (3, 4, [7]),
    "a later prompt in a buffer": (2, 9, [5]),
}
"""The new tokens, the rows that the cache has room for, and the length of each sequence afterwards."""


def grouped_feed(original, tokens, held, ends):
    rng, sizes = np.random.default_rng(0), {"b": len(ends), "s": tokens, "p": held, "t": max(ends)}
    feed = {}
    for port in original.graph.input:
        kind = port.type.tensor_type
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim]
        feed[port.name] = drawn(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), shape, rng)
    feed |= {"last": np.int32(ends) - 1, "total": np.int32(max(ends))[...]}
    return feed | {"at": rng.integers(0, 9, (len(ends), tokens)), "new": np.int32(ends).clip(0, tokens)}


def grouped(settings, operands, dtype="float", outputs="y, zk, zv"):
    inputs = """T[b,s,64] q, T[b,s,32] k, T[b,s,32] v, T[b,s,128] qkv, T[b,2,p,16] pk, T[b,2,p,16] pv,
        int32[b] last, int32 total, T[12,8] cos, T[12,8] sin, int64[b,s] at, T[b,4,s,t] bias, T[4] sink,
        T[16] qn, T[16] kn, int32[b] new"""
    call = f"GroupQueryAttention<num_heads=4, kv_num_heads=2{settings and ', '}{settings}>({operands})"
    return contrib(inputs.replace("T", dtype), f"{outputs} = {call}")


PLAIN = "q, k, v, pk, pv, last, total"


@pytest.mark.parametrize(
    "arguments",
    [
        ("", PLAIN),
        ("scale=0.1, do_rotary=1", "qkv, , , pk, pv, last, total, cos, sin"),
        ("do_rotary=1, rotary_interleaved=1", f"{PLAIN}, cos, sin", "float16"),
        ("do_rotary=1", f"{PLAIN}, cos, sin, at"),
        ("causal=0", PLAIN),
        ("softcap=2.0, smooth_softmax=1", f"{PLAIN}, , , , bias"),
        ("", f"{PLAIN}, , , , , sink"),
        ("qk_output=1, softcap=3.0", f"{PLAIN}, , , , bias", "float", "y, zk, zv, scores"),
        ("qk_output=2", f"{PLAIN}, , , , , sink", "float", "y, zk, zv, scores"),
    ],
)
def test_grouped_queries_with_a_cache(arguments):
    original = grouped(*arguments)
    assert_standard(original, [grouped_feed(original, *step) for step in STEPS.values()])


@pytest.mark.parametrize(
    "arguments", [("local_window_size=2", PLAIN), ("", f"{PLAIN}, , , , , , , , , , new")]
)
def test_grouped_queries_where_padding_has_no_defined_result(arguments):
    original, steps = grouped(*arguments), [step for step in STEPS.values() if min(step[2]) >= step[0]]
    assert_standard(original, [grouped_feed(original, *step) for step in steps])


def test_a_padded_chunk_follows_its_own_past():
    original = grouped("do_rotary=1", f"{PLAIN}, cos, sin, , , , , , , , new")
    feed = grouped_feed(original, 3, 9, [5, 6]) | {"new": np.int32([2, 2])}
    (expected, *_), (found, *_) = run(original, feed), run(exported(parse(original), standard=True), feed)
    assert agree(expected[:, :2], found[:, :2])


def test_grouped_queries_with_normalised_heads():
    """onnxruntime has no CPU kernel for it, so NumPy normalises for one that it has."""
    original = grouped("qk_norm_epsilon=0.5, k_norm_epsilon=2.0", f"{PLAIN}, , , , , , , , qn, kn")
    feed, normalised = grouped_feed(original, *STEPS["a later prompt"]), {}
    for name, epsilon in (("q", 0.5), ("k", 2)):
        heads = feed[name].reshape(1, 3, -1, 16)
        scaled = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * feed[f"{name}n"]
        normalised[name] = scaled.reshape(1, 3, -1)
    found = run(exported(parse(original), standard=True), feed)
    assert agree(run(grouped("", PLAIN), feed | normalised), found)


def test_grouped_queries_without_a_cache():
    original = grouped("", "q, k, v, , , last, total")
    assert_standard(original, [grouped_feed(original, 4, 0, [2, 4])])


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize("dialect", [{"standard": True, "opset": 23}, {"operators": CORE}])
def test_a_cache_that_slides(capacity, dialect):
    original = grouped("sliding_window_cache=1, local_window_size=3, do_rotary=1", f"{PLAIN}, cos, sin")
    export, stride = exported(parse(original), **dialect), capacity - 2
    steps = [(2, [2, 2]), (7, [7, 7]), (2, [7]), (6, [11]), *((1, [end, 4]) for end in range(2, 11))]
    for tokens, ends in steps:
        feed = grouped_feed(original, tokens, capacity, ends)
        (y, *caches), (found, *found_caches) = run(original, feed), run(export, feed)
        assert agree([y], [found])
        for row, end in enumerate(ends):
            while end > capacity:  # the rows after these are unspecified
                end -= stride
            assert agree([c[row, :, :end] for c in caches], [c[row, :, :end] for c in found_caches])


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (grouped("do_rotary=1", PLAIN), "is missing"),
        (grouped("", "q, k, , pk, pv, last, total"), "is missing"),
        (grouped("sliding_window_cache=1", PLAIN), "needs a past and a window"),
        (grouped("", f"{PLAIN}, , , , , , sink, sink"), "must not be quantised"),
        (contrib(HEADS, "y = MultiHeadAttention<num_heads=2>(q)"), "are missing"),
        (contrib(HEADS, "y = MultiHeadAttention<num_heads=2>(q, k)"), "are missing"),
    ],
)
def test_refusals(original, reason):
    with refused("unsupported", reason):
        exported(parse(original), standard=True)


@pytest.mark.zoo
@pytest.mark.parametrize("form", ["fused", "multi-head", "quantised"])
def test_minilm_after_onnxruntimes_optimiser(form, tmp_path):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers import fusion_options, optimizer

    options, path = fusion_options.FusionOptions("bert"), tmp_path / "model.onnx"
    options.use_multi_head_attention = form == "multi-head"
    fused = optimizer.optimize_model(str(zoo.path("minilm")), opt_level=0, optimization_options=options)
    fused.save_model_to_file(str(path))
    if form == "quantised":
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    original, feeds = onnx.load(path), zoo.feeds("minilm")
    attention = {"fused": "Attention", "multi-head": "MultiHeadAttention", "quantised": "QAttention"}[form]
    assert sum(node.op_type == attention for node in original.graph.node) == 6
    feeds[1]["attention_mask"][1, 9:] = 0
    tolerance = zoo.tolerance("minilm-q8" if form == "quantised" else "minilm")
    for dialect in ({"standard": True}, {"to": CORE}):
        assert_lowers(original, feeds, tolerance=tolerance, **dialect)
