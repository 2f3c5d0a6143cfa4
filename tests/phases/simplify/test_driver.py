"""What holds whichever rule applies: names, types, subgraphs, constants and the table of passes."""

import re
from pathlib import Path

import numpy as np
import pytest

import ingest
from ingest import ops, phases
from ingest.ir import MemoryData, Value
from ingest.ir.encode import encode
from ingest.phases import scheduling
from ingest.phases.passes import PASSES
from ingest.phases.simplify import driver
from ingest.phases.simplify.constants import ConstantPool
from ingest.phases.simplify.rule import Instead, Rule
from ingest.wire.files import MemoryFile
from ingest.wire.model import read_model
from tests.support.models import PicklingHelpers, op_types, output_types, parse, refusal, through_json
from tests.support.rewrites import assert_becomes, floats, graph_of

X = "float[n,m] x"
BRANCHES = "then_branch = t () => (p) {{ {} }}, else_branch = e () => (q) {{ {} }}"
# Too large for inference to follow its elements: only `neutral` finds that it is a constant.
LATE = "w = Where(yes, big, z) top = ReduceMax<keepdims=0>(w) c = Greater(top, zero)"
LATE_CONSTANTS = {"yes": True, "big": np.ones(200, np.float32), "zero": 0.0}


def test_the_manual_and_the_rules_name_every_pass():
    page = (Path(__file__).parents[3] / "docs" / "passes.md").read_text()
    rows = dict(re.findall(r"^\| `([a-z-]+)` \| (default|simplify|off) \|", page, re.MULTILINE))
    assert rows == {
        name: "off" if not one.default else "simplify" if one.simplifies else "default"
        for name, one in PASSES.items()
    }
    assert {rule.name for rule in driver.RULES} <= PASSES.keys()


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "Relu"), ({"disable": ("idempotent",)}, "Relu Relu"), ({"simplify": False}, "Relu Mul Relu")],
)
def test_passes_can_be_turned_off(options, expected):
    proto = graph_of(X, "a = Relu(x) b = Mul(a, k) c = Cast<to=1>(b) y = Relu(c)", k=1.0)
    graph = assert_becomes(proto, expected, **options)
    assert graph.passes["no-op"] == 1
    assert graph.passes.get("idempotent") == (None if options else 1)


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("y = Cast<to=1>(x)", "y", "Identity"),
        ("y = Identity(k)", "y", "Identity"),
        ("a = Exp(x) y = Cast<to=1>(a)", "y", "Exp"),
        ("a = Exp(x) y = Cast<to=1>(a)", "a, y, y", "Exp Identity"),
        ("y = Exp(x) z = Exp(x) w = Neg(z)", "y, z, w", "Exp Identity Neg"),
        ("a = Exp(x) b = Neg(a) y = Exp(x)", "b, y", "Exp Neg"),
        ("a, b = Split<num_outputs=2>(x) y, z = Split<num_outputs=2>(x)", "a, y, z", "Split Identity"),
    ],
)
def test_output_names_survive(body, outputs, expected):
    graph = assert_becomes(graph_of("float[4,m] x", body, outputs, k=1.0), expected)
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["x", *outputs.split(", ")]


def test_a_rewritten_node_keeps_its_value():
    proto = graph_of("float[n,2] x", "p = MatMul(x, w) a = Add(p, b) y = Exp(a)", w=floats(2, 3), b=floats(3))
    assert [value.name for value in parse(proto).values()] == ["x", "w", "b", "a", "y"]


def test_a_known_rank_is_not_given_up():
    proto = graph_of("float[] x", "a = Neg(x) y = Neg(a)", "float[n,m] y")
    assert output_types(parse(proto)) == ["float32[unk0, unk1]"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda op, node, editor: node.inputs[0],
        lambda op, node, editor: Instead(ops.Neg(), node.inputs),
        lambda op, node, editor: Instead(op, node.inputs[0].producer.inputs, [node.inputs[0].producer]),
    ],
)
def test_the_driver_refuses_other_types_and_outside_uses(monkeypatch, wrong):
    index = driver._Index([Rule("chains", wrong, ops.Cast)])
    monkeypatch.setattr(driver, "_index", lambda *stages: index)
    graph = assert_becomes(graph_of(X, "a = Exp(x) y = Cast<to=11>(a)", "a, y"), "Exp Cast")
    assert graph.passes == {}


