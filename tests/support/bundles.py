"""Small folders that are whole models."""

import numpy as np
import onnxruntime

from tests.support.running import add_model, bias

SIDE_FILES = {"tokenizer.json": b'{"a": 1}', "docs/é <b>.html": b"<script>alert(1)</script>", "empty": b""}


def make_bundle(folder, seed=0):
    """Three parts, of which two share a data file, and some side files."""
    add_model(folder / "encoder.onnx", seed)
    decoder = add_model(folder / "onnx/decoder.onnx", seed + 1, rows=3, external=True)
    decoder.with_name("twin.onnx").write_bytes(decoder.read_bytes())
    for path, content in SIDE_FILES.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_runs(folder, seed=0):
    """Each graph of an export of `make_bundle` adds its own weights."""
    expected = {"encoder": bias(seed), "onnx/decoder": bias(seed + 1, 3), "onnx/twin": bias(seed + 1, 3)}
    for path, weights in expected.items():
        session = onnxruntime.InferenceSession(folder / f"{path}.onnx")
        np.testing.assert_array_equal(session.run(None, {"x": np.zeros((1, 1024), np.float32)})[0], weights)
