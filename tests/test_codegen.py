"""Names and missing operators, and the node cases for back ends."""

import json
import re

import numpy as np
import pytest

import ingest
from ingest import codegen, ops
from ingest.ir import DType
from ingest.ir.decode import decode
from ingest.ops import catalog
from ingest.ops.catalog import built_in, make_operator
from tests.support import models
from tests.support.formulas import build
from tests.support.judge import judge
from tests.support.models import model, parse

NESTED = """
g (float[1, 1, 4] "in", bool "in.", float[1, 1, 1] fn) => (float[1, 1, 4] "0") {
    a = Conv("in", fn)
    "0" = If("in.") <
        then_branch = t () => (float[1, 1, 4] r) { s = Erf(a)  r = Erf(s) },
        else_branch = e () => (float[1, 1, 4] r) { r = example.Mystery(a) }
    >
}"""


@pytest.fixture
def graph():
    return parse(model(NESTED, domains={"example": 1}))


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in ingest.testing.cases()}


def test_identifiers_are_safe_and_unique_and_captures_share_them(graph):
    names = codegen.identifiers(graph, reserved=["fn"])
    branches = graph.nodes[1].op.subgraphs()
    assert [names[value] for value in graph.values()] == ["v_in", "v_in_1", "fn_1", "a", "v_0"]
    assert [[names[value] for value in branch.values()] for branch in branches] == [
        ["a", "s", "r"],
        ["a", "r_1"],
    ]


def test_all_missing_operators_are_reported_at_once(graph):
    with pytest.raises(ingest.IngestError, match=re.escape("Erf (2), example.Mystery (1)")) as caught:
        codegen.require_supported(graph, [ops.Conv, "If"])
    assert caught.value.code == "unsupported"
    assert codegen.unsupported(graph, ["Conv", ops.If, ops.Erf, "example.Mystery"]) == []
    assert codegen.unsupported(graph, [ops.Conv2d, ops.If, ops.Erf, "example.Mystery"]) == graph.nodes[:1]


def test_cases_are_filtered_and_may_have_static_parameters(cases):
    chosen = ingest.testing.cases("Reshape", dtypes=[DType.FLOAT32, DType.INT64], static_parameters=True)
    assert {node.op.op_type for case in chosen for node in case.graph.nodes} == {"Reshape"}
    (case,) = (case for case in chosen if case.name == "test_reshape_negative_dim")
    (static,), (dynamic,) = case.graph.nodes, cases[case.name].graph.nodes
    assert static.parameters == {"shape": (2, -1, 2)} and dynamic.parameters == {"shape": dynamic.inputs[1]}
    assert static.operands == case.graph.inputs and len(case.inputs) == 1


def test_every_case_accepts_its_own_outputs(cases):
    assert len(cases) > 2000
    for case in cases.values():
        case.check(case.outputs)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("test_add", lambda y: [y * 1.01]),
        ("test_add", lambda y: [y.astype(np.float64)]),
        ("test_add", lambda y: [y[None]]),
        ("test_add", lambda y: [y, y]),
        ("test_add", lambda y: [None]),
        ("test_add_uint8", lambda y: [y + 1]),
        ("test_string_concat", lambda y: [y[::-1]]),
        ("test_sequence_insert_at_back", lambda y: [y[:-1]]),
        ("test_bernoulli", lambda y: [y[1:]]),
    ],
)
def test_a_case_refuses_other_outputs(cases, name, spoil):
    with pytest.raises(AssertionError, match=name):
        cases[name].check(spoil(*cases[name].outputs))


@pytest.mark.parametrize(
    "name",
    [
        "test_if",
        "test_transpose_default",
        "test_string_concat",
        "test_sequence_insert_at_back",
        "test_cast_FLOAT_to_BFLOAT16",
        "test_cast_FLOAT_to_INT4",
        "test_optional_has_element_empty_optional_input",
    ],
)
def test_a_written_case_can_be_read_back(cases, name, tmp_path):
    case = cases[name]
    folder = case.write(tmp_path)
    index = json.loads((folder / "case.json").read_text())

    def load(entry, like):
        if isinstance(entry, list):
            return [load(*pair) for pair in zip(entry, like, strict=True)]
        array = entry and np.load(folder / entry)
        return array.view(like.dtype) if entry and array.dtype.kind == "u" else array

    case.check(load(index["outputs"], case.outputs))
    np.testing.assert_equal(load(index["inputs"], case.inputs), case.inputs)
    assert str(decode((folder / "graph.json").read_bytes(), make_operator, None)) == str(case.graph)


