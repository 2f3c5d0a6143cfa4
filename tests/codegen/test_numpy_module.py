"""The example generator, against ONNX's node cases and onnxruntime."""

import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingest
from examples.numpy_backend.generator import DTYPES, OPERATORS, from_registry, generate
from ingest import codegen, ops
from ingest.phases.finalization import check_invariants
from tests.support import zoo
from tests.support.judge import agree, run
from tests.support.models import exported, model, parse
from tests.support.tracing import floats, outputs_of

ROOT = Path(__file__).parents[2]


def loaded(source):
    module = {}
    exec(source, module)
    return module


def publish(registry, source, name="net"):
    async def add():
        async with ingest.Pipeline(registry, jobs=1) as pipeline:
            await pipeline.add(source, name=name)

    asyncio.run(add())


@pytest.mark.parametrize("static_parameters", [False, True])
def test_the_node_cases_pass(static_parameters):
    cases = ingest.testing.cases(OPERATORS, dtypes=DTYPES, static_parameters=static_parameters)
    faults = {}
    for case in cases:
        try:
            with np.errstate(all="ignore"):
                case.check(loaded(generate(case.graph))["run"](*case.inputs))
        except Exception as error:
            faults[case.name] = repr(error)[:300]
    assert faults == {}
    seen = {cls for case in cases for node in case.graph.walk() for cls in type(node.op).__mro__}
    assert set(OPERATORS) - seen <= {ops.Linear, ops.CoalescedAttention}  # they come from passes


@pytest.mark.slow
def test_the_node_cases_of_other_operators_pass_once_lowered():
    faults, lowered = {}, set()
    for case in ingest.testing.cases(dtypes=DTYPES, static_parameters=True):
        if not (lacking := codegen.unsupported(case.graph, OPERATORS)):
            continue
        try:
            check_invariants(codegen.lowered(case.graph, OPERATORS))
        except ingest.IngestError as error:
            assert error.code == "unsupported"
            continue
        lowered.update(node.op.op_type for node in lacking)
        try:
            with np.errstate(all="ignore"):
                case.check(loaded(generate(case.graph))["run"](*case.inputs))
        except Exception as error:
            faults[case.name] = repr(error)[:300]
    assert faults == {}
    assert lowered >= {
        "RotaryEmbedding",
        "Gelu",
        "RMSNormalization",
        "GroupNormalization",
        "Swish",
        "HardSwish",
    }


def resnet():
    """ResNet-50 as ONNX ships it, with seeded weights for its uniform ones, for images of any size."""
    net = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    graph, rng = net.graph, np.random.default_rng(0)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = constants.pop(node.input[0])
            low, high = (0.3, 1) if len(shape) == 1 else np.array([-1, 1]) * (3 / shape[1:].prod()) ** 0.5
            constants[node.output[0]] = rng.uniform(low, high, shape).astype(np.float32)
        elif node.op_type in ("AveragePool", "Reshape"):  # these two fix the sizes
            free = "Flatten" if node.op_type == "Reshape" else "GlobalAveragePool"
            nodes.append(onnx.helper.make_node(free, node.input[:1], node.output))
        else:
            nodes.append(node)
    image = onnx.helper.make_tensor_value_info(graph.input[0].name, 1, ["batch", 3, "height", "width"])
    outputs = [onnx.helper.make_tensor_value_info(node.output[0], 1, None) for node in nodes[-2:]]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "resnet", [image], outputs, weights)
    return onnx.helper.make_model(graph, ir_version=4, opset_imports=net.opset_import)


def test_an_image_classifier_matches_onnxruntime(tmp_path):
    net = resnet()
    publish(tmp_path, net.SerializeToString())
    module = loaded(from_registry(tmp_path, "net"))
    for image in (floats(1, 3, 64, 64), floats(2, 3, 45, 83)):
        expected = run(net, {net.graph.input[0].name: image})
        assert agree(expected, [*module["run"](image)], 1e-4)
    assert not agree(*expected[0], 1e-3), "the scores must depend on the image"
    weight = module["gpu_0_pred_w_0"]
    assert not weight.flags.owndata and not weight.flags.writeable


@pytest.mark.zoo
def test_minilm_matches_onnxruntime(tmp_path):
    publish(tmp_path, zoo.path("minilm"))
    source = from_registry(tmp_path, "net")
    assert " = attention(" in source and " = linear(" in source
    module, original = loaded(source), onnx.load(zoo.path("minilm"))
    for feed in zoo.feeds("minilm"):
        feed["attention_mask"][1:, -5:] = 0
        assert agree(run(original, feed), [*module["run"](**feed)], 1e-4)


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_layers_and_bodies_match_onnxruntime(trips, masked):
    def block(x, n, masked, w):
        def step(i, going, x):
            scores = x @ x.transpose(0, 1, 3, 2) * 0.5
            scores = ops.Where()(np.tri(3, dtype=bool), scores, -np.inf)
            y = ops.Softmax()(scores) @ x @ w + w[0]
            return going, ops.If(then_branch=lambda: y, else_branch=lambda: x + 1)(masked), y

        return ops.Loop(body=step)(n, None, x)

    inputs = {"x": ("float32", [2, 2, 3, 4]), "n": ("int64", []), "masked": (bool, [])}
    graph = ingest.trace(block, inputs, {"w": floats(4, 4)})
    assert {ops.Linear, ops.CoalescedAttention} <= {type(node.op) for node in graph.walk()}
    feed = {"x": floats(2, 2, 3, 4), "n": np.array(trips), "masked": np.array(masked)}
    assert agree(outputs_of(graph, **feed), [*map(np.asarray, loaded(generate(graph))["run"](**feed))])


def test_an_input_may_have_a_default():
    graph = parse(model("g (float[2] b, float[2] x) => (float[2] y) { y = Add(x, b) }", b=floats(2)))
    assert agree(floats(2) + 1, *loaded(generate(graph))["run"](x=np.float32(1)))


def test_names_stay_text_and_onnx_is_never_imported(tmp_path):
    odd = ["np", "run", "a b", "a-b", "1", "lambda", "{0}", "'''\"\"\"\nraise SystemExit(3) #\\", "é\r\u2028"]
    weights = {name: floats(300, seed=seed) for seed, name in enumerate(odd[:-1])}
    inputs = {odd[-1]: ("float32", [odd[-2], 300])}
    graph = ingest.trace(lambda **given: {"tensors": sum(given.values())}, inputs, weights)
    publish(tmp_path / "it's", exported(graph).SerializeToString(), "a/b")
    command = [sys.executable, "-X", "importtime", "-m", "examples.numpy_backend", tmp_path / "it's", "a/b"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and "onnx" not in imported
    assert agree(sum(weights.values(), floats(2, 300)), *loaded(done.stdout)["run"](floats(2, 300)))