def test_subgraphs_are_simplified_and_their_captures_rewired():
    branches = BRANCHES.format("i = Neg(a) p = Neg(i)", "j = Relu(b) q = Relu(j)")
    proto = graph_of(f"bool c, {X}", f"a = Cast<to=1>(x) b = Mul(x, k) y = If<{branches}>(c)", k=1.0)
    (node,) = assert_becomes(proto, "If").nodes
    assert [op_types(branch) for branch in node.op.subgraphs()] == [["Identity"], ["Relu"]]
    assert [value.name for value in node.captures] == ["x", "x"]


def test_a_capture_that_turns_out_constant_stays_dynamic_until_it_is_inferred_again():
    branches = BRANCHES.format("p = Neg(c2)", "q = Abs(c2)")
    body = f"{LATE} c2 = Cast<to=7>(c) y = If<{branches}>(d)"
    proto = graph_of("bool d, float[200] z", body, **LATE_CONSTANTS)
    assert_becomes(proto, "Identity If", disable=("infer-again",))
    assert_becomes(proto, "If")


@pytest.mark.parametrize(("negation", "expected"), [("Not", "Mul Exp"), ("Identity", "Neg")])
def test_a_condition_that_turns_out_constant_picks_its_branch(monkeypatch, negation, expected):
    branches = BRANCHES.format("p = Neg(x)", "k = Constant<value_float=2.0>() j = Mul(x, k) q = Exp(j)")
    proto = graph_of(
        f"{X}, float[200] z", f"{LATE} d = {negation}(c) y = If<{branches}>(d)", **LATE_CONSTANTS
    )
    near = assert_becomes(proto, expected)
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)
    options = ingest.Options()
    far = phases.run(read_model(MemoryFile(proto.SerializeToString()), options), options, PicklingHelpers())
    assert encode(far).bound() == encode(near).bound()


def test_a_branch_that_cannot_run_survives():
    branches = BRANCHES.format("p = Neg(a)", "j = MatMul(a, a) q = Cast<to=1>(j)")
    graph = through_json(parse(graph_of("bool c, float[2,3] x", f"a = Cast<to=1>(x) y = If<{branches}>(c)")))
    assert op_types(graph) == ["If"]
    assert graph.nodes[0].op.else_branch.fault


def test_a_body_that_cannot_run_survives_if_it_is_never_entered():
    body = "b (int64 i, bool c, float[] v) => (bool d, float[] w) { d = Identity(c) w = MatMul(a, a) }"
    text = f"s = Shape(x) t = Abs(s) a = Reshape(x, t) y = Loop<body = {body}>(trips, yes, a)"
    graph = assert_becomes(graph_of("float[2,3] x", text, trips=0, yes=True), "Loop")
    assert graph.nodes[0].op.body.fault
    assert refusal(graph_of("float[2,3] x", text, trips=1, yes=True)).code == "invalid-node"


def test_wide_nodes_and_busy_values():
    count = 300
    copies = " ".join(f"a{i} = Mul(x, k) b{i} = Exp(a{i})" for i in range(count))
    parts = ", ".join(f"{letter}{i}" for i in range(count) for letter in "ab")
    assert_becomes(graph_of(X, f"{copies} y = Concat<axis=0>({parts})", k=1.0), "Exp Concat")


class Watched(MemoryData):
    hashed = False

    def chunks(self):
        self.hashed = True
        return super().chunks()


def test_large_constants_are_hashed_only_if_they_start_alike():
    first, other, late = floats(1000), floats(1000, seed=1), floats(1000)
    late[-1] += 1
    arrays = [first, other, first.reshape(10, 100), first.view(np.int32), late, first, late]
    datas = [Watched(ingest.ir.DType.of(array.dtype), array.shape, array.tobytes()) for array in arrays]
    pool = ConstantPool()
    found = [pool.first_like(Value.constant(str(index), data), data).name for index, data in enumerate(datas)]
    assert found == ["0", "1", "2", "3", "4", "0", "4"]
    assert [data.hashed for data in datas] == [True, False, False, False, True, True, True]


@pytest.mark.parametrize("node", ["Reshape(x, s)", "Slice(x, zeros, s)"])
def test_a_no_op_with_computed_sizes_stays_unless_simplifying(node):
    """onnxruntime's transformer optimiser finds T5's attention by such a Slice of the mask."""
    proto = graph_of(X, f"s = Shape(x) a = {node} y = Neg(a)", zeros=[0, 0])
    assert op_types(parse(proto)) == ["Neg"]
    assert op_types(parse(proto, simplify=False)) == ["Shape", node.partition("(")[0], "Neg"]
