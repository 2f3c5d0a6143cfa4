"""Runs a traced function in onnxruntime."""

import numpy as np

import ingest
from tests.support.judge import run
from tests.support.models import exported, through_json


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def outputs_of(graph, **feed):
    return run(exported(through_json(graph)), {name: np.asarray(given) for name, given in feed.items()})


def traced(function, **feed):
    """`function`, traced for inputs like these whose every dim is a symbol."""
    arrays = {name: np.asarray(given) for name, given in feed.items()}
    return ingest.trace(
        function, {name: (given.dtype, [None] * given.ndim) for name, given in arrays.items()}
    )


def assert_close(found, expected):
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
