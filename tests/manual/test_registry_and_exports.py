"""The examples on the pages about the registry, its exports and its variants."""

import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import ingest
from tests.support.buckets import proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.manual import ROOT, examples, shell_variables
from tests.support.registries import add, chunk_file, flip, layers, original, sources
from tests.support.tuning import nightly
from tests.support.variants import error, normal


@contextmanager
def started(command, folder):
    """An example that runs until it is stopped."""
    with subprocess.Popen(
        command, cwd=folder, env=shell_variables(), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def ranker(registry):
    """Two versions, with `prod` on the first."""
    for seed in (1, 2):
        add(registry, layers(seed), "team/ranker")
    registry.alias("team/ranker@1", "prod")


@pytest.mark.usefixtures("ranker")
def test_registry(folder, registry):
    add(registry, folder / "model.onnx", "org/model")
    with examples("docs/registry.md", folder) as page:
        page.sh()
        page.python()
    moves = [entry.version for entry in registry.log("team/ranker") if entry.action == "alias"]
    assert (moves, registry.open("team/ranker@2").tags) == ([1, 2, 1], {"owner": "search"})


def test_upkeep(folder, registry):
    add(registry, layers(1))
    registry.mirror(folder / "backup")
    flip(chunk_file(registry, "m"), 0)
    with examples("docs/upkeep.md", folder) as page:
        assert page.sh().split() == ["healed", "m@1"]


@pytest.mark.slow
@pytest.mark.usefixtures("proxy")
def test_remote_registries(folder):
    with examples("docs/remote-registries.md", folder) as page:
        page.sh()
    assert ingest.Registry("s3://models/registry").aliases("model") == {"prod": 1}
    assert [node.op_type for node in onnx.load(folder / "out.onnx").graph.node] == ["Conv"]


def test_catalogue(folder, registry):
    for name in ("model", "other"):
        add(registry, folder / "model.onnx", name)
    with examples("docs/catalogue.md", folder) as page:
        printed = page.sh()
        page.python()
    assert "2 of 2 models would export" in printed
    assert printed.splitlines()[-1].split() == ["other", "1", "copy", "100%"]


def test_cost(folder, registry):
    add(registry, folder / "model.onnx", "model")
    with examples("docs/cost.md", folder) as page:
        assert f"multiply-accumulates  {8 * 16 * 6 * 6 * 27:,}\n" in page.sh()


@pytest.mark.slow
def test_export(folder, registry):
    add(registry, folder / "model.onnx", "org/model")
    listed = (ROOT / "docs/export.md").read_text().split("```text\n")[1].split("```")[0]
    (folder / "npu.txt").write_text(listed)
    with examples("docs/export.md", folder) as page:
        page.sh(0)
        page.sh(1)
        assert "'y'" in page.sh(2)
    assert onnx.load(folder / "old.onnx").opset_import[0].version == 13
    assert (folder / "back.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
    assert (folder / "repository/model/1/model.onnx").exists() and (folder / "logged/MLmodel").exists()


@pytest.mark.usefixtures("ranker")
def test_following(folder, registry):
    with examples("docs/following.md", folder) as page:
        program, command = page.code("python"), page.code("sh")
    with (
        started([sys.executable, "-uc", program], folder) as loop,
        started(["sh", "-c", f"exec {command}"], folder) as follower,
    ):
        for version in (1, 2):
            registry.alias(ref := f"team/ranker@{version}", "prod")
            assert loop.stdout.readline() == f"now at {version}\n"
            row = json.loads(follower.stdout.readline())
            assert (row["version"], row["status"]) == (version, "switched")
            assert (folder / "models/ranker/model.onnx").read_bytes() == original(registry, ref)
        follower.terminate()
        assert follower.wait() == 0


def test_check(folder, registry):
    add(registry, folder / "model.onnx", "model")
    with examples("docs/check.md", folder) as page:
        assert "model@1 agrees with its original" in page.sh()


def test_variants(folder, registry):
    add(registry, folder / "model.onnx", "model")
    np.savez(folder / "sample.npz", **(feed := {"x": normal(1, 3, 8, 8)}))
    with examples("docs/variants.md", folder) as page:
        page.sh()
    assert registry.open("model-q8").manifest.inputs[0].type == "float32[1, 3, 8, 8]"
    assert error(folder / "model.onnx", original(registry, "model-q8"), feed) <= 0.1


def test_the_backup_guide(folder, registry):
    for seed in (1, 2):
        add(registry, layers(seed), "model")
    before = sources(registry)
    with examples("docs/guides/backup.md", folder) as page:
        page.sh(0)
        flip(chunk_file(registry, "model"), 0)
        page.sh(1)
    assert sources(ingest.Registry(folder / "restored")) == before
    assert sources(registry) == before | {"model@3": before["model@1"]}
    assert [step.version for step in registry.mirror(folder / "backup")] == [3]


def test_the_space_guide(folder, registry):
    for proto in nightly(2):
        add(registry, proto)
    before = sources(registry)
    with examples("docs/guides/space.md", folder) as page:
        assert "compacted 2 tensors" in page.sh()
    assert sources(registry) == before


def test_the_old_runtime_guide(folder):
    with examples("docs/guides/old-runtime.md", folder) as page:
        assert "model@1 agrees with its original" in page.sh()
    assert onnx.load(folder / "old.onnx").opset_import[0].version == 13
