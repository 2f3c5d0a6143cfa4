"""NumPy code gives few nodes and precise types, and needs a rank or a dtype only where it must."""

import numpy as np
import pytest

import ingest
from ingest import ops
from tests.support.models import op_types, output_types
from tests.support.tracing import assert_close, floats, function_of, outputs_of


def graph_of(source, shape):
    function, _ = function_of(source, {"x": None})
    return ingest.trace(function, {"x": ("float32", shape)})


@pytest.mark.parametrize(
    ("source", "nodes"),
    [
        ("x + x", "Add"),
        ("x * 0.5", "Mul"),
        ("x @ x.T", "Transpose MatMul"),
        ("np.maximum(x, 0)", "Max"),
        ("x.mean(-1)", "ReduceMean"),
        ("x.sum(0, keepdims=True)", "ReduceSum"),
        ("np.linalg.norm(x, axis=1)", "ReduceL2"),
        ("np.clip(x, 0, 6)", "Clip"),
        ("np.pad(x, 1)", "Pad"),
        ("np.split(x, 2, 1)", "Split"),
        ("np.einsum('ij,kj->ik', x, x)", "Einsum"),
        ("x[1:, :2]", "Slice"),
        ("x[:, [2, 0]]", "Gather"),
        ("x += 1; x.copy().astype('f')", "Add"),
        ("x[x < 0] = 0; x", "Less Where"),
        ("x + np.ones_like(x[0])", "Add"),
    ],
)
def test_the_nodes(source, nodes):
    assert op_types(graph_of(source, ["n", 8])) == nodes.split()


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("x.reshape(x.shape[0], -1)", "n, 8 * m"),
        ("x.reshape(x.shape[1], x.shape[0], 2, -1)", "m, n, 2, 4"),
        ("x.ravel()", "8 * m * n"),
        ("x[..., -5:]", "n, m, 5"),
        ("x[:, -5:]", "n, m - max(m - 5, 0), 8"),
        ("x[: x.shape[0] // 2]", "n // 2, m, 8"),
        ("np.sort(x, 1)", "n, m, 8"),
        ("np.pad(x, ((0, 0), (1, 2), (0, 0)), 'reflect')", "n, m + 3, 8"),
        ("np.roll(x, 1, 0).repeat(2, 1)", "n, 2 * m, 8"),
        ("np.einsum('nmc,nmd->ncd', x, x)", "n, 8, 8"),
        ("np.zeros_like(x) + x.max(1, keepdims=True)", "n, m, 8"),
        ("x[:, 1:] = 0; x", "n, m, 8"),
    ],
)
def test_the_shape(source, shape):
    assert output_types(graph_of(source, ["n", "m", 8])) == [f"float32[{shape}]"]


@pytest.mark.parametrize(
    "source",
    [
        "np.where(x > 0, np.log1p(abs(x)), x // 2).clip(0, 1)",
        "x += 1; x *= x; x",
        "x - x.max(-1, keepdims=True) + x.mean() + x.std(0) + x.size",
        "x.T[0, ..., None, ::-1]",
        "np.concatenate([x, np.zeros_like(x)], -1).reshape(-1, 2)",
        "np.sort(x).cumsum(0) @ np.ones(4, 'f')",
    ],
)
def test_the_rank_need_not_be_known(source):
    function, feed = function_of(source, {"x": floats(2, 3, 4)})
    graph = graph_of(f"{source}.ravel()" if ";" in source else f"({source}).ravel()", None)
    assert_close(*outputs_of(graph, **feed), function(feed["x"].copy()).ravel())


def test_the_dtype_need_not_be_known_for_a_plain_operator():
    def graph(function):
        mystery = ops.Opaque(op_domain="example", name="Mystery")
        return ingest.trace(lambda x: function(mystery(x)), {"x": ("float32", [3])})

    assert op_types(graph(lambda y: np.tanh(y * y)[0] / 0.5)) == ["Mystery", "Mul", "Tanh", "Gather", "Div"]
    with pytest.raises(ingest.IngestError, match=r"numpy\.divide: the dtype .* is not known") as caught:
        graph(lambda y: y / y)
    assert caught.value.code == "run-time-value"
