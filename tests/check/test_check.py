"""`check` passes a faithful IR, and finds each kind of fault that is planted in one."""

import numpy as np
import onnx
import pytest

import ingest
from ingest import ops
from ingest.check import check_model
from ingest.check.comparison import difference
from ingest.check.runner import FileRunner
from ingest.ir import DType, MemoryData, TensorType
from tests.support.commands import invoke_cli
from tests.support.models import model, parse
from tests.support.registries import add, layers, refused, save
from tests.support.rewrites import graph_of
from tests.support.running import rows_of

STEPS = graph_of("float[n,m] x", "a = Relu(x) b = Mul(a, k) c = Sin(b) y = Transpose(c)", k=2.0)


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")


@pytest.fixture
def opened(registry):
    def ingested(source, **options):
        add(registry, source, options=ingest.Options(**options))
        return registry.open("m")

    return ingested


@pytest.fixture
def cli(registry):
    def invoke(*arguments, status=0):
        result = invoke_cli("check", *arguments, "--registry", registry.path)
        assert result.exit_code == status, result.output
        return rows_of(result.stdout)[0] if "--json" in arguments else result.output

    return invoke


@pytest.mark.parametrize(
    "proto",
    [
        STEPS,
        graph_of(
            "int64[n] i, bool[n] c", "a = Gather(k, i) y = Where(c, a, a) z = NonZero(c)", "y, z", k=[1, 2]
        ),
        graph_of("float[n] x", "a = RandomNormalLike(x) b = Bernoulli(k) y = Add(a, b)", k=[0.5]),
        graph_of("seq(float[2]) s, string[n] t", "y = SequenceErase(s) z = StringConcat(t, t)", "y, z"),
        graph_of("float[n] x, float k", "y = Log(x) z = Mul(x, k)", "y, z", k=2.0),
        graph_of("", "y = Neg(k)", k=2.0),
    ],
)
def test_a_faithful_ir_passes(opened, proto):
    report = check_model(opened(proto))
    assert report.passed
    assert len(report.runs) == 3
    assert [(one.name, one.largest) for one in report.outputs] == [(o.name, 0) for o in proto.graph.output]


def test_external_data_and_fixed_dims(opened, tmp_path):
    report = check_model(opened(save(layers(1, 2), tmp_path / "m.onnx", "sub/a.bin", "b.bin"), dims={"N": 7}))
    assert report.passed
    assert [run.inputs for run in report.runs] == [{"x0": (7, 32)}] * 3


def test_the_first_value_that_differs_is_named(opened):
    version = opened(STEPS)
    version.graph.nodes[2].op = ops.Cos()
    report = check_model(version)
    first = report.runs[0].divergence
    assert (report.passed, first.difference.name, first.operator) == (False, "c", "Cos")
    assert report.outputs[0].largest == pytest.approx(np.sqrt(2), abs=0.5)


def test_a_wrong_constant_is_named(opened):
    version = opened(STEPS)
    version.graph.constants[0].data = MemoryData.of(np.float32(2.5))
    first = check_model(version).runs[0].divergence
    assert (first.difference.name, first.difference.largest, first.operator) == ("k", 0.5, None)


def test_a_wrong_shape_is_found_at_sizes_that_show_it(opened):
    version = opened(STEPS)
    value = version.graph.nodes[2].outputs[0]
    value.type = TensorType(DType.FLOAT32, value.shape[::-1])
    runs = check_model(version).runs
    assert [[(wrong.name, wrong.found) for wrong in run.contradictions] for run in runs[:2]] == [
        [],
        [("c", (2, 3))],
    ]


def test_an_ir_that_does_not_run_fails(opened):
    version = opened(STEPS)
    version.graph.nodes[2].op = ops.Not()
    report = check_model(version)
    assert not report.passed
    assert "Not" in report.runs[0].failure


def test_the_python_form(opened):
    version = opened(STEPS)
    feed = {"x": np.ones((4, 9), np.float32)}
    assert [run.inputs for run in version.check(feed).runs] == [{"x": (4, 9)}]
    assert len(version.check([feed, feed]).runs) == 2
    assert version.check(sizes={"n": 5}, seed=3).runs[0].inputs == {"x": (5, 1)}
    with refused("invalid-option", "0 or more"):
        version.check(sizes={"n": -1})
    assert version.check()
    version.graph.nodes[2].op = ops.Cos()
    assert not version.check()


class Pair:
    """An original and a stand-in for its export, with the IR of the latter."""

    def __init__(self, original, export):
        self.graph, self._protos = parse(export), {True: original, False: export}

    def export(self, path, original=False, **_):
        path.parent.mkdir()
        onnx.save(self._protos[original], path)


