"""Each layout is read by its server's own code."""

import json
import os
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

import ingest
from ingest.runtime import import_onnxruntime
from tests.support import zoo
from tests.support.commands import invoke_cli
from tests.support.models import model
from tests.support.registries import add, layers, refused, save, square

ODD = 'a"b\\ }\n: #é\N{GRINNING FACE}'
NAME = 'org/x: "y" #\N{GRINNING FACE}\N{LINE SEPARATOR}'


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    import_onnxruntime()
    import mlflow.pyfunc

    return mlflow


def mixed():
    text = """g (float[N, 2] x, int64 count, string[N] words, float[2] bias)
        => (float[N, 2] y, int64 twice, string[N] same)
        { y = Add(x, bias) twice = Add(count, count) same = Identity(words) }"""
    proto = model(text, bias=np.ones(2, np.float32))
    proto.graph.input[0].name = proto.graph.node[0].input[0] = ODD
    return proto


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), triton.ModelConfig())


def ports(entries):
    return [(port.name, triton.DataType.Name(port.data_type), list(port.dims)) for port in entries]


def test_triton_gets_the_signature_as_text(registry, tmp_path):
    add(registry, layers(1), NAME)
    add(registry, mixed(), NAME)
    out = tmp_path / "repository" / 'my "model"'
    assert (
        invoke_cli("export", NAME, f"{out}/", "--layout", "triton", "--registry", registry.path).exit_code
        == 0
    )
    config = config_of(out)
    assert (config.name, config.platform, config.max_batch_size) == (out.name, "onnxruntime_onnx", 0)
    kinds = [("TYPE_FP32", [-1, 2]), ("TYPE_INT64", [1]), ("TYPE_STRING", [-1])]
    assert ports(config.input) == [(n, *kind) for n, kind in zip([ODD, "count", "words"], kinds, strict=True)]
    assert ports(config.output) == [(n, *kind) for n, kind in zip(["y", "twice", "same"], kinds, strict=True)]
    session = import_onnxruntime().InferenceSession(out / "2/model.onnx")
    assert [port.name for port in session.get_inputs()] == [port.name for port in config.input]
    with refused("name-conflict"):
        registry.open(NAME).export(out, layout="triton")


def test_triton_is_told_of_all_that_it_cannot_serve(registry, tmp_path):
    add(
        registry,
        model("g (seq(float[2]) s, complex64[2] c) => (float[] y) { y = my.Op(s, c) }", domains={"my": 1}),
    )
    with refused("unsupported", "'s' is no tensor.*'c' has the dtype complex64.*rank of the output 'y'"):
        registry.open("m").export(tmp_path / "out", layout="triton")
    with refused("invalid-option", "triton or mlflow"):
        registry.open("m").export(tmp_path / "out", layout="other")
    assert os.listdir(tmp_path) == ["registry"]


def check_dims(registry, folder, monkeypatch, original, is_inferred):
    """If ONNX's inference is enough, an export without onnxruntime must be right too."""
    registry.open("m").export(folder / "with", layout="triton", original=original)
    outputs = import_onnxruntime().InferenceSession(folder / "with/1/model.onnx").get_outputs()
    expected = [[dim if isinstance(dim, int) else -1 for dim in port.shape] or [1] for port in outputs]
    assert [port.dims for port in config_of(folder / "with").output] == expected
    if is_inferred or not original:
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "onnxruntime", None)
            registry.open("m").export(folder / "without", layout="triton", original=original)
        assert [port.dims for port in config_of(folder / "without").output] == expected


