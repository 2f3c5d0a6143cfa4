"""Exports at a chosen opset, against onnxruntime on the original."""

import numpy as np
import onnx
import pytest

import ingest
from ingest.ir import MemoryData, Value
from tests.support.formulas import build
from tests.support.judge import judge, run
from tests.support.models import exported, model, parse, through_json, warning_codes

SIZES = [(2, 3, 4), (1, 1, 4), (0, 3, 4), (2, 0, 4)]


def floats(*shape, dtype=np.float32):
    return np.random.default_rng([7, *shape]).standard_normal(shape).astype(dtype)


def opset_of(proto):
    return next(entry.version for entry in proto.opset_import if not entry.domain)


def faithful(original, opset, *feeds, **options):
    export = exported(through_json(parse(original, **options)), opset)
    assert judge(original, export, feeds).faults == []
    return export


def spelled(proto):
    return [
        (node.op_type, node.name, [*node.output], {a.name: a.SerializeToString() for a in node.attribute})
        for node in proto.graph.node
    ]


@pytest.mark.parametrize("opset", [11, 12, 13, 17])
@pytest.mark.parametrize(
    "formula",
    [
        "LayerNormalization(Add(x, 100.0), [1.0, 2.0, 3.0, 4.0], [0.5] * 4, outputs=3)",
        "RMSNormalization(x, [1.0, 2.0, 3.0, 4.0])",
        "Gelu(x), Gelu(x, approximate='tanh'), HardSwish(x), Mish(x)",
        "Trilu(x), Trilu(x, -1, upper=0), Trilu(Greater(x, 0.0), 1)",
        "Softmax(x, axis=0), LogSoftmax(x, axis=-2), Hardmax(x, axis=1)",
        "Reshape(x, Concat(Gather(Shape(x), [1, 0]), [2, 2], axis=0), allowzero=1)",
        "Reshape(Flatten(x, axis=2), Shape(x), allowzero=1)",
        "Shape(x, start=-2), Shape(x, start=1, end=2)",
        "Split(Concat(x, x, axis=2), axis=2, num_outputs=3, outputs=3)",
        "Split(x, Concat(Sub(Shape(x, end=1), Shape(x, end=1)), Shape(x, end=1), axis=0), outputs=2)",
        "Pad(x, [1, 2], 0.5, [-1])",
        "ReduceSumSquare(x, noop_with_empty_axes=1), ReduceSum(x, [-1], noop_with_empty_axes=1)",
        "Max(Shape(x), [2]), Clip(Shape(x), 1, 2), Relu(Cast(x, to=INT32)), Pow(x, 2)",
        "Mul(Cast(Mul(x, 20.0), to=3), int8(7))",
    ],
)
def test_a_newer_form_is_written_out_for_all_sizes(formula, opset):
    original = build("float[b,s,4] x", formula, 23)
    for simplify in (True, False):
        export = faithful(original, opset, *({"x": floats(*size)} for size in SIZES), simplify=simplify)
        assert opset_of(export) == opset
        onnx.checker.check_model(export, full_check=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", ["a,2,b,3", "a,2,c,3"]),
        ("abd,def->abef", ["a,b,3", "3,2,c"]),
        ("...ij,...jk", ["a,2,b,3", "a,2,3,c"]),
        ("i,j->ji", ["a", "b"]),
        ("ij,jk,kl->l", ["a,3", "3,2", "2,c"]),
        ("ijk,ijk->", ["a,b,3", "a,b,3"]),
    ],
)
def test_einsum_becomes_products(equation, shapes):
    inputs = {f"x{index}": shape for index, shape in enumerate(shapes)}
    declared = ", ".join(f"float[{shape}] {name}" for name, shape in inputs.items())
    feed = {name: floats(*eval(f"{shape},", {"a": 2, "b": 5, "c": 4})) for name, shape in inputs.items()}
    faithful(build(declared, f"Einsum({', '.join(inputs)}, equation={equation!r})"), 11, feed)


def test_a_long_integer_power_is_exact_or_refused():
    graph = parse(build("int64[2] x", "Pow(x, 2), Pow(x, [3])"))
    squares, cubes = run(exported(graph, 11), {"x": np.array([2**21 - 1, -3])})
    assert (squares.tolist(), cubes.tolist()) == ([(2**21 - 1) ** 2, 9], [(2**21 - 1) ** 3, -27])
    with pytest.raises(ingest.IngestError, match=r"would round.*would do is 12"):
        exported(parse(build("int64[2] x", "Pow(x, x)")), 11)


