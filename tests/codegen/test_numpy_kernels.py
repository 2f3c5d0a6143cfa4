"""What a NumPy module computes, against ONNX's node cases and onnxruntime."""

import math
import re
from inspect import signature

import numpy as np
import onnx
import pytest

import ingest
from ingest import codegen, ops
from ingest.codegen.numpy_module import OPERATORS
from ingest.codegen.numpy_module.kernels.reduction import reduced
from ingest.codegen.numpy_module.kernels.windows import window_axes
from ingest.codegen.numpy_module.operators import KERNELS, UNUSED_ATTRIBUTES
from ingest.ir import DType
from tests.support import node_cases
from tests.support.judge import REFUSALS, agree, run, session
from tests.support.models import model, parse
from tests.support.numpy_modules import module_of
from tests.support.random_graphs import RandomModel
from tests.support.random_moves import MOVES
from tests.support.resnet import resnet50
from tests.support.tracing import floats, outputs_of

pytestmark = pytest.mark.filterwarnings("error")

DTYPES = [dtype for dtype in DType if dtype.is_native]
NEVER_COALESCED = {"is_causal", "softcap", "qk_matmul_output_mode", "left_window_size", "right_window_size"}
CONTESTED = re.compile(
    # onnxruntime and PyTorch do not count what `ceil_mode` adds. The test of windows holds a module to that.
    f"{node_cases.CONTESTED}"
    # These spell out log(sum(exp(x))), and expect the digits that this sum rounds away.
    "|test_logsoftmax_small_log_probability.*_expanded.*"
    # It expects a rounding to float16 at each step. onnxruntime is as far off, and both are nearer the truth.
    "|test_attention_4d_causal_fp16"
)


def faults_of(cases):
    faults = {}
    for case in cases:
        if not CONTESTED.fullmatch(case.name):
            try:
                case.check(module_of(case.graph).run(*case.inputs))
            except Exception as error:
                faults[case.name] = repr(error)[:300]
    return faults


def test_the_node_cases_of_its_own_operators_pass():
    cases = ingest.testing.cases(OPERATORS, dtypes=DTYPES)
    assert faults_of(cases) == {}
    assert {*OPERATORS} >= codegen.CORE and len(cases) > 900


@pytest.mark.slow
def test_all_node_cases_that_lower_pass():
    cases = ingest.testing.cases(dtypes=DTYPES, static_parameters=True)
    faults = faults_of(cases)
    refusals = {name for name, fault in faults.items() if re.search("back end lacks|NumPy lacks", fault)}
    assert {name: faults[name] for name in faults.keys() - refusals} == {}
    assert len(refusals) < len(cases) / 25


def test_each_attribute_is_a_keyword_of_its_kernel_or_known_to_be_unused():
    for spec in codegen.operators():
        if not spec.domain and spec.op_type in KERNELS:
            keywords = {*signature(KERNELS[spec.op_type]).parameters}
            for handed_on, taker in (("window", window_axes), ("settings", reduced)):
                keywords |= {*signature(taker).parameters} if handed_on in keywords else set()
            left = (
                {one.name for one in spec.attributes} - keywords - UNUSED_ATTRIBUTES.get(spec.op_type, set())
            )
            assert left <= {"seed", *NEVER_COALESCED}, spec.name


def one_node(text, feed, constants=(), opset=21):
    """A model of statements that give `y` and perhaps `z`, whose inputs have any size."""
    weights = {name: np.asarray(feed[name]) for name in constants}
    proto = model(f"g () => (y{', z' * ('z =' in text)}) {{ {text} }}", opset, **weights)
    for name, x in feed.items():
        if name not in weights:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, [None] * x.ndim))
    return proto


def assert_like_onnxruntime(text, feed, constants=()):
    proto, given = one_node(text, feed, constants), {k: x for k, x in feed.items() if k not in constants}
    assert agree(run(proto, given), [*module_of(parse(proto)).run(**given)], 1e-5), text


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


