"""QuantizeLinear, DequantizeLinear and their kin, written out."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ingest.codegen import CORE
from ingest.ir import DType
from tests.support.expansions import assert_lowers, assert_written_out, feeds_for
from tests.support.judge import session
from tests.support.models import exported, parse
from tests.support.quantized import F16, F32, I4, I8, U4, U8, codes, one_node, scales, wide_feeds

GROUPS = {
    "tensor": ("n,6", (), {}),
    "one scale": ("n,6", (1,), {}),
    "axis": ("n,3,m", (3,), {}),
    "last axis": ("n,3", (3,), {"axis": -1}),
    "blocks": ("4,6", (4, 2), {"block_size": 3}),
    "ragged blocks": ("7,3", (2, 3), {"axis": 0, "block_size": 4}),
}


@pytest.mark.parametrize(
    ("group", "code", "real"),
    [
        *((group, I8, F32) for group in GROUPS),
        ("tensor", U8, F16),
        ("axis", np.uint16, F32),
        ("blocks", np.int16, F16),
    ],
)
def test_conversions(group, code, real):
    dims, shape, attributes = GROUPS[group]
    parameters = scales(*shape, dtype=real), codes(code, *shape, peak=100)
    for name, dtype in (("QuantizeLinear", real), ("DequantizeLinear", code)):
        kind = np.dtype(dtype).name.replace("float32", "float")
        original = one_node(name, f"{kind}[{dims}]", *parameters, **attributes)
        assert_lowers(original, wide_feeds(original), to=CORE, tolerance=0)
        assert_lowers(original, wide_feeds(original), opset=11, tolerance=0)


def test_blocks_along_a_dynamic_axis():
    original = one_node("DequantizeLinear", "int8[2,n]", "float[2,m]", block_size=4)
    feeds = [{"x0": codes(I8, 2, n), "x1": scales(2, -(-n // 4))} for n in (8, 9, 1)]
    assert_lowers(original, feeds, to=CORE, tolerance=0)


@pytest.mark.parametrize("code", [U8, I8, np.int16, I4, U4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_ties_go_to_even_and_large_values_saturate(code):
    zero = np.asarray(0 if "float" in code.__name__ else 1).astype(code)
    original = one_node("QuantizeLinear", "float[n]", F32(0.5), zero)
    original.graph.node.append(helper.make_node("DequantizeLinear", ["y0", "x1", "x2"], ["y"]))
    original.graph.output[0].name = "y"
    x = F32([*np.arange(-20, 20) / 4, 1e5, -1e5, 1e9, -1e9])
    assert_lowers(original, [{"x0": x}], to=CORE, tolerance=0)
    if "float" not in code.__name__:
        assert_lowers(original, [{"x0": x}], opset=11, tolerance=0)


@pytest.mark.parametrize("code", [I4, U4, ml_dtypes.int2, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("rows", [3, 301])
def test_narrow_weights_stay_packed_at_an_opset_without_their_dtype(code, rows):
    is_float = "float" in code.__name__
    weight = codes(I4 if is_float else code, rows, 15).astype(F32).astype(code)
    zero = None if is_float else codes(code, rows, 2)
    original = one_node("DequantizeLinear", weight, scales(rows, 2), zero, block_size=8, at=25)
    export = assert_lowers(original, [{}], opset=13, tolerance=0)
    assert rows < 100 or original.graph.initializer[0].raw_data in [
        t.raw_data for t in export.graph.initializer
    ]


@pytest.mark.parametrize("x", [None, 0, 3, -2])
def test_dynamic_quantization(x):
    original = one_node("DynamicQuantizeLinear", "float[n,4]", outputs=3)
    feeds = feeds_for(original) if x is None else [{"x0": np.full((2, 4), x, F32)}]
    assert_written_out(original, feeds, tolerance=0)


@pytest.mark.parametrize(
    "original",
    [
        one_node("ms.QuantizeLinear", "float[n,3]", scales(), np.uint16(9), at=13),
        one_node("ms.QuantizeLinear", "float[3,n]", scales(3), codes(I8, 3), axis=0),
        one_node("ms.DequantizeLinear", "int16[n,3]", scales(3), codes(np.int16, 3), at=13),
    ],
)
def test_onnxruntimes_conversions(original):
    assert_lowers(original, standard=True, tolerance=0)


@pytest.mark.parametrize(("name", "x"), [("QuantizeLinear", "float[3,n]"), ("DequantizeLinear", "int8[3,n]")])
def test_onnxruntimes_conversions_by_channel_at_an_opset_with_one_scale(name, x):
    original = one_node(f"ms.{name}", x, scales(3), codes(I8, 3), axis=0, at=12)
    export = assert_lowers(original, opset=12, standard=True, tolerance=0)
    assert name not in [node.op_type for node in export.graph.node]


def assert_as_reference(original, feeds):
    """onnxruntime lacks Pack and Unpack."""
    for opset in (11, 21):
        runner = session(exported(parse(original), opset=opset, operators=CORE), optimised=True)
        for feed in feeds:
            expected = ReferenceEvaluator(original).run(None, feed)
            np.testing.assert_array_equal(runner.run(None, feed), expected, strict=True)


@pytest.mark.parametrize(("count", "bits"), [(21, 1), (12, 2), (5, 4), (3, 8), (8, 3)])
def test_unpack(count, bits):
    original = one_node("Unpack", "uint8[n,3]", np.int64(count), at=29, bits=bits)
    assert_as_reference(original, [{"x0": codes(U8, n, 3)} for n in (0, 1, 40)])


@pytest.mark.parametrize("word", [DType.UINT8, DType.UINT32])
@pytest.mark.parametrize(
    ("peak", "packing"), [(31, {"bits": 5, "axis": 0}), (2, {"radix": 3, "group_size": 39})]
)
def test_pack_and_unpack(word, peak, packing):
    original = one_node("Pack", "uint8[n,m]", at=29, output_type=int(word), **packing)
    feeds = [{"x0": codes(U8, *shape, peak=peak)} for shape in ((0, 2), (2, 0), (1, 1), (9, 80))]
    assert_as_reference(original, feeds)
    packed = [ReferenceEvaluator(original).run(None, feed)[0] for feed in feeds]
    counts = [np.array(feed["x0"].shape[packing.get("axis", -1)]) for feed in feeds]
    original = one_node("Unpack", f"{word}[n,m]", "int64", at=29, **packing)
    assert_as_reference(original, [{"x0": x, "x1": n} for x, n in zip(packed, counts, strict=True)])
