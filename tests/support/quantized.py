"""Models of one quantised operator, of ONNX's or of onnxruntime's."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.expansions import feeds_for

F16, F32, U8, I8, I4, U4 = np.float16, np.float32, np.uint8, np.int8, ml_dtypes.int4, ml_dtypes.uint4


def codes(dtype, *shape, peak=2**15):
    """Integers from all of the dtype's range, as far as it is within `peak`."""
    limits, rng = ml_dtypes.iinfo(dtype), np.random.default_rng([*shape, 1])
    return rng.integers(max(limits.min, -peak), min(limits.max, peak) + 1, shape).astype(dtype)


def scales(*shape, dtype=F32):
    return np.asarray(np.random.default_rng([*shape, 2]).uniform(0.01, 0.1, shape), dtype)


def one_node(name, *operands, at=21, outputs=1, **attributes):
    """An operand is a constant, None, or an input's type in ONNX's text syntax. `ms.` is com.microsoft."""
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    inputs = ", ".join(f"{kind} {name}" for name, kind in given.items() if isinstance(kind, str))
    graph = onnx.parser.parse_graph(f"g ({inputs}) => () {{}}")
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name)
        for name, array in given.items()
        if not isinstance(array, str)
    )
    results, domain = [f"y{index}" for index in range(outputs)], "com.microsoft" * name.startswith("ms.")
    graph.node.append(helper.make_node(name.removeprefix("ms."), names, results, domain=domain, **attributes))
    graph.output.extend(onnx.ValueInfoProto(name=result) for result in results)
    imports = [helper.make_opsetid("", at), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def wide_feeds(original, **given):
    """`feeds_for`, with bytes from all of their range."""

    def drawn(port):
        dtype, shape = helper.tensor_dtype_to_np_dtype(port.elem_type), port.shape.dim
        return lambda sizes, _: codes(dtype, *(sizes.get(dim.dim_param, dim.dim_value) for dim in shape))

    ports = {port.name: port.type.tensor_type for port in original.graph.input}
    kinds = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)
    return feeds_for(
        original, **{k: drawn(port) for k, port in ports.items() if port.elem_type in kinds} | given
    )
