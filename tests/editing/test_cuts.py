"""A cut gives what the whole graph computes between its values."""

import ast

import numpy as np
import onnx
import pytest

import ingest
from ingest.ir import DType, TensorType
from tests.support import judge
from tests.support.edits import names, results
from tests.support.models import exported, model, op_types, output_types, parse
from tests.support.registries import refused
from tests.support.tracing import floats

NET = """g (float[n,3,h,w] image, float[n,4] extra) => (y, z) {
    features = Conv<strides=[2,2], pads=[1,1,1,1]>(image, kernel)
    active = Relu(features)
    pooled = ReduceMean<keepdims=0>(active, axes)
    product = MatMul(pooled, head)
    logits = Add(product, bias)
    y = Mul(logits, extra)
    z = Sin(features)
}"""
WEIGHTS = {"kernel": floats(8, 3, 3, 3), "axes": [2, 3], "head": floats(8, 4), "bias": floats(4)}
FEED = {"image": floats(2, 3, 7, 9), "extra": floats(2, 4)}


@pytest.fixture
def graph():
    return parse(model(NET, **WEIGHTS))


def test_a_head_has_only_the_inputs_that_it_needs(graph):
    head = graph.cut(outputs=["pooled"])
    assert (names(head.inputs), op_types(head)) == (["image"], ["Conv", "Relu", "ReduceMean"])
    assert (names(head.constants), output_types(head)) == (["kernel", "axes"], ["float32[n, 8]"])


def test_a_computed_dim_becomes_a_dim_of_the_input(graph):
    tail = graph.cut(["active", "features", "extra"])
    assert {str(value.type) for value in tail.inputs[:2]} == {"float32[n, 8, features_dim2, features_dim3]"}
    onnx.checker.check_model(exported(tail), full_check=True)
    active, features = results(graph.cut(outputs=["active", "features"]), image=FEED["image"])
    found = results(tail, active=active, features=features, extra=FEED["extra"])
    assert judge.agree(found, judge.run(model(NET, **WEIGHTS), FEED))


def test_a_weight_can_become_an_input_and_an_input_an_output(graph):
    part = graph.cut(["pooled", "head", "extra"], ["logits", "pooled", "bias"])
    feed = {"pooled": floats(2, 8), "head": floats(8, 4, seed=1), "extra": FEED["extra"]}
    expected = [feed["pooled"] @ feed["head"] + WEIGHTS["bias"], feed["pooled"], WEIGHTS["bias"]]
    assert judge.agree(results(part, **feed), expected)


@pytest.mark.parametrize(
    "body", ["t = Mul(x, w) y = Add(t, equal)", "k = Neg(w) t = Mul(x, k) y = Add(t, w)"]
)
def test_a_constant_that_a_pass_relied_on_cannot_become_an_input(body):
    proto = model(f"g (float[2] x) => (y) {{ {body} }}", w=np.float32([2, 3]), equal=np.float32([2, 3]))
    with refused("invalid-graph", "passes may have relied") as caught:
        parse(proto).cut(["x", "w"])
    disabled = ast.literal_eval(caught.value.message.partition("disable=")[2])
    part = parse(proto, disable=disabled).cut(["x", "w"])
    [y] = results(part, x=np.float32([0, 1]), w=np.float32([10, 10]))
    assert y.tolist() == ([10, 0] if "Neg" in body else [2, 13])


def test_a_bias_that_was_copied_or_a_constant_that_a_called_graph_folded_cannot_become_an_input():
    text = "g (float[2,2] x) => (y) {{ {} y = Mul(t, b) }}"
    copied = parse(model(text.format("t = Gemm(x, w, b)"), w=floats(2, 2), b=floats(1, 2)))
    folded = parse(model(text.format("k = Neg(b) t = Add(x, k)"), b=floats(2)))
    for graph in (copied, ingest.trace(lambda x: folded(x), {"x": ("float32", [2, 2])})):
        with refused("invalid-graph", "passes may have relied"):
            graph.cut(["x", "b"])


def test_an_old_resize_rounds_by_the_scales_that_it_is_fed():
    def source(scale):
        return model(
            "g (float[1,1,4,4] x) => (y) { y = Resize(x, s) }", 10, s=np.float32([1, 1, scale, scale])
        )

    x = floats(1, 1, 4, 4)
    found = results(parse(source(2)).cut(["x", "s"]), x=x, s=np.float32([1, 1, 0.6, 0.6]))
    assert judge.agree(found, judge.run(source(0.6), {"x": x}))


def test_a_node_stays_for_its_other_output():
    graph = parse(model("g (float[4] x) => (y) { a, b = Split<num_outputs=2>(x) y = Sub(a, b) }"))
    part = graph.cut(["x", "a"])
    assert len(set(names(part.values()))) == len(part.values())
    assert results(part, x=np.float32([0, 0, 1, 2]), a=np.float32([5, 5]))[0].tolist() == [4, 3]


def test_a_cut_follows_captures():
    text = """g (float[n] x, bool c) => (y) {
        t = Neg(x)
        y = If(c) <then_branch = p () => (u) { u = Abs(t) }, else_branch = q () => (v) { v = Sin(t) }>
    }"""
    graph = parse(model(text))
    assert results(graph.cut(["t", "c"]), t=np.float32([-2]), c=np.array(True))[0].tolist() == [2]
    with refused("invalid-graph", "also depend on 'x'"):
        graph.cut(["c"])
    with refused("invalid-graph", "in a subgraph of the If node"):
        graph.cut(outputs=["u"])


def test_an_input_with_a_default_need_not_be_given():
    graph = parse(
        model("g (float[2] x, float[2] w) => (y) { t = Neg(x) y = Mul(t, w) }", w=np.float32([2, 3]))
    )
    assert names((part := graph.cut("t")).inputs) == ["t", "w"]
    assert results(part, t=np.ones(2, np.float32))[0].tolist() == [2, 3]


def test_the_type_at_a_cut_follows_an_edit_before_it():
    graph = parse(model("g (float[1,2] x) => (y) { t = Neg(x) y = Abs(t) }"))
    graph.inputs[0].type = TensorType(DType.FLOAT32, ("b", 2))
    assert output_types(graph.cut(["t"])) == ["float32[b, 2]"]


def test_a_cut_after_an_opaque_operator_has_its_declared_type():
    text = "g (float[n,2] x) => (y) <float[n,5] a> { a = custom.F(x) b = custom.G(a) y = Neg(b) }"
    graph = parse(model(text, domains={"custom": 1}))
    assert str(graph.cut(["a"]).inputs[0].type) == "float32[n, 5]"
    with refused("invalid-graph", "'b' cannot become an input"):
        graph.cut(["b"])


@pytest.mark.parametrize(
    ("inputs", "outputs", "cause"),
    [
        (["pooled"], ["y"], "also depend on 'extra'"),
        (["logits"], None, "also depend on 'image', 'extra'"),
        (None, ["poled"], "no value 'poled'. The nearest names are 'pooled'"),
        (["Features"], None, "nearest names are 'features'"),
        (None, ["product"], "merged it into the Linear"),
        (None, ["y", "y"], "given twice"),
        (None, [], "needs an output"),
        (None, [3], "takes the names"),
        (None, ingest.ir.Value("y"), "takes the names"),
    ],
)
def test_a_wrong_cut_says_why(graph, inputs, outputs, cause):
    with refused("invalid-graph", cause):
        graph.cut(inputs, outputs)
