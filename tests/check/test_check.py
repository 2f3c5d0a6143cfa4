"""`check` passes a faithful IR, and finds each kind of fault that is planted in one."""

import numpy as np
import pytest

import ingest
from ingest import ops
from ingest.check import check_model
from ingest.check.comparison import difference
from ingest.ir import DType, MemoryData, TensorType
from tests.support.commands import invoke_cli
from tests.support.models import model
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
