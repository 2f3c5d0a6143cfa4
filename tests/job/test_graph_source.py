"""A Graph is published as the ONNX file that it exports to."""

import numpy as np
import onnx
import pytest

import ingest
from ingest import ops
from ingest.ir import DType, MemoryData, Node, TensorType, Value, dims
from ingest.ops import catalog
from tests.support import judge
from tests.support.models import model, parse
from tests.support.registries import add, chunk_file, flip, layers, original, refused, square, tree

MEAN = "g (float[1,2] x) => (y) { t=Relu(x) s=Size(t) n=Cast<to=1>(s) u=ReduceSum(t) y=Div(u, n) }"
LOOP = """g (float[1,2] x, int64 n) => (y, z) {
    y, z = Loop(n, "", x) <body = b (int64 i, bool c, float[1,2] v) => (bool d, float[1,2] w, float[1,2] s) {
        d = Identity(c) w = Sin(v) s = Cos(v)
    }>
}"""


def run(content, **feed):
    """In a session with onnxruntime's default settings, whose optimiser trusts declared shapes."""
    return judge.ort.InferenceSession(content).run(None, feed)


def exported(registry, folder):
    registry.open("m").export(folder / "out.onnx")
    return (folder / "out.onnx").read_bytes()


def with_a_batch(graph):
    graph.inputs[0].type = TensorType(DType.FLOAT32, (dims.symbol("b"), 2))
    return graph


def test_an_edit_is_kept_and_there_is_an_original(registry):
    graph = parse(layers(1, 2))
    graph.nodes.append(Node(ops.Relu(), graph.outputs, [result := Value("result")], name="added"))
    graph.outputs = [result]
    assert add(registry, graph).status == "published"
    stored = registry.open("m")
    assert (stored.graph.nodes[-1].name, stored.manifest.outputs[0].type) == ("added", "float32[N, 32]")
    onnx.checker.check_model(original(registry, "m"), full_check=True)
    [y] = run(original(registry, "m"), x0=square(3))
    assert np.allclose(y, np.maximum(square(3) @ square(1) @ square(2), 0))
    assert stored.check().passed
    assert (add(registry, graph).status, registry.rebuild("m").status) == ("unchanged", "unchanged")


def test_types_follow_an_input_that_was_changed(registry, tmp_path):
    add(registry, with_a_batch(parse(model(MEAN), simplify=False)))
    assert str(registry.open("m").graph.nodes[0].outputs[0].type) == "float32[b, 2]"
    for content in (original(registry, "m"), exported(registry, tmp_path)):
        assert run(content, x=np.ones((3, 2), np.float32))[0].item() == 1


def test_types_follow_into_a_loop(registry, tmp_path):
    add(registry, with_a_batch(parse(model(LOOP))))
    assert registry.open("m").manifest.outputs[0].type == "float32[b, 2]"
    for content in (original(registry, "m"), exported(registry, tmp_path)):
        outputs = run(content, x=np.ones((3, 2), np.float32), n=np.array(4))
        assert [output.shape for output in outputs] == [(3, 2), (4, 3, 2)]


def test_an_opaque_operator_keeps_its_declared_type(registry):
    proto = model("g (float[N,2] x) => (y) <float[N,5] a> { a = custom.Thing(x) y = Relu(a) }")
    proto.opset_import.add(domain="custom", version=1)
    add(registry, parse(proto))
    assert registry.open("m").manifest.outputs[0].type == "float32[N, 5]"


def retyped(graph, *shape):
    graph.inputs[0].type = TensorType(DType.FLOAT32, tuple(dims.symbol(d) if d == "b" else d for d in shape))
    return graph


def appended(graph, op, *kinds):
    """With a node at the end, whose outputs have types that are about to go stale."""
    outputs = [Value(f"out{number}", kind) for number, kind in enumerate(kinds)]
    graph.nodes.append(Node(op, graph.outputs, outputs))
    graph.outputs = outputs
    return graph


def relu(opset, shape):
    return parse(model(f"g (float[{shape}] x) => (y) {{ y = Relu(x) }}", opset))


def floats(*shape):
    return TensorType(DType.FLOAT32, shape)


WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
EDITS = {
    "a shape is not folded": (
        lambda: retyped(
            appended(relu(13, "1,4"), ops.Shape(start=-2), TensorType(DType.INT64, (2,))), "b", 7
        ),
        (3, 7),
        lambda x: [np.array(x.shape)],
    ),
    "a new softmax keeps its axis": (
        lambda: retyped(appended(relu(11, "1,2"), ops.Softmax(axis=1), floats(1, 2)), 1, 2, 3),
        (1, 2, 3),
        lambda x: [np.exp(x) / np.exp(x).sum(1, keepdims=True)],
    ),
    "an old softmax is what the IR says": (
        lambda: retyped(parse(model("g (float[1,2] x) => (y) { y = Softmax<axis=1>(x) }", 11)), 1, 2, 3),
        (1, 2, 3),
        lambda x: [np.exp(x) / np.exp(x).sum(1, keepdims=True)],
    ),
    "a product takes another rank": (
        lambda: retyped(
            parse(model("g (float[1,2] x) => (y) { y = Gemm(x, w, c) }", w=WEIGHT, c=WEIGHT[0])), "b", 4, 2
        ),
        (3, 4, 2),
        lambda x: [x @ WEIGHT + WEIGHT[0]],
    ),
    "a split becomes uneven": (
        lambda: retyped(appended(relu(13, "4"), ops.Split(num_outputs=2), floats(2), floats(2)), 5),
        (5,),
        lambda x: [x[:3], x[3:]],
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_nothing_is_lowered_by_a_stale_type(registry, tmp_path, edit):
    graph, shape, expected = EDITS[edit]
    add(registry, graph())
    x = np.random.default_rng(0).random(shape, np.float32)
    for content in (original(registry, "m"), exported(registry, tmp_path)):
        for found, wanted in zip(run(content, x=x), expected(x), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("read", ["x", "t"])
def test_a_declaration_that_an_edit_has_reached_is_dropped(registry, read):
    text = f"g (float[2,2] x) => (y) <float[2,2] a> {{ t = Relu(x) a = custom.Thing({read}) y = Relu(a) }}"
    add(registry, retyped(parse(model(text, domains={"custom": 1})), 3, 3))
    assert "2" not in registry.open("m").manifest.outputs[0].type.removeprefix("float32")


def test_a_loop_without_trips_keeps_its_declared_shape(registry):
    proto = model(LOOP.replace("float[1,2] x", "float[b,2] x").replace("[1,2]", "[3,2]"))
    feed = {"x": np.ones((3, 2), np.float32), "n": np.array(0)}
    add(registry, parse(proto))
    assert run(original(registry, "m"), **feed)[1].shape == run(proto.SerializeToString(), **feed)[1].shape


def test_a_users_operator_is_not_upgraded_twice(registry, monkeypatch):
    class Scale(ops.Op):
        domain = "example"
        factor: float

        def infer(self, x: ops.Tensor) -> ops.Tensor:
            return x

        @classmethod
        def upgrade(cls, node):
            if node.opset < 2:
                node.attributes["factor"] /= 100

    monkeypatch.setattr(catalog, "_registered", {})
    catalog.register(Scale)
    graph = appended(relu(21, "2"), Scale(factor=0.5), floats(2))
    add(registry, graph)
    assert registry.open("m").graph.nodes[-1].op.factor == 0.5
    graph.info.opsets["example"] = 1
    with refused("unsupported", "give its class a `lower`"):
        add(registry, graph)


def test_a_graph_with_no_opset_of_its_own_keeps_to_the_policy(registry):
    graph = ingest.trace(lambda x: ops.Gelu()(x), {"x": floats(2)})
    add(registry, graph, policy=ingest.Policy(max_opset=17))
    assert registry.open("m").manifest.provenance.opsets[""] == 17


def reverse(graph):
    graph.nodes.reverse()


def mix_dtypes(graph):
    graph.inputs[1].type = TensorType(DType.INT64, (2,))


def name_alike(graph):
    graph.inputs[1].name = "a"


def name_output_like_input(graph):
    graph.outputs[0].name = "a"


def outgrow_default(graph):
    graph.inputs[1].default = MemoryData.of(np.ones(3, np.float32))


def dangle(graph):
    graph.inputs.pop()


def define_twice(graph):
    graph.nodes.append(Node(ops.Relu(), graph.inputs[:1], graph.outputs))


@pytest.mark.parametrize(
    ("edit", "code", "cause"),
    [
        (reverse, "invalid-graph", "Sin node with output 'y' reads 't'"),
        (mix_dtypes, "invalid-node", "int64"),
        (name_alike, "invalid-graph", "two inputs or outputs have the name 'a'"),
        (dangle, "invalid-graph", "Add node with output 't' reads 'b'"),
        (name_output_like_input, "invalid-graph", "have the name 'a'"),
        (outgrow_default, "invalid-graph", "its default"),
        (define_twice, "invalid-graph", "defines 'y' a second time"),
    ],
)
def test_a_broken_graph_is_refused(registry, edit, code, cause):
    edit(graph := parse(model("g (float[2] a, float[2] b) => (y) { t = Add(a, b) y = Sin(t) }")))
    with refused(code, cause):
        add(registry, graph)
    assert list(registry.list()) == []


def test_the_recorded_options_are_applied(registry):
    add(registry, parse(layers(1)), options=ingest.Options(dims={"N": 3}))
    stored = registry.open("m")
    assert (stored.options.dims, stored.manifest.outputs[0].type) == ({"N": 3}, "float32[3, 32]")


@pytest.mark.parametrize(("op", "opset"), [(ops.Tanh(), 13), (ops.Gelu(), 21)])
def test_the_opset_rises_only_for_an_operator_that_it_lacks(registry, op, opset):
    graph = parse(model("g (float[2] x) => (y) { y = Sin(x) }", 13))
    graph.nodes[0].op = op
    add(registry, graph)
    manifest = registry.open("m").manifest
    assert (manifest.provenance.opsets[""], manifest.operators) == (opset, {op.op_type: 1})


@pytest.mark.parametrize("embedded_bytes", [100 << 20, 0], ids=["one file", "a data file"])
async def test_stored_tensors_are_not_copied(registry, tmp_path, monkeypatch, embedded_bytes):
    monkeypatch.setattr("ingest.export.files.EMBEDDED_BYTES", embedded_bytes)
    add(registry, layers(1, 2, side=256), "parent")
    spooled = []

    def weigh(event):
        if getattr(event, "phase", "") == "scan":
            spooled.append(sum(map(len, tree(registry.path / "staging").values())))

    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        result = await pipeline.add(registry.open("parent").graph, "m", on_event=weigh)
    assert (result.new_bytes, spooled[0] < 10_000) == (0, True)
    registry.open("m").export(tmp_path / "out" / "m.onnx", original=True)
    [y] = run(str(tmp_path / "out" / "m.onnx"), x0=square(3, 256))
    assert np.allclose(y, square(3, 256) @ square(1, 256) @ square(2, 256), atol=1e-5)


def test_a_damaged_tensor_is_not_published_under_a_new_digest(registry):
    add(registry, layers(1), "parent")
    flip(chunk_file(registry, "parent"), 100)
    with refused("damaged"):
        add(registry, registry.open("parent").graph)