def test_lowering_writes_out_what_a_back_end_lacks_and_leaves_the_graph_alone():
    source = build("float[n,4] x", "Gelu(Add(MatMul(x, float32(grid(4, 4))), [1.0, 2.0, 3.0, 4.0]))")
    graph, plain = models.parse(source), ["MatMul", "Add", "Mul", "Div", "Erf"]
    before = str(graph)
    lowered = codegen.lowered(graph, plain)
    assert (codegen.unsupported(lowered, plain), str(graph)) == ([], before)
    assert judge(source, models.exported(lowered), [{"x": np.float32([[1, -2, 3, -1]])}]).faults == []


@pytest.mark.parametrize(
    ("inputs", "formula", "operators", "lacking"),
    [
        ("float[n,4] x", "Gelu(x)", ["Add", "Div"], "Gelu (1, or Erf and Mul in its place)"),
        ("float[n,4] x", "MatMul(x, float32(grid(4, 4)))", ["Add"], "Linear (1, or MatMul in its place)"),
        ("float[n,4] x", "Relu(Relu(Sin(x)))", ["Add"], "or Max in its place), Sin (1)"),
        ("uint8[n,4] x", "Add(x, x)", ["Sub"], "operators: Add (1)"),
    ],
)
def test_lowering_names_what_a_back_end_really_lacks(inputs, formula, operators, lacking):
    with pytest.raises(ingest.IngestError) as raised:
        codegen.lowered(models.parse(build(inputs, formula)), operators)
    assert raised.value.message.endswith(lacking)


def test_the_steps_of_a_lowering_have_the_one_form():
    graph = models.parse(build("float[n,3,4] x, float[4] s", "LayerNormalization(x, s)"))
    lowered = codegen.lowered(graph, {cls.__name__ for cls in built_in()} - {"LayerNormalization"})
    assert [node.parameters for node in lowered.nodes if node.op.op_type == "ReduceMean"] == [
        {"axes": (2,)}
    ] * 2


@pytest.mark.parametrize(
    ("inputs", "formula", "x"),
    [
        ("float[4] x", "Softplus(x)", [-200, -1, 2, 200]),
        ("float[3,2] x", "ReduceLogSumExp(x, [1], keepdims=0)", [[900, 901], [-900, -901], [-np.inf, 1]]),
        ("float[2,2] x", "ReduceLogSumExp(x, [1])", [[-np.inf, -np.inf], [1, 2]]),
        ("double[2] x", "ReduceL2(x)", [1e30, 1e40]),
        ("float x", "QuantizeLinear(x, 0.5)", 3),
        ("int8 x", "DequantizeLinear(x, 0.5, int8(1))", 3),
    ],
)
def test_an_operator_that_is_written_out_holds_at_the_extremes(inputs, formula, x):
    source = build(inputs, formula)
    graph = models.parse(source)
    others = {cls.__name__ for cls in built_in()} - {graph.nodes[0].op.op_type}
    feed = {"x": np.array(x, graph.inputs[0].dtype.numpy)}
    assert judge(source, models.exported(codegen.lowered(graph, others)), [feed]).faults == []


def lowered_by(write_out, monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})

    @ops.register
    class Twice(ops.Op):
        domain = "example"

        def infer(self, x: ops.Tensor) -> ops.Tensor:
            return x

        def write_out(self, node):
            return [write_out(node, *node.inputs)]

    graph = parse(model("g (float[n] x) => (y) { y = example.Twice(x) }", domains={"example": 1}))
    return codegen.lowered(graph, ["Add", "Cast"])


@pytest.mark.parametrize(
    "steps", [lambda node, x: node.emit.add(ops.Add(), x, x), lambda _, x: ops.Add()(x, x)]
)
def test_a_registered_class_writes_itself_out(steps, monkeypatch):
    assert models.op_types(lowered_by(steps, monkeypatch)) == ["Add"]


def test_an_expansion_of_another_type_is_not_used(monkeypatch):
    with pytest.raises(ingest.IngestError, match=r"example.Twice \(1\)"):
        lowered_by(lambda _, x: ops.Cast(to="int64")(x), monkeypatch)


def test_a_subgraph_can_be_lowered_by_itself():
    branches = "then_branch = t () => (u) { u = Relu(x) }, else_branch = e () => (v) { v = Neg(x) }"
    (node,) = parse(model(f"g (float[n] x, bool c) => (y) {{ y = If(c) <{branches}> }}")).nodes
    assert models.op_types(codegen.lowered(node.op.then_branch, [ops.Max])) == ["Max"]
