"""Traced models, published and exported, against NumPy."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ingest
from ingest import ops
from tests.support.judge import run
from tests.support.models import op_types
from tests.support.tracing import assert_close, floats

WEIGHTS = {"conv.0": floats(16, 3, 3, 3) / 4, "conv.1": floats(8, 16, 5, 5) / 20, "head": floats(8, 10)}
IMAGE = {"image": ("float32", ["batch", 3, "height", "width"])}


def classifier(image, head, **kernels):
    for kernel in kernels.values():
        image = ops.Relu()(ops.Conv(pads=[kernel.shape[-1] // 2] * 4)(image, kernel))
        image = ops.MaxPool(kernel_shape=(2, 2), strides=(2, 2))(image)
    features = ops.GlobalAveragePool()(image).reshape(image.shape[0], -1)
    return {"scores": ops.Softmax()(features @ head + np.arange(10, dtype=np.float32) / 10)}


def classifier_in_numpy(image, head, **kernels):
    for kernel in kernels.values():
        padded = np.pad(image, [(0, 0)] * 2 + [(kernel.shape[-1] // 2,) * 2] * 2)
        image = np.einsum("nchwij,ocij->nohw", sliding_window_view(padded, kernel.shape[2:], (2, 3)), kernel)
        image = sliding_window_view(image.clip(0), (2, 2), (2, 3))[:, :, ::2, ::2].max((4, 5))
    powers = np.exp(image.mean((2, 3)) @ head + np.arange(10, dtype=np.float32) / 10)
    return powers / powers.sum(1, keepdims=True)


def recurrence(x, w):
    def step(i, going, state):
        state = np.tanh(state @ w + x[i])
        return going, state, state

    return ops.Loop(body=step)(x.shape[0], None, np.zeros(32, np.float32))


@pytest.fixture
def published(tmp_path):
    async def publish(graph):
        async with ingest.Pipeline(tmp_path / "registry", jobs=1) as pipeline:
            await pipeline.add(graph, name="traced")
        model = ingest.Registry(tmp_path / "registry").open("traced")
        model.export(tmp_path / "out.onnx")
        onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
        return model, onnx.load(tmp_path / "out.onnx")

    return publish


async def test_a_classifier(published):
    model, export = await published(ingest.trace(classifier, IMAGE, WEIGHTS))
    for image in (floats(1, 3, 8, 8), floats(2, 3, 13, 18)):
        assert_close(*run(export, {"image": image}), classifier_in_numpy(image, **WEIGHTS))
    kinds = [type(node.op) for node in model.graph.nodes]
    assert kinds[:3] == [ops.Conv2d, ops.Relu, ops.MaxPool2d] and kinds[-2:] == [ops.Linear, ops.Softmax]
    assert [weight.name for weight in model.manifest.weights] == ["conv.0", "conv.1"]
    again = ingest.trace(classifier, IMAGE, {name: model.tensors[name] for name in WEIGHTS})
    assert str(again) == str(model.graph)


async def test_a_loop(published):
    w = floats(32, 32) / 6
    model, export = await published(ingest.trace(recurrence, {"x": ("float32", ["steps", 32])}, {"w": w}))
    assert [str(value.type) for value in model.graph.outputs] == ["float32[32]", "float32[steps, 32]"]
    for x in (floats(1, 32), floats(7, 32)):
        states = [np.zeros(32, np.float32)]
        for row in x:
            states.append(np.tanh(states[-1] @ w + row))
        last, every = run(export, {"x": x})
        assert_close(last, states[-1])
        assert_close(every, states[1:])


def test_the_options_choose_the_passes():
    options = ingest.Options(disable=("linear",))
    assert op_types(ingest.trace(classifier, IMAGE, WEIGHTS, options=options))[-3:] == [
        "MatMul",
        "Add",
        "Softmax",
    ]
