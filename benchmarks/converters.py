"""What a user would pick to make a lighter variant, as a whole process, for `benchmarks.variants`.

    python -m benchmarks.converters PEER SOURCE FOLDER

It writes FOLDER/model.onnx and its data file.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import

import numpy as np
import onnx


def _save(model: onnx.ModelProto, target: Path) -> None:
    onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


def float16(source: str, target: Path) -> None:
    """onnxruntime's converter, keeping the signature."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    _save(convert_float_to_float16(source, keep_io_types=True), target)


def dynamic_int8(source: str, target: Path) -> None:
    """onnxruntime's dynamic quantiser, with a scale for each channel."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, ["MatMul", "Gather"], per_channel=True, use_external_data_format=True)


def int4(source: str, target: Path) -> None:
    """onnxruntime's quantiser in C++, with blocks of 32."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target), use_external_data_format=True)


def rounding(source: str, target: Path) -> None:
    """Each weight rounded to the nearest of 255 steps for each channel, behind a DequantizeLinear."""
    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    graph = model.graph
    in_columns = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in [*graph.initializer]:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1 and np.prod(tensor.dims) > 256:
            name, weight = tensor.name, onnx.numpy_helper.to_array(tensor)
            axis = int(name in in_columns)
            others = tuple(other for other in range(weight.ndim) if other != axis)
            scale = np.maximum(np.abs(weight).max(others, keepdims=True) / 127, 1e-30)
            stored = [f"{name}/codes", f"{name}/scale"]
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.rint(weight / scale).astype(np.int8), stored[0]))
            graph.initializer.append(onnx.numpy_helper.from_array(scale.ravel(), stored[1]))
            graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", stored, [name], axis=axis))
    _save(model, target)


if __name__ == "__main__":
    peer, source, folder = sys.argv[1:]
    Path(folder).mkdir()
    {each.__name__: each for each in (float16, dynamic_int8, int4, rounding)}[peer](
        source, Path(folder, "model.onnx")
    )
