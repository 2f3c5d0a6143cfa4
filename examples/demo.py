"""Ingests a folder of models into ./registry and shows the result. With no folder, it makes some samples."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

SAMPLES, BUNDLE = Path(".cache/samples"), Path(".cache/tagger")

CLASSIFIER = """
<ir_version: 7, opset_import: ["": 11]>
classifier (float[batch, 3, height, width] image) => (float[batch, 100] scores) {
    features = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(image, kernel)
    active = Relu(features)
    pooled = ReduceMean<axes=[2, 3], keepdims=0>(active)
    product = MatMul(pooled, head)
    logits = Add(product, bias)
    scores = Softmax(logits)
}"""
PROJECTION = """
<ir_version: 8, opset_import: ["": 17]>
projection (float[batch, tokens, 64] x) => (float[batch, tokens, 100] y) { y = MatMul(x, head) }"""
SWITCH = """
<ir_version: 8, opset_import: ["": 17]>
switch (float[n] x, bool repeat) => (float[m] y) {
    y = If(repeat) <
        then_branch = twice () => (float[a] a) { a = Concat<axis=0>(x, x) },
        else_branch = once () => (float[b] b) { b = Relu(x) }
    >
}"""


def write_samples() -> None:
    rng = np.random.default_rng(0)
    shapes = {"kernel": (64, 3, 3, 3), "head": (64, 100), "bias": (100,)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    SAMPLES.mkdir(parents=True, exist_ok=True)
    (SAMPLES / "projection.data").unlink(missing_ok=True)  # onnx would append to it
    for text, names in ((CLASSIFIER, shapes), (PROJECTION, ["head"]), (SWITCH, [])):
        model = onnx.parser.parse_model(text)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(weights[name], name) for name in names)
        path = SAMPLES / f"{model.graph.name}.onnx"
        onnx.save(model, path, save_as_external_data=text is PROJECTION, location="projection.data")


def write_bundle() -> None:
    """A folder as exporters leave it. Its graphs are two of the samples, whose weights are stored once."""
    (BUNDLE / "onnx").mkdir(parents=True, exist_ok=True)
    for name in ("classifier.onnx", "projection.onnx", "projection.data"):
        shutil.copyfile(SAMPLES / name, BUNDLE / "onnx" / name)
    (BUNDLE / "config.json").write_text('{"hidden_size": 64, "num_labels": 100}\n')
    (BUNDLE / "labels.txt").write_text("".join(f"label {index}\n" for index in range(100)))


def command(*arguments: str) -> int:
    print(f"\n$ onnx-ingest {shlex.join(arguments)}", flush=True)
    return subprocess.run([sys.executable, "-m", "workers", *arguments], check=False).returncode


def main(folder: str | None = None) -> int:
    if folder is not None:
        return max(command("add", os.path.expanduser(folder)), command("list"))
    write_samples()
    write_bundle()
    steps = [
        ("add", str(SAMPLES)),
        ("add", str(BUNDLE), "--bundle", "--alias", "prod"),
        ("list",),
        ("show", "classifier"),
        ("show", "switch", "--graph"),
        ("show", "tagger@prod"),
    ]
    return max(command(*step) for step in steps)


if __name__ == "__main__":
    status = main(*sys.argv[1:2])
    print(f"\nThe command is {os.path.relpath(Path(sys.executable).with_name('onnx-ingest'))}.")
    sys.exit(status)
