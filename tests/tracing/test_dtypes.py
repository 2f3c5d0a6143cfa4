"""Each function on each dtype, with the values at which runtimes and NumPy are apt to part."""

# ruff: noqa: E501

import numpy as np
import pytest

import ingest
from ingest.ir import DType
from tests.support.tracing import assert_like_numpy, function_of, in_numpy, outputs_of, traced

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64"]

UNARY = """
negative positive absolute fabs sign rint floor ceil trunc sqrt cbrt square reciprocal exp exp2 expm1 log log2
log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg isnan isinf
isfinite signbit logical_not invert conjugate modf
""".split()  # noqa: SIM905
BINARY = """
add subtract multiply divide floor_divide remainder fmod divmod power float_power maximum minimum fmax fmin
hypot arctan2 logaddexp copysign heaviside equal not_equal less less_equal greater greater_equal logical_and
logical_or logical_xor bitwise_and bitwise_or bitwise_xor left_shift right_shift
""".split()  # noqa: SIM905
ORDERING = [
    "x.max(0), x.min(1), x.max()",
    "x.argmax(0), x.argmin(1), x.argmin()",
    "np.sort(x), x.argsort(0, stable=True)",
    "np.searchsorted(np.sort(x[0]), x), np.searchsorted(np.sort(x, None), x[0], 'right')",
]
OTHERS = [
    "x.any(0), x.all(1), np.count_nonzero(x), np.nonzero(x)[1]",
    "np.where(x > 1, x, x.T), np.clip(x, x[1, 0], x.T), np.clip(x, x.dtype.type(0), x.dtype.type(1))",
    "np.pad(x, 1), np.pad(x, 1, 'edge'), np.tile(x, 2), np.tril(x), x.repeat(2), np.concatenate([x, x])",
    "y = np.zeros_like(x); y[1:, 0] = x[0, 1:]; y[x > 1] = 1; y",
]
EXACT = [
    "x.sum(0), x.sum(), x.prod(1), x.cumsum(1), x.cumprod(0)",
    "x @ x, np.einsum('ij,jk->k', x, x), x**3, x**0",
]
ON_EMPTY = [
    "x.sum(0), x.sum(1), x.sum(), x.prod(0), x.prod(1), x.mean(0), x.mean(1), x.std(), x.any(0), x.all(0), x.all(1)",
    "x.max(0, initial=1), x.min(1, initial=1), np.linalg.norm(x, axis=0), np.median(x, 0), x.cumsum(0)",
    "x @ x.T, x.T @ x, np.einsum('ij,kj', x, x), np.einsum('ij,ik', x, x), np.tensordot(x, x)",
    "np.sort(x, 0), np.argsort(x), np.unique(x), x[x > 0], np.roll(x, 1, 0), x[::-1], np.diagonal(x)",
    "x.reshape(x.shape[::-1]), x.ravel(), np.pad(x, 1), x.repeat(2, 0), np.concatenate([x, x], 1), np.ones_like(x)",
]


def edge_values(dtype):
    if (dtype := np.dtype(dtype)).kind == "b":
        return np.array([False, True, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, info.tiny, 1e-4, 0.5, 1, 1.5, 2.5, 8, 100, info.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array(
        [0, 1, 2, 7, 65, info.max - 1, info.max, *([-1, -7, info.min] if info.min else [])], dtype
    )


def assert_same_outcome(function, **feed):
    """NumPy's result, or an error where NumPy has none."""
    try:
        in_numpy(function, feed)
    except TypeError:
        with pytest.raises(ingest.IngestError):
            traced(function, **feed)
    else:
        assert_like_numpy(function, feed, symbolic=True)


@pytest.mark.parametrize("name", UNARY)
def test_a_unary_ufunc(name):
    for dtype in DTYPES:
        x = edge_values(dtype)
        if name == "reciprocal" and x.dtype.kind != "f":
            x = x[x != 0]  # NumPy's result is up to the processor
        assert_same_outcome(lambda x: getattr(np, name)(x), x=x)


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_ufunc(name):
    for first, second in [*zip(DTYPES, DTYPES, strict=True), ("int64", "uint64"), ("int8", "float32")]:
        a, b = edge_values(first)[:, None], edge_values(second)
        if name == "power" and b.dtype.kind == "i":
            b = b[b >= 0]
        assert_same_outcome(lambda a, b: getattr(np, name)(a, b), a=a, b=b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_of_whole_arrays(dtype):
    x = np.random.default_rng(0).choice(edge_values(dtype), (19, 19))
    sources = OTHERS + ORDERING + (EXACT if x.dtype.kind != "f" else [])
    for source in sources:
        assert_like_numpy(*function_of(source, {"x": x}), symbolic=True)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("dtype", ["bool", "int32", "float32"])
def test_an_empty_axis(dtype, shape, symbolic):
    for source in ON_EMPTY:
        assert_like_numpy(*function_of(source, {"x": np.zeros(shape, dtype)}), symbolic=symbolic)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_results_keep_their_precision(dtype):
    def function(x):
        return [
            f(x) for f in (np.log1p, np.expm1, np.sinh, np.arcsinh, np.arctanh, np.arcsin, np.arctan, np.cbrt)
        ]

    x = np.logspace(-30, -0.1, 90, dtype=dtype) * np.array([[1], [-1]], dtype)
    for found, expected in zip(outputs_of(traced(function, x=x), x=x), function(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_logarithm_of_a_power_of_its_base_is_whole(dtype):
    x = np.arange(11, dtype=dtype)
    feed = {"a": 2 ** (x * 6), "b": 10**x}
    twos, tens = outputs_of(traced(lambda a, b: (np.log2(a), np.log10(b)), **feed), **feed)
    assert (twos.tolist(), tens.tolist()) == ((x * 6).tolist(), x.tolist())


@pytest.mark.parametrize(
    "source",
    [
        "x * 0.5 + 1",
        "np.where(x > 0, x, 0.5)",
        "np.clip(x, 0, 0.5)",
        "x.mean(0)",
        "x.max(0)",
        "np.log1p(x)",
        "np.zeros_like(x)",
    ],
)
def test_bfloat16_stays_beside_a_number(source):
    function, _ = function_of(source, {"x": None})
    assert ingest.trace(function, {"x": (DType.BFLOAT16, ["n", 3])}).outputs[0].dtype is DType.BFLOAT16
