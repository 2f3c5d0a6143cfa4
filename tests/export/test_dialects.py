"""Exports with only standard or listed operators: the list as people type it, the choices, and refusals."""

import json

import numpy as np
import onnx
import pytest

import ingest
from ingest import ops
from ingest.export import lowering
from ingest.export.dialects import operator_names
from tests.support.commands import invoke_cli
from tests.support.expansions import EVERY, assert_lowers
from tests.support.formulas import build
from tests.support.judge import all_nodes
from tests.support.models import exported, model, parse
from tests.support.quantized import codes, one_node, scales
from tests.support.registries import add, refused

LISTED = {"Add", "MatMul", "com.microsoft.Gelu"}


def types_in(proto):
    return [node.op_type for node in all_nodes(proto.graph)]


def with_domains(text, opset=17):
    return model(
        f"g (float[n,4] x) => (float[n,4] y) {{ {text} }}", opset, domains={"com.microsoft": 1, "x": 1}
    )


@pytest.mark.parametrize(
    "text",
    [
        "Add\nMatMul\ncom.microsoft.Gelu\n",
        "add, MATMUL,com.microsoft.gelu,",
        "\ufeffAdd\r\n\r\nMatMul \r\ncom.microsoft::Gelu\r\n",
        "# für the chip, Conv too\rAdd # and Sub\rai.onnx.MatMul // not Gemm\rcom.microsoft:Gelu",
        '"Add";"MatMul";;\n"com.microsoft.Gelu";;;',
        '["Add", "onnx::MatMul", "com.microsoft.Gelu", "Add"]',
        "- Add\n- MatMul\n*\tcom.microsoft.Gelu\u00a0",
    ],
)
def test_a_file_of_operators_is_read_as_people_save_it(text, tmp_path):
    (path := tmp_path / "operators.txt").write_bytes(text.encode())
    assert operator_names(path) == LISTED


def test_operators_may_be_classes_or_lack_their_domain():
    given = [ops.Conv2d, ops.microsoft.Gelu, "gelu, matmulnbits", "ZipMap", "com.microsoft.BeamSearch", "x.Y"]
    assert operator_names(iter(given)) == {
        *("Conv", "com.microsoft.Gelu", "Gelu", "com.microsoft.MatMulNBits"),
        *("ai.onnx.ml.ZipMap", "com.microsoft.BeamSearch", "x.Y"),
    }


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"Add, Rleu\nConv2d", r"'Rleu' is no operator \(the nearest are Relu, .*'Conv2d' .* are Conv,"),
        (b"com.microsoft.Gleu", "the nearest are com.microsoft.Gelu"),
        (b"ai.onnx.Linear", "'ai.onnx.Linear' is no operator"),
        (b" ".join(b"x%d" % n for n in range(30)), "and 20 more$"),
        (b"# nothing\n", "names no operator"),
        ("Add".encode("utf-16"), "not UTF-8"),
        (b"Add\n" * (1 << 19), "over 1 MiB"),
        (None, "No such file"),
    ],
    ids=range(8),
)
def test_a_bad_file_of_operators_is_refused(content, problem, tmp_path):
    if content is not None:
        (tmp_path / "list").write_bytes(content)
    with refused("invalid-option", problem):
        operator_names(tmp_path / "list")


@pytest.mark.parametrize(
    ("formula", "operators", "expected"),
    [
        ("Relu(x)", "Relu Max", "Relu"),
        ("Relu(x)", "Max Where Less", "Max"),
        ("Relu(x)", "Clip Where Less Greater Equal", "Clip"),
        ("Mish(x)", EVERY - {"Mish"}, "Softplus Tanh Mul"),
        ("Flatten(x)", "Reshape", "Reshape"),
    ],
)
def test_an_export_expands_as_little_as_it_must(formula, operators, expected):
    to = operators.split() if isinstance(operators, str) else operators
    assert types_in(assert_lowers(build("float[n,2,3] x", formula), to=to)) == expected.split()


