"""DequantizePacked, written out. ONNX's reference is the oracle, since onnxruntime lacks the operator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ingest
from ingest.codegen import CORE
from ingest.expansions.gguf import _FORMATS
from tests.support.judge import session
from tests.support.models import exported, parse
from tests.support.quantized import U8, codes, one_node


def assert_decodes(name, packed, shape, **attributes):
    original = one_node(
        "DequantizePacked", "uint8[n]", at=29, format=f"gguf:{name}", shape=shape, **attributes
    )
    export = exported(parse(original), opset=13, operators=CORE)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(original).run(None, {"x0": packed})
    for optimised in (False, True):
        found = session(export, optimised).run(None, {"x0": packed})
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", _FORMATS)
def test_formats(name):
    elements, size, _ = _FORMATS[name]
    blocks = codes(U8, 256, size)
    blocks[:, 0] = np.arange(256)  # every scale of one byte
    assert_decodes(name, blocks.ravel(), [128, 2 * elements])


def test_scales_at_the_extremes():
    blocks = codes(U8, 7, 34)
    blocks[:, :2] = np.uint16([0x7C00, 0xFC00, 0x7C01, 0x7BFF, 0x8000, 1, 0x3FF])[:, None].view(U8)
    assert_decodes("q8_0", blocks.ravel(), [7, 32], output_dtype=onnx.TensorProto.DOUBLE)


def test_no_blocks():
    assert_decodes("q4_0", U8([]), [0, 32])


def test_a_format_with_a_large_codebook_is_refused():
    original = one_node("DequantizePacked", "uint8[50]", at=29, format="gguf:iq1_s", shape=[256])
    with pytest.raises(ingest.IngestError, match="'gguf:iq1_s' cannot be written out"):
        exported(parse(original), opset=21)
