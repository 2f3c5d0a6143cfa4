"""No rewrite rests on what a source only declared, or on data that may be empty."""

import numpy as np
import pytest

from ingest.ir import dims
from tests.support.judge import assert_faithful, judge, run, session
from tests.support.models import (
    model,
    op_types,
    output_types,
    parse,
    refusal,
    round_trip,
    through_json,
    warning_codes,
)
from tests.support.rewrites import floats

MICROSOFT = {"com.microsoft": 1}
PAST, NEW = dims.symbol("past"), dims.symbol("new")


def renamed(proto, **names):
    """Give input dims names that the text form cannot spell."""
    for info in proto.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    return proto


def assert_same_outputs(proto, *feeds):
    """Also with the runtime's optimiser on, the export gives what the original gives without."""
    export = round_trip(proto)
    assert judge(proto, export, feeds).same
    for feed in feeds:
        for found, expected in zip(
            session(export, optimised=True).run(None, feed), run(proto, feed), strict=True
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


BRANCHES = """If(c) <then_branch = a () => (float[] u) {{ {} }},
                     else_branch = b () => (float[] v) {{ {} }}>"""
AFTER_A_STALE_BATCH = {
    "target": "s = Shape(t) b = Gather(s, zero) w = Concat<axis=0>(b, rest) y = Reshape(t, w)",
    "later": "r = Relu(t) s = Size(r) f = Cast<to=1>(s) y = Mul(r, f)",
    "reduction": "y = ReduceSum(t, zero)",
    "slice": "y = Slice(t, zero, one, zero)",
    "branch": "y = " + BRANCHES.format("s = Shape(t) u = Cast<to=1>(s)", "v = Cast<to=1>(zero)"),
    "loop": """y = Loop(two, c, t) <body = b (int64 i, bool go, float[] h) => (bool on, float[] u) {
        on = Identity(go) s = Size(h) f = Cast<to=1>(s) u = Add(h, f) }>""",
}


@pytest.mark.parametrize("nodes", AFTER_A_STALE_BATCH.values(), ids=AFTER_A_STALE_BATCH)
def test_a_stale_batch_after_an_opaque_operator_changes_no_output(nodes):
    text = f"""g (float[n,2,2] x, bool c) => (float[] y) <float[1,2,2] t> {{
        t = com.microsoft.Inverse(x) {nodes} }}"""
    proto = model(text, 17, 8, MICROSOFT, zero=[0], one=[1], two=2, rest=[-1])
    feeds = [{"x": floats(n, 2, 2), "c": np.array(True)} for n in (1, 3)]
    if "Shape" in nodes or "Size" in nodes:
        assert_same_outputs(proto, *feeds)
    assert judge(proto, round_trip(proto), feeds).same


@pytest.mark.parametrize("nodes", ["y = Transpose(t)", "y = Softmax<axis=0>(t)", "y = Flatten<axis=0>(t)"])
def test_a_stale_rank_changes_no_output(nodes):
    text = f"g (float[] x) => (float[] y, int64[?] z) <float[n] t> {{ t = Squeeze(x) {nodes} z = Shape(y) }}"
    proto = model(text, 11)
    assert judge(proto, round_trip(proto), [{"x": floats(1, 3)}, {"x": floats(2, 3)}]).same


GROWING = """Loop<body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
    d = Identity(c)  w = Unsqueeze<axes=[0]>(v) }>(n, yes, x)"""


@pytest.mark.parametrize(
    "nodes",
    [
        f"y = {GROWING}",
        f"t = {GROWING} y = Neg(t)",
        f"""go = Greater(n, zero)  y = If(go) <then_branch = t () => (float[] p) {{ p = {GROWING} }},
            else_branch = e () => (float[] q) {{ q = Unsqueeze<axes=[0]>(x) }}>""",
    ],
)
def test_a_declared_rank_is_not_taken_where_a_loop_changes_it(nodes):
    proto = model(f"g (float[2] x, int64 n) => (float[?,?] y) {{ {nodes} }}", 11, yes=True, zero=0)
    assert parse(proto).outputs[0].shape is None
    assert_faithful(proto, *({"x": floats(2), "n": np.array(n)} for n in (1, 2, 0)))


def test_declared_shapes_are_stated_through_subgraphs_and_marked_as_unproven():
    proto = model(
        f"""g (float[n,2] x, bool c, int64 k) => (float[] y, float[] z, float[] w) <float[n,5] t> {{
            t = custom.Op(x)  y = {BRANCHES.format("u = Relu(t)", "v = Neg(t)")}  w = Neg(x)
            z = Loop(k, c, t) <body = b (int64 i, bool go, float[] h) => (bool on, float[] u) {{
                on = Identity(go) u = Concat<axis=1>(h, h) }}>
        }}""",
        domains={"custom": 1},
    )
    graph = through_json(parse(proto))
    y, z, w = graph.outputs
    assert (str(y.type), str(y.proven), w.proven) == ("float32[n, 5]", "float32[...]", None)
    assert z.shape[0] == dims.symbol("n") and not dims.is_resolved(z.shape[1])
    assert [
        d.dim_param or d.dim_value for d in round_trip(proto).graph.output[0].type.tensor_type.shape.dim
    ] == ["n", 5]


def test_a_stale_shape_that_a_later_node_contradicts_refuses_nothing():
    text = "g (float[n] x) => (float[] y) <float[2] t> { t = custom.Op(x) y = Add(t, w) }"
    graph = parse(model(text, domains={"custom": 1}, w=floats(3)))
    assert (op_types(graph), warning_codes(graph)) == (["Op", "Add"], ["stale-type"])


def test_the_names_in_an_opaque_operators_body_are_its_own():
    text = """g (float[n,4] x) => (float[] y) {
        y = custom.Search<body = b (float[n,4] i) => (int64[2] o) { o = Shape(i) }>(x) }"""
    proto = model(text, domains={"custom": 1})
    (body,) = parse(proto).nodes[0].op.subgraphs()
    assert op_types(body) == ["Shape"] and not dims.is_resolved(body.inputs[0].shape[0])
    (written,) = round_trip(proto).graph.node[0].attribute[0].g.input
    assert written.type.tensor_type.shape.dim[1].dim_value == 4


def test_the_empty_shape_of_a_constant_is_no_stale_type():
    text = "g (float[n,4] x) => (float[] y) <int64 s> { s = Constant<value_ints=[-1,2]>() y = Reshape(x, s) }"
    assert output_types(parse(model(text), strict=True)) == ["float32[2 * n, 2]"]


def test_the_members_of_a_sequence_may_differ():
    text = """g (seq(float[?]) xs) => (int64[1] z, float[?] y) {
        a = SequenceAt(xs, i0) b = SequenceAt(xs, i1) s = Shape(a) t = Shape(b) z = Sub(s, t)
        y = ConcatFromSequence<axis=0>(xs) }"""
    proto, feed = model(text, 13, i0=0, i1=1), {"xs": [floats(5), floats(2)]}
    assert_faithful(proto, feed)
    named = parse(model(text.replace("seq(float[?])", "seq(float[n])"), 13, i0=0, i1=1))
    assert str(named.inputs[0].type) == "sequence<float32[n]>" and "Sub" in op_types(named)


@pytest.mark.parametrize("name", ["-1", "None", "*", "dynamic"])
def test_dims_named_by_a_placeholder_may_differ(name):
    text = """g (float[1,1,a,b] x) => (float[1,1,?,?] y) {
        s = Shape(x) h = Gather(s, two) w = Gather(s, three) hh = Div(h, two) ww = Div(w, two)
        z = Concat<axis=0>(ones, hh, ww) y = Resize(x, "", "", z) }"""
    proto = renamed(model(text, 13, two=[2], three=[3], ones=[1, 1]), a=name, b=name)
    assert_faithful(proto, {"x": floats(1, 1, 4, 8)})
    assert output_types(parse(proto, dims={name: 6})) == ["float32[1, 1, 3, 3]"]


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("v = Transpose(kept) w = Concat<axis=0>(k, rest) y = Reshape(v, w)", "Concat Reshape"),
        ("w = Concat<axis=0>(rest, k) y = Reshape(kept, w)", "Concat Reshape"),
        (
            "j = Sub(k, one) w = Concat<axis=0>(j, four) c = Slice(kept, one, far) y = Reshape(c, w)",
            "Compress Slice",
        ),
        ("w = Concat<axis=0>(k, two, two) y = Reshape(kept, w)", "Compress Reshape"),
    ],
)
def test_a_reshape_entry_that_depends_on_data_may_be_zero(nodes, left):
    text = f"""g (float[n,4] x) => (float[] y) {{
        m = ReduceMax<axes=[1], keepdims=0>(x) g = Greater(m, t) kept = Compress<axis=0>(x, g)
        s = Shape(kept) k = Gather(s, zero) {nodes} }}"""
    proto = model(text, 13, t=np.float32(0), zero=[0], one=[1], two=[2], four=[4], far=[9], rest=[-1])
    assert_faithful(proto, {"x": np.abs(floats(3, 4))}, {"x": -np.abs(floats(3, 4))})
    assert op_types(parse(proto))[-2:] == left.split()


