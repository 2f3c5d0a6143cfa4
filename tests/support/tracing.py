"""Runs a traced function in onnxruntime."""

import math
import re
import warnings

import numpy as np

import ingest
from ingest.ir import dims
from tests.support.judge import run, session
from tests.support.models import exported, through_json

_TOLERANCES = {"float16": 5e-3, "float32": 1e-5, "float64": 1e-12}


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


def function_of(source, arrays):
    """Statements that end in an expression, as a function of those `arrays` that they name, and its feed."""
    *statements, result = source.replace("; ", "\n").splitlines()
    feed = {
        name: array for name, array in arrays.items() if re.search(rf"(?<![\w.']){name}\b(?![='])", source)
    }
    body = "".join(f"\n    {line}" for line in (*statements, f"return {result}"))
    scope = {"np": np, "math": math, "ops": ingest.ops}
    exec(f"def function({', '.join(feed)}):{body}", scope)
    return scope["function"], feed


def in_numpy(function, feed):
    """The results of `function` on copies of the arrays, as a list."""
    with warnings.catch_warnings(action="ignore"):
        results = function(**{name: array.copy() for name, array in feed.items()})
    return [*map(np.asarray, results if isinstance(results, tuple | list) else [results])]


def assert_like_numpy(function, feed, *, symbolic):
    """The export gives NumPy's dtypes, shapes and values, with onnxruntime's optimiser off and on."""
    expected = in_numpy(function, feed)
    inputs = {name: (x.dtype, [None] * x.ndim if symbolic else x.shape) for name, x in feed.items()}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        graph = ingest.trace(function, inputs)
    for value, wanted in zip(graph.outputs, expected, strict=True):
        assert value.rank == wanted.ndim
        assert not any(map(dims.differ, value.shape, wanted.shape))
    model = exported(through_json(graph))
    for optimised in (False, True):
        for found, wanted in zip(session(model, optimised).run(None, feed), expected, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind == "f":
                # A result is no more precise than the floats that it is computed from.
                most = max(_TOLERANCES.get(x.dtype.name, 0) for x in (wanted, *feed.values()))
                np.testing.assert_allclose(found, wanted, rtol=most, atol=most)
            else:
                np.testing.assert_array_equal(found, wanted)