FLATTEN = "s = Shape(x) n = Gather(s, zero) t = Concat<axis = 0>(n, rest) f = Reshape(x, t)"
WIDE = "Constant<value = float[4, 100] {" + ",".join(["1"] * 400) + "}>()"
OUTPUTS = {  # the signature and the nodes, and whether ONNX's inference is enough
    "inferred": ("(float[n, 4] x) => (float[a, b] y) { y = MatMul(x, w) }", True),
    "no rank": ("(float[n, 4] x) => (float[] y) { y = Relu(x) }", True),
    "scalar": ("(float[n, 4] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", True),
    "-1": ("(float[-1, 4] x) => (float[-1, -1] y) { y = Concat<axis = 0>(x, x) }", True),
    "stale": ("(float[n, 4] x) => (float[n, 7] y) { y = MatMul(x, w) }", False),
    "unsorted": ("(float[n, 4] x) => (float[a, b] y) { y = Relu(t) t = MatMul(x, w) }", False),
    "contrib": (
        f"(float[n, 4] x) => (float[a, b] y) {{ c = {WIDE} t = MatMul(x, c) y = com.microsoft.Gelu(t) }}",
        False,
    ),
    "optimised": (
        f"(float[n, 2, 2] x) => (float[a, b] f, float[a, c] y) {{ {FLATTEN} y = MatMul(f, w) }}",
        False,
    ),
    "only the IR knows": (
        "(float[n, 4] x, float[m] z) => (float[a, b] y) { s = Shape(x) y = Reshape(z, s) }",
        False,
    ),
}


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize(("text", "is_inferred"), OUTPUTS.values(), ids=OUTPUTS)
def test_triton_gets_the_dims_that_onnxruntime_reports(
    registry, tmp_path, monkeypatch, text, is_inferred, original
):
    weights = {"w": np.ones((4, 100), np.float32), "zero": [0], "rest": [-1]}
    add(registry, model(f"g {text}", domains={"com.microsoft": 1}, **weights))
    check_dims(registry, tmp_path / "out", monkeypatch, original, is_inferred)


@pytest.mark.zoo
@pytest.mark.parametrize("name", zoo.NAMES)
def test_triton_gets_the_dims_of_real_models(registry, tmp_path, monkeypatch, name):
    add(registry, zoo.path(name))
    for original in (True, False):
        check_dims(registry, tmp_path / str(original), monkeypatch, original, is_inferred=True)


@pytest.mark.parametrize(
    ("signature", "problem"),
    [("(float[0] x) => (float[0] y)", "'x' has a dim of 0"), ("(float[2] x) => (float[2, 2] y)", "rank of")],
)
def test_triton_is_given_no_dims_that_it_would_refuse(registry, tmp_path, signature, problem):
    add(registry, model(f"g {signature} {{ y = Relu(x) }}"))
    with refused("unsupported", problem):
        registry.open("m").export(tmp_path / "out", layout="triton", original=True)


def served(loaded, request):
    """The predictions of MLflow's scoring server, without its socket."""
    from mlflow.pyfunc.scoring_server import invocations

    answer = invocations(json.dumps(request), "application/json", loaded, loaded.metadata.get_input_schema())
    return json.loads(answer.response)["predictions"]


TABLE = np.arange(8.0).reshape(2, 4)
FEEDS = {
    "float[n, 4] x": [TABLE, TABLE.astype("f4"), {"x": TABLE}, pd.DataFrame(TABLE, columns=[*"abcd"])],
    "int64[n, 4] x": [TABLE.astype("i8"), {"x": TABLE.astype("i8")}, pd.DataFrame(TABLE.astype("i8"))],
    "int32[n, 4] x": [TABLE.astype("i4"), pd.DataFrame(TABLE.astype("i4"))],
    "float[n, 2, 2] x": [TABLE.reshape(2, 2, 2), {"x": TABLE.reshape(2, 2, 2)}],
    "uint8[n, 2, 2] x": [TABLE.reshape(2, 2, 2).astype("u1"), {"x": TABLE.reshape(2, 2, 2).astype("u1")}],
    "float[n] x, int64[n] k": [pd.DataFrame({"k": range(8), "x": TABLE.ravel()})],
    "float[n, 4] x, int64[n] k": [{"x": TABLE, "k": np.arange(2)}],
}


