"""`fits` says what `export` would do."""

import json
import shutil

import numpy as np
import onnx
import pytest

import ingest
from ingest.codegen import CORE
from ingest.errors import Code, tolerating
from tests.support.commands import invoke_cli
from tests.support.models import model
from tests.support.registries import add, layers, refused, square
from tests.support.running import run_cli
from tests.support.variants import derive

SIDE = 1100


def dequantizing(zero):
    text = f"g (int8[N,{SIDE}] x) => (float[N,{SIDE}] y) {{ y = DequantizeLinear(x, s, z) }}"
    return model(text, s=np.linspace(1, 2, SIDE, dtype=np.float32), z=np.full(SIDE, zero, np.int8))


MODELS = {
    "linear": layers(1, 2),
    "gemm": model("g (float[N,32] x) => (y) { y = Gemm<transB = 1>(x, w) }", w=square(1)),
    "gelu": model("g (float[N] x) => (y) { y = Gelu(x) }"),
    "contrib": model("g (float[N] x) => (y) { y = com.microsoft.Gelu(x) }", domains={"com.microsoft": 1}),
    "custom": model("g (float[N] x) => (float[N] y) { y = my.Blur(x) }", domains={"my": 1}),
    "decoder": model("g (uint8[N] x) => (y) { y = ImageDecoder(x) }"),
    "barrier": model("g (float[3,4] x, float[3] v) => (y) { t = Transpose(x) y = MatMul(t, v) }"),
    "ancient": model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 6, 3),
    "symmetric": dequantizing(0),
    "asymmetric": dequantizing(3),
}
DIALECTS = [
    {},
    {"opset": 11},
    {"opset": "source"},
    {"opset": 13, "standard": True},
    {"operators": CORE},
    {"operators": "MatMul Transpose"},
    {"operators": "MatMul Cast Mul Reshape Max", "opset": 13},
]


@pytest.fixture
def zoo(registry):
    for name, proto in MODELS.items():
        add(registry, proto, name)
    derive(registry, "linear", "int4", weights="int4", check=False)
    return registry


def exports(version, folder, **dialect):
    with tolerating(Code.UNSUPPORTED):
        version.export(folder / "out.onnx", **dialect)
        return True
    return False


@pytest.mark.parametrize("dialect", DIALECTS)
def test_it_agrees_with_export(zoo, dialect, tmp_path):
    rows = zoo.fits(**dialect)
    assert len(rows) == len(MODELS) + 1
    for row in rows:
        version = zoo.open(row["name"])
        opsets = (n for n in range(11, 30) if exports(version, tmp_path, **dialect | {"opset": n}))
        assert (row["fits"], row["lowest_opset"]) == (
            exports(version, tmp_path, **dialect),
            next(opsets, None),
        )
        assert bool(row["missing"]) != row["fits"] or row["name"] == "ancient"


def test_it_reads_no_weight(zoo):
    expected = [zoo.fits(**dialect) for dialect in DIALECTS[:5]], zoo.fits("gemm", **DIALECTS[5])
    shutil.rmtree(zoo.path / "values")
    assert ([zoo.fits(**dialect) for dialect in DIALECTS[:5]], zoo.fits("gemm", **DIALECTS[5])) == expected


def test_a_weight_that_an_export_would_compute_from_is_not_read(registry):
    add(registry, model("g (float[N,32] x) => (y) { n = Neg(w) y = MatMul(x, n) }", w=square(1)))
    shutil.rmtree(registry.path / "values")
    assert registry.fits(operators="MatMul")[0]["fits"]


def test_zero_points_are_read_where_they_decide(zoo):
    rows = zoo.fits("*symmetric", **DIALECTS[-1])
    assert [(row["name"], row["missing"]) for row in rows] == [
        ("asymmetric", ["DequantizeLinear"]),
        ("symmetric", []),
    ]


def test_what_is_missing_could_be_added_to_the_list(zoo):
    listed = ["Relu", "Transpose"]
    for row in zoo.fits("[lgc]*", operators=listed):
        assert zoo.fits(row["name"], operators=listed + row["missing"])[0]["fits"], row
    assert zoo.fits("barrier", **DIALECTS[5])[0]["missing"] == ["Max"]


def test_an_operator_that_is_listed_is_not_the_missing_one(registry):
    add(registry, model("g (uint8[2] a, uint8[2] b) => (y) { y = Add(a, b) }"))
    assert registry.fits(opset=12, operators="Add")[0]["missing"] == ["Cast"]


def test_a_bundle_fits_if_all_its_parts_do(registry, tmp_path):
    (folder := tmp_path / "b").mkdir()
    for name in ("gelu", "decoder"):
        onnx.save(MODELS[name], folder / f"{name}.onnx")
    run_cli(tmp_path, "add", folder, "--bundle")
    row = {"name": "b", "version": 1, "fits": False, "missing": ["ImageDecoder"], "lowest_opset": 20}
    assert registry.fits(opset=13) == [row]


def test_the_command_ends_with_what_keeps_most_models_out(zoo, monkeypatch):
    add(zoo, MODELS["custom"], "other")
    monkeypatch.setenv("ONNX_INGEST_EXPORT_OPSET", "13")
    ending = ["9 of 12 models would export", "my.Blur keeps out 2 models", "ImageDecoder keeps out 1 model"]
    table, rows = (
        invoke_cli("fits", "--standard", "--registry", zoo.url, *more) for more in ([], ["--json"])
    )
    assert (table.exit_code, table.stdout.splitlines()[-3:], rows.stderr.splitlines()) == (0, ending, ending)
    assert [*map(json.loads, rows.stdout.splitlines())] == zoo.fits(opset=13, standard=True)


@pytest.mark.parametrize("dialect", [{"opset": 5}, {"opset": 999}, {"operators": "Rleu"}])
def test_a_wrong_dialect_is_one_error(zoo, dialect):
    with refused("invalid-option"):
        zoo.fits(on_error=lambda error: None, **dialect)


def test_it_goes_on_past_a_damaged_graph(zoo):
    file, errors = zoo.path / "models/gelu/1", list[ingest.IngestError]()
    file.write_bytes(file.read_bytes()[:-9])
    assert (len(zoo.fits(on_error=errors.append)), [error.code for error in errors]) == (
        len(MODELS),
        ["damaged"],
    )
