"""A rewrite replaces nodes by what a traced function gives."""

import linecache
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import ingest
from ingest import ops
from ingest.phases import passes
from tests.support import judge
from tests.support.edits import names, results
from tests.support.models import exported, model, op_types, output_types, parse
from tests.support.registries import refused, square
from tests.support.running import run_cli
from tests.support.tracing import floats

X = floats(3, 4)
NESTED = """g (float[n,4] x, bool c, int64 k) => (y) {
    t = Gelu(x)
    y = Loop(k, "", t) <body = b (int64 i, bool go, float[n,4] v) => (bool on, float[n,4] w) {
        on = Identity(go)
        w = If(c) <then_branch = p () => (u) { u = Gelu(v) }, else_branch = q () => (s) { s = Add(v, t) }>
    }>
}"""


def gelu(node, x):
    return x * 0.5 * (1 + ops.Erf()(x / 2**0.5))


def simple(body, outputs="y", opset=21, **weights):
    return parse(model(f"g (float[n,4] x) => ({outputs}) {{ {body} }}", opset, **weights))


def test_a_rewrite_reaches_into_subgraphs_and_keeps_the_names():
    graph = parse(model(NESTED))
    graph.nodes[0].name, before = "first", str(graph)
    new = ingest.rewrite(graph, {ops.Gelu: gelu})
    assert str(graph) == before and "Gelu" not in {node.op.op_type for node in new.walk()}
    assert (new.nodes[-2].name, names(new.nodes[-2].outputs)) == ("first", ["t"])
    feeds = [{"x": X, "c": np.array(c), "k": np.array(2)} for c in (True, False)]
    assert judge.judge(model(NESTED), exported(new), feeds).faults == []


def test_none_keeps_the_node_and_a_replacement_is_not_rewritten_again():
    def second_only(node, x):
        doubled = node.op(x) * 2
        return doubled if node.outputs[0].is_output else None

    new = ingest.rewrite(simple("t = Sin(x) y = Sin(t)"), {ops.Sin: second_only})
    assert op_types(new) == ["Sin", "Sin", "Mul"]
    assert judge.agree(results(new, x=X), [2 * np.sin(np.sin(X))])


def test_without_a_match_no_node_changes():
    graph = parse(model("g (float[2,4] x) => (y) { s = Shape(x) y = Reshape(x, s) }"), simplify=False)
    assert str(ingest.rewrite(graph, {ops.Gelu: gelu})) == str(graph)


def test_the_most_specific_key_wins():
    proto = model(
        "g (float[1,1,4,4] x) => (y) { a = Conv(x, w) b = custom.Swish(a) y = Relu(b) }",
        domains={"custom": 1},
        w=floats(1, 1, 1, 1),
    )
    seen = []

    def note(key, node, *inputs):
        seen.append((key, node.op.op_type))

    keys = [ops.Op, ops.Conv, "custom.Swish"]
    ingest.rewrite(parse(proto), {key: partial(note, key) for key in keys})
    assert seen == [(ops.Conv, "Conv"), ("custom.Swish", "Swish"), (ops.Op, "Relu")]
    new = ingest.rewrite(parse(proto), {"custom.Swish": lambda node, x: x * ops.Sigmoid()(x)})
    assert output_types(new) == ["float32[1, 1, 4, 4]"]
    assert [entry.domain for entry in exported(new).opset_import] == [""]


@pytest.mark.parametrize(
    "function",
    [
        lambda node, x, low: np.maximum(x, low),
        lambda node, x, low, high: np.maximum(x, low) if high is None else None,
        lambda node, x, low=None, high=None: np.maximum(x, float(low)),
        lambda node, *inputs: ops.Max()(*inputs),
        lambda node, x, low: ops.Max()(*node.inputs),
    ],
)
def test_a_function_names_the_inputs_that_it_wants(function):
    new = ingest.rewrite(simple("y = Clip(x, low)", low=np.float32(0.5)), {ops.Clip: function})
    assert op_types(new) == ["Max"] and judge.agree(results(new, x=X), [np.maximum(X, 0.5)])


