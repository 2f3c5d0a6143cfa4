"""The same Python on traced values and on arrays: NumPy is the oracle for the trace in onnxruntime."""

import numpy as np
import pytest

import ingest
from ingest import ops
from ingest.ir import DType, SequenceType, TensorType
from tests.support.models import op_types, output_types
from tests.support.tracing import assert_close, floats, outputs_of, traced

X = floats(3, 4, 5)
N = np.arange(-6, 6, dtype=np.int32).reshape(3, 4)
W = floats(5, 5)


def accumulated(x):
    total = np.zeros(X.shape, X.dtype, like=x)
    total += x
    total *= 2
    return total


ON_FLOATS = [
    "x + 1", "1 - x", "x * 0.5", "2 / x", "-x", "+x", "abs(x)", "x ** 2", "2 ** x", "x // 0.7", "x % 0.7",
    "x @ W", "W[:, :4] @ x", "W[0] * x", "np.float32(2) * x", "x * (W[0] > 0)", "accumulated(x)",
    "x > 0", "0 >= x", "x != x", "(x > 0) & (x < 1)", "~(x > 0) | True", "(x > 0) ^ (x > 1)",
    "np.tanh(x)", "np.maximum(x, 0)", "np.sqrt(abs(x))",
    "x[0]", "x[-1, 2]", "x[1:]", "x[:, ::-1]", "x[..., 1:4:2]", "x[:, None, -2]", "x[None, ..., None]",
    "x[[2, 0]]", "x[:, np.array([[0], [3]]), 1:]", "x[:, 3:0:-2]", "x[: x.shape[0] - 1]",
    "x[-4::-1]", "x[..., -2:0:-2]", "x[:, x.shape[0] : -4 : -1]",
    "x.T", "x.transpose(0, -1, 1)", "x.transpose((1, 0, 2))", "x.astype(np.int32)", "x.astype('float16')",
    "x.reshape(-1)", "x.reshape(x.shape[0], -1)", "x.reshape((*x.shape[:2], 1, 5))",
    "x.reshape(x.shape[::-1])", "x[x.shape[0] // 2]",
    "x / x.shape[0]", "x * x.shape[-1] ** -0.5", "x * (x.shape[0] / x.shape[1])", "x * (1 / x.shape[1])",
    "x + (x.shape[0] - 10) // 4", "x + np.zeros(1, x.dtype) + x.ndim",
    "x * x.shape[0] ** -1", "x * 2 ** -x.shape[0]", "x * (x.shape[0] % 2.5)",
    "(x[..., :2] // [x.shape[0], 2]).astype('float32')",
]  # fmt: skip
ON_INTEGERS = [
    "n + 1",
    "n // 4",
    "n // -4",
    "(n - (2**31 - 6)) // 7",
    "n % 4",
    "7 - n",
    "n ** 2",
    "n & 5",
    "~n",
    "n == 2",
    "n * n.shape[0]",
]


