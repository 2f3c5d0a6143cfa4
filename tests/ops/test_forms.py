"""A back end meets one form of each attribute, and an export keeps the source's."""

import itertools

import numpy as np
import onnx
import pytest

import ingest
from ingest import ops
from ingest.ir import DType, Value
from ingest.phases.builder import Builder
from ingest.phases.refinement import refine_nodes
from tests.support.judge import agree, all_nodes, run, session
from tests.support.models import exported, model, parse, through_json
from tests.support.rows import NOT_EMPTY, Row, assert_agrees

CUBE = "float[N,3,4] x"
IMAGE = "float[1,2,6,7] x, float[2,2,3,3] w"
BYTES = "uint8[1,2,6,7] x, uint8[2,2,3,3] w"
SCALES = "float s = {0.5}, uint8 z = {0}"
SAME = 'auto_pad="SAME_UPPER", strides=[2,2]'
EXPLICIT = {"auto_pad": "NOTSET", "pads": (0, 1, 1, 1)}
STEP = "body = b (float[N,3] a) => (float[N,3] r) { r = Neg(a) }"

FORMS = [
    (Row(13, CUBE, "y = Softmax(x)"), {"axis": 2}),
    (Row(11, CUBE, "y = Softmax<axis=-1>(x)"), {"axis": 2}),
    (Row(13, CUBE, "y = Concat<axis=-2>(x, x)"), {"axis": 1}),
    (Row(13, CUBE, "y = Flatten<axis=-1>(x)"), {"axis": 2}),
    (Row(13, CUBE, "y = Transpose(x)"), {"perm": (2, 1, 0)}),
    (Row(13, CUBE, "y = Shape(x)"), {"start": 0, "end": 3}),
    (Row(15, CUBE, "y = Shape<start=-7, end=-1>(x)"), {"start": 0, "end": 2}),
    (Row(11, CUBE, "y = ReduceSum<axes=[-1, 1]>(x)"), {"axes": (2, 1)}),
    (Row(18, CUBE, "y = ReduceSum(x, a)", "int64[1] a = {-1}"), {"axes": (2,)}),
    (Row(18, CUBE, "y = ReduceSum(x)"), {"axes": (0, 1, 2)}),
    (Row(18, CUBE, "y = ReduceL1<noop_with_empty_axes=1>(x)"), {"axes": None}),
    (Row(13, CUBE, "y = Unsqueeze(x, a)", "int64[2] a = {-1, -4}"), {"axes": (4, 1)}),
    (Row(13, "float[1,3,1] x", "y = Squeeze(x)"), {"axes": (0, 2)}),
    (Row(14, CUBE, "y = CumSum(x, a)", "int32 a = {-1}"), {"axis": 2}),
    (Row(20, "float[2,4,1] x", "y = DFT(x)"), {"axis": 1}),
    (
        Row(13, "float[2,3] x", "y = Slice(x, a, b, , a)", "int32[1] a = {1}, int32[1] b = {2}"),
        {"axes": (0,)},
    ),
    (Row(13, CUBE, "y = Pad(x, p)", "int64[6] p = {0,0,1,0,0,1}"), {"axes": (0, 1, 2)}),
    (Row(13, "float[2,3] x", "y = Resize(x, , s)", "float[2] s = {1,2}"), {"axes": (0, 1)}),
    (Row(11, "int64[N] x", "y = OneHot(x, d, v)", "int64 d = {3}, float[2] v = {0,1}"), {"axis": 1}),
    (
        Row(13, CUBE, "s = SplitToSequence(x)\ny = ConcatFromSequence<axis=-1, new_axis=1>(s)"),
        {"axis": 3},
    ),
    (
        Row(
            16,
            CUBE,
            f"y = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_output_axes=[-2], {STEP}>(x)",
            sizes=NOT_EMPTY,
        ),
        {"scan_input_axes": (2,), "scan_output_axes": (1,), "scan_input_directions": (0,)},
    ),
    (Row(13, IMAGE, f"y = Conv<{SAME}>(x, w)"), EXPLICIT),
    (Row(13, BYTES, f"y = ConvInteger<{SAME}>(x, w)"), EXPLICIT | {"kernel_shape": (3, 3)}),
    (Row(13, BYTES, f"y = QLinearConv<{SAME}>(x, s, z, w, s, z, s, z)", SCALES), EXPLICIT),
    (Row(13, IMAGE, f'y = com.microsoft.FusedConv<{SAME}, activation="Relu">(x, w)'), EXPLICIT),
    (Row(13, "uint8[1,6,7,2] x", f"y = com.microsoft.NhwcMaxPool<{SAME}, kernel_shape=[3,3]>(x)"), EXPLICIT),
    (
        Row(13, "float[1,2,H,W] x, float[2,2,3,3] w", f"y = Conv<{SAME}>(x, w)"),
        {"auto_pad": "SAME_UPPER", "pads": None},
    ),
    (
        Row(13, IMAGE, "y = ConvTranspose<strides=[2,2], output_shape=[12,15]>(x, w)"),
        {"output_shape": None, "pads": (1, 0, 0, 0), "output_padding": (0, 0)},
    ),
    (
        Row(13, IMAGE, "y = ConvTranspose<strides=[2,2], output_shape=[14,15]>(x, w)"),
        {"output_shape": (14, 15), "pads": None},
    ),
]


