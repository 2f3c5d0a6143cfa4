"""Published models, through the command and back out, judged by onnxruntime."""

import json
import shutil
import subprocess
import sys
from functools import partial
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import zarr

import ingest
from ingest.cost import cost_of
from ingest.export import write_onnx
from ingest.options import Dialect
from ingest.tensor_store.arrays import WritableStore
from tests.support import zoo
from tests.support.judge import all_nodes, judge
from tests.support.memory import simulated_peak
from tests.support.models import exported

pytestmark = pytest.mark.zoo

MOST_UNRESOLVED = {"kokoro": 1394, "piper-john": 1902, "piper-ljspeech": 1902}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo") / "registry"
    command = [
        sys.executable,
        "-m",
        "workers",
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
    assert not verdict.graded("unknown")
    assert len(verdict.graded("ranked")) <= MOST_UNRESOLVED.get(name, len(verdict.grades) // 100)


@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("minilm-q8", "source"),
        ("piper-john", "source"),
        ("silero-vad", 11),
        ("magika", 11),
        ("ppocr-rec", 17),
    ],
)
def test_an_export_at_another_opset(registry, name, opset, tmp_path):
    version = ingest.Registry(registry).open(name)
    version.export(tmp_path / "m.onnx", opset=opset)
    export, source = onnx.load(tmp_path / "m.onnx"), version.manifest.provenance
    assert export.opset_import[0].version == (source.opsets[""] if opset == "source" else opset)
    assert export.ir_version <= 8  # which onnxruntime 1.16 reads
    assert zoo.judged(name, export).faults == []


@pytest.mark.parametrize("name", sorted({*zoo.NAMES} - {"piper-ljspeech"}))
def test_an_export_in_the_core_at_an_old_opset(registry, name):
    operators = {*ingest.codegen.CORE, "RandomNormalLike"}
    export = exported(ingest.Registry(registry).open(name).graph, 13, operators=operators)
    assert {node.op_type for node in all_nodes(export.graph)} <= operators
    assert zoo.judged(name, export, rounded=True).faults == []


@pytest.mark.parametrize("dtype", ["QInt8", "QUInt8"])
@pytest.mark.parametrize(("name", "form"), [("ppocr-det", "QDQ"), ("magika", "QOperator"), ("minilm", None)])
def test_what_onnxruntimes_quantisers_write(name, form, dtype, tmp_path):
    from onnxruntime import quantization

    source, path, kind = (
        shutil.copy(zoo.path(name), tmp_path),
        tmp_path / "q.onnx",
        quantization.QuantType[dtype],
    )
    if form is None:
        quantization.quantize_dynamic(source, path, weight_type=kind)
    else:
        reader = SimpleNamespace(get_next=partial(next, iter(zoo.feeds(name)), None))
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, reader, layout, activation_type=kind, weight_type=kind)
    graph = ingest.parse(path)
    assert judge(onnx.load(path), exported(graph), zoo.feeds(name)[-1:], zoo.tolerance("-q8")).faults == []
    sizes = dict.fromkeys(cost_of(graph).open_dims, 32)
    assert cost_of(graph, sizes).macs == cost_of(ingest.parse(source), sizes).macs


def test_the_transformer_optimiser_finds_the_same_fusions(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    graph = ingest.parse(zoo.path("minilm"), ingest.Options(simplify=False))
    write_onnx(graph, tmp_path / "m.onnx", dialect=Dialect("source"))
    before, after = (
        optimize_model(str(path), "bert", 12, 384, opt_level=0).get_fused_operator_statistics()
        for path in (zoo.path("minilm"), tmp_path / "m.onnx")
    )
    assert before["Attention"] == 6
    assert after == before


@pytest.mark.parametrize("name", ["minilm-q8", "silero-vad", "ppocr-rec"])
def test_check_needs_no_flags(registry, name):
    assert ingest.Registry(registry).open(name).check().passed


def test_a_quantised_model_costs_what_its_original_does(registry):
    tokens, hidden, layers = 2 * 64, 384, 6
    for name in ("minilm", "minilm-q8"):
        cost = ingest.Registry(registry).open(name).cost({"batch_size": 2, "sequence_length": 64})
        assert cost.macs == layers * tokens * (12 * hidden * hidden + 2 * 64 * hidden)
        assert (cost.parameters, cost.uncounted) == (22_565_376, [])


@pytest.mark.parametrize("name", ["minilm-q8", "ppocr-det"])
def test_the_peak_is_that_of_a_real_run(name):
    graph = ingest.parse(zoo.path(name), ingest.Options(disable=("attention",)))  # a run shows what it hides
    feed = zoo.feeds(name)[-1]
    pairs = (pair for value in graph.inputs for pair in zip(value.shape, feed[value.name].shape, strict=True))
    sizes = {str(dim): size for dim, size in pairs if not isinstance(dim, int)}
    assert cost_of(graph, sizes).peak_bytes == simulated_peak(graph, feed)


def tensors_of(graph):
    subgraphs = [a.g for node in all_nodes(graph) for a in node.attribute if a.HasField("g")]
    in_nodes = [a.t for node in all_nodes(graph) for a in node.attribute if a.HasField("t")]
    return [*in_nodes, *(tensor for one in (graph, *subgraphs) for tensor in one.initializer)]


def test_stock_zarr_reads_every_weight_as_the_source_has_it(registry):
    def identity(array):
        return array.dtype, array.shape, hash(array.tobytes())

    arrays = [zarr.open_array(path.parent, mode="r")[...] for path in registry.glob("values/*/*/zarr.json")]
    stored = set(map(identity, map(np.asarray, arrays)))
    packed = b"".join(array.tobytes() for array in arrays if array.dtype == np.uint8 and array.ndim == 1)
    for name in zoo.NAMES:
        for weight in map(onnx.numpy_helper.to_array, tensors_of(onnx.load(zoo.path(name)).graph)):
            if weight.nbytes >= WritableStore.small_bytes:
                assert identity(weight) in stored, name
            elif weight.nbytes > 1024:
                assert identity(weight) in stored or weight.tobytes() in packed, name


def test_the_catalogue_knows_the_zoo(registry):
    known = ingest.Registry(registry)
    for row in known.rows():
        cost = known.open(row["name"]).cost()
        assert (row["parameters"], row["weight_bytes"]) == (cost.parameters, cost.weight_bytes)
    assert "minilm" in [manifest.name for manifest in known.list(operators="Softmax")]
    assert {(row["fits"], row["lowest_opset"]) for row in known.fits(opset=13, standard=True)} == {(True, 11)}
    relations = {(name, row["name"], row["relation"]) for name in zoo.NAMES for row in known.related(name)}
    assert relations == {(*pair, "same-graph") for pair in permutations(["piper-john", "piper-ljspeech"])}
