import numpy as np
import pytest

from ingest.ir.summary import summarize
from tests.support.judge import assert_faithful, run
from tests.support.models import model, op_types, output_types, parse, refusal, round_trip, warning_codes


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def both_ways(**feed):
    return [feed | {"c": np.array(choice)} for choice in (True, False)]


def branching(then, otherwise, inputs="float[2,3] x", before="", output="float[] y", **weights):
    return model(
        f"""g ({inputs}, bool c) => ({output}) {{ {before}
            y = If(c) <then_branch = t () => (float[] a) {{ {then} }},
                       else_branch = e () => (float[] b) {{ {otherwise} }}>
        }}""",
        **weights,
    )


@pytest.mark.parametrize(
    ("otherwise", "kind"),
    [
        ("b = Neg(x)", "float32[2, 3]"),
        ("b = Concat<axis=1>(x, x)", "float32[2, unk0]"),
        ("b = ReduceSum<keepdims=0>(x)", "float32[...]"),
    ],
)
def test_an_if_gives_what_both_branches_share(otherwise, kind):
    proto = branching("a = Relu(x)", otherwise)
    assert output_types(parse(proto)) == [kind]
    assert_faithful(proto, *both_ways(x=floats(2, 3)))


def test_a_declared_rank_does_not_override_branches_that_differ():
    proto = branching("a = Relu(x)", "b = ReduceSum<keepdims=0>(x)", output="float[2,3] y")
    assert output_types(parse(proto)) == ["float32[...]"]


@pytest.mark.parametrize("nodes", ["y = Squeeze(x)", "s = Squeeze(x) r = Relu(s) y = Add(r, s)"])
def test_a_declared_rank_does_not_override_a_squeeze_that_may_drop_the_batch(nodes):
    proto = model(f"g (float[n,3,1] x) => (float[n,3] y) {{ {nodes} }}")
    assert output_types(parse(proto)) == ["float32[...]"]
    assert_faithful(proto, {"x": floats(1, 3, 1)}, {"x": floats(2, 3, 1)})


def test_a_branch_that_cannot_run_is_no_error_while_the_other_can():
    graph = parse(branching("a = Relu(x)", "m = MatMul(x, x) b = Neg(m)"))
    assert output_types(graph) == ["float32[2, 3]"]
    assert "MatMul" in graph.nodes[0].op.else_branch.fault
    assert "no branch can run" in refusal(branching("a = MatMul(x, x)", "b = MatMul(x, x)")).message


def test_the_export_of_a_branch_that_cannot_run_still_loads():
    before = "s = Shape(x) u = Max(s, s) r = Reshape(x, u)"
    proto = branching("a = Relu(r)", "m = MatMul(r, r) b = Neg(m)", before=before)
    assert_faithful(proto, {"x": floats(2, 3), "c": np.array(True)})


@pytest.mark.parametrize("no_op", ["Identity(x)", "Cast<to=1>(x)"])
def test_captures_are_rewired_around_a_no_op(no_op):
    proto = branching("a = Relu(v)", "b = Identity(v)", before=f"v = {no_op}")
    graph = parse(proto)
    assert (op_types(graph), list(graph.nodes[0].captures)) == (["If"], [graph.inputs[0]] * 2)
    assert_faithful(proto, *both_ways(x=floats(2, 3)))


def test_outer_constants_and_sizes_reach_nested_branches():
    inner = """a = If(c) <then_branch = tt () => (float[] p) { p = Reshape(x, flat) },
                          else_branch = te () => (float[] q) { q = ConstantOfShape(size) }>"""
    before = "n = Size(x) size = Unsqueeze(n, zero)"
    proto = branching(inner, "b = Reshape(x, size)", "float[n,3] x", before, flat=[-1], zero=[0])
    assert output_types(parse(proto)) == ["float32[3 * n]"]
    assert_faithful(proto, *both_ways(x=floats(2, 3)))


@pytest.mark.parametrize(("simplify", "operators"), [(True, ["Concat"]), (False, ["If"])])
def test_a_known_condition_picks_its_branch(simplify, operators):
    proto = branching("a = Concat<axis=0>(x, x)", "b = Neg(x)", c=True)
    proto.graph.input.pop()
    graph = parse(proto, simplify=simplify)
    assert (op_types(graph), output_types(graph)) == (operators, ["float32[4, 3]"])
    assert_faithful(proto, {"x": floats(2, 3)}, simplify=simplify)


def looping(body, outputs="float[] y", results="y", scanned="", start="x", opset=21, **weights):
    return model(
        f"""g (float[n,2] x, int64 trips) => ({outputs}) {{
            {results} = Loop(trips, "", {start})
            <body = b (int64 i, bool go, float[] v) => (bool on, float[] next{scanned}) {{
                on = Identity(go) {body}
            }}>
        }}""",
        opset,
        **weights,
    )


