"""A weight is a read-only NumPy array that also takes traced indices."""

import numpy as np
import pytest

import ingest
from tests.support.tracing import assert_close, floats, function_of, in_numpy, outputs_of

ARRAYS = {"w": floats(9, 4), "ids": np.array([[8, 0, -1], [2, 2, 5]])}
INPUTS = {"ids": ("int64", ["batch", "tokens"])}


@pytest.mark.parametrize(
    "source",
    [
        "w[ids] + w[: ids.shape[1]], w[ids] @ w.T",
        "np.take(w, ids, axis=0), w.take(ids), w.take(ids * 9, 1, mode='clip'), w.take([1]) * ids",
        "w[ids, ids % 4], w[ids[0, 0], 1:], w[[ids[0, 0], 1]], w.T[:, ids], w[1:, 0][ids % 8]",
        "rows = w[ids]; rows += 1; rows, w[ids]",
    ],
)
def test_a_weight_takes_a_traced_index(source):
    function, feed = function_of(source, ARRAYS)
    graph = ingest.trace(function, INPUTS, {"w": feed["w"]})
    for found, expected in zip(outputs_of(graph, ids=feed["ids"]), in_numpy(function, feed), strict=True):
        assert_close(found, expected)


def test_a_traced_view_of_a_weight_is_read_only():
    def model(ids, w):
        w[: ids.shape[1]][0] = 7
        return w[ids]

    with pytest.raises(ingest.IngestError, match="read-only"):
        ingest.trace(model, INPUTS, {"w": ARRAYS["w"]})


def test_a_table_is_stored_once_under_its_name():
    graph = ingest.trace(
        lambda ids, w: w[ids] * np.take(w, -ids, 0) + w[:, None, None], INPUTS, {"w": floats(99, 64)}
    )
    assert {node.inputs[0].name for node in graph.nodes if isinstance(node.op, ingest.ops.Gather)} == {"w"}


def test_what_is_computed_from_a_weight_is_plain():
    def model(ids, w):
        results = [w * 2, w @ w.T, w.sum(0), w.sum(), w.mean(), w.std(), w.max(), w[0, 0], w.argmax()]
        assert [*map(type, results)] == [np.ndarray] * 3 + [np.float32] * 5 + [np.int64]
        return w.copy()[: ids.shape[1]]

    with pytest.raises(ingest.IngestError, match="cannot read <tokens>"):
        ingest.trace(model, INPUTS, {"w": ARRAYS["w"]})
