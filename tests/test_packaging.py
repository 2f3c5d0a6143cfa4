"""The project as users get it, outside the checkout. Installing needs the package index, as the zoo does."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.models import model
from tests.support.variants import normal

pytestmark = pytest.mark.zoo

ROOT = Path(__file__).parent.parent


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def clone(tmp_path):
    """A repository with the files that git would take from the checkout, committed or not."""
    folder = tmp_path / "clone"
    listed = run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "All files"]):
        run(folder, "git", *settings, *step)
    return folder


def as_wheel(clone):
    run(clone, sys.executable, "-m", "build", "--wheel")
    (wheel,) = clone.glob("dist/*.whl")
    assert {"ingest/py.typed", "workers/service/static/index.html"} <= set(zipfile.ZipFile(wheel).namelist())
    return wheel


def as_git_url(clone):
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_package_works_with_only_its_own_dependencies(package, clone, tmp_path):
    run(tmp_path, sys.executable, "-m", "venv", "venv")
    run(tmp_path, "venv/bin/pip", "install", "--quiet", "--no-compile", package(clone))
    shutil.rmtree(clone)
    weight, text = normal(32, 32), "g (float[n, 32] x) => (float[n, 32] y) { z = MatMul(x, w) y = Relu(z) }"
    onnx.save(model(text, w=weight), tmp_path / "m.onnx")

    def command(*arguments):
        return run(tmp_path, "venv/bin/onnx-ingest", *arguments)

    assert json.loads(command("add", "m.onnx", "--json"))["status"] == "published"
    command("export", "m", "back.onnx", "--original")
    assert (tmp_path / "back.onnx").read_bytes() == (tmp_path / "m.onnx").read_bytes()
    command("export", "m", "out.onnx", "--opset", "13")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    command("export", "m", "module", "--layout", "numpy")
    program = "import model, numpy; numpy.save('y', model.run(numpy.eye(32, dtype='float32'))[0])"
    run(tmp_path / "module", "../venv/bin/python", "-c", program)
    np.testing.assert_array_equal(np.load(tmp_path / "module/y.npy"), np.maximum(weight, 0))


def test_the_demo_runs_in_a_fresh_clone(clone):
    assert "published  tagger@1" in run(clone, "make", "demo", f"PYTHON={sys.executable}", "VENV=.venv")
    assert run(clone, "git", "status", "--porcelain") == ""