@pytest.mark.parametrize(("operators", "opset"), [(EVERY, 23), (EVERY - {"RMSNormalization"}, 21)])
def test_the_default_opset_rises_only_for_a_listed_operator(operators, opset):
    graph = ingest.trace(lambda x: ops.RMSNormalization()(x, x), {"x": ("float32", [4])})
    assert exported(graph, operators=operators).opset_import[0].version == opset


def test_the_sources_own_spelling_is_kept_only_if_it_is_listed():
    graph = parse(build("float[1,1,2,2] x", "Upsample(x, [1.0, 1.0, 2.0, 2.0])", 9))
    assert types_in(exported(graph, "source", operators="Upsample")) == ["Upsample"]
    with refused("unsupported", "would do is 11"):
        exported(graph, "source", operators="Resize")


def test_one_error_says_what_each_operator_needs():
    graph = parse(build("float[n,4] x", "Gelu(Gelu(x)), RandomNormalLike(x)"))
    with refused("unsupported") as raised:
        exported(graph, operators="Add, Div, Mul")
    assert raised.value.message == (
        "opset 21 cannot hold Gelu ('v0_0' and 1 more): written out, it needs Erf (not in the list of "
        "operators); RandomNormalLike ('v2_0'): not in the list of operators. No opset would do. Fixed "
        "sizes, from `derive --dim`, may need fewer operators"
    )


def test_an_operator_of_another_domain_stays_if_it_is_listed():
    original = with_domains("g = com.microsoft.Gelu(x) y = com.microsoft.QuickGelu(g)")
    export = assert_lowers(original, to=[*EVERY, "com.microsoft.Gelu"])
    assert [node.op_type for node in export.graph.node if node.domain] == ["Gelu"]
    export = assert_lowers(original, to=[*EVERY, "com.microsoft.Gelu"], standard=True)
    assert [entry.domain for entry in export.opset_import] == [""]


def test_a_standard_export_refuses_an_unknown_operator():
    with refused("unsupported", r"x.Mystery \('y'\): not one of ONNX's own operators"):
        exported(parse(with_domains("y = x.Mystery(x)")), standard=True)


