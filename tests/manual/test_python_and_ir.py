"""The pages on the Python API and on the IR: their examples run, and do what the pages say."""

import json

import numpy as np
import onnx
import pytest

import ingest
from tests.support import judge
from tests.support.manual import examples


def test_python_api(folder):
    with examples("docs/python-api.md", folder) as page:
        page.python()
    registry = ingest.Registry(folder / "registry")
    assert registry.open("org/model").graph.outputs[0].shape == (1, 16, 6, 6)
    assert registry.open("other").version == 1
    onnx.checker.check_model(folder / "exported.onnx", full_check=True)


def test_ir(tmp_path):
    with examples("docs/ir.md", tmp_path) as page:
        page.python()  # the page shows its output, and has assertions of its own


def test_passes(folder):
    with examples("docs/passes.md", folder) as page:
        page.sh()
    options = ingest.Registry(folder / "registry").open("model").options
    assert (options.enable, options.disable) == (("fold-into-conv",), ("add-zero",))


def test_editing(tmp_path):
    with examples("docs/editing.md", tmp_path) as page:
        page.python()
    collatz, head = (onnx.load(tmp_path / name) for name in ("collatz.onnx", "head.onnx"))
    [path] = judge.session(collatz).run(None, {"start": np.array(6)})
    assert path.tolist() == [3, 10, 5, 16, 8, 4, 2, 1]
    assert [node.op_type for node in head.graph.node] == ["MatMul", "Softmax"]


@pytest.mark.slow
def test_backends(tmp_path):
    with examples("docs/backends.md", tmp_path) as page:
        page.python()
    assert {"test_add", "test_relu"} <= {case.name for case in (tmp_path / "cases").iterdir()}
    case = json.loads((tmp_path / "cases/test_unsqueeze_two_axes/case.json").read_text())
    assert case.keys() == {"rtol", "atol", "random", "inputs", "outputs"}
    assert case["inputs"] == ["input_0.npy"]  # the axes have become a constant


def test_adding_operators(tmp_path):
    with examples("docs/adding-operators.md", tmp_path) as page:
        page.python()  # the page shows the inferred type