X, WORDS = floats(3, 4), np.array([["a", ""], ["é", "a"]], object)
FORMS = [
    ("y = Div(a, b)", [-7, 7, -7, 2**62 + 1], [2, -2, -2, 3]),
    ("y = Pow(a, b)", [1, -1, -1, 2, -3, 0], [-2, -3, -2, -1, 3, 0]),
    ("y = Pow(a, b)", np.int32([2, 9]), np.float32([[0.5]])),
    ("y = Pow(a, b)", X, [[[3]]]),
    ("y = Max(a, b, a)", np.float32([1, np.nan]), np.float32(2)),
    ("y = Clip(a, b, c)", X, np.float32(1), np.float32(-1)),
    ("y = Sigmoid(a)", np.float32([-1e4, -20, 0, 1e4])),
    ("y = Log(a) z = Sqrt(a)", np.float32([0, -1, 2])),
    ("y = Cast<to=8>(a)", np.float32([1, 0.1, 1e20, np.nan, -np.inf])),
    ("y = Cast<to=8>(a)", -(2**62) - 1),
    ("y = Cast<to=7>(a)", np.array(["-3", "9007199254740993"], object)),
    ("y = Cast<to=1>(a)", np.array(["1e-3", "-INF", "NaN"], object)),
    ("y = Gather(a, b) z = Equal(y, y)", WORDS[1], -1),
    ("t = Transpose(a) y = Gather<axis=-2>(t, b)", floats(2, 3, 4), [[0, -1]]),
    ("y = GatherElements<axis=1>(a, b)", X, [[0, -1, 1, 1, 2]]),
    ("y = NonZero(a)", np.float32(2)),
    ("y = Slice(a, b, c, d, e)", X, [-9, 9], [-9, -(2**63)], [0, -1], [-1, -2]),
    ("y = Slice(a, b, c, d, e)", X, [-1, 2], [2**63 - 1, 2**31 - 1], [0, 1], [-1, -1]),
    ("y = Pad(a, b, c, d)", X, [-1, 2], np.float32(5), [-1]),
    ('y = Pad<mode="reflect">(a, b)', X, [1, -1, 0, 2]),
    ('y = Pad<mode="edge">(a, b)', X, [-1, 5, 2, -2]),
    ("y = Expand(a, b)", X[:, :1], [2, 1, 0]),
    ("y = Range(a, b, c)", np.int32(7), np.int32(-2), np.int32(-3)),
    ("y = Range(a, b, c)", np.float32(0), np.float32(0.3), np.float32(0.1)),
    ("y = Range(a, b, c)", np.float32(0.1), np.float32(1.1), np.float32(0.25)),
    ("y = Range(a, b, c)", 5, 2, 1),
    ("y = ReduceSum(a, b) z = ReduceMax(a, b)", floats(2, 0), [1]),
    ("y = ReduceSum(a, b)", X, [1, -1]),
    ("y = ReduceMean(a, b)", np.zeros((2, 0), np.int32), [1]),
    ("y = ReduceMean(a, b)", np.int32([[-3, -4], [1, 2]]), [1]),
    ("y = ReduceSum<keepdims=0>(a) z = ReduceProd(a)", np.int32(3)),
    ("y = CumSum<exclusive=1, reverse=1>(a, b)", np.int32([[1, 2, 3]]), -1),
    ("y, z = TopK(a, b)", [1, -(2**63), 3, 3, 1], [4]),
    ("y = ArgMax<select_last_index=1, keepdims=0>(a)", np.int32([3, 1, 3, 0])),
    ('y = ScatterND<reduction="add">(a, b, c)', X, [[0], [-3]], X[:2]),
    ("y = ScatterND(a, b, c)", WORDS, [[1, 0]], WORDS[0, :1]),
    ("y = MatMul(a, b) z = MatMul(b, b)", floats(2, 3, 4), floats(4)),
    ("y = MatMul(a, b)", floats(2, 0, 4), X.T),
    (
        "y = MatMulInteger(a, b, c, d)",
        integers("u1", 2, 3, 700),
        integers("u1", 700, 5),
        np.uint8(9),
        integers("u1", 5),
    ),
    ("y = MatMulInteger(a, b)", np.full((1, 999), 255, np.uint8), np.full((999, 1), 255, np.uint8)),
    ("y = Conv(a, b)", floats(0, 2, 5), floats(3, 2, 2)),
    ("y = Conv<pads=[1, 1, 1, 1]>(a, b)", floats(2, 40, 70, 60), floats(3, 40, 3, 3)),
    ("y = Conv(a, b)", floats(1, 2, 5).astype("f2"), floats(3, 2, 2).astype("f2")),
    ("y = Softmax(a) z = LogSoftmax<axis=0>(a)", np.float32([[0, -np.inf, 0], [1, 2, 1e4]])),
    ("y = DequantizeLinear<block_size=3>(a, b, c)", integers("i1", 3, 10), X, integers("i1", 3, 4)),
    ("y = DequantizeLinear<axis=0, block_size=2>(a, b)", integers("i1", 6, 4), X),
    ("y = DFT(a, b, c)", floats(2, 5, 3, 2), 8, 1),
    ("y = STFT(a, b, c)", floats(2, 20), 3, floats(8)),
    ('y = STFT<onesided=0>(a, b, "", c)', floats(2, 20, 1), 3, 6),
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form[0])
def test_forms_that_the_node_cases_lack(form):
    text, *inputs = form
    feed = dict(zip("abcde", map(np.asarray, inputs), strict=False))
    assert_like_onnxruntime(text, feed)
    assert_like_onnxruntime(text, feed, constants=[*feed][1:])


