import numpy as np
import onnx
import pytest

import ingest
from ingest.export import files, write_onnx
from tests.support.judge import assert_faithful, run
from tests.support.models import model, parse, round_trip, through_json

WEIGHT = np.arange(4096, dtype=np.float32).reshape(64, 64)
LINEAR = model("g (float[n,64] x) => (float[n,64] z) { y = MatMul(x, w) z = MatMul(y, w) }", w=WEIGHT)
FEED = {"x": np.ones((2, 64), np.float32)}


@pytest.mark.parametrize(
    ("source", "opset", "ir_version"), [(7, 21, 10), (21, 21, 10), (23, 23, 11), (28, 28, 14)]
)
def test_versions_are_the_lowest_that_fit(source, opset, ir_version):
    export = round_trip(model("g (float[3] x) => (float[3] y) { y = Relu(x) }", source, 14, {"unused": 1}))
    assert ([(entry.domain, entry.version) for entry in export.opset_import], export.ir_version) == (
        [("", opset)],
        ir_version,
    )
    onnx.checker.check_model(export, full_check=True)


def test_metadata_is_kept():
    proto = model("g (float[3] x) => (float[3] y) { y = Relu(x) }")
    proto.producer_name, proto.model_version, proto.doc_string, proto.graph.doc_string = (
        "maker",
        3,
        "about",
        "graph",
    )
    onnx.helper.set_model_props(proto, {"labels": "a\nb"})
    export = round_trip(proto)
    for name in ("producer_name", "model_version", "doc_string", "metadata_props"):
        assert getattr(export, name) == getattr(proto, name)
    assert export.graph.doc_string == "graph"


def test_dims_are_python_expressions():
    text = """g (float[1,1,height] x, float[m] v) => (float[] z) {
        y = MaxPool<kernel_shape=[1], strides=[2]>(x)  z = Add(y, v)
    }"""
    graph = round_trip(model(text)).graph
    last = [info.type.tensor_type.shape.dim[2].dim_param for info in (*graph.value_info, *graph.output)]
    assert last == ["(height + 1) // 2", "broadcast(m, (height + 1) // 2)"]


def test_a_dim_named_like_an_expression_stays_a_name():
    proto = model(
        """g (float[past] x, float["past + 1"] m) => (float[] y, float[] z) {
            y = Concat<axis=0>(x, x, w)  z = Concat<axis=0>(m, m)
        }""",
        w=np.ones(1, np.float32),
    )
    verdict = assert_faithful(proto, {"x": np.ones(3, np.float32), "m": np.ones(4, np.float32)})
    assert verdict.graded("resolved") == ["y", "z"]


@pytest.mark.parametrize(("single_file", "written"), [(False, ["m.onnx", "m.onnx.data"]), (True, ["m.onnx"])])
def test_large_weights_go_to_a_data_file(tmp_path, monkeypatch, single_file, written):
    monkeypatch.setattr(files, "EMBEDDED_BYTES", 1000)
    write_onnx(parse(LINEAR), tmp_path / "m.onnx", single_file=single_file)
    assert sorted(path.name for path in tmp_path.iterdir()) == written
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert np.array_equal(run(onnx.load(tmp_path / "m.onnx"), FEED), run(LINEAR, FEED))


def test_the_data_file_of_a_renamed_export_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "EMBEDDED_BYTES", 1000)
    for _ in range(2):
        write_onnx(parse(LINEAR), tmp_path / "m.onnx")
    (tmp_path / "m.onnx").rename(tmp_path / "old.onnx")
    with pytest.raises(ingest.IngestError, match="another model's weights"):
        write_onnx(parse(LINEAR), tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx.data", "old.onnx"]


def test_a_graph_may_hold_weights_of_several_models():
    first, second = (parse(model("g () => (float[64,64] w) {}", w=WEIGHT + n)).outputs[0] for n in (0, 1))
    graph = through_json(ingest.ir.Graph(outputs=[first, second]))
    assert [value.numpy()[0, 0] for value in graph.outputs] == [0, 1]


def test_an_export_may_replace_its_source(tmp_path):
    onnx.save(LINEAR, tmp_path / "m.onnx")
    write_onnx(ingest.parse(tmp_path / "m.onnx"), tmp_path / "m.onnx")
    assert np.array_equal(run(onnx.load(tmp_path / "m.onnx"), FEED), run(LINEAR, FEED))


def test_a_failed_export_leaves_nothing(tmp_path):
    (tmp_path / "m.onnx").mkdir()
    with pytest.raises(ingest.IngestError) as caught:
        write_onnx(parse(LINEAR), tmp_path / "m.onnx")
    assert (caught.value.code, [path.name for path in tmp_path.iterdir()]) == ("unwritable", ["m.onnx"])