@pytest.mark.parametrize(
    ("dtype", "formula", "source", "opset"),
    [
        ("float64", "Clip(x, float64(-0.5), float64(1))", 13, 11),
        ("float16", "MeanVarianceNormalization(x)", 12, 13),
        ("float16", "MeanVarianceNormalization(x)", 17, 18),
        ("float64", "LeakyRelu(x), PRelu(x, Neg(x))", 17, None),
        ("float64", "Elu(x), HardSigmoid(x), HardSwish(x), Mish(x), Selu(x), Softplus(x)", 18, None),
        ("float64", "Softsign(x), ThresholdedRelu(x)", 18, 13),
        ("int64", "Relu(x), PRelu(x, x)", 18, None),
        ("float64", "GridSample(x, x)", 20, 19),
        ("float32", "GlobalLpPool(x)", 21, 22),
        ("float32", "Swish(x)", 24, 25),
        ("float32", "Mul(x, Sigmoid(x))", 25, None),
        ("float32", "AffineGrid(Reshape(x, [4, 2, 3]), [4, 1, 5, 6])", 20, 17),
        ("float32", "Range([0], Mul(Shape(x, end=1), 9000), [1])", 17, None),
        ("float32", "Range([0], Mul(Shape(x, end=1), 9000), [1])", 17, "source"),
    ],
)
def test_an_export_loads_where_onnxruntime_has_a_gap(dtype, formula, source, opset):
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    feed = {"x": (2 * floats(2, 3, 2, 2)).astype(dtype)}
    faithful(build(f"{name}[2,3,2,2] x", formula, source), opset, feed, enable=("fuse",))


def test_a_gap_with_no_way_round_is_refused_unless_the_source_is_in_it():
    formula, source, opset = "Bernoulli(x)", 21, 22
    with pytest.raises(ingest.IngestError, match="onnxruntime could not load it there"):
        exported(parse(build("float[1,2,2,2] x", formula, source)), opset)
    assert opset_of(exported(parse(build("float[1,2,2,2] x", formula, opset)), opset)) == opset


def test_a_triangle_takes_any_diagonal():
    export = exported(parse(build("float[3,3] x, int64 k", "Trilu(x, k), Trilu(x, MAX, upper=0)")), 11)
    upper, lower = run(export, {"x": np.ones((3, 3), np.float32), "k": np.array(2**63 - 1)})
    assert (upper.sum(), lower.sum()) == (0, 9)


def test_subgraphs_are_lowered():
    original = model(
        """g (float[n,4] x, bool c, int64 trips) => (float[n,4] y) {
            y = Loop(trips, "", x) <body = body (int64 i, bool go, float[n,4] h) => (bool on, float[] next) {
                on = Identity(go)
                next = If(c) <
                    then_branch = a () => (float[n,4] t) { t = LayerNormalization(h, scale) },
                    else_branch = b () => (float[n,4] e) {
                        m = ReduceMean(h, axes) g = Gelu(h) e = Add(m, g) }>
            }>
        }""",
        scale=floats(4),
        axes=[1],
    )
    feeds = ({"x": floats(2, 4), "c": np.array(c), "trips": np.array(2)} for c in (True, False))
    export = faithful(original, 11, *feeds)
    onnx.checker.check_model(export, full_check=True)
    assert "axes" not in [tensor.name for tensor in export.graph.initializer]


def test_one_error_lists_all_that_cannot_be_lowered():
    formula = "StringConcat(StringConcat(s, s), s), ReduceProd(x, axes), Gelu(x)"
    graph = parse(build("float[2,2] x, string[2] s, int64[k] axes", formula))
    with pytest.raises(ingest.IngestError) as caught:
        exported(graph, 13)
    assert (caught.value.code, caught.value.message) == (
        "unsupported",
        "opset 13 cannot hold ReduceProd ('v2_0'): `axes` must be constant; "
        "StringConcat ('v0_0' and 1 more): the opset lacks it. The lowest opset that would do is 20",
    )