def random_window(kind, rng):
    """A node and its inputs."""

    def some(low, high, count=1):
        return rng.integers(low, high + 1, count).tolist()

    (rank,), (group, inputs, outputs), is_pool = some(1, 3), some(1, 3, 3), kind.endswith("Pool")
    kernel = some(1, 4, rank)
    attributes = {"kernel_shape": kernel, "strides": some(1, 3, rank)}
    if rng.random() < 0.3:  # onnxruntime places a dilated window, or one with gaps, unlike the specification
        attributes["auto_pad"] = rng.choice(['"SAME_UPPER"', '"SAME_LOWER"'])
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    else:
        attributes |= {"dilations": some(1, 2, rank), "pads": rng.integers(0, kernel * 2).tolist()}
    feed = {"x": floats(2, group * inputs, *some(4, 9, rank))}
    if is_pool:
        flag = "storage_order" if kind == "MaxPool" else "count_include_pad"
        attributes |= dict(zip(("ceil_mode", flag), some(0, 1, 2), strict=True))
    else:
        channels = (group * outputs, inputs) if kind == "Conv" else (group * inputs, outputs)
        attributes["group"] = group
        feed |= {"w": floats(*channels, *kernel), "b": floats(group * outputs)}
    if kind == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    return f"y{', z' * (kind == 'MaxPool')} = {kind}<{listed}>({', '.join(feed)})", feed


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows_match_onnxruntime(kind):
    rng, compared = np.random.default_rng(0), 0
    for _ in range(40):
        text, feed = random_window(kind, rng)
        try:
            run(one_node(text, feed), feed)
        except REFUSALS:  # the window does not fit
            continue
        assert_like_onnxruntime(text, feed)
        compared += 1
    assert compared > 30


