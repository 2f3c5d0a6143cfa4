"""Versions with several parts and other files, staged by several jobs."""

import pickle

import numpy as np
import pytest
from blake3 import blake3

import ingest
from ingest.ingestion.job import prepare_version, publish_prepared, stage
from ingest.wire.sources import FileSource
from tests.support.registries import add, layers, refused, save, square, tree


def add_bundle(registry, folder, *jobs):
    """Each job is a list of paths."""
    options = ingest.Options()
    with registry.staging() as staging:
        staged = []
        for paths in jobs:
            models = {path: FileSource(folder / path) for path in paths if path.endswith(".onnx")}
            files = {path: FileSource(folder / path) for path in paths if path not in models}
            share = stage(registry, "b", options, job=staging.job, models=models, files=files)
            staged.append(pickle.loads(pickle.dumps(share)))
        prepared = prepare_version(
            registry, "b", staged, options, is_bundle=True, origin="test", job=staging.job
        )
        return publish_prepared(registry, *prepared)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "bundle"
    save(layers(1, 2), folder / "onnx" / "a.onnx", "data")
    save(layers(3), folder / "onnx" / "b.onnx", "data")
    (folder / "tokenizer.json").write_bytes(np.random.default_rng(0).bytes(200_000))
    (folder / "empty").touch()
    return folder


def test_one_version_has_all_that_its_jobs_staged(registry, folder):
    outcome = add_bundle(registry, folder, ["onnx/a.onnx", "onnx/b.onnx"], ["tokenizer.json", "empty"])
    model, files = registry.open("b"), tree(folder)
    assert {path: file.read_bytes() for path, file in model.files.items()} == files
    assert {file.path: file.digest for file in model.manifest.files} == {
        path: blake3(content).hexdigest() for path, content in files.items()
    }
    assert outcome.source_bytes == model.manifest.logical_bytes == sum(map(len, files.values()))
    assert (model.manifest.operators, list(model.parts)) == ({"Linear": 3}, ["onnx/a.onnx", "onnx/b.onnx"])
    assert model.manifest.parts["onnx/b.onnx"].data_files == ["onnx/data"]
    (y,) = model.parts["onnx/b.onnx"].session().run(None, {"x0": square(9)})
    assert np.allclose(y, square(9) @ square(3))
    with refused("invalid-option", "onnx/a.onnx, onnx/b.onnx"):
        model.graph  # noqa: B018
    assert (registry.gc().arrays, registry.verify().ok) == (0, True)


def test_a_part_is_checked_and_costed_on_its_own(registry, folder):
    add_bundle(registry, folder, ["onnx/a.onnx", "onnx/b.onnx"])
    model = registry.open("b")
    assert [part.check().passed for part in model.parts.values()] == [True, True]
    assert [part.cost().parameters for part in model.parts.values()] == [2048, 1024]
    assert model.parameters == 3072
    with refused("invalid-option", "choose one of"):
        model.cost()


def test_how_the_work_is_split_does_not_count_but_each_file_does(registry, folder):
    add_bundle(registry, folder, ["onnx/a.onnx", "onnx/b.onnx", "tokenizer.json"])
    jobs = ["tokenizer.json"], ["onnx/b.onnx"], ["onnx/a.onnx"]
    assert add_bundle(registry, folder, *jobs).status == "unchanged"
    (folder / "tokenizer.json").write_text("{}")
    assert add_bundle(registry, folder, *jobs).manifest.version == 2


def test_a_bad_part_is_named(registry, folder):
    (folder / "onnx" / "b.onnx").write_bytes((folder / "onnx" / "b.onnx").read_bytes()[:-9])
    with refused("truncated", "^onnx/b.onnx: "):
        add_bundle(registry, folder, ["onnx/a.onnx", "onnx/b.onnx"])


def test_a_lone_model_is_the_case_of_one_part(registry, tmp_path):
    add(registry, path := save(layers(1), tmp_path / "any.onnx", "model.onnx"))
    model = registry.open("m")
    assert list(model.files) == ["_model.onnx", "model.onnx"]
    assert model.files["_model.onnx"].read_bytes() == path.read_bytes()
    assert model.parts["_model.onnx"].graph_json() == model.part().graph_json() == model.graph_json()
