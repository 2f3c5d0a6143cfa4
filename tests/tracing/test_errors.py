"""Each mistake is reported at the line that makes it."""

import linecache

import numpy as np
import pytest

import ingest
from ingest import ops

INPUTS = {"x": ("float32", ["n", 3]), "k": ("int64", [])}


def leak(x, k):
    kept = []
    ops.If(then_branch=lambda: kept.append(-x) or x, else_branch=lambda: x)(k > 0)
    return kept[0] + 1  # here


def in_a_body(x, k):
    def step(i, going, y):
        return going, ops.Add()(y, i)  # here

    return ops.Loop(body=step)(k, None, x)


AT_RUN_TIME = [
    (lambda x, k: x if k > 0 else -x, "cannot branch"),
    (lambda x, k: x if x.shape[0] == 1 else -x, "cannot branch"),
    (lambda x, k: [x for _ in range(x.shape[0])], "cannot read <n>"),
    (lambda x, k: float(k), "cannot read"),
    (lambda x, k: int(x.shape[0] / 2), "math.trunc"),
    (lambda x, k: np.asarray(x), "cannot read"),
    (lambda x, k: np.prod(x.shape), "math.prod"),
    (lambda x, k: np.ones(3)[k], "ops.Gather"),
    (lambda x, k: [*x], "use ops.Loop"),
    (lambda x, k: np.zeros(x.shape), "like=x"),
    (lambda x, k: k.item(), "ndarray.item"),
    (lambda x, k: x.sum(k), "ndarray.sum: Python cannot read"),
    (lambda x, k: np.cov(x), "numpy.cov: which dims"),
    (lambda x, k: x.squeeze(), "ndarray.squeeze: which dims"),
    (lambda x, k: 2 ** (x.shape[0] - 3), "make the base a float"),
    (lambda x, k: ops.Softmax(axis=k)(x), "attribute `axis`"),
    (lambda x, k: ops.MaxPool(kernel_shape=(x.shape[0],))(x), "attribute `kernel_shape`"),
]
INVALID = [
    (lambda x, k: ops.Add()(x, k), "float32 and int64"),
    (lambda x, k: ops.Mul()(k, 0.5), "int64 cannot hold 0.5"),
    (lambda x, k: ops.Add()(k.astype("uint8"), 256), "uint8 cannot hold 256"),
    (lambda x, k: k.astype("uint8") + 256, "numpy.add: Python integer 256 out of bounds for uint8"),
    (lambda x, k: ops.Mul()(k, x.shape[0] / 2), "int64 and float32"),
    (lambda x, k: k ** [2, -1], "negative power needs floats"),
    (lambda x, k: ops.Add()(x, "a"), "float32 and string"),
    (lambda x, k: x + "a", "numpy.add: "),
    (lambda x, k: x * 1j, "numpy.multiply: ONNX cannot compute with complex numbers"),
    (lambda x, k: [0] * x.shape[0], "numpy.multiply: Python would repeat the list"),
    (lambda x, k: x.shape[0] == (3,), "numpy.equal: Python would compare"),
    (lambda x, k: x + np.ma.masked_all(3), "numpy.add: a MaskedArray has rules of its own"),
    (lambda x, k: x + {}, "no tensor for this dict"),
    (lambda x, k: x + np.ones(4), "do not broadcast"),
    (lambda x, k: ops.Sqrt()(k), "cannot take int64"),
    (lambda x, k: ops.Relu()(x, x), "takes at most 1"),
    (lambda x, k: ops.Relu()(x, outputs=2), "gives only 1"),
    (lambda x, k: ops.Softmax()(x, axis=1), "attributes go to the class"),
    (lambda x, k: ops.Gelu(approximate="fast")(x), "approximate"),
    (lambda x, k: ops.Split()(x), "`outputs`"),
    (lambda x, k: x[0, 0, 0], "too many indices"),
    (lambda x, k: x[:, [True, False]], "a mask of the shape [2] does not match [3]"),
    (lambda x, k: x[:, 3], "ndarray.__getitem__: an index is out of range"),
    (lambda x, k: x[::k], "ndarray.__getitem__: the sign of a slice's step must be known"),
    (lambda x, k: x[x], "must be an integer"),
    (lambda x, k: np.linalg.svd(x), "numpy.linalg.svd: it cannot be traced"),
    (lambda x, k: np.nextafter(x, 1), "numpy.nextafter: it cannot be traced"),
    (lambda x, k: np.subtract.reduce(x), "numpy.subtract.reduce: it cannot be traced"),
    (lambda x, k: np.maximum.at(x, 0, 1), "numpy.maximum.at: it cannot be traced"),
    (lambda x, k: np.partition(x, 1), "use np.sort or np.argsort"),
    (lambda x, k: np.arange(k.astype("uint64"), like=x), "numpy.arange: a traced range takes int64"),
    (lambda x, k: np.histogram(x), "numpy.histogram: it needs `range`"),
    (lambda x, k: round(x.shape[0] / 3, 1), "use np.round"),
    (lambda x, k: x.tobytes(), "ndarray.tobytes: it cannot be traced"),
    (lambda x, k: x.strides, "ndarray.strides: it cannot be traced"),
    (lambda x, k: setattr(x, "shape", -1), "ndarray.shape: "),
    (lambda x, k: np.var(x, where=x > 0), "numpy.var: `where` cannot be traced"),
    (lambda x, k: np.exp(x, order="F"), "numpy.exp: `order` cannot be traced"),
    (lambda x, k: np.exp(x, where=x > 0, out=None), "numpy.exp: `where` needs `out`"),
    (lambda x, k: x.sum(0, None, None, True), "ndarray.sum: it cannot be traced with so many positional"),
    (lambda x, k: x.take(), "ndarray.take: it is missing 1 required"),
    (lambda x, k: np.pad(x, 1, "mean"), "numpy.pad: `mode='mean'` cannot be traced"),
    (lambda x, k: np.pad(x, -1), "numpy.pad: a width is negative"),
    (lambda x, k: np.linalg.norm(x, 2), "numpy.linalg.norm: `ord=2` cannot be traced"),
    (lambda x, k: x.mean(2), "ndarray.mean: axis 2 is out of bounds"),
    (lambda x, k: x[:, :0].max(1), "ndarray.max: an empty axis"),
    (lambda x, k: x.reshape(0, -1), "ndarray.reshape: a -1 beside a 0"),
    (lambda x, k: np.linalg.det(x + np.ones(3)), "numpy.linalg.det: onnxruntime has Det only for float32"),
    (lambda x, k: np.concatenate([x, np.ones((0, 2))]), "numpy.concatenate: the shapes"),
    (lambda x, k: np.hypot(x, np.ones(4)), "numpy.hypot: "),
    (lambda x, k: np.split(x, 2, 1), "numpy.split: 3 is no multiple of 2"),
    (lambda x, k: ops.If(then_branch=lambda: x, else_branch=lambda: k)(k > 0), "both float32 and int64"),
    (lambda x, k: ops.If(then_branch=x.ndim, else_branch=lambda: x)(k > 0), "a Python function"),
    (lambda x, k: ops.Loop(body=lambda y: y)(k, None, x), "must take 3 arguments"),
    (lambda x, k: ops.Loop(body=lambda i, going, y: (y, y))(k, None, x), "whether to go on"),
    (leak, "has ended"),
    (in_a_body, "float32 and int64"),
]