STACK = "ConcatFromSequence<axis=0, new_axis=1>(last)"
TRIPS = [{"x": floats(3, 2), "trips": np.array(trips)} for trips in (0, 1, 3)]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("next = Add(v, x)", "float32[n, 2]"),
        ("next = Concat<axis=0>(v, x)", "float32[unk0, 2]"),
        ("t = Concat<axis=0>(v, v) next = Transpose(t)", "float32[unk0, unk1]"),
        ("next = Unsqueeze(v, zero)", "float32[...]"),
    ],
)
def test_carried_types_hold_in_every_trip(body, kind):
    proto = looping(body, zero=[0])
    assert output_types(parse(proto)) == [kind]
    assert_faithful(proto, *TRIPS)


@pytest.mark.parametrize(
    ("start", "step", "finish", "kind"),
    [
        ("Identity(x)", "next = Concat<axis=0>(v, x)", "Neg(last)", "float32[n + n * n, 2]"),
        ("Identity(x)", "next = Concat<axis=0>(v, v)", "Neg(last)", "float32[unk0, 2]"),
        ("SequenceEmpty()", "next = SequenceInsert(v, x)", STACK, "float32[n, n, 2]"),
        (
            "SequenceConstruct(x)",
            "more = SequenceInsert(v, x) next = SequenceInsert(more, x)",
            STACK,
            "float32[2 * n + 1, n, 2]",
        ),
        (
            "SequenceEmpty()",
            "fresh = SequenceConstruct(x) next = SequenceInsert(fresh, x)",
            STACK,
            "float32[unk0, n, 2]",
        ),
    ],
)
def test_a_carried_value_may_grow_by_a_fixed_step(start, step, finish, kind):
    carried = "seq(float[])" if "Sequence" in start else "float[]"
    proto = model(
        f"""g (float[n,2] x) => (float[] y) {{
            shape = Shape(x) trips = Gather(shape, zero) first = {start}
            last = Loop(trips, "", first)
            <body = b (int64 i, bool go, {carried} v) => (bool on, {carried} next) {{
                on = Identity(go) {step}
            }}>
            y = {finish}
        }}""",
        zero=0,
    )
    assert output_types(parse(proto)) == [kind]
    assert_faithful(proto, *({"x": floats(rows, 2)} for rows in (1, 2, 3)))


def test_scan_outputs_have_one_row_per_trip():
    proto = looping("next = Neg(v) row = Abs(v)", "float[] y, float[] rows", "y, rows", ", float[] row")
    assert_faithful(proto, *TRIPS[1:])
    proto.graph.initializer.append(model("g () => () {}", trips=4).graph.initializer[0])
    proto.graph.input.pop()
    assert output_types(parse(proto)) == ["float32[n, 2]", "float32[4, n, 2]"]


def test_nodes_in_a_body_are_upgraded():
    proto = looping("u = Unsqueeze<axes=[0]>(v) next = ReduceSum<axes=[0], keepdims=0>(u)", opset=11)
    assert output_types(parse(proto)) == ["float32[n, 2]"]
    assert_faithful(proto, *TRIPS)


def test_an_inner_name_wins_with_a_warning():
    proto = looping("next = Add(v, v)", start="v", v=np.ones(1, np.float32))
    assert warning_codes(parse(proto)) == ["shadowed-name"]
    assert run(round_trip(proto), TRIPS[2])[0].tolist() == [8]


def test_deep_loops_take_a_pass_or_two_each():
    nodes = "v25 = Concat<axis=0>(u24, x)"
    for depth in reversed(range(25)):
        start = f"u{depth - 1}" if depth else "x"
        body = f"b (int64 i{depth}, bool g{depth}, float[] u{depth}) => (bool g{depth}, float[] v{depth + 1})"
        nodes = f'v{depth} = Loop(trips, "", {start}) <body = {body} {{ {nodes} }}>'
    graph = parse(model(f"g (float[n,2] x, int64 trips) => (float[] v0) {{ {nodes} }}"))
    assert summarize(graph).operators["Loop"] == 25


SCAN_BODY = "body = b (float[2] s, float[2] e) => (float[2] t, float[2] r) { t = Add(s, e) r = Mul(t, k) }"


def test_scan_axes_and_directions():
    attributes = "num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1], scan_input_directions=[1]"
    proto = model(
        f"""g (float[2] a, float[2,n] x) => (float[] z, float[] y) {{
            z, y = Scan<{attributes}, {SCAN_BODY}>(a, x)
        }}""",
        k=np.float32(3),
    )
    assert output_types(parse(proto)) == ["float32[2]", "float32[2, n]"]
    assert_faithful(proto, {"a": floats(2), "x": floats(2, 5)})


@pytest.mark.parametrize("direction", [0, 1])
@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_opset_8_scans_a_batch(lengths, direction):
    proto = model(
        f"""g (int64[b] lengths, float[b,2] a, float[b,n,2] x) => (float[] z, float[] y) {{
            z, y = Scan<num_scan_inputs=1, directions=[{direction}], {SCAN_BODY}>({lengths}, a, x)
        }}""",
        8,
        k=np.float32(3),
    )
    assert_faithful(proto, {"lengths": np.array([4, 1, 2]), "a": floats(3, 2), "x": floats(3, 4, 2)})
