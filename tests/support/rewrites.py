"""Tables of small graphs: what the passes leave of each, held against onnxruntime."""

import numpy as np
import onnx

from tests.support.judge import assert_faithful, session
from tests.support.models import model, op_types, parse

SIZES = [{"n": 2, "m": 5}, {"n": 1, "m": 1}, {"n": 3, "m": 1}, {"n": 0, "m": 3}, {"n": 3, "m": 0}]


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def graph_of(inputs, body, outputs="y", opset=21, **weights):
    """A model whose outputs are untyped. A weight that is a Python float, or a list of them, is float32."""
    arrays = {name: np.asarray(values) for name, values in weights.items()}
    plain = {
        k: v.astype(np.float32) for k, v in arrays.items() if v is not weights[k] and v.dtype.kind == "f"
    }
    return model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **arrays | plain)


def feeds(proto, settings=SIZES):
    """Random inputs at each setting of the dims n and m that the model accepts."""
    runner, rng, found = session(proto), np.random.default_rng(0), []
    for sizes in settings:
        feed = {}
        for given in proto.graph.input:
            kind = given.type.tensor_type
            drawn = rng.integers(-3, 4, [sizes.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim])
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feed[given.name] = np.asarray(drawn * 0.75 if dtype.kind == "f" else drawn).astype(dtype)
        try:
            runner.run(None, feed)
        except Exception:  # onnxruntime's errors share no base class
            continue
        found.append(feed)
    return found


def assert_becomes(proto, expected, settings=SIZES, **options):
    """The IR has these operators, and its export gives the original's results with no wrong type."""
    graph = parse(proto, **options)
    assert " ".join(op_types(graph)) == expected
    assert_faithful(proto, *feeds(proto, settings), **options)
    return graph
