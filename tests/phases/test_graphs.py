"""Names, order, declared types and operators with no class."""

import struct

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ingest
from ingest import ops
from tests.support.judge import assert_faithful, run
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

X = {"x": np.array([1, -2, 3], np.float32)}
ONES = np.ones(3, np.float32)


def test_the_default_domain_has_two_spellings_and_others_are_not_it():
    proto = model("g (float[3] x) => (float[3] z) { y = Relu(x) z = custom.Relu(y) }", domains={"custom": 1})
    proto.opset_import[0].domain = proto.graph.node[0].domain = "ai.onnx"
    assert [type(node.op) for node in parse(proto).nodes] == [ops.Relu, ops.Opaque]


@pytest.mark.parametrize("name", ["Conv2d", "Linear"])
def test_the_irs_own_operators_do_not_come_from_files(name):
    assert parse(model(f"g (float[3] x) => (float[3] y) {{ y = {name}(x, x) }}")).nodes[0].op.is_opaque


def test_each_anonymous_input_dim_is_its_own():
    proto = model("g (float[a,b,c,d,x_dim0] x) => (float[] y) { y = Relu(x) }")
    first, second, third, fourth, _ = proto.graph.input[0].type.tensor_type.shape.dim
    first.dim_value, second.dim_param, third.dim_param, fourth.dim_param = -1, "?", "?", ""
    graph = parse(proto)
    assert output_types(graph) == ["float32[x_dim0_1, x_dim1, x_dim2, x_dim3, x_dim0]"]
    assert warning_codes(graph) == ["negative-dim"]


def test_dims_can_be_fixed():
    proto = model("g (float[batch,n] x) => (float[batch,m] y) { y = Concat<axis=1>(x, x) }")
    assert output_types(parse(proto, dims={"batch": 1})) == ["float32[1, 2 * n]"]
    assert warning_codes(parse(proto, dims={"bach": 1})) == ["unused-dim"]


def test_a_stale_declaration_gives_way_with_a_warning():
    proto = model("g (float[2,4] x) => (float[3,4] y) { y = Relu(x) }")
    graph = through_json(parse(proto))
    assert (output_types(graph), str(graph.outputs[0].declared)) == (["float32[2, 4]"], "float32[3, 4]")
    assert warning_codes(graph) == ["stale-type"]
    assert refusal(proto, strict=True).code == "stale-type"


def test_declarations_fill_in_only_what_inference_cannot_know():
    graph = parse(
        model(
            """g (float[n] x, int64[k] s) => (float[n,7,m] y, float[5,5] z) {
                y = custom.Op(x)  z = Reshape(x, s)
            }""",
            domains={"custom": 1},
        )
    )
    assert output_types(graph) == ["float32[n, 7, unk0]", "float32[unk1, unk2]"]


def test_unsorted_unnamed_nodes_and_a_repeated_output():
    proto = model(
        'g (float[3] x) => (float[3] y, float[3] y) { y = Sub("a/b", "a:b") "a:b" = Exp(x) "a/b" = Abs(x) }'
    )
    graph = parse(proto)
    assert (op_types(graph), warning_codes(graph)) == (["Exp", "Abs", "Sub"], ["unsorted-nodes"])
    assert [value.name for value in graph.outputs] == ["y", "y"]
    assert_faithful(proto, X)


@pytest.mark.parametrize("simplify", [True, False])
def test_names_survive_identities_to_outputs(simplify):
    proto = model(
        """g (float[3] x) => (float[3] a, float[3] b, float[3] d, float[3] c, float[3] e, float[3] x) {
            a = Identity(x)  b = Identity(w)  c = Relu(x)  d = Identity(c)  t = Neg(x)  e = Identity(t)
        }""",
        w=ONES,
    )
    assert op_types(parse(proto, simplify=simplify)).count("Identity") == 3
    assert_faithful(proto, X, simplify=simplify)


@pytest.mark.parametrize(
    ("ir_version", "enable", "inputs"), [(4, (), ["x", "w"]), (3, (), ["x"]), (4, ("freeze-inputs",), ["x"])]
)
def test_an_initializer_that_is_an_input_is_a_default(ir_version, enable, inputs):
    proto = model(
        "g (float[3] x, float[3] w) => (float[3] y) { n = Neg(w) y = Mul(x, n) }", 8, ir_version, w=2 * ONES
    )
    export = round_trip(proto, enable=enable)
    assert [entry.name for entry in export.graph.input] == inputs
    assert run(export, X)[0].tolist() == [-2, 4, -6]
    if "w" in inputs:
        assert run(export, X | {"w": ONES})[0].tolist() == [-1, 2, -3]


@pytest.mark.parametrize(
    ("nodes", "code", "words"),
    [
        ("y = Relu(missing)", "invalid-graph", "'missing'"),
        ("y = Relu(z) z = Relu(y)", "invalid-graph", "cycle"),
        ("y = Relu(x) y = Neg(x)", "invalid-graph", "defined already"),
        ("z = Relu(x)", "invalid-graph", "output 'y'"),
        ("[named] y = Relu(x, x)", "invalid-node", "Relu node 'named'"),
        ("y = Add(x)", "invalid-node", "is missing"),
        ("y, z = Relu(x)", "invalid-node", "2 outputs"),
        ("y = Relu<slope=1>(x)", "invalid-node", "slope"),
        ("y = Concat(x, x)", "invalid-node", "axis"),
        ('y = Softmax<axis="last">(x)', "invalid-node", "axis"),
        ("s = SequenceConstruct(x) y = Relu(s)", "invalid-node", "must be a tensor"),
    ],
)
def test_invalid_graphs_are_refused(nodes, code, words):
    error = refusal(model(f"g (float[3] x) => (float[3] y) {{ {nodes} }}"))
    assert (error.code, words in error.message) == (code, True), error.message


