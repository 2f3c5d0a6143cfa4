"""Linear and Attention, and their way back into an export."""

import ml_dtypes
import numpy as np
import pytest

import ingest
from ingest import ops
from tests.support.judge import agree, assert_faithful, run
from tests.support.models import exported, model, op_types, parse, round_trip, through_json
from tests.support.rewrites import SIZES, assert_becomes, feeds, floats, graph_of

WEIGHTS = {"w": floats(20, 30), "t": floats(30, 20), "b": floats(30), "row": floats(1, 30), "one": floats(1)}
FLAT, DEEP = "float[n,20] x", "float[n,m,20] x"


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "expected", "lowered"),
    [
        (FLAT, "y = Gemm(x, w, b)", "y", "Linear", "Gemm"),
        (FLAT, "y = Gemm<transB=1>(x, t)", "y", "Linear", "Gemm"),
        (FLAT, "p = Gemm<transB=1>(x, t) y = Add(p, b)", "y", "Linear", "Gemm"),
        (FLAT, "y = Gemm(x, w, row)", "y", "Linear", "Gemm"),
        (FLAT, "y = Gemm<beta=2.0>(x, w, row)", "y", "Gemm", "Gemm"),
        (FLAT, "y = Gemm<alpha=2.0>(x, w, b)", "y", "Gemm", "Gemm"),
        (FLAT, "y = Gemm<beta=2.0>(x, w, b)", "y", "Gemm", "Gemm"),
        (FLAT, "y = Gemm(x, w, one)", "y", "Gemm", "Gemm"),
        ("float[20,n] x", "y = Gemm<transA=1>(x, w)", "y", "Gemm", "Gemm"),
        (FLAT, "p = MatMul(x, w) y = Add(b, p)", "y", "Linear", "Gemm"),
        (DEEP, "p = MatMul(x, w) y = Add(p, b)", "y", "Linear", "MatMul Add"),
        ("float[20] x", "p = MatMul(x, w) y = Add(p, b)", "y", "Linear", "MatMul Add"),
        (DEEP, "y = MatMul(x, w)", "y", "Linear", "MatMul"),
        (DEEP, "p = MatMul(x, w) y = Add(p, b)", "y, p", "Linear Add", "MatMul Add"),
        (DEEP, "p = MatMul(x, w) a = Add(p, b) y = Mul(a, p)", "y", "Linear Add Mul", "MatMul Add Mul"),
        (DEEP, "p = MatMul(x, w) y = Add(p, row)", "y", "Linear Add", "MatMul Add"),
        (DEEP, "p = MatMul(x, w) y = Add(p, one)", "y", "Linear Add", "MatMul Add"),
        (DEEP, "u = Transpose(t) p = MatMul(x, u) y = Add(p, b)", "y", "Linear", "Transpose MatMul Add"),
        ("float[30,n] x", "y = MatMul(w, x)", "y", "MatMul", "MatMul"),
    ],
)
def test_linear(inputs, body, outputs, expected, lowered):
    proto = graph_of(inputs, body, outputs, **WEIGHTS)
    graph = assert_becomes(proto, expected, disable=("fold-large",))
    assert " ".join(node.op_type for node in exported(graph).graph.node) == lowered
    if isinstance((node := graph.nodes[0]).op, ops.Linear):
        name = {"in_out": "w", "out_in": "t"}[node.op.layout]
        assert (node.inputs[1].name, node.inputs[1].numpy().tobytes()) == (name, WEIGHTS[name].tobytes())


def test_an_integer_linear_is_exported_without_gemm():
    proto = graph_of("int64[n,2] x", "p = MatMul(x, w) y = Add(p, b)", w=[[1, 2], [3, 4]], b=[5, 6])
    assert [node.op_type for node in exported(assert_becomes(proto, "Linear")).graph.node] == [
        "MatMul",
        "Add",
    ]


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_linear_in_other_floats(name, dtype):
    weights = {key: WEIGHTS[key].astype(dtype) for key in "wb"}
    assert_becomes(graph_of(f"{name}[n,20] x", "p = MatMul(x, w) y = Add(p, b)", **weights), "Linear")


def test_a_source_node_named_linear_is_not_ours():
    graph = through_json(parse(graph_of(FLAT, "y = Linear(x, w)", **WEIGHTS)))
    assert graph.nodes[0].op.is_opaque


