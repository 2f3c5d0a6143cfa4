import os

import numpy as np
import pytest
from onnx import helper

import ingest
from tests.support.encodings import external, model_around
from tests.support.models import model, output_types, refusal

WEIGHT = np.arange(1000, dtype=np.float32)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def model_at(path, location, **place):
    return write(path, model_around(external("w", WEIGHT, location, **place).SerializeToString()))


def weight_of(path, **options):
    return ingest.parse(path, ingest.Options(**options)).outputs[0].numpy()


def code_of(path):
    with pytest.raises(ingest.IngestError) as caught:
        ingest.parse(path)
    assert str(path) in caught.value.message
    return caught.value.code


@pytest.mark.parametrize(
    ("location", "place"), [("w.bin", {"length": 4000}), ("./sub/w.bin", {}), ("w.bin", {"checksum": "x"})]
)
def test_data_is_found_beside_the_model(tmp_path, location, place):
    write(tmp_path / location, b"abc" + WEIGHT.tobytes() + b"rest")
    assert np.array_equal(weight_of(model_at(tmp_path / "m.onnx", location, offset=3, **place)), WEIGHT)


def test_a_hugging_face_snapshot_is_links_into_blobs(tmp_path):
    model_at(tmp_path / "blobs/1", "m.onnx_data")
    write(tmp_path / "blobs/2", WEIGHT.tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../blobs/1")
    (snapshot / "m.onnx_data").symlink_to("../../blobs/2")
    assert np.array_equal(weight_of(snapshot / "m.onnx"), WEIGHT)


def test_a_linked_model_finds_the_data_beside_its_target(tmp_path):
    write(tmp_path / "real/w.bin", WEIGHT.tobytes())
    (tmp_path / "link.onnx").symlink_to(model_at(tmp_path / "real/m.onnx", "w.bin"))
    assert np.array_equal(weight_of(tmp_path / "link.onnx"), WEIGHT)


def test_hard_links_are_ordinary_files(tmp_path):
    path = model_at(tmp_path / "a/m.onnx", "w.bin")
    os.link(write(tmp_path / "elsewhere", WEIGHT.tobytes()), tmp_path / "a/w.bin")
    assert np.array_equal(weight_of(path), WEIGHT)


@pytest.mark.parametrize("location", ["../out/w.bin", "{root}/out/w.bin", "link.bin", "folder/w.bin"])
def test_data_outside_the_folder_needs_a_root(tmp_path, location):
    target = write(tmp_path / "out/w.bin", WEIGHT.tobytes())
    path = model_at(tmp_path / "in/m.onnx", location.format(root=tmp_path))
    (tmp_path / "in/link.bin").symlink_to(target)
    (tmp_path / "in/folder").symlink_to(target.parent)
    assert code_of(path) == "external-data-outside"
    assert np.array_equal(weight_of(path, data_roots=(str(target.parent),)), WEIGHT)


@pytest.mark.parametrize(
    ("content", "place", "code"),
    [
        (None, {}, "external-data-missing"),
        (bytes(3999), {}, "external-data-too-short"),
        (bytes(4000), {"offset": 1}, "external-data-too-short"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "lfs-pointer"),
        (b"version https://git-lfs.github.com/spec/v1\n".ljust(4000), {}, "lfs-pointer"),
        (b"\n<!DOCTYPE html>".ljust(9000), {}, "not-onnx"),
        (b"<html lang=en>", {}, "not-onnx"),
        (bytes(5000), {"length": 4004}, "invalid-tensor"),
        (bytes(5000), {"offset": -1}, "invalid-tensor"),
        (bytes(5000), {"offset": "ten"}, "invalid-tensor"),
    ],
    ids=lambda given: len(given) if isinstance(given, bytes) else None,
)
def test_bad_data_files_are_refused(tmp_path, content, place, code):
    if content is not None:
        write(tmp_path / "w.bin", content)
    assert code_of(model_at(tmp_path / "m.onnx", "w.bin", **place)) == code


def test_weights_may_start_like_a_tag(tmp_path):
    content = write(tmp_path / "w.bin", b"<a>?" * 1000).read_bytes()
    assert weight_of(model_at(tmp_path / "m.onnx", "w.bin")).tobytes() == content


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "w.bin")
    assert code_of(model_at(tmp_path / "m.onnx", "w.bin")) == "unreadable"


def test_bytes_have_no_folder_to_read_from(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "w.bin", WEIGHT.tobytes()).parent)
    assert refusal(model_at(tmp_path / "m.onnx", "w.bin").read_bytes()).code == "external-data-missing"


def test_external_parameters_still_give_shapes(tmp_path):
    proto = model("g (float[6] x) => (float[?,?] y, float[?,?] z) { y = Reshape(x, a) z = Reshape(x, b) }")
    a, b = np.array([2, 3]), np.array([3, 2])
    proto.graph.initializer.append(external("a", a, write(tmp_path / "a.bin", a.tobytes()).name))
    value = external("", b, write(tmp_path / "b.bin", b.tobytes()).name)
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["b"], value=value))
    graph = ingest.parse(write(tmp_path / "m.onnx", proto.SerializeToString()))
    assert output_types(graph) == ["float32[2, 3]", "float32[3, 2]"]