def test_an_export_that_only_a_default_session_refuses():
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        p = AveragePool<kernel_shape = [2, 2] %s>(d)
        r = QuantizeLinear(p, s, z) y = DequantizeLinear(r, s, z)"""
    old, new = (
        graph_of("float[n,2,4,4] x", body % more, s=0.05, z=np.uint8(9))
        for more in ("", ", dilations = [1, 1]")
    )
    report = check_model(Pair(old, new))
    assert not report.passed
    assert (report.runs[0].failure, "dilations" in report.runs[0].default_failure) == (None, True)


def test_an_export_that_differs_only_in_a_default_session(opened, cli, monkeypatch):
    outputs = FileRunner.outputs

    def miscompiled(runner, feed):
        is_hit = runner._optimised and runner._folder.name == "export"
        return {name: result + is_hit for name, result in outputs(runner, feed).items()}

    opened(STEPS)
    monkeypatch.setattr(FileRunner, "outputs", miscompiled)
    printed = cli("m", status=1)
    assert "in a default session, these differ: y" in printed
    assert "DIFFERS" in printed


@pytest.mark.parametrize("name", ["-1", "?", "", "None"])
@pytest.mark.parametrize("inputs", ["float[1,a,b] x, float[2] z", "float[a] x, float[b] z"])
def test_dims_without_a_name_are_not_believed_to_be_equal(inputs, name):
    old, new = (
        graph_of(text, "y = Neg(x) w = Neg(z)", "y, w") for text in (inputs, inputs.replace("b]", "a]"))
    )
    for dim in (dim for info in old.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = name
    assert any(run.contradictions for run in check_model(Pair(old, new)).runs)


def test_the_members_of_a_sequence_differ_in_size():
    body = "a = SequenceAt(xs, i) b = SequenceAt(xs, j) s = Shape(a) t = Shape(b) y = Sub(s, %s)"
    old, new = (graph_of("seq(float[?]) xs", body % other, i=0, j=1) for other in "ts")
    assert check_model(Pair(old, old)).passed
    assert not check_model(Pair(old, new)).outputs[0].agrees


def test_both_branches_of_a_switch_are_taken():
    body = "y = If(c) <then_branch = a () => (p) { p = %s(x) }, else_branch = b () => (q) { q = %s(x) }>"
    old, *wrong = (
        graph_of("bool c, float[2] x", body % pair)
        for pair in [("Sin", "Sin"), ("Cos", "Sin"), ("Sin", "Cos")]
    )
    assert [check_model(Pair(old, new)).passed for new in wrong] == [False, False]


CACHES = {
    "written out": (
        "float[b,2,s,8] x, float[b,2,p,w] past, int64[b,total] mask",
        """present = Concat<axis = 2>(past, x) k = Transpose<perm = [0, 1, 3, 2]>(present) a = MatMul(x, k)
        m = Cast<to = 1>(mask) wide = Unsqueeze(m, middle) y = Add(a, wide)""",
    ),
    "grouped": (
        "float[b,s,64] x, float[b,1,p,w] past, float[b,1,p,w] values, int64[b,total] mask",
        """n = ReduceSum(mask, one) less = Sub(n, one) seen = Cast<to = 6>(less)
        shape = Shape<start = 1>(mask) all = Cast<to = 6>(shape)
        y, present, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            x, "", "", past, values, seen, all)""",
    ),
    "given lengths": (
        "float[b,s,64] x, float[b,1,p,w] past, float[b,1,p,w] values, int32[b] seen, int32[1] all",
        """y, present, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            x, "", "", past, values, seen, all)""",
    ),
    "standard": (
        "float[b,2,s,8] x, float[b,2,p,w] past, float[b,2,p,w] values, float[b,1,s,total] mask",
        "y, present, v = Attention(x, x, x, mask, past, values)",
    ),
}


@pytest.mark.parametrize("total", ["total", "p + s"])
@pytest.mark.parametrize("fixed", [{}, {"p": 3}, {"s": 1}], ids=str)
@pytest.mark.parametrize(("inputs", "body"), CACHES.values(), ids=CACHES)
def test_a_decoder_with_a_cache_needs_no_flags(opened, inputs, body, fixed, total):
    typed = inputs.replace("total", f'"{total}"')
    text = f"g ({typed}) => (y, present) {{ {body} }}"
    proto = model(text, 23, domains={"com.microsoft": 1}, one=[1], middle=[1, 2])
    report = opened(proto, dims=fixed).check()
    assert report.passed
    ran = [run.inputs for run in report.runs if not run.refusal]
    assert len(ran) == 3
    assert any(shapes["past"][2] > 1 for shapes in ran)
    for shapes in (shapes for shapes in ran if "mask" in shapes):
        assert shapes["mask"][-1] == shapes["past"][2] + shapes["x"][-2]


def test_sizes_that_the_original_refuses_are_skipped(opened):
    version = opened(graph_of("float[1,n] x", "y = Reshape(x, k)", k=[-1, 32]))
    report = check_model(version)
    assert report.passed
    assert [run.inputs["x"][1] for run in report.runs if not run.refusal] == [96, 32, 160]
    with refused("cannot-check", "runs on no generated input"):
        check_model(version, sizes={"n": 33})


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (model("g (float[2] x) => (float[2] y) { y = custom.Op(x) }", domains={"custom": 1}), "cannot load"),
        (graph_of("float[] x", "y = Neg(x)"), "cannot make up the input 'x'"),
    ],
)
def test_what_cannot_be_checked(opened, proto, message):
    with refused("cannot-check", message):
        check_model(opened(proto))


@pytest.mark.parametrize(
    ("old", "new", "agrees"),
    [
        ([1000.0, 0.0], [1000.0, 0.5], True),
        ([1.0, 0.0], [1.0, 0.5], False),
        ([1, 2, -1e9], [5000, -7000, -1e9], False),
        ([1, 2, -1e9], [1, 2.001, -1.0001e9], True),
        ([0, -1000.0], [0.01, -1000.0], False),
        ([1, -1e4, -2e4, -3e38, 1e9], [1.01, -1e4, -2e4, -3e38, 1e9], False),
        ([1, -1e9], [1, -2e9], False),
        ([*np.geomspace(1e9, 1, 30)], [*np.geomspace(1e9, 1, 30) + 50], True),
        ([1e-9], [2e-9], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.inf], [-np.inf], False),
        ([1.0], [np.nan], False),
        ([1 << 60], [(1 << 60) + 1], False),
        ([1.0], [[1.0]], False),
        ([1], [1.0], False),
        (["a"], ["b"], False),
        ([], [], True),
    ],
)
def test_when_results_agree(old, new, agrees):
    old, new = np.array(old), np.array(new)
    assert difference("y", old, new, 1e-3).agrees is agrees
    assert difference("y", [old, old], [old, new], 1e-3).agrees is agrees


def test_the_command(opened, cli, tmp_path):
    opened(STEPS)
    assert cli("m").splitlines()[-1] == "m@1 agrees with its original in 3 runs"
    assert [run["inputs"]["x"] for run in cli("m", "--size", "m=0", "--json")["runs"]] == [
        [1, 0],
        [2, 0],
        [3, 0],
    ]
    np.savez(file := tmp_path / "in.npz", x=np.ones((4, 9), np.float32))
    row = cli("m", "--inputs", file, "--json")
    assert (row["passed"], row["outputs"][0]["largest"], row["runs"][0]["inputs"]) == (True, 0, {"x": [4, 9]})


def test_the_export_at_another_opset_is_checked(opened, cli):
    version = opened(graph_of("float[n,4] x", "y = LayerNormalization(x, k)", k=[1.0, 2.0, 3.0, 4.0]))
    assert version.check(opset=13).passed
    assert cli("m", "--opset", "source", "--tolerance", 0, "--json")["passed"]
    opened(graph_of("string[n] x", "y = StringConcat(x, x)"))
    assert "opset 13 cannot hold StringConcat" in cli("m", "--opset", 13, status=1)


def test_the_command_fails_on_a_difference(opened, cli):
    proto = graph_of("float[n,1,9] x", "c = Conv(x, w) y = Div(c, k)", w=[[[0.1, 0.7]]], k=3.0)
    opened(proto, enable=("fold-into-conv",))
    cli("m")
    printed = cli("m", "--tolerance", 0, status=1)
    assert "the first value that differs is y (Conv)" in printed
    assert "DIFFERS" in printed


@pytest.mark.parametrize(
    ("arrays", "status", "message"),
    [
        ({"z": np.ones(1)}, 2, "the model takes x"),
        ({"x": np.array([{}])}, 2, "cannot read"),
        (None, 2, "cannot read"),
        ({"x": np.ones(1)}, 1, "does not run on these inputs"),
    ],
)
def test_unfit_inputs(opened, cli, tmp_path, arrays, status, message):
    opened(STEPS)
    file = tmp_path / "in.npz"
    np.savez(file, **arrays) if arrays else file.write_text("text")
    assert message in cli("m", "--inputs", file, status=status)
    assert "there is no dim 'q'" in cli("m", "--size", "q=1", status=2)


def test_numbers_that_make_no_sense(opened, cli):
    opened(STEPS)
    assert "the tolerance must be 0 or more" in cli("m", "--tolerance", "nan", status=2)
    for sizes in (["m=100000000000000000"], ["m=100000000000000000", "n=1000"]):
        assert "too large to generate" in cli("m", *(f"--size={size}" for size in sizes), status=1)