@pytest.mark.parametrize("opset", [10, 30, "newest", "", 13.0, True])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(ingest.IngestError, match="'source' or a number from 11 to 29") as caught:
        exported(parse(build("float[2] x", "Relu(x)")), opset)
    assert caught.value.code == "invalid-option"


def test_a_source_below_opset_7_names_the_lowest_that_would_do():
    with pytest.raises(ingest.IngestError, match="would do is 11"):
        exported(parse(build("float[2] x", "Relu(x)", 6)), "source")


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (11, 6), (13, 7), (17, 8), (19, 9), (23, 11)])
def test_the_ir_version_is_the_lowest_that_fits(opset, ir_version):
    assert exported(parse(build("float[2] x", "Relu(x)", opset)), "source").ir_version == ir_version


def test_an_opset_that_onnx_does_not_know_keeps_its_ir_version():
    assert exported(parse(model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 40, 20))).ir_version == 20


OLD_FORMS = [
    (
        7,
        "Upsample(x, scales=[1.0, 1.0, 2.0, 2.0]), Softmax(x), Pad(x, pads=[0, 0, 1, 0] * 2, value=0.0)",
    ),
    (7, "MeanVarianceNormalization(x, across_channels=1, normalize_variance=0)"),
    (8, "[Slice(x, starts=[1], ends=[3], axes=[2]), Clip(x, min=0.0), *TopK(x, k=2, outputs=2)]"),
    (9, "Upsample(x, [1.0, 1.0, 2.0, 2.0], mode='linear'), Scatter(x, [[[[1]]]], [[[[7.0]]]], axis=1)"),
    (9, "Gemm(Flatten(x), float32(grid(3, 32)), [1.0, 2.0, 3.0], alpha=1.0, beta=1.0, transB=1)"),
    (10, "Resize(x, [1.0, 1.0, 0.5, 2.0]), Resize(x, Cast(Shape(x), to=FLOAT))"),
    (11, "[LogSoftmax(x, axis=2), Unsqueeze(x, axes=[-1]), *Split(x, axis=1, outputs=2)]"),
    (11, "Resize(x, float32([]), float32([]), [1, 2, 8, 8]), ReduceMean(x, axes=[1], keepdims=1)"),
    (13, "Conv(x, float32(grid(1, 2, 3, 3))), AveragePool(x, kernel_shape=[2, 2])"),
    (
        13,
        "Conv(x, float32(grid(1, 2, 3, 3)), group=1, auto_pad='NOTSET'), Softmax(x, axis=-1)",
    ),
    (14, "LayerNormalization(x, [1.0, 2.0, 3.0, 4.0]), Reshape(x, [0, -1], allowzero=0)"),
    (18, "GroupNormalization(x, [2.0], [1.0], num_groups=1)"),
    (21, "MaxPool(x, kernel_shape=[2, 2], ceil_mode=0), Cast(x, to=INT32, saturate=1)"),
]


def old_form(opset, formula):
    original = build("float[n,2,4,4] x", formula, opset)
    for index, node in enumerate(original.graph.node):
        node.name = f"node{index}"
    return original


@pytest.mark.parametrize(("opset", "formula"), OLD_FORMS)
def test_at_the_sources_opset_a_node_comes_out_as_it_went_in(opset, formula):
    original = old_form(opset, formula)
    export = faithful(original, "source", {"x": floats(1, 2, 4, 4)}, simplify=False)
    assert (opset_of(export), spelled(export)) == (opset, spelled(original))


@pytest.mark.parametrize(("opset", "formula"), OLD_FORMS)
def test_an_ir_without_spellings_is_right_at_the_sources_opset(opset, formula):
    """So it is in a registry of format 1, and after a pass."""
    original = old_form(opset, formula)
    graph = parse(original)
    for node in graph.walk():
        node.spelling = None
    assert judge(original, exported(graph, "source"), [{"x": floats(1, 2, 4, 4)}]).faults == []


@pytest.mark.parametrize("opset", [None, "source"])
def test_an_operator_that_a_program_has_changed_is_exported(opset):
    graph = parse(build("float[2] x", "LeakyRelu(x, alpha=0.25)"))
    graph.nodes[0].op = graph.nodes[0].op.replace(alpha=0.5)
    for edited in (graph, through_json(graph)):
        assert run(exported(edited, opset), {"x": np.float32([-2, 2])})[0].tolist() == [-1, 2]


