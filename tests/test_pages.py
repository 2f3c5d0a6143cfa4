"""The code in the docs runs, and prints what they show."""

import shutil

import numpy as np
import onnx
import pytest

import ingest
from tests.support.models import model
from tests.support.pages import run_commands, run_page
from tests.support.registries import add, layers


@pytest.fixture
def folder(tmp_path):
    """With the files that the pages take for granted."""
    text = "g (float[batch,3,8,8] x) => (float[batch,16,6,6] y) { y = Conv(x, w) }"
    (tmp_path / "zoo").mkdir()
    for name in ("model.onnx", "zoo/other.onnx"):
        onnx.save(model(text, w=np.ones((16, 3, 3, 3), np.float32)), tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        "../README.md",
        "python-api.md",
        "ir.md",
        "tracing.md",
        "editing.md",
        "backends.md",
        "adding-operators.md",
    ],
)
def test_the_code_of_a_page_runs(page, folder):
    run_page(page, folder)


def test_the_commands_run_and_their_registry_can_be_read(folder):
    run_commands("cli.md", folder)
    run_commands("passes.md", folder)
    run_page("registry.md", folder)


@pytest.mark.parametrize("guide", ["zoo.md", "old-runtime.md", "backup.md", "space.md"])
def test_a_guide_starts_with_commands_that_run(guide, folder):
    run_commands("passes.md", folder)  # for a registry with a model
    run_commands(f"guides/{guide}", folder)


def test_the_questions_about_a_zoo_are_answered(folder):
    run_commands("passes.md", folder)
    run_commands("guides/zoo.md", folder)
    assert "2 of 2 models would export" in run_commands("guides/zoo.md", folder, 1)
    assert "x: float32[batch, 3, 8, 8]" in run_commands("guides/zoo.md", folder, 2)
    assert len((folder / "zoo.csv").read_text().splitlines()) == 3
    assert "other" in run_commands("catalogue.md", folder).splitlines()[-1]
    run_page("catalogue.md", folder)


@pytest.mark.skipif(not shutil.which("jq"), reason="there is no `jq` on PATH")
def test_the_ci_guide_deploys_what_it_built_and_stops_on_a_refusal(folder):
    def build(content, status=0):
        (folder / "build/ranker/model.onnx").write_bytes(content)
        run_commands("guides/ci.md", folder, status=status, GIT_SHA="abc")

    (folder / "build/ranker").mkdir(parents=True)
    registry, built = ingest.Registry(folder / "registry"), layers(2).SerializeToString()
    build(layers(1).SerializeToString())
    registry.alias("team/ranker", "prod")
    build(built)
    add(registry, layers(3), "team/ranker")
    build(b"<html>", status=1)
    run_commands("guides/ci.md", folder, 1, RELEASE="r1")
    assert (folder / "releases/r1/model.onnx").read_bytes() == built
    assert "moved prod from team/ranker@1 to team/ranker@2" in run_commands("guides/ci.md", folder, 2)
    assert registry.aliases("team/ranker") == {"prod": 1, "staging": 2}