@pytest.mark.parametrize("expression", ON_FLOATS + ON_INTEGERS)
def test_an_expression_means_what_it_does_in_numpy(expression):
    function = eval(f"lambda x, n: {expression}")
    (found,) = outputs_of(traced(function, x=X, n=N), x=X, n=N)
    assert_close(found, function(X, N))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_are_divided_with_the_remainder_of_numpy(dtype):
    sizes = np.array([0, 0.1, 0.3, 0.7, 1, 2.1, 3, 1e-4, 6e4, np.inf, np.nan], dtype)
    a = np.concatenate([sizes, -sizes])

    def function(a, b):
        return a // b, a % b, a // 0.1, 1 // b, a % np.inf

    with np.errstate(all="ignore"):
        expected = function(a, b := a[:, None])
    for found, wanted in zip(outputs_of(traced(function, a=a, b=b), a=a, b=b), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


CALLS = {
    "a float64 array": (lambda x: ops.Mul()(np.full(5, 2.0), x), 2 * X),
    "a list": (lambda x: ops.Add()([1, 2, 3, 4, 5], x), X + np.arange(1, 6, dtype=np.float32)),
    "a quotient of dims": (lambda x: ops.Sqrt()(x.shape[1] / 16), np.float32(0.5)),
    "an omitted input": (lambda x: ops.Clip()(x, None, 0), np.minimum(X, 0)),
    "a named input": (lambda x: ops.Clip()(x, max=0), np.minimum(X, 0)),
    "axes": (lambda x: ops.ReduceSum(keepdims=False)(x, axes=(0, 2)), X.sum((0, 2))),
    "no axes": (lambda x: ops.ReduceSum(keepdims=False)(x, []), X.sum()),
    "int32 axes": (lambda x: ops.Unsqueeze()(x, np.array([0], np.int32)), X[None]),
    "integers as scales": (lambda x: ops.Resize()(x, None, [1, 1, 2]), X.repeat(2, 2)),
    "two numbers": (lambda x: ops.Where()(x > 0, 1, 0.5), np.where(X > 0, 1, 0.5).astype(np.float32)),
    "a NumPy dtype": (lambda x: ops.Cast(to=np.float64)(x), X.astype(np.float64)),
    "a list attribute": (lambda x: ops.Transpose(perm=[2, np.int64(1), 0])(x), X.T),
    "a tensor attribute": (lambda x: ops.ConstantOfShape(value=[2.0])(x.shape), np.full_like(X, 2)),
    "a list as a sequence": (lambda x: ops.ConcatFromSequence(axis=0)([x, x]), np.concatenate([X, X])),
    "a list of inputs": (lambda x: ops.Concat(axis=1)([x, X]), np.concatenate([X, X], 1)),
    "float64 statistics": (
        lambda x: ops.BatchNormalization(epsilon=0)(x, np.ones(4), np.zeros(4), np.ones(4), np.full(4, 4.0)),
        (X - 1) / 2,
    ),
    "an array for its dtype": (lambda x: ops.CastLike()(x, np.ones(1)), X.astype(np.float64)),
    "a range of dims": (lambda x: ops.Range()(0, x.shape[1], 1), np.arange(4)),
    "required outputs": (lambda x: ops.TopK()(x, [1])[1], X.argmax(-1, keepdims=True)),
    "optional outputs": (
        lambda x: ops.LayerNormalization()(x, W[0], outputs=2)[1],
        X.mean(-1, keepdims=True),
    ),
    "parts by size": (lambda x: ops.Split(axis=2)(x, [2, 3])[1], X[..., 2:]),
    "parts by count": (lambda x: ops.Split(axis=1, num_outputs=2)(x)[1], X[:, 2:]),
    "parts by outputs": (lambda x: ops.Split(axis=1)(x, outputs=4)[3], X[:, 3:]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_plain_python(name):
    function, expected = CALLS[name]
    assert_close(*outputs_of(traced(function, x=X), x=X), expected)


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT64, DType.BFLOAT16])
def test_numbers_and_dims_take_the_dtype_of_the_tensor(dtype):
    graph = ingest.trace(lambda x: (0.1 + x) * x.shape[0] - 1 / x.shape[0], {"x": (dtype, ["n"])})
    assert output_types(graph) == [f"{dtype}[n]"]
    assert graph.nodes[0].inputs[0].numpy() == np.array(0.1, dtype.numpy)


def test_what_depends_on_no_input_is_evaluated_at_once():
    big = floats(1200, 1200)

    def model(x, w):
        assert x.shape[1:] == (4, 5) and type(x.shape[1]) is int
        assert tuple(ops.Shape(start=1)(x)) == (4, 5)
        assert_close(ops.Neg()(w), -big)  # past every budget for folding
        assert_close(ops.Sigmoid()(W), 1 / (1 + np.exp(-W)))  # it has no fold
        assert_close(ops.Conv()(X[:1], X[:2]), np.tensordot(X[:1], X[:2], ((1, 2), (1, 2)))[..., None])
        assert ops.NonZero()([0, 3, 0, 1]).tolist() == [[1, 3]]
        assert ops.StringConcat()("a", "b") == "ab"
        assert ops.SequenceInsert()(ops.SplitToSequence()(W), W)[-1].shape == (5, 5)
        assert_close(ops.HammingWindow(periodic=False)(5), np.hamming(5).astype(np.float32))
        kernel = ops.Add()(1, 1)
        for _ in range(kernel):
            ops.Exp()(x)
        return ops.MaxPool(kernel_shape=[kernel], pads=ops.Mul()([0, 1], 1))(x)

    graph = ingest.trace(model, {"x": ("float32", ["n", 4, 5])}, {"w": big})
    assert [node.op for node in graph.nodes] == [
        ops.MaxPool1d(kernel_shape=(2,), pads=(0, 1), strides=(1,), dilations=(1,))
    ]
    assert graph.constants == []


def test_chance_and_unknown_operators_stay_nodes():
    mystery = ops.Opaque(op_domain="example", name="Mystery")
    assert op_types(ingest.trace(lambda: mystery(ops.RandomNormal(shape=(2,))(), 1))) == [
        "RandomNormal",
        "Mystery",
    ]


def test_a_constant_is_what_the_array_held_at_the_time():
    def model(x):
        step = np.ones(5, np.float32)
        x = x + step
        step += 1
        return x * step

    assert_close(*outputs_of(traced(model, x=X), x=X), (X + 1) * 2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((np.float32, ("n", 3)), "float32[n, 3]"),
        (("bfloat16", [None, 2, None]), "bfloat16[x_dim0, 2, x_dim2]"),
        ((DType.INT64, ()), "int64[]"),
        ((bool, None), "bool[...]"),
        (TensorType(DType.INT8, ("n", "fixed")), "int8[n, 7]"),
        (SequenceType(TensorType(DType.INT8, ("n",))), "sequence<int8[n]>"),
    ],
)
def test_input_types(given, expected):
    graph = ingest.trace(lambda x: x, {"x": given}, options=ingest.Options(dims={"fixed": 7}))
    assert [str(graph.inputs[0].type)] == output_types(graph) == [expected]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: x, ["output"]),
        (lambda x: (y := -x, y, 3), ["output_0", "output_1", "output_2"]),
        (lambda x: {"add": (y := x + 1) * 2, "mul": y, "x": x}, ["add", "mul", "x"]),
        (lambda x: {"neg": abs(-x + 1)}, ["neg"]),
    ],
)
def test_outputs_have_names_that_nothing_else_has(function, names):
    graph = traced(function, x=X)
    assert [value.name for value in graph.outputs] == names
    assert len({value.name for value in graph.values()}) == len(graph.values())
    results = function(X)
    expected = results.values() if isinstance(results, dict) else results if len(names) > 1 else [results]
    for found, one in zip(outputs_of(graph, x=X), expected, strict=True):
        assert_close(found, one)


def test_python_can_read_a_traced_value_that_depends_on_no_input():
    def model(x):
        y = np.full_like(x, 2.5, shape=3) * [1, 2, 3]
        assert isinstance(y, ingest.Traced) and y.max() > 7 and y.tolist() == [2.5, 5, 7.5]
        assert (float(y[0]), int(y[0]), y[1].item(), "abc"[y.argmax()]) == (2.5, 2, 5, "c")
        assert not np.asarray(y).flags.writeable
        return x

    traced(model, x=X)


@pytest.mark.parametrize("size", [4, "n"])
def test_a_returned_python_float_is_float32_whether_it_is_traced_or_not(size):
    def model(x):
        half = x.shape[0] / 2
        return half, ops.If(then_branch=lambda: half, else_branch=lambda: 0.5)(x[0] > 0)

    assert output_types(ingest.trace(model, {"x": ("float32", [size])})) == ["float32[]"] * 2
