"""What the encodings write, decoded by ONNX's reference."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ingest.ir import DType, MemoryData
from ingest.variants import encodings
from ingest.variants.encodings import HALF, Quantized
from ingest.variants.weight_file import WeightFile
from tests.support.variants import normal


@pytest.fixture(params=[False, True], ids=["whole", "in-pieces"])
def file(request, tmp_path, monkeypatch):
    if request.param:
        monkeypatch.setattr(encodings, "_PIECE_BYTES", 64)
        monkeypatch.setattr(encodings, "_TILE_ELEMENTS", 96)
        monkeypatch.setattr(encodings, "WINDOW_BYTES", 2048)
    return WeightFile(tmp_path)


def decoded(file, weight, encoding):
    tensors = [tensor.numpy() for tensor in file.tensors(MemoryData.of(weight), encoding)]
    node = helper.make_node("DequantizeLinear", "qsz", "y", axis=encoding.axis, block_size=encoding.block)
    return ReferenceEvaluator(node).run(None, dict(zip("qsz", tensors, strict=True)))[0].astype(np.float32)


SHAPES = [(64, 48), (70, 33), (33, 70), (5, 3), (3, 45, 7), (2, 64, 5), (7, 5, 3, 3), (1, 40, 9), (100, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "block"), [(DType.INT8, 0), (DType.INT8, 64), (DType.INT4, 32)], ids=str)
@pytest.mark.parametrize("scales", [DType.FLOAT32, DType.FLOAT16], ids=str)
def test_each_element_is_within_a_step(file, shape, dtype, block, scales):
    weight = normal(*shape) + 0.05
    step = (weight.max() - min(weight.min(), 0)) / (2**dtype.bits - 1)
    for axis in range(len(shape)):
        found = decoded(file, weight, Quantized(dtype, axis, block, scales))
        assert np.abs(found - weight).max() <= step


@pytest.mark.parametrize("axis", [0, 1])
def test_a_channel_has_its_own_scale(file, axis):
    sizes = np.expand_dims(np.logspace(-6, 6, 40, dtype=np.float32), 1 - axis)
    weight = normal(40, 40) * sizes
    found = decoded(file, weight, Quantized(DType.INT8, axis, 0, DType.FLOAT32))
    assert np.abs((found - weight) / sizes).max() < 0.003


def test_int4_is_nearer_than_rounding_to_the_largest_magnitude(file):
    blocks = normal(8, 32, 64)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    plain = np.clip(np.rint(blocks / (largest / -8)), -8, 7) * (largest / -8)
    found = decoded(file, blocks.reshape(256, 64), Quantized(DType.INT4, 0, 32, DType.FLOAT32))
    assert np.linalg.norm(found.reshape(blocks.shape) - blocks) < 0.97 * np.linalg.norm(plain - blocks)


@pytest.mark.parametrize(
    "encoding", [Quantized(DType.INT4, 0, 32, DType.FLOAT32), Quantized(DType.INT8, 1, 0, DType.FLOAT16)]
)
def test_zeros_stay_zeros(file, encoding):
    weight = normal(64, 8)
    weight[:32], weight[:, 3], weight[40, 1] = 0, 0, 0
    assert not decoded(file, weight, encoding)[weight == 0].any()


@pytest.mark.parametrize("rows", [64, 63])
@pytest.mark.parametrize("axis", [0, 1])
def test_no_pair_of_codes_saturates_in_a_product(file, rows, axis):
    weight = np.abs(normal(rows, 20))
    encoding = Quantized(DType.INT8, axis, 0, DType.FLOAT32, for_products=True)
    codes, _, zeros = file.tensors(MemoryData.of(weight if axis else weight.T), encoding)
    codes = (codes.numpy() if axis else codes.numpy().T).astype(int)
    assert 120 < np.abs(codes[:-1:2] + codes[1::2]).max() <= 32767 // 255
    assert not zeros.numpy().any()


def test_float16_is_numpys(file):
    weight = np.append(normal(999), [np.inf, -np.inf, 1e-7]).astype(np.float32)
    [half] = file.tensors(data := MemoryData.of(weight), HALF)
    np.testing.assert_array_equal(half.numpy(), weight.astype(np.float16))
    assert HALF.holds(file.peak(data, HALF))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, -3e38])
@pytest.mark.parametrize(("axis", "block"), [(0, 0), (1, 0), (0, 64)])
def test_no_code_stands_for_a_mask_or_a_nan(file, odd, axis, block):
    weight, encoding = normal(64, 16), Quantized(DType.INT8, axis, block, DType.FLOAT32)
    weight[5, 5] = odd
    assert not encoding.holds(file.peak(MemoryData.of(weight), encoding))