def test_a_rewrite_may_use_earlier_values():
    def fused(node, x):
        return ops.Abs()(node.inputs[0].producer.inputs[0])

    assert op_types(ingest.rewrite(simple("t = Neg(x) y = Abs(t)"), {ops.Abs: fused})) == ["Abs"]


@pytest.mark.parametrize("body", ["y = Relu(x)", "t = Neg(x) y = Relu(t)", "t = Relu(x) y = Neg(t)"])
def test_a_node_can_be_removed(body):
    new = ingest.rewrite(simple(body), {ops.Relu: lambda node, x: x})
    assert (names(new.inputs), names(new.outputs)) == (["x"], ["y"])
    assert judge.agree(results(new, x=X), [-X if "Neg" in body else X])


def test_later_types_follow_the_replacement():
    graph = simple("a = NonZero(x) s = Shape(a) y = ConstantOfShape(s)")
    new = ingest.rewrite(graph, {ops.NonZero: lambda node, x: np.zeros((2, 5), np.int64)})
    assert output_types(new) == ["float32[2, 5]"]


def test_an_output_that_nothing_reads_may_be_left_out():
    graph = simple("y, i = TopK(x, k)", k=[1])
    new = ingest.rewrite(graph, {ops.TopK: lambda node, x, k: ops.ReduceMax()(x, [1])})
    assert judge.agree(results(new, x=X), [X.max(1, keepdims=True)])


def test_a_function_may_read_a_weight_on_purpose():
    graph = parse(model("g (float[n,32] x) => (y) { y = MatMul(x, w) }", w=square(1)))

    def pruned(node, x, weight, bias):
        assert isinstance(weight, ingest.Traced) and float(ops.ReduceMax(keepdims=False)(weight)) > 0
        return node.op(x, np.triu(np.asarray(weight)))

    new = ingest.rewrite(graph, {ops.Linear: pruned})
    assert judge.agree(results(new, x=square(2)), [square(2) @ np.triu(square(1))])


def test_a_branch_or_another_graph_can_replace_a_node():
    new = ingest.rewrite(
        parse(model(NESTED)),
        {ops.If: lambda node, c: node.op.then_branch(), ops.Gelu: lambda node, x: simple("y = Neg(x)")(x)},
    )
    assert [node.op.op_type for node in new.walk()] == ["Neg", "Loop", "Neg", "Identity"]
    assert judge.agree(results(new, x=X, c=np.array(False), k=np.array(2)), [-X])


def test_the_sources_spelling_does_not_undo_a_rewrite():
    graph = parse(model("g (float[2,3,4] x) => (y) { y = Softmax<axis=1>(x) }", 11))
    x = floats(2, 3, 4)
    by_hand = ingest.rewrite(graph, {})
    next(node for node in by_hand.nodes if isinstance(node.op, ops.Softmax)).op = ops.Neg()
    for new in (ingest.rewrite(graph, {ops.Softmax: lambda node, x: -x}), by_hand.cut()):
        assert judge.agree(judge.run(exported(new, "source"), {"x": x}), [-x])


def wrong_dtype(node, x):
    y = x + 1
    return y.astype("int64")  # here


def wrong_step(node, x):
    y = x @ np.ones((5, 5), np.float32)  # here
    return y + 1


def raises(node, x):
    return {}[x.ndim]  # here


@pytest.mark.parametrize("text", [NESTED, NESTED.replace("t = Gelu(x)", "t = Neg(x)")])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (wrong_dtype, "gives int64[n, 4], where"),
        (wrong_step, "MatMul"),
        (raises, "KeyError"),
        (lambda node, x: x[0], "gives float32[4], where"),
        (lambda node, x: x[:1], "is float32[n, 4]"),
        (lambda node, x: x.T, "gives float32[4, n]"),
        (lambda node, x: (x, x), "2 values for 1 outputs"),
        (lambda node, x: (), "no value for the output"),
        (lambda node, x: {"y": x}, "no tensor for this dict"),
        (lambda x: x, "must take the node and 1 inputs"),
    ],
)
def test_a_wrong_replacement_names_the_node_and_the_line(text, function, words):
    line = function.__code__.co_firstlineno
    while function.__name__ != "<lambda>" and "# here" not in linecache.getline(__file__, line):
        line += 1
    with refused("invalid-node") as caught:
        ingest.rewrite(parse(model(text)), {ops.Gelu: function})
    problem = caught.value.message.splitlines()[0]
    assert problem.startswith(f"{__file__}:{line}: rewriting the Gelu node with output ") and words in problem