QKV = "float[2,3,n,4] q, float[2,3,m,4] k, float[2,3,m,6] v"
TURN = "t = Transpose<perm=[0,1,3,2]>(k)"
SCORES = f"{TURN} s = MatMul(q, t)"
FLAT_QKV = QKV.replace("2,3,", "2,")
FLAT_SCORES = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t)"
REST = "p = Softmax(s) y = MatMul(p, v)"
MASKED = "p = Softmax(z) y = MatMul(p, v)"
GUARDED = "p = Softmax(z) nan = IsNaN(p) safe = Where(nan, zero, p) y = MatMul(safe, v)"
NUMBERS = {"two": 2.0, "five": 5.0, "minus": -1.0, "never": -np.inf, "zero": 0.0}
ATTENTIONS = [
    (QKV, f"{SCORES} {REST}", "Attention", 1),
    (QKV, f"{TURN} r = MatMul(q, t) s = Div(r, five) {REST}", "Attention", 0.2),
    (
        QKV,
        f"a = Mul(two, q) {TURN} u = Mul(t, two) r = MatMul(a, u) s = Div(r, five) {REST}",
        "Attention",
        0.8,
    ),
    (QKV, f"a = Div(k, two) t = Transpose<perm=[0,1,3,2]>(a) s = MatMul(q, t) {REST}", "Attention", 0.5),
    (QKV, f"a = Mul(q, minus) {TURN} s = MatMul(a, t) {REST}", "Mul Attention", 1),
    (QKV.replace("3,m", "1,m"), f"{SCORES} {REST}", "Attention", 1),
    (QKV.replace("3,m,4", "m,3,4"), f"{SCORES.replace('1,3,2', '2,3,1')} {REST}", "Transpose Attention", 1),
    (QKV.replace("m,4", "4,m"), f"s = MatMul(q, k) {REST}", "Transpose Attention", 1),
    (FLAT_QKV, f"{FLAT_SCORES} {REST}", "Attention", 1),
    (f"{FLAT_QKV}, float[2,n,m] mask", f"{FLAT_SCORES} z = Add(s, mask) {MASKED}", "Unsqueeze Attention", 1),
    (f"{QKV}, float[n,1] mask", f"{SCORES} z = Add(s, mask) {MASKED}", "Shape Expand Attention", 1),
    (
        f"{FLAT_QKV}, bool[2,n,1] mask",
        f"{FLAT_SCORES} z = Where(mask, never, s) {GUARDED}",
        "Not Shape Expand Unsqueeze Attention",
        1,
    ),
    (f"{QKV}, float[2,1,n,m] mask", f"{SCORES} z = Add(mask, s) {MASKED}", "Attention", 1),
    (f"{QKV}, bool[n,m] mask", f"{SCORES} z = Where(mask, s, never) {GUARDED}", "Attention", 1),
    (f"{QKV}, bool[n,m] mask", f"{SCORES} z = Where(mask, never, s) {GUARDED}", "Not Attention", 1),
    (QKV, f"{SCORES} a = Cast<to=11>(s) b = Softmax(a) p = Cast<to=1>(b) y = MatMul(p, v)", "Attention", 1),
]


@pytest.mark.parametrize(("inputs", "body", "expected", "scale"), ATTENTIONS)
@pytest.mark.parametrize("simplify", [True, False])
def test_attention_is_exported_as_it_came(inputs, body, expected, scale, simplify):
    proto = graph_of(inputs, body, opset=17, **NUMBERS)
    graph = assert_becomes(proto, expected, simplify=simplify)
    match graph.nodes[-1].op:
        case ingest.ops.Attention(scale=found):
            assert found == pytest.approx(scale)
        case other:
            pytest.fail(f"{other} is no Attention")
    export = exported(graph)
    assert (export.opset_import[0].version, len(export.graph.node)) == (21, len(proto.graph.node))
    assert {one.name for one in export.graph.initializer} <= {i for n in export.graph.node for i in n.input}
    for feed in feeds(proto, SIZES[:3]):
        assert np.array_equal(run(proto, feed), run(export, feed))


@pytest.mark.parametrize(("inputs", "body"), [row[:2] for row in ATTENTIONS if "Cast" not in row[1]])
def test_a_consumer_may_take_it_for_the_standard_operator(inputs, body):
    proto = graph_of(inputs, body, opset=23, **NUMBERS)
    graph = parse(proto)
    node = graph.nodes[-1]
    node.op = ops.Attention(
        **{a.name: a.value for a in node.op.attributes() if hasattr(ops.Attention, a.name)}
    )
    standard = exported(graph)
    assert standard.graph.node[-1].op_type == "Attention"
    for feed in feeds(proto, SIZES[:3]):
        assert agree(run(proto, feed), run(standard, feed))


def test_layers_share_a_mask_whose_length_has_another_name():
    second = "u = MatMul(y, t2) w = Add(u, mask) r = Softmax(w) out = MatMul(r, k)"
    body = f"{SCORES} z = Add(s, mask) {MASKED} t2 = Transpose<perm=[0,1,3,2]>(v) {second}"
    proto = graph_of(f"{QKV.replace('6', '4')}, float[2,1,n,total] mask", body, "out")
    sizes = [{"n": 2, "m": 5, "total": 5}, {"n": 2, "m": 5, "total": 1}, {"n": 1, "m": 1, "total": 1}]
    graph = assert_becomes(proto, "Shape Expand Attention Attention", sizes)
    assert len(exported(graph).graph.node) == len(proto.graph.node)