@pytest.mark.parametrize("in_place", [True, False])
def test_an_edited_constant_that_was_an_attribute_is_exported(in_place):
    parsed = parse(build("float[2,2] x", "ReduceSum(x, axes=[0], keepdims=0)", 11))
    for graph in (through_json(parsed), parsed):
        [node], axes = graph.nodes, MemoryData.of([1])
        if in_place:
            node.inputs[1].data = axes
        else:
            node.inputs[1] = Value.constant("axes", axes)
        for edited in (graph, through_json(graph)):
            assert run(exported(edited, "source"), {"x": np.float32([[1, 2], [3, 4]])})[0].tolist() == [3, 7]


def test_coalesced_nodes_keep_their_names_and_metadata():
    original = model(
        """g (float[n,4] x, float[1,2,n,4] q) => (float[n,4] y, float[1,2,n,4] z) {
            [product] p = MatMul(x, w)  [bias] y = Add(p, b)
            [turn] t = Transpose<perm=[0,1,3,2]>(q)  [scores] s = MatMul(q, t)
            [weights] m = Softmax(s)  [mix] z = MatMul(m, q)
        }""",
        13,
        w=floats(4, 4),
        b=floats(4),
    )
    graph = original.graph
    for index, described in enumerate((graph, *graph.node, *graph.input, *graph.output)):
        described.doc_string = f"doc {index}"
        described.metadata_props.add(key="layer_ann", value=str(index))

    def descriptions(graph):
        return [
            (one.name, one.doc_string, [*one.metadata_props])
            for one in (graph, *graph.node, *graph.input, *graph.output)
        ]

    export = faithful(original, "source", {"x": floats(3, 4), "q": floats(1, 2, 3, 4)})
    assert descriptions(export.graph) == descriptions(graph)


def test_each_step_of_a_node_has_its_metadata():
    original = build("float[2] x", "Gelu(x)")
    original.graph.node[0].metadata_props.add(key="layer_ann", value="gpu")
    assert {node.metadata_props[0].value for node in exported(parse(original), 13).graph.node} == {"gpu"}


@pytest.mark.parametrize("opset", [None, "source", 11])
@pytest.mark.parametrize(
    "text",
    [
        "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0]>(x)",
        "y = Crop<border=[1,0,1,2]>(x)",
        "y = Crop<border=[1,2,0,0], scale=[2,3]>(x)",
        "y = Affine<alpha=2.0, beta=1.0>(x)",
        "y = Scale<scale=2.0>(x)",
        "y = ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "y = ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "y = ThresholdedRelu<alpha=0.5>(x)",
        "s = Shape(x) y = DynamicSlice(x, starts, s)",
        "y = MeanVarianceNormalization<across_channels=1, normalize_variance=1>(x)",
        "y = MeanVarianceNormalization<normalize_variance=0>(x)",
    ],
)
def test_operators_that_onnx_dropped_are_upgraded(text, opset):
    original = model(f"g (float[n,3,4,5] x) => (float[?,?,?,?] y) {{ {text} }}", 8, 4, starts=[0, 1, 1, 2])
    graph = parse(original)
    assert (warning_codes(graph), [node for node in graph.nodes if node.op.is_opaque]) == ([], [])
    export = faithful(original, opset, {"x": floats(2, 3, 4, 5)})
    if opset == "source":
        assert spelled(export) == spelled(original)
    else:
        onnx.checker.check_model(export, full_check=True)


def test_an_unknown_operator_of_the_default_domain_gives_a_warning():
    graph = parse(model("g (float[2] x) => (float[2] y) { y = Mystery(x) }"), strict=True)
    assert warning_codes(graph) == ["unknown-operator"]


QUANTIZED = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)"
POOLED = (
    QUANTIZED
    + """ p = AveragePool<kernel_shape=[3,3]>(d)
    r = QuantizeLinear(p, s, z) y = DequantizeLinear(r, s, z)"""
)