def test_a_graph_is_saved_in_a_dialect(tmp_path):
    graph = parse(with_domains("y = com.microsoft.Gelu(x)"))
    ingest.save(graph, tmp_path / "m.onnx", standard=True)
    assert types_in(onnx.load(tmp_path / "m.onnx")) == ["Gelu"]
    ingest.save(graph, tmp_path / "m.onnx", operators=ingest.codegen.CORE)
    assert "Erf" in types_in(onnx.load(tmp_path / "m.onnx"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = with_domains("g = com.microsoft.Gelu(x) h = MatMul(g, w) y = SimplifiedLayerNormalization(h, s)")
    weights = {"w": np.eye(4, dtype=np.float32), "s": np.ones(4, np.float32)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    add(ingest.Registry("registry"), proto)
    (tmp_path / "core.txt").write_text("\n".join(ingest.codegen.CORE))
    return lambda *arguments: invoke_cli(*arguments, "--registry", "registry")


def test_an_export_at_an_opset_names_the_operators_that_are_not_standard(run):
    left = ["SimplifiedLayerNormalization", "com.microsoft.Gelu"]
    assert ", ".join(left) in run("export", "m", "out.onnx", "--opset", 13).stderr
    assert json.loads(run("export", "m", "out.onnx", "--opset", 13, "--json").stdout)["non_standard"] == left
    assert ingest.Registry("registry").open("m").non_standard_operators == left
    assert run("export", "m", "out.onnx", "--opset", 13, "--standard").stderr == ""
    onnx.checker.check_model("out.onnx", full_check=True)


@pytest.mark.parametrize("flags", [["--standard"], ["--operators", "core.txt"]])
def test_the_commands_take_a_dialect(run, flags):
    assert [run(*command, *flags).exit_code for command in (["export", "m", "out.onnx"], ["check", "m"])] == [
        0,
        0,
    ]
    onnx.checker.check_model("out.onnx", full_check=True)
    assert "keeps its own operators" in run("export", "m", "out.onnx", "--original", *flags).stderr


def test_a_check_runs_the_export_of_the_dialect(run, tmp_path):
    (tmp_path / "few.txt").write_text("Add")
    assert "not in the list" in run("check", "m", "--operators", "few.txt").stderr


def test_a_standard_export_is_checked_without_the_rounding_that_only_onnxruntime_has(tmp_path):
    weights = codes(np.uint8, 40, 2, 16), scales(80)
    product = one_node("ms.MatMulNBits", "float[n,64]", *weights, K=64, N=40, block_size=32, accuracy_level=4)
    add(registry := ingest.Registry(tmp_path), product)
    assert registry.open("m").check(standard=True, tolerance=1e-5).passed


def test_expansions_share_the_sizes_that_they_measure():
    original = build("float[n,m] x", "Trilu(x), Trilu(x, upper=0)")
    kinds = types_in(assert_lowers(original, to=EVERY - {"Trilu"}))
    assert (kinds.count("Shape"), kinds.count("Range")) == (1, 2)


WEIGHT = "grid(40, 40).astype('float32')"


@pytest.mark.parametrize(
    ("formula", "operators"),
    [
        (f"Gemm(x, {WEIGHT}, transB=1)", "MatMul"),
        (f"MatMul(x, Transpose(Cast({WEIGHT}.astype('float16'), to=FLOAT)))", "MatMul"),
        (f"Add(x, Sqrt(Abs({WEIGHT}))), Exp({WEIGHT} / 1000)", "Add"),
        (f"BatchNormalization(Unsqueeze(x, [0]), *[{WEIGHT}[1]] * 4)", "Unsqueeze Sub Mul Add"),
    ],
)
def test_an_unlisted_operator_on_weights_is_computed(formula, operators):
    assert_lowers(build("float[40,40] x", formula), to=operators.split())


def test_weights_are_computed_only_as_a_last_resort():
    original = build("float[40,40] x", "MatMul(x, DequantizeLinear(grid(40, 40).astype('int8'), 0.5))")
    assert types_in(assert_lowers(original, to=["MatMul", "Cast", "Mul"])) == ["Cast", "Mul", "MatMul"]
    assert types_in(assert_lowers(original, to=["MatMul"])) == ["MatMul"]


def test_a_constant_is_not_computed_if_it_would_grow_large():
    graph = parse(build("float[1] x", "Add(x, Expand([1.0, 2.0], [1 << 20, 2]))"))
    with refused("unsupported", "Expand"):
        exported(graph, operators="Add")


def test_the_shortest_expansion_is_searched_for_once(monkeypatch):
    tried, expand = [], lowering.replacement
    monkeypatch.setattr(lowering, "replacement", lambda *given: tried.append(1) or expand(*given))

    def attempts(layers):
        tried.clear()
        formula = "Sub(x, ReduceMean(" * layers + "x" + ", [2]))" * layers
        exported(parse(build("float[1,4,8] x", formula)), operators="MatMul Mul Sub Div Reshape Transpose")
        return len(tried)

    assert attempts(11) - attempts(1) < 10 * attempts(1) / 4


def test_a_form_that_only_a_later_opset_allows_is_not_taken_for_the_sources_doing():
    graph = ingest.rewrite(
        parse(build("bool[2,3] x", "Not(x)", 17)), {ops.Not: lambda node, x: x & x.any(1, keepdims=True)}
    )
    onnx.checker.check_model(exported(graph, "source"), full_check=True)


@pytest.mark.parametrize(("antialias", "opset"), [(False, 17), (True, 21)])
def test_a_published_graph_leaves_its_sources_opset_to_keep_an_operator(antialias, opset, tmp_path):
    def resized(node, x, *_):
        return ops.Resize(mode="linear", antialias=antialias, axes=(3,))(x, sizes=[4])

    graph = ingest.rewrite(
        parse(build("float[1,1,2,8] x", "Slice(x, [0], [4], [3])", 17)), {ops.Slice: resized}
    )
    add(registry := ingest.Registry(tmp_path), graph)
    published = registry.open("m").graph
    assert (published.info.opsets[""], [node.op.op_type for node in published.nodes]) == (opset, ["Resize"])