def test_a_newer_opset_ingests_with_a_warning():
    graph = parse(model("g (float[3] x) => (float[3] z) { y = Relu(x) z = Relu<novel=1>(y) }", opset=99))
    assert [node.op.is_opaque for node in graph.nodes] == [False, True]
    assert warning_codes(graph) == ["newer-opset", "unknown-form"]


def test_an_opaque_node_keeps_every_attribute_exactly():
    body = model("b (float[2] i) => (float[3] o) { o = Neg(x) }").graph
    tensor = numpy_helper.from_array(np.arange(999.0))
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(ONES), numpy_helper.from_array(np.arange(3)), [9]
    )
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, ["n", 2]))
    odd_nan = struct.unpack("<f", b"\x01\x00\xc0\xff")[0]
    node = helper.make_node(
        "Op", ["x", "", "x"], ["", "y"], domain="custom",
        zero=-0.0, floats=[odd_nan, np.inf, 0.1], big=-(2**63),
        raw=b"\xff\xfe", texts=["é".encode(), b"\x80"],
        tensor=tensor, tensors=[tensor], sparse=sparse, kind=kind,
    )  # fmt: skip
    node.attribute.append(helper.make_attribute("empty", [], attr_type=onnx.AttributeProto.FLOATS))
    node.attribute.append(helper.make_attribute("bodies", [body, body]))
    proto = model("g (float[3] x) => (float[3] y) {}", domains={"custom": 7})
    proto.graph.node.append(node)
    export = round_trip(proto)
    (again,) = export.graph.node
    assert [a.SerializeToString() for a in again.attribute[:-1]] == [
        a.SerializeToString() for a in node.attribute[:-1]
    ]
    assert [graph.node[0].input for graph in again.attribute[-1].graphs] == [["x"], ["x"]]
    assert (again.input, again.output) == (node.input, node.output)
    assert {entry.domain: entry.version for entry in export.opset_import} == {"": 21, "custom": 7}


def test_names_that_are_not_utf8_are_escaped():
    content = model("g (float[3] x) => (float[3] y) { QQ = Exp(x) y = Neg(QQ) }").SerializeToString()
    graph = through_json(ingest.parse(content.replace(b"QQ", b"\xff\x1b")))
    assert graph.nodes[0].outputs[0].name == "\\xff\x1b"
    assert "\x1b" not in str(graph)


def test_parameters_are_lifted():
    graph = parse(model("g (float[n] x, int64[1] e) => (float[?] y) { y = Slice(x, s, e) }", s=[1]))
    assert graph.nodes[0].parameters == {"starts": (1,), "ends": graph.inputs[1], "axes": (0,), "steps": None}


def test_an_unknown_pass_is_refused():
    assert refusal(model("g () => () {}"), enable=("nonsense",)).code == "invalid-option"


def test_the_text_form_shows_types_constants_and_captures():
    proto = model(
        """g (float[n] x, bool c) => (float[n] y) {
            y = If(c) <then_branch = t () => (float[n] a) { a = LeakyRelu<alpha=0.5>(x) },
                       else_branch = e () => (float[n] b) { b = Mul(x, w) }>
        }""",
        w=np.float32(2),
    )
    assert str(parse(proto)).splitlines() == [
        "graph g(%x: float32[n], %c: bool[]) {",
        "  const %w: float32[] = 2.0",
        "  %y: float32[n] = If(%c)",
        "    then_branch() {",
        "      capture %x = %x",
        "      %a: float32[n] = LeakyRelu(%x, alpha=0.5)",
        "      return %a: float32[n]",
        "    }",
        "    else_branch() {",
        "      capture %x = %x",
        "      capture %w = %w",
        "      %b: float32[n] = Mul(%x, %w)",
        "      return %b: float32[n]",
        "    }",
        "  return %y: float32[n]",
        "}",
    ]


def test_an_initializer_without_data_is_left_out_if_nothing_reads_it():
    proto = model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 13)
    proto.graph.initializer.add(name="left_over", data_type=1, dims=[4])
    assert warning_codes(parse(proto)) == ["unused-tensor"]
    assert_faithful(proto, {"x": np.float32([-1, 1])})
    assert "left_over" in refusal(proto, strict=True).message


@pytest.mark.parametrize(
    "text",
    [
        "g (float[4] x) => (float[4] y) { y = Add(x, w) }",
        "g (float[4] x) => (float[4] y, float[4] w) { y = Neg(x) }",
        "g (float[4] x, float[4] w) => (float[4] y) { y = Neg(x) }",
        """g (float[4] x, bool c) => (float[4] y) {
            y = If(c) <then_branch = t () => (float[4] a) { a = Neg(w) },
                       else_branch = e () => (float[4] b) { b = Neg(x) }> }""",
    ],
)
def test_an_initializer_without_data_is_refused_if_it_is_needed(text):
    proto = model(text)
    proto.graph.initializer.add(name="w", data_type=1, dims=[4])
    assert refusal(proto).code == "invalid-tensor"