def settings(node):
    return {name: getattr(node.op, name) for name in node.op.__struct_fields__} | node.parameters


def written(proto):
    """Each node with its attributes, and the contents of its constant inputs."""
    constants = {t.name: onnx.numpy_helper.to_array(t).tolist() for t in proto.graph.initializer}
    return [
        (
            node.op_type,
            {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if a.type != a.GRAPH},
            [(name, constants.get(name)) for name in node.input],
        )
        for node in all_nodes(proto.graph)
    ]


def without_spellings(graph):
    for node in graph.walk():
        node.spelling = None
    return graph


@pytest.mark.parametrize(("row", "expected"), FORMS, ids=lambda given: str(given)[:70])
def test_a_node_has_its_one_form_and_is_exported_as_the_source_wrote_it(row, expected):
    graph = through_json(parse(row.model(), simplify=False))
    assert expected.items() <= settings(graph.nodes[-1]).items()
    assert written(exported(graph, "source")) == written(row.model())
    assert_agrees(row)


@pytest.mark.parametrize("row", [row for row, _ in FORMS], ids=str)
@pytest.mark.parametrize("opset", ["source", None])
def test_the_one_form_computes_what_the_source_does(row, opset):
    source, rng = row.model(), np.random.default_rng(0)
    graph = parse(source, simplify=False)
    feed = {
        value.name: rng.integers(0, 3, [n if isinstance(n, int) else 5 for n in value.shape]).astype(
            value.dtype.numpy
        )
        for value in graph.inputs
    }
    assert agree(run(source, feed), run(exported(without_spellings(graph), opset), feed))


def _has_other_form(node):
    found = settings(node)
    named = (value for name, value in found.items() if name.endswith(("axis", "axes")))
    numbers = [n for value in named if not isinstance(value, Value | None) for n in np.ravel(value)]
    return min(numbers, default=0) < 0 or found.get("perm", ()) is None or found.get("strides", ()) is None


@pytest.mark.parametrize("simplify", [True, False])
def test_onnxs_node_cases_have_the_one_form(simplify):
    others, automatic = set(), set()
    for case in ingest.testing.cases(static_parameters=True, options=ingest.Options(simplify=simplify)):
        for node in case.graph.walk():
            if all(value.rank is not None for value in node.inputs if not value.is_omitted):
                others |= {(case.name, repr(node))} if _has_other_form(node) else set()
            if getattr(node.op, "auto_pad", "NOTSET") != "NOTSET":
                automatic.add(case.name)
    assert others == set()
    # onnxruntime pads a dilated pool otherwise than the specification does.
    assert automatic == {f"test_averagepool_1d_dilations_same_{end}" for end in ("lower", "upper")}


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(
    "call",
    [
        "Conv<{}>(x, w)",
        "ConvTranspose<{}>(x, w)",
        "ConvTranspose<{}, output_padding=[1]>(x, w)",
        "ConvTranspose<{}, output_shape=[7]>(x, w)",
        "MaxPool<{}>(x)",
        "MaxPool<{}, ceil_mode=1>(x)",
        "AveragePool<{}, ceil_mode=1>(x)",
        "AveragePool<{}, count_include_pad=1>(x)",
        "AveragePool<{}, count_include_pad=1, ceil_mode=1>(x)",
        "LpPool<{}>(x)",
    ],
)
def test_explicit_pads_give_what_automatic_ones_do_in_onnxruntime(call, auto_pad):
    rng, compared = np.random.default_rng(0), 0
    for size, kernel, stride, dilation in itertools.product((4, 5, 8, "L"), (1, 2, 3), (1, 2, 4), (1, 2)):
        window = f'auto_pad="{auto_pad}", kernel_shape=[{kernel}], strides=[{stride}], dilations=[{dilation}]'
        source = Row(19, f"float[1,1,{size}] x, float[1,1,{kernel}] w", f"y = {call.format(window)}").model()
        shapes = {"x": (1, 1, 7 if size == "L" else size), "w": (1, 1, kernel)}
        feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        try:
            expected = session(source).run(None, feed)
        except Exception:  # onnxruntime's errors share no base class
            continue
        if not expected[0].size:
            continue
        graph = parse(source, disable=("no-op",))
        (node,) = graph.nodes
        is_decided = stride <= kernel and (size != "L" or stride == 1) and (dilation == 1 or "Conv" in call)
        if auto_pad == "VALID" or (is_decided and "output_shape" not in call):
            assert node.op.auto_pad == "NOTSET", (size, window)
        assert agree(expected, run(exported(without_spellings(graph)), feed)), (size, window)
        compared += 1
    assert compared >= 10


