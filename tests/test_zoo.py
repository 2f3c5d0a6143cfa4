"""Published models, through the command and back out, judged by onnxruntime."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import zarr

import ingest
from tests.support import zoo
from tests.support.judge import all_nodes

pytestmark = pytest.mark.zoo

MOST_UNRESOLVED = {"kokoro": 1394, "piper-john": 1902, "piper-ljspeech": 1902, "silero-vad": 2}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo") / "registry"
    command = [
        sys.executable,
        "-m",
        "workers.cli",
        "add",
        *map(zoo.path, zoo.NAMES),
        "--json",
        "--registry",
        folder,
    ]
    rows = map(
        json.loads, subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    )
    assert {row["name"]: row["status"] for row in rows} == dict.fromkeys(zoo.NAMES, "published")
    return folder


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_export_runs_alike_and_has_no_wrong_type(registry, name, tmp_path):
    ingest.Registry(registry).open(name).export(tmp_path / "m.onnx")
    verdict = zoo.judged(name, onnx.load(tmp_path / "m.onnx"))
    assert verdict.faults == []
    assert verdict.graded("unknown") == []
    assert len(verdict.graded("ranked")) <= MOST_UNRESOLVED.get(name, len(verdict.grades) // 100)


def tensors_of(graph):
    subgraphs = [a.g for node in all_nodes(graph) for a in node.attribute if a.HasField("g")]
    in_nodes = [a.t for node in all_nodes(graph) for a in node.attribute if a.HasField("t")]
    return [*in_nodes, *(tensor for one in (graph, *subgraphs) for tensor in one.initializer)]


def test_stock_zarr_reads_every_weight_as_the_source_has_it(registry):
    def identity(array):
        return array.dtype, array.shape, hash(array.tobytes())

    arrays = (zarr.open_array(path.parent, mode="r") for path in registry.glob("values/*/*/zarr.json"))
    stored = {identity(np.asarray(array[...])) for array in arrays}
    for name in zoo.NAMES:
        weights = map(onnx.numpy_helper.to_array, tensors_of(onnx.load(zoo.path(name)).graph))
        assert {identity(weight) for weight in weights if weight.nbytes > 1024} <= stored, name