@pytest.mark.parametrize(("inputs", "feeds"), FEEDS.items(), ids=FEEDS)
def test_mlflow_takes_arrays_frames_and_requests(registry, tmp_path, mlflow, inputs, feeds):
    add(registry, model(f"g ({inputs}) => (float[] y) {{ f = Cast<to = 1>(x) y = Neg(f) }}"))
    registry.open("m").export(tmp_path / "out", layout="mlflow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    for feed in feeds:
        np.testing.assert_array_equal(np.ravel(loaded.predict(feed)["y"]), -TABLE.ravel())
        if isinstance(feed, pd.DataFrame):
            found = pd.DataFrame(served(loaded, {"dataframe_split": feed.to_dict("split")}))["y"].tolist()
        else:
            lists = {k: v.tolist() for k, v in feed.items()} if isinstance(feed, dict) else feed.tolist()
            found = served(loaded, {"inputs": lists})["y"]
        np.testing.assert_array_equal(np.ravel(found), -TABLE.ravel())


def test_mlflow_enforces_the_signature_that_its_server_needs(registry, tmp_path, mlflow):
    add(registry, model("g (int32[n, 2] a, int32[n, 2] b) => (int32[n, 2] y) { y = Add(a, b) }"))
    registry.open("m").export(tmp_path / "out", layout="mlflow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    assert served(loaded, {"inputs": {"a": [[1, 2]], "b": [[3, 4]]}}) == {"y": [[4, 6]]}
    with pytest.raises(mlflow.MlflowException, match="does not match expected shape"):
        loaded.predict(dict.fromkeys("ab", np.zeros((3, 5), np.int32)))


def test_mlflow_predicts_with_odd_names_scalars_and_strings(registry, tmp_path, mlflow):
    add(registry, mixed(), NAME)
    registry.open(NAME).export(tmp_path / "out", layout="mlflow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    feed = {ODD: np.zeros((3, 2), np.float32), "count": np.array(4), "words": np.array([*"abc"], object)}
    result = loaded.predict(feed)
    assert (result["y"].tolist(), result["twice"], list(result["same"])) == ([[1, 1]] * 3, 8, [*"abc"])
    assert loaded.predict({**feed, "words": np.array([*"abc"])})["same"][0] == "a"
    assert loaded.metadata.metadata["name"] == NAME
    assert loaded.metadata.get_output_schema().input_names() == ["y", "twice", "same"]


def test_mlflow_serves_an_output_that_it_has_no_type_for(registry, tmp_path, mlflow):
    add(registry, model("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"))
    registry.open("m").export(tmp_path / "out", layout="mlflow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    assert len(loaded.predict(np.ones(2, np.float32))["y"]) == 2 and not loaded.metadata.get_output_schema()


@pytest.mark.parametrize("flags", [["--original"], ["--opset", "13"]])
async def test_a_part_of_a_bundle_with_its_data_file(registry, tmp_path, mlflow, monkeypatch, flags):
    monkeypatch.setattr("ingest.export.files.EMBEDDED_BYTES", 0)
    for seed, name in enumerate("ab"):
        save(layers(seed), tmp_path / f"bundle/onnx/{name}.onnx", f"data/{name}")
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        await pipeline.add(tmp_path / "bundle", "m", bundle=True)
    for layout in ("triton", "mlflow"):
        command = ["export", "m", tmp_path / layout, "--layout", layout, *flags, "--registry", registry.path]
        assert "choose one of onnx/a.onnx, onnx/b.onnx" in invoke_cli(*command).stderr
        assert invoke_cli(*command, "--part", "onnx/b.onnx").exit_code == 0
    x = np.eye(32, dtype=np.float32)
    np.testing.assert_array_equal(
        mlflow.pyfunc.load_model(str(tmp_path / "mlflow")).predict(x)["x1"], square(1)
    )
    assert onnx.load(tmp_path / "triton/1/model.onnx").opset_import[0].version == (13 if flags[1:] else 21)
    assert ports(config_of(tmp_path / "triton").output) == [("x1", "TYPE_FP32", [-1, 32])]
