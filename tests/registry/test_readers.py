"""A version's weights through zarr and onnxruntime."""

import os

import numpy as np
import onnx
import pytest

from ingest.registry import session
from ingest.runtime import DATA_FOLDER
from tests.support import judge
from tests.support.models import model
from tests.support.registries import add, layers, square, tree

both_encodings = pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])
AWKWARD = ["/enc/layer.0/w", "a/b", "a//b", "a%2Fb", "a\\b", "..", ".", "zarr.json", "__x", "名"]


@both_encodings
def test_the_zarr_group(registry, compress):
    weights = {name: square(seed) for seed, name in enumerate(AWKWARD)}
    weights |= {"bias": np.arange(3), "one": np.float32(1), "none": np.ones((0, 2)), "big": square(0, 700)}
    proto = model(
        "g () => (v) { v = Reshape(bias_free, shape) }", bias_free=square(50), shape=np.array([4, 256])
    )
    for name, values in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        proto.graph.output.add(name=name)
    add(registry, proto, compress=compress)
    before = tree(registry.path)
    group = registry.open("m").zarr()
    keys = {"/enc/layer.0/w": "%2Fenc%2Flayer.0%2Fw", "a/b": "a%2Fb", "a//b": "a%2F%2Fb", "a%2Fb": "a%252Fb"}
    keys |= {"a\\b": "a%5Cb", "..": "%2E.", ".": "%2E", "zarr.json": "%7Aarr.json", "__x": "%5F_x"}
    expected = {keys.get(name, name): values for name, values in weights.items()}
    expected["v"] = square(50).reshape(4, 256)
    assert sorted(group.array_keys()) == sorted(expected)
    for key, values in expected.items():
        assert np.array_equal(group[key][...], values), key
    assert np.array_equal(group["/enc/layer.0/w"][...], square(0))
    assert np.array_equal(group["big"][699], square(0, 700)[699])
    assert "missing" not in group
    with pytest.raises(ValueError, match="read-only"):
        group["big"][0] = 0
    assert tree(registry.path) == before


def branching():
    text = """g (bool c, float[N, 32] x) => (y) { y = If(c) <
        then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = MatMul(x, w) }> }"""
    proto = model(text)
    for seed, branch in enumerate(proto.graph.node[0].attribute):
        branch.g.initializer.append(onnx.numpy_helper.from_array(square(seed), "w"))
    return proto


def test_subgraphs_may_repeat_a_name(registry):
    add(registry, branching())
    tensors = registry.open("m").tensors.values()
    assert {data.tobytes() for data in tensors} == {square(seed).tobytes() for seed in (0, 1)}


@both_encodings
@pytest.mark.parametrize(
    ("proto", "feed"),
    [
        (layers(1, 2, side=600), {"x0": square(3, 600)}),
        (branching(), {"c": np.array(False), "x": square(3)}),
    ],
    ids=["sharded", "in a branch"],
)
def test_a_session(registry, proto, feed, compress):
    add(registry, proto, compress=compress)
    assert judge.agree(registry.open("m").session().run(None, feed), judge.run(proto, feed))


def test_a_session_with_more_compressed_weights_than_protobuf_holds(registry, monkeypatch):
    monkeypatch.setattr(session, "_MOST_EMBEDDED_BYTES", 100)
    add(registry, layers(1), compress=True)
    assert judge.agree(registry.open("m").session().run(None, {"x0": square(3)}), [square(3) @ square(1)])


@pytest.mark.parametrize("profiles", [False, True])
def test_a_session_obeys_its_options_and_leaves_them_alone(registry, tmp_path, profiles):
    add(registry, layers(1))
    options = judge.ort.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, profiles
    options.profile_file_prefix = str(tmp_path / "profile")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_free_dimension_override_by_name("N", 32)
    runner = registry.open("m").session(options, providers=["CPUExecutionProvider"])
    assert runner.get_session_options().get_session_config_entry("session.disable_prepacking") == "1"
    assert runner.get_inputs()[0].shape == [32, 32]
    assert len([*tmp_path.glob("profile*")]) == profiles
    with pytest.raises(RuntimeError, match="does not have"):
        options.get_session_config_entry(DATA_FOLDER)
    runner.set_providers(["CPUExecutionProvider"])
    assert judge.agree(runner.run(None, {"x0": square(3)}), [square(3) @ square(1)])


def test_a_session_leaves_the_environment_alone(registry, monkeypatch):
    add(registry, layers(1))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # onnxruntime has read it already
    before = dict(os.environ)
    registry.open("m").session()
    assert os.environ == before


@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_session_has_the_sources_opset_and_declarations(registry, tmp_path, from_a_file):
    proto = model("g (float[N,4] x) => (y) <float[some,4] a> { a = Sin(x) b = Cos(a) y = Softmax(b) }", 11)
    add(registry, proto)
    options = judge.ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx") if from_a_file else ""
    session = registry.open("m").session(options)
    loaded = onnx.load(session._model_path) if from_a_file else onnx.load_from_string(session._model_bytes)
    assert (loaded.opset_import[0].version, [info.name for info in loaded.graph.value_info]) == (11, ["a"])
    assert onnx.helper.printable_type(loaded.graph.value_info[0].type) == "FLOAT, ?x4"


def test_a_session_of_an_opset_that_onnxruntime_lacks(registry):
    add(registry, model("g (float[2] x) => (y) { y = Add(x, x) }", 5, 3))
    assert registry.open("m").session().run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [2, 2]
