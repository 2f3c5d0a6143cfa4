"""onnx's generated protobuf classes.

Importing the `onnx` package takes ten times as long as a small model takes to ingest, so only its generated
module is run. protobuf keeps one class per message: these are the classes that `import onnx` gives.
"""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "text",
]


def _generated_module() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec(
        "onnx.onnx_ml_pb2", package.submodule_search_locations
    )
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("onnx-ingest needs the onnx package", name="onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as _generated
else:
    _generated = _generated_module()

AttributeProto = _generated.AttributeProto
FunctionProto = _generated.FunctionProto
GraphProto = _generated.GraphProto
ModelProto = _generated.ModelProto
NodeProto = _generated.NodeProto
SparseTensorProto = _generated.SparseTensorProto
TensorProto = _generated.TensorProto
TypeProto = _generated.TypeProto
ValueInfoProto = _generated.ValueInfoProto


def text(field: str | bytes) -> str:
    """A name or a description. protobuf gives bytes for one that is not UTF-8, and those are escaped."""
    return field if isinstance(field, str) else field.decode("utf-8", "backslashreplace")
