"""The README's examples. `test_packaging.py` runs `make demo` in a fresh clone."""

import subprocess

import onnx

from tests.support.manual import ROOT, examples
from tests.support.models import model
from tests.support.variants import normal


def test_readme(folder):
    text = "g (float[batch, 256] x) => (float[batch, 256] y) { y = MatMul(x, w) }"
    (folder / "minilm").mkdir()
    onnx.save(model(text, w=normal(256, 256)), folder / "minilm/model.onnx")
    (folder / "minilm/tokenizer.json").write_text("{}")
    with examples("README.md", folder) as page:
        printed = page.sh(0)
        page.python()
        targets = [line.split()[1] for line in page.code("sh", 1).splitlines()]
    assert "3 of 3 models would export" in printed and printed.splitlines()[-1].startswith("q8")
    for name in ("model.onnx", "tokenizer.json"):
        assert (folder / "back" / name).read_bytes() == (folder / "minilm" / name).read_bytes()
    assert onnx.load(folder / "out/model.onnx").opset_import[0].version == 13
    onnx.checker.check_model(folder / "simplified.onnx", full_check=True)
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