@pytest.mark.parametrize(("dtype", "steps"), [(np.float16, 1), (np.float32, 4), (np.float64, 2)])
def test_erf_is_right_to_the_last_places(dtype, steps):
    sizes = np.concatenate([np.linspace(0, 7, 50_001), np.logspace(-30, 4, 2000), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    (found,) = module_of(parse(one_node("y = Erf(x)", {"x": x}))).run(x)
    expected = np.array([*map(math.erf, x.tolist())], dtype)
    assert np.isnan(found[-1]) and found[len(sizes) - 1] == 1
    np.testing.assert_array_max_ulp(found[:-1], expected[:-1], steps)


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [
        ("y = RandomNormal<shape=[2, 5000], mean=3.0, scale=2.0, seed=1.0>()", 3, 2),
        ("y = RandomNormalLike<dtype=11, seed=1.0>(x)", 0, 1),
        ("y = RandomUniform<shape=[2, 5000], low=1.0, high=4.0, seed=1.0>()", 2.5, 0.75**0.5),
        ("y = RandomUniformLike<seed=1.0>(x)", 0.5, 12**-0.5),
        ("y = Bernoulli<seed=1.0>(x)", 0.25, 0.1875**0.5),
        ("y = Multinomial<sample_size=5000, seed=1.0>(logits)", 1.5, 0.75**0.5),
        ("y = Dropout<seed=1>(x, ratio, yes)", 0.25, 0.1875**0.5),
    ],
)
def test_draws_have_their_distribution_and_follow_their_seed(text, mean, deviation):
    logits = np.float32([[1000, -np.inf, 1000 + math.log(3)]] * 2)
    feed = {
        "x": np.full((2, 5000), 0.25, np.float32),
        "logits": logits,
        "ratio": np.float32(0.75),
        "yes": True,
    }
    proto = one_node(text, feed, ["logits", "ratio", "yes"])
    first, second = (module_of(parse(proto)).run for _ in range(2))
    (y,), (like,) = first(feed["x"]), run(proto, {"x": feed["x"]})
    assert (y.dtype, y.shape) == (like.dtype, like.shape)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)
    assert np.array_equal(y, *second(feed["x"])) and not np.array_equal(y, *first(feed["x"]))


def test_an_image_classifier_matches_onnxruntime():
    net = resnet50()
    module = module_of(parse(net))
    for image in (floats(1, 3, 64, 64), floats(2, 3, 45, 83)):
        expected = run(net, {net.graph.input[0].name: image})
        assert agree(expected, [*module.run(image)], 1e-4)
    assert not agree(*expected[0], 1e-3), "the scores must depend on the image"


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_layers_and_bodies_match_onnxruntime(trips, masked):
    def block(x, n, masked, w):
        def step(i, going, x):
            scores = x @ x.transpose(0, 1, 3, 2) * 0.5
            scores = ops.Where()(np.tri(3, dtype=bool), scores, -np.inf)
            y = ops.Softmax()(scores) @ x @ w + w[0]
            return going, ops.If(then_branch=lambda: y, else_branch=lambda: x + 1)(masked), y

        return ops.Loop(body=step)(n, None, x)

    inputs = {"x": ("float32", [2, 2, 3, 4]), "n": ("int64", []), "masked": (bool, [])}
    graph = ingest.trace(block, inputs, {"w": floats(4, 4)})
    assert {ops.Linear, ops.CoalescedAttention} <= {type(node.op) for node in graph.walk()}
    feed = {"x": floats(2, 2, 3, 4), "n": np.array(trips), "masked": np.array(masked)}
    assert agree(outputs_of(graph, **feed), [*module_of(graph).run(**feed)])


@pytest.mark.parametrize(
    ("queries", "keys", "mask"),
    [
        ((2, 6), (2, 2), (2, 1, 3, 5)),
        ((2, 6), (2, 1), (5,)),
        ((2,), (2,), (2, 1, 3, 5)),
        ((2,), (2,), (3, 5)),
    ],
)
def test_attention_with_shared_heads_or_none_matches_onnxruntime(queries, keys, mask):
    heads = {} if len(keys) == 2 else {"q_num_heads": 1, "kv_num_heads": 1}
    op = ops.CoalescedAttention(scale=0.5, scalings=("s/",), factors=(2.0,), softmax_precision=11, **heads)
    feed = {
        "q": floats(*queries, 3, 4),
        "k": floats(*keys, 5, 4),
        "v": floats(*keys, 5, 7),
        "m": floats(*mask),
    }
    graph = ingest.trace(
        lambda q, k, v, m: op(q, k, v, m), {name: (x.dtype, x.shape) for name, x in feed.items()}
    )
    assert agree(outputs_of(graph, **feed), [*module_of(graph).run(**feed)], 1e-5)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 400), marks=pytest.mark.slow)])
def test_random_graphs_match_onnxruntime(seeds):
    for seed in seeds:
        made = RandomModel(seed, MOVES)
        if feeds := [*made.accepted_feeds()]:
            module, runner = module_of(parse(made.proto, simplify=seed % 3 > 0)), session(made.proto)
            for feed in feeds:
                assert agree(runner.run(None, feed), [*module.run(**feed)], 1e-4), f"seed {seed}"
