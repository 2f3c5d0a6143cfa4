"""What `make demo` runs."""

import sys

from tests.support.running import ROOT, add_model, run_program

DEMO = [sys.executable, ROOT / "examples/demo.py"]


def test_the_samples(tmp_path):
    ran = run_program(DEMO, tmp_path)
    assert ran.returncode == 0 and "3 published" in ran.stderr
    assert "published  tagger@1" in ran.stdout and "labels.txt" in ran.stdout
    assert "= If(%repeat)" in ran.stdout and "bin/onnx-ingest" in ran.stdout


def test_a_folder_whose_tilde_the_shell_left(tmp_path):
    add_model(tmp_path / "my zoo/own.onnx")
    ran = run_program([*DEMO, "~/my zoo"], tmp_path, HOME=str(tmp_path))
    assert ran.returncode == 0 and "published  own@1" in ran.stdout