@pytest.mark.parametrize(
    ("text", "zero", "opset"),
    [
        (f"{QUANTIZED} y = Reshape(d, flat)", np.int8(0), 13),
        (f"{QUANTIZED} y = MaxPool<kernel_shape=[2,2]>(d)", np.int8(0), 13),
        ("t = Transpose(x) q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z)", np.int8(0), 21),
        (f"{QUANTIZED} y = Reshape(d, flat)", np.uint8(128), 21),
        (POOLED, np.int8(0), 21),
        (POOLED, np.uint8(128), 21),
    ],
)
def test_a_quantized_model_loads_in_a_default_session(text, zero, opset):
    original = model(
        f"g (float[n,2,4,4] x) => (float[] y) {{ {text} }}", 13, s=np.float32(0.05), z=zero, flat=[-1]
    )
    assert opset_of(faithful(original, None, {"x": floats(2, 2, 4, 4)})) == opset


HALVES = floats(4, dtype=np.float16)
SCAN = """g (float[1,a] s, float[1,t,b] x, int64[1] n) => (float[1,?,?] z) {
    y, z = Scan<num_scan_inputs=1, directions=[1],
      body = b (float[2] u, float[2] v) => (float[2] w, float[2] r) {
        m = Mul(v, two) w = Add(u, m) r = Identity(w) }>(%s, s, x) }"""
COUNTED = """g (float[k] x, int64 n) => (float[?,?] y) {
    y = Loop<body = b (int64 i, bool c) => (bool d, float[2] r) { d = Identity(c) r = Neg(x) }>(n, "") }"""
SEARCH = """g (int32[batch,length] input_ids, int32[1] most, int32[1] one, float[1] unit) => (int32[] y) {
    y = com.microsoft.GreedySearch<eos_token_id=2, pad_token_id=2, model_type=0, decoder = d (
        int32[b,s] input_ids, int32[b,s] position_ids, int32[b,total] attention_mask,
        float[2,b,1,held,3] past_0
    ) => (float[b,s,3] logits, float[2,b,1,total,3] present_0) {
        table = Constant<value = float[3,3] {0,1,-9, 1,0,-9, 0,0,-9}>()  axes = Constant<value_ints=[0,2]>()
        logits = Gather(table, input_ids)  k = Unsqueeze(logits, axes)
        both = Concat<axis=0>(k, k)  present_0 = Concat<axis=3>(past_0, both)
    }>(input_ids, most, one, unit) }"""
AWKWARD = {
    "layer norm of mixed precision": (
        model("g (float[n,4] x) => (float16[n,4] y) { y = LayerNormalization(x, s, s) }", 14, s=HALVES),
        [{"x": floats(3, 4)}],
    ),
    "ml opset not imported": (
        model(
            """g (string[n] x) => (int64[n] y) {
                y = ai.onnx.ml.CategoryMapper<cats_strings=["a"], cats_int64s=[3]>(x) }""",
            11,
        ),
        [{"x": np.array(["a", "z"], object)}],
    ),
    "scan 8, also of nothing": (
        model(SCAN % '""', 8, 4, two=np.float32(2)),
        [{"s": floats(1, 2), "x": floats(1, t, 2), "n": np.array([0])} for t in (3, 0)],
    ),
    "scan 8 with lengths": (
        model(SCAN % "n", 8, 4, two=np.float32(2)),
        [{"s": floats(1, 2), "x": floats(1, 3, 2), "n": np.array([2])}],
    ),
    "mode in upper case": (
        build("float[1,1,4,4] x", "RoiAlign(x, [[0.0, 0.0, 2.0, 3.0]], [0], mode='AVG')", 11),
        [{"x": floats(1, 1, 4, 4)}],
    ),
    "counted loop": (model(COUNTED, 17), [{"x": floats(2), "n": np.array(n)} for n in (3, 0)]),
    "search whose decoder repeats a name": (
        model(SEARCH, 17, domains={"com.microsoft": 1}),
        [
            {
                "input_ids": np.int32([[0, 1]]),
                "most": np.int32([5]),
                "one": np.int32([1]),
                "unit": np.float32([1]),
            }
        ],
    ),
}


@pytest.mark.parametrize("opset", [None, "source", 13])
@pytest.mark.parametrize("name", AWKWARD)
def test_what_onnxruntime_runs_is_exported(name, opset):
    original, feeds = AWKWARD[name]
    assert (
        opset_of(faithful(original, opset, *feeds)) == {None: 21, "source": opset_of(original), 13: 13}[opset]
    )
