"""Each layout is read by its server's own code."""

import os

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

import ingest
from ingest.runtime import import_onnxruntime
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


def test_mlflow_predicts_and_enforces_the_signature(registry, tmp_path, mlflow):
    add(registry, mixed(), NAME)
    registry.open(NAME).export(tmp_path / "out", layout="mlflow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    feed = {ODD: np.zeros((3, 2), np.float32), "count": np.array(4), "words": np.array([*"abc"], object)}
    result = loaded.predict(feed)
    assert (result["y"].tolist(), result["twice"], list(result["same"])) == ([[1, 1]] * 3, 8, [*"abc"])
    assert loaded.predict({**feed, "words": np.array([*"abc"])})["same"][0] == "a"
    assert loaded.metadata.metadata["name"] == NAME
    assert loaded.metadata.get_output_schema().input_names() == ["y", "twice", "same"]
    with pytest.raises(mlflow.MlflowException, match="does not match expected shape"):
        loaded.predict({**feed, ODD: np.zeros((3, 5), np.float32)})


def test_mlflow_serves_an_output_that_it_has_no_type_for(registry, tmp_path, mlflow):
    add(registry, model("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"))
    registry.open("m").export(tmp_path / "out", layout="mlflow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    assert len(loaded.predict(np.ones(2, np.float32))["y"]) == 2 and loaded.metadata.get_input_schema()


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
