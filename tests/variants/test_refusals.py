"""The lossy steps and the samples that `derive` refuses."""

import sys

import onnx
import pytest

import ingest
from ingest import Code
from tests.support.models import model
from tests.support.registries import add, refused
from tests.support.variant_models import BRANCHES, IDS, OTHERS, W, X, dense, on
from tests.support.variants import (
    derive,
    derived,
    normal,
)


@pytest.mark.parametrize(
    ("first", "second", "code", "message"),
    [
        ({"weights": "int8"}, {"weights": "int4"}, Code.UNSUPPORTED, "already quantised to int8"),
        ({"weights": "int4"}, {"weights": "float16"}, Code.UNSUPPORTED, "already quantised to int4"),
        ({"compute": "int8"}, {"compute": "float16"}, Code.UNSUPPORTED, "already quantised"),
        ({"weights": "float16"}, {"weights": "float16"}, Code.INVALID_OPTION, "would change nothing"),
        ({"compute": "float16"}, {"compute": "float16"}, Code.INVALID_OPTION, "would change nothing"),
    ],
    ids=str,
)
def test_a_step_that_would_change_nothing(registry, first, second, code, message):
    derived(registry, dense(), **first)
    with refused(code, message):
        derive(registry, "v", "again", **second)


def test_a_model_with_nothing_to_convert(registry):
    add(registry, OTHERS["conv"][0])
    with refused(Code.INVALID_OPTION, "--compute int8 would change nothing, since no product"):
        derive(registry, compute="int8", weights="int8")
    overridable = dense()
    overridable.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))
    add(registry, overridable)
    with refused(Code.INVALID_OPTION, "--enable freeze-inputs"):
        derive(registry, weights="int8")


def test_without_onnxruntime(registry, monkeypatch):
    add(registry, dense())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with refused(Code.UNSUPPORTED, r"onnx-ingest\[check\]', or derive with --no-check"):
        derive(registry, weights="int8")
    assert derive(registry, weights="int8", check=False).variant.error is None
    assert derive(registry, dims={"N": 2}).status == "published"


def test_a_parent_that_does_not_load(registry):
    text = "g (float[N, 128] x) => (float[N, 96] y) { p = MatMul(x, w) y = my.Op(p) }"
    add(registry, model(text, domains={"my": 1}, w=W))
    with refused(Code.CANNOT_CHECK, "cannot load the parent.*--no-check"):
        derive(registry, compute="float16")
    assert derive(registry, compute="float16", check=False).manifest.outputs[0].type == "float32[N, 96]"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"z": X["x"]}, "sample 1: the inputs given are z, but the model takes x"),
        ({"x": X["x"].astype(float)}, r"'x' is float32\[N, 128\], but is given float64\[3, 128\]"),
        ({"x": X["x"].T}, r"'x' is float32\[N, 128\], but is given float32\[128, 3\]"),
        (X["x"], "sample 1 must be a dict of arrays by name"),
        (b"text", "cannot read sample 1 as .npz"),
        ("missing.npz", "cannot read missing.npz"),
    ],
)
def test_samples_that_do_not_fit(registry, sample, message):
    add(registry, dense())
    with pytest.raises(ingest.IngestError, match=message):
        derive(registry, weights="int8", inputs=[sample])


@pytest.mark.parametrize("weights", ["int4", "float16"])
@pytest.mark.parametrize(
    "parent",
    [
        on(IDS, "N, 3, 576", "y = Gather(w, x)", w=normal(100, 576))[0],
        on({"x": normal(1, 1024)}, "N, 96", BRANCHES, w=normal(1024, 96))[0],
    ],
    ids=["table", "branches"],
)
def test_scales_are_no_weights(registry, parent, weights):
    derived(registry, parent, weights="int8")
    with refused(Code.UNSUPPORTED, "already quantised"):
        derive(registry, "v", "again", weights=weights)
