"""Holds the expansion of an elementwise operator against an oracle, at each pair of extreme values."""

import numpy as np
import onnx

from ingest.codegen import CORE
from tests.support.expansions import DTYPES, in_dtypes
from tests.support.judge import session
from tests.support.models import exported, parse

TOLERANCES = {"float16": 2e-3, "float32": 2e-6, "float64": 4e-15}


def extremes(dtype):
    """Limits, ties, and numbers of all magnitudes."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = (0, 1, 2, 7, 8, 33, 64, 2**31, 3 << 31, 2**53 + 1, most // 2, most - 1, most, most + 1)
        return np.array(sorted({n for m in near for n in (m, -m) if least <= n <= most}), dtype)
    limits = np.finfo(dtype)
    ties = np.array([0.5, 1, 1.5, 2.5, 3, 2.0**limits.nmant, 2.0 ** (limits.nmant + 1)], dtype)
    overflows = np.log(limits.max) + np.array([-0.5, 0.5], dtype)
    usual = [0, limits.tiny * 1e4, 1e-7, 1e-3, 0.1, 0.3, 0.7, 5, 9, 20, 100, np.sqrt(limits.max) * 2]
    sizes = np.hstack([usual, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), overflows])
    return np.hstack([sizes, limits.max, np.inf, -sizes, limits.min, -np.inf, np.nan]).astype(dtype)


def extreme_feed(model):
    """`x` is a row and `y` a column of them. `c` is a condition."""
    feed = {}
    for port in model.graph.input:
        kind = port.type.tensor_type
        values = extremes(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        feed[port.name] = values.reshape(-1, *[1] * (len(kind.shape.dim) - 1))
    return feed


def models_of(formula, dtypes=DTYPES, opset=21):
    """The formula of `x`, `y` and the condition `c`, in each dtype that onnxruntime loads."""
    ports = {"x": "T[n] x", "y": "T[m,1] y", "c": "bool[k,1,1] c"}
    names = compile(formula, "formula", "eval").co_names
    return in_dtypes(", ".join(port for name, port in ports.items() if name in names), formula, opset, dtypes)


def assert_holds(model, to=None, *, feed=None, expected=None, floor=0, opset=None):
    """The export with the operators `to` gives each element to a few last bits, in both sessions.

    By default they are the core without the model's last one. Errors below `floor` do not count.
    """
    feed = feed or extreme_feed(model)
    if to is None and opset is None:
        to = CORE - {model.graph.node[-1].op_type}
    export = exported(parse(model, simplify=False), opset, operators=to)
    expected = session(model).run(None, feed)[0] if expected is None else expected
    for optimised in (False, True):
        found = session(export, optimised).run(None, feed)[0]
        if expected.dtype.kind == "f":
            limits = np.finfo(expected.dtype)
            rtol, atol = TOLERANCES[expected.dtype.name], max(floor, float(limits.tiny))
            np.testing.assert_allclose(found, expected, rtol, atol, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)
    return export