def decoder(total, new="new", past="past"):
    text = """g (float[a] cache, float[b] x, float[c] mask) => (float[] y, int64[1] z) {
        k = Concat<axis=0>(cache, x) y = Add(k, mask) s = Shape(mask) t = Shape(k) z = Sub(s, t) }"""
    return renamed(model(text), a=past, b=new, c=total)


def step(*sizes):
    return {name: floats(size) for name, size in zip(("cache", "x", "mask"), sizes, strict=True)}


def test_an_input_dim_may_be_an_expression_of_the_others():
    proto = decoder("past+new")
    graph = through_json(parse(proto))
    assert graph.inputs[2].shape == graph.outputs[0].shape == (PAST + NEW,)
    assert_faithful(proto, step(2, 3, 5), step(0, 1, 1))
    assert round_trip(proto).graph.input == proto.graph.input
    assert_same_outputs(proto, step(2, 3, 1))  # a caller need not keep to it


@pytest.mark.parametrize(
    ("total", "sizes", "expected"),
    [
        ("past + new", {"past": 2, "new": 3}, 5),
        ("past + new", {"new": 1}, PAST + 1),
        ("past + new", {"past + new": 1}, 1),
        ("2*new - 1", {}, 2 * NEW - 1),
        ("floor(past/2) + Max(new, 1)", {"past": 5, "new": 0}, 3),
        ("ceiling(past/2)", {"past": 5}, 3),
        ("past + other", {"past": 5}, dims.symbol("past + other")),
        ("past ** 99999999", {"past": 5}, dims.symbol("past ** 99999999")),
        ("exit(past, new)", {}, dims.symbol("exit(past, new)")),
    ],
)
def test_fixed_dims_decide_an_expression(total, sizes, expected):
    proto = decoder(total)
    del proto.graph.node[1], proto.graph.output[0]
    graph = parse(proto, dims=sizes)
    assert (graph.inputs[2].shape, graph.warnings) == ((expected,), [])


def test_dims_that_leave_an_expression_no_size_are_refused():
    assert refusal(decoder("past - new"), dims={"past": 1, "new": 2}).code == "invalid-option"


def test_optimums_name_for_one_more_token_binds_nothing():
    proto = decoder("past_sequence_length + 1", "sequence_length", "past_sequence_length")
    assert_faithful(proto, step(2, 3, 5))
    assert_faithful(proto, step(2, 3, 5), dims={"past_sequence_length": 2, "sequence_length": 3})


@pytest.mark.parametrize("move", ["Reshape(w, shape)", "Transpose(w)"])
def test_a_tied_weight_is_exported_once(move):
    weight = floats(256, 128)
    text = f"g (int64[n] i) => (float[] a, float[] b) {{ v = {move} a = Gather(v, i) b = {{}} }}"
    for other, nodes in (("Gather(w, i)", 3), ("Cast<to=1>(i)", 2)):
        proto = model(text.replace("{}", other), w=weight, shape=[128, 256])
        export = round_trip(proto)
        assert len(export.graph.node) == nodes
        assert export.ByteSize() < 1.1 * weight.nbytes
        assert_faithful(proto, {"i": np.array([1, 5])})