@pytest.mark.parametrize(
    ("function", "words", "code"),
    [(*row, "run-time-value") for row in AT_RUN_TIME] + [(*row, "invalid-node") for row in INVALID],
)
def test_an_error_points_at_the_line(function, words, code):
    line = function.__code__.co_firstlineno
    while function.__name__ != "<lambda>" and "# here" not in linecache.getline(__file__, line):
        line += 1
    with pytest.raises(ingest.IngestError) as caught:
        ingest.trace(function, INPUTS)
    problem, source = caught.value.message.splitlines()
    assert caught.value.code == code
    assert problem.startswith(f"{__file__}:{line}: ") and words in problem
    assert source.strip() == linecache.getline(__file__, line).strip()


@pytest.mark.parametrize(
    ("function", "inputs", "weights", "words"),
    [
        (lambda x, y: x, {"x": INPUTS["x"]}, {}, "missing a required argument: 'y'"),
        (lambda x: x, INPUTS, {}, "unexpected keyword argument 'k'"),
        (lambda x, k: x, INPUTS, {"k": 1}, "both an input and a weight"),
        (lambda x: x, {"x": (1, 3)}, {}, "needs a dtype and a shape"),
        (lambda x: x, {"x": ("real", [3])}, {}, "real"),
        (lambda x: x, {"x": ("float32", [-1])}, {}, "give a size or a name"),
        (lambda x, k: None, INPUTS, {}, "must return values"),
        (lambda x, k: {"k": x}, INPUTS, {}, "has the name of an input"),
        (lambda x, k, w: ops.Mul()(x, w), INPUTS, {"w": np.ones(3)}, "float32 and float64"),
    ],
)
def test_a_wrong_call_is_refused(function, inputs, weights, words):
    with pytest.raises(ingest.IngestError, match=words):
        ingest.trace(function, inputs, weights)


def test_probing_for_an_attribute_is_no_error():
    def model(x, k):
        assert hasattr(x, "sum") and not any(
            hasattr(x, name) for name in ("strides", "cuda", "__cuda_array_interface__")
        )
        return x

    assert len(ingest.trace(model, INPUTS).outputs) == 1


def test_an_operator_is_callable_only_in_a_trace():
    with pytest.raises(ZeroDivisionError):
        ingest.trace(lambda: 1 / 0)
    with pytest.raises(TypeError, match=r"ingest\.trace"):
        ops.Relu()(1.0)
