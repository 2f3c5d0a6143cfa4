"""Hand-made protobuf, for the encodings that onnx's own writer never picks."""

import onnx
from onnx import helper

from ingest.wire.framing import field_header


def field(number, body):
    return field_header(number, len(body)) + body


def model_around(tensor_bytes, name="w"):
    """A model whose only output is this serialised initializer."""
    graph = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name=name)]).SerializeToString()
    shell = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 21)])
    return shell.SerializeToString() + field(7, graph + field(5, tensor_bytes))


def external(name, array, location, **place):
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
