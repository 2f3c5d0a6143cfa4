"""Versions with several parts and other files, stored in several shares."""

import numpy as np
import pytest
from blake3 import blake3

from ingest.job import drafts
from ingest.job.shares import Share
from ingest.job.source import Source
from ingest.sources.bundles import local_bundle
from tests.support.registries import add, flip, layers, refused, save, square, tree


def add_bundle(registry, folder, *files):
    return add(registry, local_bundle(folder, files, folder), "b")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "bundle"
    save(layers(1, 2), folder / "onnx" / "a.onnx", "data")
    save(layers(3), folder / "onnx" / "b.onnx", "data")
    (folder / "tokenizer.json").write_bytes(np.random.default_rng(0).bytes(200_000))
    (folder / "empty").touch()
    return folder


def test_one_version_has_all_that_its_shares_stored(registry, folder):
    outcome = add_bundle(registry, folder, "onnx/a.onnx", "onnx/b.onnx", "tokenizer.json", "empty")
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
    add_bundle(registry, folder, "onnx/a.onnx", "onnx/b.onnx")
    model = registry.open("b")
    assert [part.check().passed for part in model.parts.values()] == [True, True]
    assert [part.cost().parameters for part in model.parts.values()] == [2048, 1024]
    assert model.parameters == 3072
    with refused("invalid-option", "choose one of"):
        model.cost()


def test_how_the_work_is_split_does_not_count_but_each_file_does(registry, folder, monkeypatch):
    files = "onnx/a.onnx", "onnx/b.onnx", "tokenizer.json"
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "_divide", lambda job, host: [Share(files[:2], files[2:])])
        add_bundle(registry, folder, *files)
    assert add_bundle(registry, folder, *files[::-1]).status == "unchanged"
    (folder / "tokenizer.json").write_text("{}")
    assert add_bundle(registry, folder, *files).manifest.version == 2


@pytest.mark.parametrize("fault", ["changed", "lost"])
def test_a_source_that_has_travelled_must_match_its_list(registry, folder, fault):
    files = {path: folder / path for path in tree(folder)}
    digests = {path: blake3(content).hexdigest() for path, content in tree(folder).items()}
    source = Source(files, ("onnx/a.onnx", "onnx/b.onnx"), digests=digests)
    assert add(registry, source, "whole").status == "published"
    if fault == "lost":
        del files["tokenizer.json"]
    else:
        flip(folder / "tokenizer.json", 7)
    with refused("source-changed", "tokenizer.json did not arrive as it was sent"):
        add(registry, source, "b")
    assert [manifest.name for manifest in registry.list()] == ["whole"]


def test_a_bad_part_is_named(registry, folder):
    (folder / "onnx" / "b.onnx").write_bytes((folder / "onnx" / "b.onnx").read_bytes()[:-9])
    with refused("truncated", "^onnx/b.onnx: "):
        add_bundle(registry, folder, "onnx/a.onnx", "onnx/b.onnx")


def test_a_lone_model_is_the_case_of_one_part(registry, tmp_path):
    add(registry, path := save(layers(1), tmp_path / "any.onnx", "model.onnx"))
    model = registry.open("m")
    assert list(model.files) == ["_model.onnx", "model.onnx"]
    assert model.files["_model.onnx"].read_bytes() == path.read_bytes()
    assert model.parts["_model.onnx"].graph_json() == model.part().graph_json() == model.graph_json()
