"""The built wheel, installed outside the checkout. It needs the package index, as the zoo does."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest

from tests.support.models import model

pytestmark = pytest.mark.zoo

ROOT = Path(__file__).parent.parent


def test_the_wheel_works_with_only_its_own_dependencies(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"ingest/py.typed", "workers/service/static/index.html"} <= set(zipfile.ZipFile(wheel).namelist())
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", wheel)
    onnx.save(model("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    assert json.loads(run("venv/bin/onnx-ingest", "add", "m.onnx", "--json"))["status"] == "published"
    run("venv/bin/onnx-ingest", "export", "m", "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
