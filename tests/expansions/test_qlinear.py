"""onnxruntime's QLinear operators as ONNX's own.

Its kernels round in another order, which may move a code by 1.
"""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.judge import run, session
from tests.support.models import exported, parse
from tests.support.quantized import F32, I8, U8, one_node, wide_feeds

A, B, C = (F32(0.0213), 21), (F32(0.0371), 3), (F32(0.0457), 30)
PROBABILITY = F32(1 / 256), 0
POOL = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}

CASES = [
    ("Add", ["T[n,5]", *A, "T[5]", *B, *C], {}),
    ("Mul", ["T[n,5]", *A, "T[n,1]", *B, *C], {}),
    ("Sigmoid", ["T[n,9]", *A, *PROBABILITY], {}),
    ("LeakyRelu", ["T[n,9]", *A, B[0], None], {"alpha": 0.3}),
    ("Softmax", ["T[n,4,3]", *A, *PROBABILITY], {"opset": 13, "axis": 1}),
    ("Softmax", ["T[n,4,3]", *A, *PROBABILITY], {"opset": 11, "axis": 1}),
    ("GlobalAveragePool", ["T[n,4,3,3]", *A, *B], {}),
    ("GlobalAveragePool", ["T[n,3,3,4]", *A, *B], {"channels_last": 1}),
    ("AveragePool", ["T[2,2,5,4]", *A, *B], POOL),
    ("AveragePool", ["T[2,5,4,2]", *A, *B], POOL | {"channels_last": 1, "count_include_pad": 1}),
    ("AveragePool", ["T[2,2,6,4]", *A, *B], POOL | {"ceil_mode": 1, "count_include_pad": 1}),
    ("Where", ["bool[n,5]", "T[n,5]", *A, "T[5]", *B, *C], {}),
    ("Concat", [*C, "T[n,2]", *A, "T[n,3]", *C], {"axis": -1}),
]


def model(name, operands, attributes, code):
    typed = (
        x.replace("T", code.__name__) if type(x) is str else code(x) if type(x) is int else x
        for x in operands
    )
    return one_node(f"ms.QLinear{name}", *typed, **attributes)


@pytest.mark.parametrize(("name", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize(
    ("code", "dialect"),
    [(I8, {}), (U8, {"opset": 11}), (U8, {"operators": CORE})],
    ids=["21", "11", "core"],
)
def test_operators(name, operands, attributes, code, dialect):
    original = model(name, operands, attributes, code)
    export = exported(parse(original), standard=True, **dialect)
    assert not any(node.domain for node in export.graph.node)
    for runner in (session(export), session(export, optimised=True)):
        for feed in wide_feeds(original):
            (expected,), (found,) = run(original, feed), runner.run(None, feed)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            errors = np.abs(found.astype(int) - expected)
            assert errors.max(initial=0) <= 1
            assert errors.sum() <= 1 + errors.size // 50


def test_reduce_mean():
    """onnxruntime has no kernel for it."""
    original = model("ReduceMean", ["T[2,3]", F32(1), 1, F32(0.5), 4], {"axes": [1], "keepdims": 0}, U8)
    (found,) = run(exported(parse(original), standard=True), {"x0": U8([[1, 2, 3], [9, 9, 12]])})
    assert found.tolist() == [6, 22]
