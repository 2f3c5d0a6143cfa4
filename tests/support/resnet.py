"""ResNets as ONNX: ResNet-18 with timm's published weights, and ResNet-50 with random ones."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_WEIGHTS = ("timm/resnet18.a1_in1k", "model.safetensors")
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def resnet18():
    """The model, which takes normalised images and gives the logits of 1,000 classes. It downloads 47 MB."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights, nodes = load_file(hf_hub_download(*_WEIGHTS)), []

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{op.lower()}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolved(x, conv, norm, stride=1):
        margin = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", x, f"{conv}.weight", pads=[margin] * 4, strides=[stride] * 2)
        return add("BatchNormalization", x, *(f"{norm}.{name}" for name in _STATISTICS))

    def residual(x, block):
        halves = f"{block}.downsample.0.weight" in weights
        y = add("Relu", convolved(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        y = convolved(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = convolved(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        return add("Relu", add("Add", y, shortcut))

    x = add("Relu", convolved("pixels", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        x = residual(x, block)
    features = add("Flatten", add("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "fc.weight", "fc.bias"], ["logits"], transB=1))
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(weights[n], n) for node in nodes for n in node.input if n in weights],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet50():
    """ResNet-50 as ONNX ships it, with seeded weights for its uniform ones, for images of any size."""
    net = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    graph, rng = net.graph, np.random.default_rng(0)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = constants.pop(node.input[0])
            low, high = (0.3, 1) if len(shape) == 1 else np.array([-1, 1]) * (3 / shape[1:].prod()) ** 0.5
            constants[node.output[0]] = rng.uniform(low, high, shape).astype(np.float32)
        elif node.op_type in ("AveragePool", "Reshape"):  # these two fix the sizes
            free = "Flatten" if node.op_type == "Reshape" else "GlobalAveragePool"
            nodes.append(helper.make_node(free, node.input[:1], node.output))
        else:
            nodes.append(node)
    image = helper.make_tensor_value_info(graph.input[0].name, 1, ["batch", 3, "height", "width"])
    outputs = [helper.make_tensor_value_info(node.output[0], 1, None) for node in nodes[-2:]]
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "resnet", [image], outputs, weights)
    return helper.make_model(graph, ir_version=4, opset_imports=net.opset_import)
