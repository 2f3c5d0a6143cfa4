"""A graph that a program has changed is checked and inferred again by whatever takes it."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest

import ingest
from ingest import codegen, ops
from ingest.ir import DType, MemoryData, Node, TensorType, Value
from tests.support import judge
from tests.support.edits import in_a_trace, names, results
from tests.support.models import exported, model, op_types, output_types, parse, through_json
from tests.support.registries import add, chunk_file, layers, refused, save, square
from tests.support.tracing import floats

MEAN = "g (float[1,2] x) => (y) { t=Relu(x) s=Size(t) n=Cast<to=1>(s) u=ReduceSum(t) y=Div(u, n) }"
BRANCHES = """g (float[2] a, float[2] b, bool c) => (y) {
    t = Add(a, b)
    y = If(c) <then_branch = p () => (u) { u = Mul(t, a) }, else_branch = q () => (v) { v = Sin(t) }>
}"""


def saved(graph, folder):
    ingest.save(graph, folder / "out.onnx")
    return ingest.parse(folder / "out.onnx")


TAKERS = {
    "parse": lambda graph, _: ingest.parse(graph),
    "cut": lambda graph, _: graph.cut(),
    "rewrite": lambda graph, _: ingest.rewrite(graph, {}),
    "save": saved,
    "lower": lambda graph, _: codegen.lowered(graph, ["Max", "CastLike", "Size", "Cast", "ReduceSum", "Div"]),
}


@pytest.mark.parametrize("taker", TAKERS)
@pytest.mark.parametrize("batch", ["b", None, ingest.ir.dims.symbol("b")])
def test_types_follow_an_input_that_was_changed(taker, batch, tmp_path):
    graph = parse(model(MEAN), simplify=False)
    graph.inputs[0].type = TensorType(DType.FLOAT32, (batch, 2))
    before = str(graph)
    copy = TAKERS[taker](graph, tmp_path)
    assert str(copy.nodes[-2].inputs[0].type) == f"float32[{batch or 'x_dim0'}, 2]"
    assert results(copy, x=np.ones((3, 2), np.float32))[0].item() == 1
    assert str(graph) == before and not {*copy.values()} & {*graph.values()}


@pytest.mark.parametrize("taker", ["parse", "cut", "rewrite", "save", "call"])
@pytest.mark.parametrize(
    ("body", "opset", "old", "new"),
    [
        ("y = Softmax(x)", 21, (3, 2), (1, 3, 2)),
        ("t = Neg(x) y = Softmax<axis=-1>(t)", 11, (3, 2), (2, 3, 2)),
        ("y = ReduceSum<keepdims=0>(x)", 21, (3, 2), (1, 3, 2)),
        ("y = ReduceMax<axes=[-1]>(x)", 13, (3, 2), (1, 3, 2)),
        ("y = Transpose(x)", 21, (3, 2), (4, 3, 2)),
        ('y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER">(x)', 21, (1, 1, 4), (1, 1, 5)),
    ],
)
@pytest.mark.parametrize("how", ["type", "value"])
def test_an_attribute_keeps_its_meaning_for_another_input(taker, body, opset, old, new, how, tmp_path):
    def source(shape):
        return model(f"g (float{list(shape)} x) => (y) {{ {body} }}", opset)

    graph = through_json(parse(source(old)))
    if how == "type":
        graph.inputs[0].type = TensorType(DType.FLOAT32, new)
    else:
        graph.inputs[0] = graph.nodes[0].inputs[0] = Value("x", TensorType(DType.FLOAT32, new))
    if taker == "call":
        copy = ingest.trace(lambda x: graph(x), {"x": ("float32", new)})
    else:
        copy = TAKERS[taker](graph, tmp_path)
    feed = {"x": floats(*new)}
    for export in (exported(copy, 22), exported(copy, opset)):
        assert judge.agree(judge.run(export, feed), judge.run(source(new), feed))


@pytest.mark.parametrize("taker", [*TAKERS, "call"])
@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (MEAN, (1, 2), ("b", 2)),
        (MEAN, (1, 2), (3, 2)),
        (MEAN, (1, 2), None),
        ("g (float[3,2] x) => (y) { t = Relu(x) y = Flatten<axis=-1>(t) }", (3, 2), (2, 3, 2)),
        ("g (float[2,3] x) => (y) { t = Relu(x) y = Squeeze(t) }", (2, 3), (1, 3)),
    ],
)
def test_an_input_that_a_pass_relied_on_cannot_change(taker, text, old, new, tmp_path):
    def take(graph):
        graph.inputs[0].type = TensorType(DType.FLOAT32, new)
        if taker == "lower":
            return codegen.lowered(graph, ["Max", "Size", "Cast", "ReduceSum", "Div", "Flatten", "Squeeze"])
        if taker == "call":
            return ingest.trace(lambda x: graph(x), {"x": ("float32", new)})
        return TAKERS[taker](graph, tmp_path)

    with refused("invalid-graph", "passes may have relied"):
        take(parse(model(text)))
    feed = {"x": floats(*(3 if size == "b" else size for size in new or (4, 2)))}
    source = model(text.replace(f"float{list(old)}".replace(" ", ""), "float[]"))
    copy = take(parse(model(text), simplify=False, disable=("no-op", "attention")))
    assert judge.agree(results(copy, **feed), judge.run(source, feed))


@pytest.mark.parametrize(
    ("sizes", "is_taken"), [((5, 5), True), (("m", "m"), True), ((5, "n"), False), ((None, None), False)]
)
def test_dims_that_were_equal_must_stay_so_after_a_pass(sizes, is_taken):
    graph = parse(model("g (float[n] a, float[n] b) => (y) { s = Shape(b) t = Expand(a, s) y = Add(t, b) }"))
    for value, size in zip(graph.inputs, sizes, strict=True):
        value.type = TensorType(DType.FLOAT32, (size,))
    with nullcontext() if is_taken else refused("invalid-graph", "passes may have relied"):
        assert output_types(ingest.parse(graph)) == [f"float32[{sizes[0]}]"]


@pytest.mark.parametrize("taker", ["parse", "rewrite"])
def test_a_node_that_is_given_another_value_of_the_graph_is_read_again(taker, tmp_path):
    text = "g (float[3,2] a, float[2,3,2] b) => (y) {{ y = Softmax({}) }}"
    graph = parse(model(text.format("a")))
    graph.nodes[0].inputs[0] = graph.inputs[1]
    same = {ops.Softmax: lambda node, x: node.op(x)}
    copy = ingest.parse(graph) if taker == "parse" else ingest.rewrite(graph, same)
    assert copy.nodes[0].op.axis == 2


@pytest.mark.parametrize("taker", ["parse", "cut", "rewrite", "save"])
def test_an_old_group_normalization_spreads_its_scales_over_other_channels(taker, tmp_path):
    def source(x):
        body = f"y = GroupNormalization<num_groups=2>({x}, k, k)"
        return model(f"g (float[1,4,3] a, float[1,6,3] b) => (y) {{ {body} }}", 18, k=np.float32([2, 3]))

    graph = through_json(parse(source("a")))
    graph.nodes[0].inputs[0] = graph.inputs[1]
    copy = TAKERS[taker](graph, tmp_path)
    feed = {"a": floats(1, 4, 3), "b": floats(1, 6, 3)}
    for export in (exported(copy, 22), exported(copy, 18)):
        found = judge.run(export, {name: feed[name] for name in names(copy.inputs)})
        assert judge.agree(found, judge.run(source("b"), feed))


@pytest.mark.parametrize("written", [False, True])
def test_another_kernel_is_taken_unless_the_source_wrote_its_shape(written):
    text = f"g (float[1,1,8] x) => (y) {{ y = Conv{'<kernel_shape=[3]>' * written}(x, w) }}"
    graph = parse(model(text, w=floats(1, 1, 3)))
    graph.nodes[0].inputs[1] = Value.constant("v", MemoryData.of(floats(1, 1, 5)))
    with refused("invalid-node", "kernel_shape and the weight") if written else nullcontext():
        assert output_types(ingest.parse(graph)) == ["float32[1, 1, 4]"]


@pytest.mark.parametrize(("steps", "columns"), [("", [0, 2]), (", two", [0, 1, 2])])
def test_an_input_that_is_added_or_removed_counts(steps, columns):
    text = f"g (float[2,4] x) => (y) {{ y = Slice(x, zero, three, last{steps}) }}"
    graph = parse(model(text, 13, zero=[0], three=[3], last=[-1], two=[2]))
    graph.nodes[0].inputs[4:] = [] if steps else [Value.constant("k", MemoryData.of([2]))]
    x = floats(2, 4)
    assert judge.agree(judge.run(exported(ingest.parse(graph), 13), {"x": x}), [x[:, columns]])


@pytest.mark.parametrize("function", [lambda x: ops.Softmax()(x), lambda x: x.sum(axis=-1)])
def test_a_traced_node_refuses_another_rank_until_it_has_a_new_operator(function):
    graph = ingest.trace(function, {"x": ("float32", [3, 2])})
    graph.inputs[0].type = TensorType(DType.FLOAT32, (1, 3, 2))
    with refused("invalid-node", "attributes are for an input of"):
        ingest.parse(graph)
    graph.nodes[0].op, graph.nodes[0].inputs = ops.Softmax(), graph.inputs
    assert ingest.parse(graph).nodes[0].op.axis == 2


def test_the_sources_spelling_does_not_undo_a_change_of_inputs(tmp_path):
    text = "g (float[2,3,4] x, float[2,3,4] z) => (y) {{ y = Softmax<axis=1>({}) }}"
    graph = parse(model(text.format("x"), 11), simplify=False)
    x, z = graph.inputs
    for node in graph.nodes:
        node.inputs = [z if value is x else value for value in node.inputs]
    ingest.save(graph, tmp_path / "m.onnx", opset="source")
    feed = {"x": floats(2, 3, 4), "z": floats(2, 3, 4, seed=1)}
    expected = judge.run(model(text.format("z"), 11), feed)
    assert judge.agree(judge.run(onnx.load(tmp_path / "m.onnx"), feed), expected)


@pytest.mark.parametrize("edit", [ingest.parse, lambda graph: ingest.rewrite(graph, {})])
def test_a_size_that_was_fixed_stays_after_an_opaque_operator(edit):
    proto = model("g (float[n,2] x) => (float[n,2] y) { y = custom.Thing(x) }", domains={"custom": 1})
    assert output_types(edit(through_json(parse(proto, dims={"n": 3})))) == ["float32[3, 2]"]


def test_what_is_no_graph_is_refused(tmp_path):
    for call in (lambda: ingest.save(model(MEAN), tmp_path / "m.onnx"), lambda: ingest.rewrite("m.onnx", {})):
        with pytest.raises(TypeError, match="a graph is needed"):
            call()


def in_branch(edit):
    return lambda graph: edit(graph.nodes[1].op.then_branch.nodes[0], graph)


BREAKS = {
    "order": (lambda g: g.nodes.reverse(), "invalid-graph", "If node with output 'y' reads 't'"),
    "a lost input": (lambda g: g.inputs.pop(1), "invalid-graph", "Add node with output 't' reads 'b'"),
    "a lost output": (lambda g: g.outputs.append(Value("z")), "invalid-graph", "has the output 'z'"),
    "one input twice": (lambda g: g.inputs.append(g.inputs[0]), "invalid-graph", "have the name 'a'"),
    "no name": (lambda g: setattr(g.inputs[0], "name", ""), "invalid-graph", "has no name"),
    "a negative dim": (
        lambda g: setattr(g.inputs[0], "type", TensorType(DType.FLOAT32, (-1,))),
        "invalid-graph",
        "give a size or a name",
    ),
    "a shape": (
        lambda g: setattr(g.inputs[0], "type", TensorType(DType.FLOAT32, (3,))),
        "invalid-node",
        "Add node with output 't'",
    ),
    "an array": (lambda g: g.nodes[0].inputs.append(np.ones(2)), "invalid-graph", "malformed"),
    "a name": (lambda g: g.outputs.append("t"), "invalid-graph", "must be values"),
    "a pair": (
        lambda g: setattr(g.inputs[0], "type", ("float32", [2])),
        "invalid-graph",
        "input 'a' must be",
    ),
    "a dtype's name": (
        lambda g: setattr(g.inputs[0], "type", TensorType("float32", (2,))),
        "invalid-graph",
        "must be a DType",
    ),
    "a class": (lambda g: setattr(g.nodes[0], "op", ops.Sub), "invalid-node", "no instance"),
    "an attribute": (
        lambda g: setattr(g.nodes[0], "op", ops.BitShift(direction="UP")),
        "invalid-node",
        "direction",
    ),
    "captures": (lambda g: setattr(g.nodes[1], "captures", []), "invalid-graph", "number of captures"),
    "an outer value in a branch": (
        in_branch(lambda node, graph: node.inputs.__setitem__(0, graph.inputs[1])),
        "invalid-graph",
        "Mul node with output 'u' reads 'b'",
    ),
    "a dtype in a branch": (
        in_branch(lambda node, _: node.inputs.__setitem__(0, Value.constant("k", MemoryData.of(1)))),
        "invalid-node",
        "Mul node with output 'u'",
    ),
}


@pytest.mark.parametrize("taker", ["parse", "cut", "rewrite", "save"])
@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_graph_is_refused(taker, name, tmp_path):
    edit, code, cause = BREAKS[name]
    edit(graph := parse(model(BRANCHES)))
    with refused(code, cause):
        TAKERS[taker](graph, tmp_path)
    assert not [*tmp_path.iterdir()]


def test_a_node_that_was_made_by_hand_is_typed_and_simplified():
    graph = parse(model("g (float[n,2,3] x) => (y) { y = Transpose<perm=[0,2,1]>(x) }"))
    graph.nodes.append(Node(ops.Transpose(perm=[0, 2, 1]), graph.outputs, [back := Value("")]))
    graph.nodes.append(Node(ops.Cast(to=7), [back], [result := Value("z")]))
    graph.outputs = [result]
    copy = ingest.parse(graph)
    assert (op_types(copy), output_types(copy)) == (["Cast"], ["int64[n, 2, 3]"])


def test_the_options_apply_to_a_graph():
    text = """g (float[n,2] x, float[2] w) => (y) {
        s = Shape<end=1>(x) c = Greater(s, one)
        y = If(c) <then_branch = p () => (u) { u = Mul(x, w) }, else_branch = q () => (v) { v = Sin(x) }>
    }"""
    proto = model(text, w=np.float32([2, 3]), one=[1])
    options = {"dims": {"n": 4}, "enable": ("freeze-inputs",)}
    copy = ingest.parse(parse(proto), ingest.Options(**options))
    assert str(copy) == str(parse(proto, **options))
    assert (op_types(copy), names(copy.inputs), output_types(copy)) == (["Mul"], ["x"], ["float32[4, 2]"])
    with refused("invalid-option", "no pass"):
        ingest.parse(copy, ingest.Options(enable=("magic",)))


def test_an_opaque_operator_keeps_its_declared_shape_or_at_least_its_dtype():
    text = "g (float[n,2] x) => (y) <int32[n,5] a> { a = custom.Thing(x) y = Neg(a) }"
    graph = parse(model(text, domains={"custom": 1}))
    assert output_types(ingest.parse(graph, ingest.Options(dims={"n": 3}))) == ["int32[3, 5]"]
    assert output_types(ingest.trace(lambda z: graph(z), {"z": ("float32", ["m", 2])})) == ["int32[m, 5]"]
    graph.inputs[0].type = TensorType(DType.FLOAT32, (7, 2))
    assert output_types(ingest.parse(graph)) == ["int32[...]"]


def test_dims_keep_the_meaning_that_the_source_gave_them():
    graph = parse(model('g (float[a] x, float[b] z, float["a + b"] m) => (y) { y = Neg(m) }'))
    assert [str(copy) for copy in (ingest.parse(graph), graph.cut(["x", "z", "m"]))] == [str(graph)] * 2
    assert output_types(ingest.parse(graph, ingest.Options(dims={"a": 1, "b": 2}))) == ["float32[3]"]
    assert graph.cut().outputs[0].shape == (ingest.ir.dims.symbol("a + b"),)


def test_the_passes_leave_no_stale_type():
    text = """g (float[n] x) => (y) {
        a = NonZero(x) b = NonZero(x) p = Neg(a) q = Abs(b) y = Concat<axis=1>(p, q)
    }"""
    assert output_types(parse(model(text))) == ["int64[1, 2 * unk0]"]
    judge.assert_faithful(model(text), {"x": np.float32([0, 1, 2])})


def test_save_writes_the_opset_that_is_asked_for(tmp_path):
    graph = parse(model("g (float[n,2,3] x) => (y) { y = Gelu(x) }", 20))
    for opset, version, operators in [("source", 20, 1), (17, 17, 5), (None, 21, 1)]:
        ingest.save(graph, path := tmp_path / "new" / "m.onnx", opset=opset)
        onnx.checker.check_model(written := onnx.load(path), full_check=True)
        assert (written.opset_import[0].version, len(written.graph.node)) == (version, operators)


def test_a_model_can_be_saved_over_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setattr("ingest.export.files.EMBEDDED_BYTES", 0)
    path = save(layers(1, 2), tmp_path / "m.onnx", "m.onnx.data")
    ingest.save(ingest.parse(path).cut(["x1"]), path)
    [y] = judge.ort.InferenceSession(path).run(None, {"x1": square(3)})
    np.testing.assert_allclose(y, square(3) @ square(2), atol=1e-5)


def test_no_edit_reads_a_weight(registry):
    text = """g (float[n,512] x) => (y) {
        t = Transpose(u) a = MatMul(x, t) b = Mul(a, ones) c = MatMul(b, v) d = Gelu(c) y = Add(d, zeros)
    }"""
    flat = {"ones": np.ones(512, np.float32), "zeros": np.zeros(512, np.float32)}
    proto = model(text, u=square(1, 512), v=square(2, 512), **flat)
    add(registry, proto, options=ingest.Options(simplify=False))
    files = {chunk_file(registry, "m", number) for number in range(4)}
    graph, contents = registry.open("m").graph, {path: path.read_bytes() for path in files}
    for path in files:
        path.unlink()

    def linear(node, x, weight, bias):
        product = x @ (weight.T if node.op.layout == "out_in" else weight)
        return product if bias is None else product + bias

    edited = in_a_trace(ingest.rewrite(ingest.parse(graph), {ops.Linear: linear}).cut(outputs=["y"]))
    for path, content in contents.items():
        path.write_bytes(content)
    feed = {"x": square(3, 512)}
    assert judge.agree(results(edited, **feed), judge.run(proto, feed))
