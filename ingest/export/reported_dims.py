"""The dims that onnxruntime reports for a file's outputs, which Triton wants stated exactly.

onnxruntime adds what it infers to what the file declares. That is usually what ONNX infers, which stands in
if onnxruntime is missing, but its optimiser and its own operators can tell more. Neither gets the weights.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TypeAlias

from ingest.runtime import FATAL_ONLY, import_onnxruntime
from ingest.wire.proto import GraphProto, ModelProto, TensorProto, ValueInfoProto
from ingest.wire.scanner import Outline

Dims: TypeAlias = list[int] | None
"""-1 is any size. None if the rank is not known."""


def declared_dims(value: ValueInfoProto) -> Dims:
    if not (tensor := value.type.tensor_type).HasField("shape"):
        return None
    return [max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]


def reported_dims(outline: Outline) -> list[Dims]:
    """The dims of each output of the file."""
    model = ModelProto.FromString(outline.skeleton)
    _weights_to_inputs(model.graph, model.graph, outline)
    inferred = _inferred_dims(model)
    try:
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:  # its errors share no class
        return inferred  # it is missing, or lacks an operator that the server may have
    shapes = [[dim if isinstance(dim, int) else -1 for dim in port.shape] for port in session.get_outputs()]
    # It reports an unknown rank as it does a scalar.
    return [shape or ([] if own == [] else None) for shape, own in zip(shapes, inferred, strict=True)]


def _inferred_dims(model: ModelProto) -> list[Dims]:
    import onnx

    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:  # any size to onnxruntime, but a number to ONNX
                dim.ClearField("dim_value")
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    return [*map(declared_dims, model.graph.output)]


def _weights_to_inputs(graph: GraphProto, main: GraphProto, outline: Outline) -> None:
    """Make each tensor that the skeleton only refers to an input of the main graph."""
    weights: dict[str, TensorProto] = {}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].external_data:
            tensor = graph.initializer.pop(index)
            weights[tensor.name] = tensor
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _weights_to_inputs(attribute.g, main, outline)
            elif node.op_type == "Constant" and attribute.t.external_data:
                weights[node.output[0]] = graph.node.pop(index).attribute[0].t
    given = {value.name for value in main.input}
    for name, tensor in weights.items():
        if name not in given:
            if outline.payloads:  # the scanner has moved its type there
                tensor = TensorProto.FromString(outline.payloads[int(tensor.external_data[0].value)].header)
            kind = main.input.add(name=name).type.tensor_type
            kind.elem_type = tensor.data_type
            kind.shape.SetInParent()
            for size in tensor.dims:
                kind.shape.dim.add(dim_value=size)