@pytest.mark.parametrize("rewrites", [{ops.Gelu(): gelu}, {ops.Gelu: ops}, [gelu], {int: gelu}])
def test_wrong_rewrites_are_refused(rewrites):
    with refused("invalid-option", "as in"):
        ingest.rewrite(simple("y = Gelu(x)"), rewrites)


@pytest.mark.parametrize(("name", "meant"), [("gelu", "Gelu"), ("Conv2d", "Conv2d")])
def test_a_name_that_no_node_can_have_is_refused(name, meant):
    with refused("invalid-option", f"write ops.{meant}$"):
        ingest.rewrite(simple("y = Gelu(x)"), {name: gelu})


def test_a_key_may_have_onnxs_domain_and_a_function_may_be_an_object():
    @dataclass
    class Scale:
        factor: int

        def __call__(self, node, x):
            return x * self.factor

    assert op_types(ingest.rewrite(simple("y = Gelu(x)"), {"ai.onnx.Gelu": Scale(2)})) == ["Mul"]


@pytest.fixture
def no_passes(monkeypatch):
    monkeypatch.setattr(passes, "_registered", {})


def test_a_named_pass_runs_only_when_it_is_enabled(no_passes):
    ingest.register_pass("plain-gelu", {ops.Gelu: gelu})
    options = ingest.Options(enable=("plain-gelu", "fuse"))
    graph = parse(model(NESTED))
    assert "plain-gelu" not in graph.passes
    for new in (ingest.parse(model(NESTED).SerializeToString(), options), ingest.parse(graph, options)):
        assert new.passes["plain-gelu"] == 2 and "Gelu" not in {node.op.op_type for node in new.walk()}
    traced = ingest.trace(lambda x: ops.Gelu()(x), {"x": ("float32", [2])}, options=options)
    assert "Erf" in op_types(traced)
    for name in ("fuse", "two words", ""):
        with refused("invalid-option"):
            ingest.register_pass(name, {})


async def test_a_pass_of_this_program_reaches_the_workers(no_passes, registry):
    options = ingest.Options(enable=("scale",))
    source = model("g (float[n,4] x) => (y) { y = Neg(x) }").SerializeToString()
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        for factor in (2, 3):
            ingest.register_pass("scale", {ops.Neg: lambda node, x, factor=factor: x * factor})
            await pipeline.add(source, "m", options=options)
            assert judge.agree(results(registry.open("m").graph, x=X), [X * factor])


PLUGIN = """
import ingest
from ingest import ops

ingest.register_pass("no-relu", {ops.Relu: lambda node, x: ops.Max()(x, 0)})
ingest.register_pass("wrong", {ops.Relu: lambda node, x: x > 0})
"""


def test_a_plugins_pass_runs_on_a_whole_zoo(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "zoo").mkdir()
    for name, dtype in (("a", "float"), ("b", "double")):
        proto = model(f"g ({dtype}[n] x) => (y) {{ y = Relu(x) }}")
        (tmp_path / "zoo" / f"{name}.onnx").write_bytes(proto.SerializeToString())
    added = run_cli(tmp_path, "add", "zoo", "--plugin", "mine", "--enable", "no-relu")
    assert added.returncode == 0, added.stderr
    registry = ingest.Registry(tmp_path / "registry")
    assert [op_types(registry.open(name).graph) for name in "ab"] == [["Max"], ["Max"]]
    assert "no pass 'no-relu'" in run_cli(tmp_path, "add", "zoo", "--enable", "no-relu").stderr
    failed = run_cli(tmp_path, "add", "zoo", "--plugin", "mine", "--enable", "wrong")
    assert "mine.py:6: rewriting the Relu node" in failed.stdout + failed.stderr