def test_an_export_at_another_opset_keeps_the_signs_that_fusions_match():
    source = model(
        """g (float[N,3,4] x, float[4] s) => (y) {
            a = ReduceMean<axes=[-1]>(x)  b = Sub(x, a)  c = Softmax<axis=2>(b)  d = Softmax<axis=-1>(c)
            y = LayerNormalization(d, s)
        }""",
        17,
    )
    mean, _, front, back, norm = written(exported(through_json(parse(source)), 21))
    assert (mean[2][1][1], front[1], back[1], norm[1]) == ([-1], {"axis": 2}, {}, {})


def test_shared_axes_are_refined_for_each_rank_and_exported_once():
    source = model("""g (float[2,3] x, float[2,3,4] z) => (a, b, c) <int64[1] last = {-1}> {
        a = ReduceMax(x, last)  b = ReduceSum(z, last)  c = ReduceMin(z, last)
    }""")
    graph = through_json(parse(source))
    assert [node.parameters["axes"] for node in graph.nodes] == [(1,), (2,), (2,)]
    assert len(graph.constants) == 2
    assert written(exported(graph, "source")) == written(source)


def test_subgraphs_and_fused_nodes_have_the_one_form():
    source = model("""g (float[N,4] x, bool c) => (y) <int64[1] last = {-1}, float e = {1e-5}> {
        y = If(c) <
            then_branch = t () => (r) { r = ReduceSum(x, last) },
            else_branch = f () => (r) {
                s = Mul(x, x)  m = ReduceMean(s, last)  p = Add(m, e)  q = Sqrt(p)  r = Div(x, q)
            }
        >
    }""")
    graph = through_json(parse(source, enable=("fuse",)))
    _, total, norm = graph.walk()
    assert (total.parameters["axes"], norm.op.op_type, norm.op.axis) == ((1,), "RMSNormalization", 1)
    for flag in (True, False):
        feed = {"x": np.arange(8, dtype=np.float32).reshape(2, 4), "c": np.array(flag)}
        assert agree(run(source, feed), run(exported(graph, "source"), feed))


def test_a_declared_rank_decides_nothing():
    text = "g (float[2] x) => (y) <float[2,3] a> { a = example.Mystery(x)  y = Softmax(a) }"
    graph = parse(model(text, domains={"example": 1}))
    assert graph.nodes[1].inputs[0].rank == 2
    assert refine_nodes(graph.nodes, Builder()) == 0
    assert graph.nodes[1].op.axis == -1


def test_added_nodes_can_be_refined_on_their_own():
    builder = Builder()
    x = Value("x", ingest.ir.TensorType(DType.FLOAT32, (2, 3)))
    builder.add(ops.ReduceSum(), builder.add(ops.Transpose(), x), builder.constant([-1]))
    assert [refine_nodes(builder.nodes, builder) for _ in range(2)] == [2, 0]
    assert (builder.nodes[0].op.perm, builder.nodes[1].parameters) == ((1, 0), {"axes": (1,)})