@pytest.mark.parametrize(
    ("given", "before", "outputs", "lowered"),
    [
        (
            "2,n,1",
            "mask = Not(given) n = Shape<start=-2, end=-1>(v)",
            "y, mask, n",
            "Not Shape Transpose MatMul",
        ),
        ("2,1,n,m", "mask = Squeeze(given, one)", "y", "Transpose MatMul Squeeze"),
    ],
)
def test_an_export_keeps_the_steps_of_a_mask_that_it_needs(given, before, outputs, lowered):
    body = f"{before} {FLAT_SCORES} z = Where(mask, s, never) {GUARDED}"
    proto = graph_of(f"{FLAT_QKV}, bool[{given}] given", body, outputs, one=[1], **NUMBERS)
    graph = parse(proto)
    assert op_types(graph)[-1] == "Attention"
    assert " ".join(node.op_type for node in exported(graph).graph.node).startswith(f"{lowered} Where")
    assert_faithful(proto, *feeds(proto))


def test_a_constant_mask_for_each_batch_entry_costs_an_export_no_node():
    inputs = "float[2,3,4] q, float[2,4,5] t, float[2,5,6] v"
    body = f"s = MatMul(q, t) z = Add(s, mask) {MASKED}"
    proto = graph_of(inputs, body, mask=np.arange(10, dtype=np.float32).reshape(2, 1, 5))
    graph = assert_becomes(proto, "Transpose Attention")
    assert len(exported(graph).graph.node) == len(proto.graph.node)


def test_bfloat16_is_coalesced():
    """onnxruntime has no product of these, so the export is held against the source's own nodes."""
    half = np.array(0.5, ml_dtypes.bfloat16)
    body = f"{TURN} r = MatMul(q, t) s = Mul(r, half) {REST} out = Gemm(x, w)"
    inputs = f"{QKV}, float[n,20] x".replace("float", "bfloat16")
    proto = graph_of(inputs, body, "y, out", half=half, w=WEIGHTS["w"].astype(half.dtype))
    graph = through_json(parse(proto))
    assert (op_types(graph), graph.nodes[0].op.scale) == (["Attention", "Linear"], 0.5)
    export = exported(graph)
    assert [node.op_type for node in export.graph.node] == [
        "Transpose",
        "MatMul",
        "Mul",
        "Softmax",
        "MatMul",
        "Gemm",
    ]
    assert half.tobytes() in [one.raw_data for one in export.graph.initializer]


def test_half_floats_are_scaled_before_they_can_overflow():
    body = f"a = Mul(q, tiny) {TURN} s = MatMul(a, t) {REST}"
    graph = assert_becomes(
        graph_of(QKV.replace("float", "float16"), body, tiny=np.array(0.01, np.float16)), "Attention"
    )
    assert [node.op_type for node in exported(graph).graph.node][:3] == ["Mul", "Transpose", "MatMul"]


def test_a_fully_masked_row_stays_what_it_was():
    proto = graph_of(f"{QKV}, float[n,m] mask", f"{SCORES} z = Add(s, mask) {MASKED}")
    (feed,) = feeds(proto, SIZES[:1])
    feed["mask"][0] = -np.inf
    assert parse(proto).nodes[0].op.zeroes_nan is False
    assert np.array_equal(run(proto, feed), run(round_trip(proto), feed), equal_nan=True)


@pytest.mark.parametrize(
    ("inputs", "body", "outputs"),
    [
        (QKV, f"{SCORES} {REST}", "y, p"),
        (QKV, f"{SCORES} {REST}", "y, s"),
        (QKV, f"{SCORES} p = Softmax<axis=2>(s) y = MatMul(p, v)", "y"),
        (QKV.replace("2,3,n", "1,3,n"), f"{SCORES} {REST}", "y"),
        (f"{QKV.replace('m,6', '5,6')}, float[5] mask", f"{SCORES} z = Add(s, mask) {MASKED}", "y"),
        (f"{QKV}, float[5,m] mask", f"{SCORES} z = Add(s, mask) {MASKED}", "y"),
        (f"{QKV}, float[5,1,1,n,m] mask", f"{SCORES} z = Add(s, mask) {MASKED}", "y"),
        (f"{QKV}, bool[n,m] mask", f"{SCORES} z = Where(mask, s, minus) {MASKED}", "y"),
    ],
)
def test_what_is_not_attention(inputs, body, outputs):
    proto = graph_of(inputs, body, outputs, **NUMBERS)
    assert_becomes(proto, " ".join(node.op_type for node in proto.graph.node))


def test_the_standard_operator_is_exported_as_itself():
    proto = model(f"g ({QKV}) => (y) {{ y = Attention(q, k, v) }}", 23)
    assert op_types(parse(proto)) == [node.op_type for node in round_trip(proto).graph.node] == ["Attention"]
