"""Variants of published models, on inputs that `derive` has or has not seen."""

import numpy as np
import pytest

from tests.support import zoo
from tests.support.manual import examples
from tests.support.models import exported
from tests.support.registries import add, original
from tests.support.variants import derive, error

pytestmark = pytest.mark.zoo


@pytest.mark.parametrize(
    ("name", "steps", "share", "most"),
    [
        *(
            (name, {"compute": "float16"}, 0.52, 0.02)
            for name in ("minilm", "magika", "ppocr-rec", "silero-vad")
        ),
        ("ppocr-det", {"compute": "float16", "inputs": zoo.feeds("ppocr-det")}, 0.52, 0.02),
        ("minilm", {"weights": "int8"}, 0.3, 0.062),
        ("minilm", {"compute": "float16", "weights": "int4"}, 0.22, 0.33),
        ("minilm", {"compute": "int8", "max_error": 0.1, "inputs": zoo.feeds("minilm")}, 0.35, 0.1),
    ],
)
def test_size_and_error(registry, name, steps, share, most):
    add(registry, zoo.path(name))
    assert derive(registry, **steps).manifest.logical_bytes < share * zoo.path(name).stat().st_size
    assert max(error(zoo.path(name), original(registry, "v"), feed) for feed in zoo.feeds(name)) <= most
    # At another opset, onnxruntime fuses and so rounds differently.
    assert error(zoo.path(name), exported(registry.open("v").graph), zoo.feeds(name)[1]) <= 1.2 * most


def test_the_guide(tmp_path, registry):
    with examples("docs/guides/quantise.md", tmp_path) as page:
        page.sh(0)
        page.python()
        page.sh(1)
    record = registry.open("minilm-int8@1").manifest
    assert record.logical_bytes < 0.3 * record.provenance.variant.parent.logical_bytes
    feed = dict(np.load(tmp_path / "sample.npz"))
    registry.open("minilm").export(tmp_path / "parent", original=True)
    assert error(tmp_path / "parent/onnx/model.onnx", tmp_path / "out/onnx/model.onnx", feed) <= 0.06
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (tmp_path / "parent/tokenizer.json").read_bytes()
