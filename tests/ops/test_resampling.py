"""Resize, the other image operators and the Fourier transforms."""

import numpy as np
import pytest

from ingest.ir import dims
from tests.support.rows import Row, assert_agrees, assert_refused, exported_outputs

IMAGE = "float[N,1,H,W] x"


def scales(height, width):
    return f"float[4] s = {{1,1,{height},{width}}}"


ROWS = [
    *(
        Row(10, IMAGE, f'y = Resize<mode="{mode}">(x, s)', scales(*factors))
        for mode in ("nearest", "linear")
        for factors in [(1.5, 3), (0.75, 0.5), (0.75, 1.5)]
    ),
    Row(10, "float[1,1,10,10] x", "y = Resize(x, s)", scales(0.7, 1.7)),
    Row(
        10,
        "float[7,9] x, float[2] r",
        "s = Add(r, least)\n y = Resize(x, s)",
        "float[2] least = {1.5,0.25}",
        resolved=False,
    ),
    Row(9, IMAGE, "y = Upsample(x, s)", scales(1.5, 2)),
    Row(7, IMAGE, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,2.5]>(x)'),
    Row(11, IMAGE, "y = Resize(x, e, e, z)", "float[0] e = {}, int64[4] z = {1,1,3,5}"),
    Row(
        11,
        IMAGE,
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, s)',
        f"float[0] e = {{}}, {scales(2, 1.5)}",
    ),
    Row(13, IMAGE, "y = Resize(x, , s)", scales(0.7, 2), resolved=False),
    Row(13, f"{IMAGE}, float[N,1,A,B] like", "z = Shape(like)\n y = Resize(x, , , z)"),
    Row(18, IMAGE, "y = Resize<axes=[3,2]>(x, , s)", "float[2] s = {2,0.5}"),
    *(
        Row(
            18,
            "float[N,1,7,10] x",
            f'y = Resize<axes=[2,3], keep_aspect_ratio_policy="{policy}">(x, , , z)',
            "int64[2] z = {5,5}",
        )
        for policy in ("not_larger", "not_smaller")
    ),
    *(
        Row(16, f"{IMAGE}, float[N,A,B,2] g", f"y = GridSample{mode}(x, g)")
        for mode in ("", '<mode="bilinear">', '<mode="bicubic">')
    ),
    *(
        Row(
            opset,
            "float[1,C,6,6] x",
            "y = RoiAlign<output_height=2>(x, r, i)",
            "float[1,4] r = {1,1,4,5}, int64[1] i = {0}",
        )
        for opset in (10, 16)
    ),
    Row(7, "float[N,8,H,W] x", "y = DepthToSpace<blocksize=2>(x)"),
    Row(13, "float[N,C,H,4] x", "y = SpaceToDepth<blocksize=2>(x)"),
    Row(17, "float[B,L,3,1] x", "y = DFT<onesided=1>(x)"),
    Row(20, "float[B,3,L,2] x", "y = DFT<onesided=1, inverse=1>(x)"),
    Row(20, "float[B,L,1] x", "y = DFT(x, n)", "int64 n = {4}"),
    Row(17, "float[B,L,1] x, float[4] w", "y = STFT(x, step, w)", "int64 step = {2}"),
    Row(17, "float[B,L] x", "y = STFT<onesided=0>(x, step, , n)", "int64 step = {3}, int64 n = {2}"),
    *(
        Row(17, "float[L,2] x", f"n = Size(x)\n y = {name}Window(n)")
        for name in ("Hamming", "Hann", "Blackman")
    ),
]
INVALID = [
    (Row(13, IMAGE, "y = Resize(x)"), "scales or sizes"),
    (Row(13, IMAGE, "y = Resize(x, , s)", "float[2] s = {1,2}"), "4 elements"),
    (Row(13, IMAGE, "y = Resize(x, , s)", scales(-1, 1)), "positive"),
    (Row(13, "float[1,3,2,2] x", "y = DepthToSpace<blocksize=2>(x)"), "no multiple"),
    (Row(13, IMAGE, "y = SpaceToDepth<blocksize=0>(x)"), "blocksize"),
    (Row(17, "float[1,8,1] x", "y = STFT(x, step)", "int64 step = {0}"), "frame_step"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


def test_a_scale_multiplies_in_float32():
    shape = Row(13, "float[1,1,10,W] x", "y = Resize(x, , s)", scales(0.7, 0.7)).graph().outputs[0].shape
    assert shape[2] == 7
    assert not dims.is_resolved(shape[3])


def test_the_first_upsample_has_a_scale_per_side():
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
    (y,) = exported_outputs(Row(1, IMAGE, "y = Upsample<height_scale=2.0, width_scale=3.0>(x)"), x=x)
    np.testing.assert_array_equal(y, x.repeat(2, 2).repeat(3, 3))


def test_an_old_hamming_window_keeps_its_coefficients():
    op = Row(17, "int64 n", "y = HammingWindow(n)").graph().nodes[0].op
    assert (op.alpha, op.beta) == pytest.approx((25 / 46, 21 / 46))


def there_and_back(multiple, scale):
    body = "wide = Resize(x, , up)\n y = Resize(wide, , down)"
    return Row(13, "float[L] x", body, f"float[1] up = {{{multiple}}}, float[1] down = {{{scale!r}}}")


@pytest.mark.parametrize(
    ("multiple", "scale", "times"),
    [(600, 1 / 300, 2), (3, 1 / 3, 1), (6, 2 / 3, 4), (10, 0.1, 1), (10, 0.7, 7), (480, 1 / 480, 1)],
)
def test_a_scale_that_divides_the_size_gives_a_known_one(multiple, scale, times):
    row = there_and_back(multiple, scale)
    assert row.graph().outputs[0].shape == (times * dims.symbol("L"),)
    assert_agrees(row._replace(sizes=(1, 2, 3, 7, 64, 1000, 4097)))


def test_a_scale_that_rounds_a_whole_product_down_gives_no_known_size():
    row = there_and_back(41, 1 / 41)
    assert row.run({"x": np.ones(1, np.float32)})[0].shape == (0,)
    assert not dims.is_resolved(row.graph().outputs[0].shape[0])


@pytest.mark.parametrize("numerator", [1, 2, 7])
def test_a_known_size_holds_in_float32_for_all_sizes_that_fit_it(numerator):
    known = 0
    for multiple in range(3, 100):
        (size,) = there_and_back(multiple, numerator / multiple).graph().outputs[0].shape
        scale = np.float32(numerator / multiple)
        if dims.is_resolved(size) and not (scale * 8).is_integer():
            lengths = np.arange(2**24 // max(multiple, numerator) + 1)
            assert size == numerator * dims.symbol("L")
            assert np.array_equal(
                ((lengths * multiple).astype(np.float32) * scale).astype(int), lengths * numerator
            )
            known += 1
    assert known > 50
