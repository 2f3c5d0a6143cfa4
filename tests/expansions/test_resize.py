"""Resize, written out."""

import itertools

import numpy as np
import pytest

from ingest import IngestError
from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, assert_written_out, in_dtypes
from tests.support.formulas import build
from tests.support.images import assert_image_operator, quick
from tests.support.judge import session
from tests.support.models import exported, parse

IMAGE = "float[n,2,h,w] x"
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
CROP = "coordinate_transformation_mode='tf_crop_and_resize', extrapolation_value=9.0"


@pytest.mark.parametrize("coordinates", quick([*COORDINATES, "tf_half_pixel_for_nn"], 1))
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_nearest_pixel_is_onnxruntimes(coordinates, rounding):
    options = f"coordinate_transformation_mode='{coordinates}', nearest_mode='{rounding}'"
    for inputs, arguments, values in [
        ("int64[1] s", "None, s", np.arange(1, 40)),
        ("float[1] s", "s", np.float32([0.3, 0.6, 1, 1.1, 4 / 3, 1.7, 3])),
    ]:
        original = build(f"float[w] x, {inputs}", f"Resize(x, None, {arguments}, {options})", 19)
        pairs = itertools.product([*range(1, 30), 1000], values)
        feeds = [{"x": np.arange(size, dtype=np.float32), "s": value[None]} for size, value in pairs]
        export = exported(parse(original), operators=CORE)
        assert_same(original, export, feeds)


def assert_same(original, export, feeds):
    expected, found = session(original), session(export, optimised=True)
    for feed in feeds:
        np.testing.assert_array_equal(found.run(None, feed)[0], expected.run(None, feed)[0], strict=True)


@pytest.mark.parametrize("coordinates", quick(COORDINATES, 1))
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_coordinates(coordinates, mode):
    options = f"mode='{mode}', coordinate_transformation_mode='{coordinates}'"
    assert_image_operator(IMAGE, f"Resize(x, None, [1,1,0.6,2.3], {options})", "Gather Mul ReduceSum")


@pytest.mark.parametrize(
    "arguments",
    [
        "None, [1,1,1.2,1.1], mode='linear'",
        "None, [1,1,1.5,0.7], mode='cubic', exclude_outside=1, cubic_coeff_a=-0.5",
        "None, [1,1,0.3,0.6], mode='linear', antialias=1",
        "None, [1,1,2,1.2], mode='linear', antialias=1",
        "None, [1,1,0.5,1.6], mode='cubic', antialias=1, exclude_outside=1",
        "None, None, [5,1], axes=[-1,2], mode='linear'",
        "None, None, [5,9], axes=[2,3], keep_aspect_ratio_policy='not_larger'",
        "None, None, [5,9], axes=[2,3], keep_aspect_ratio_policy='not_smaller', mode='linear'",
        f"[-0.2,0.3,0.9,1.4], None, [5,6], axes=[2,3], mode='linear', {CROP}",
        f"[0,0,0.1,-0.1,1,1,0.8,0.7], [1,1,3,1.2], mode='cubic', antialias=1, {CROP}",
        f"[0,0,0.8,0.1,1,1,0.1,0.6], [1,1,2,0.6], {CROP}",
    ],
)
def test_options(arguments):
    assert_image_operator(IMAGE, f"Resize(x, {arguments})", "Gather Mul ReduceSum Where")


@pytest.mark.parametrize(
    ("arguments", "operators"),
    [
        ("[1.,1,2,3], coordinate_transformation_mode='asymmetric', nearest_mode='floor'", ""),
        ("[1.,2,1,3], nearest_mode='ceil'", ""),
        ("None, Mul(Shape(x), [1,1,2,2])", ""),
        ("[1.,1,2,3], mode='linear'", "Add Mul"),
        ("[1.,1,4,1], mode='cubic', coordinate_transformation_mode='pytorch_half_pixel'", "Add Mul"),
    ],
)
def test_whole_factors_need_no_gather(arguments, operators):
    assert_image_operator(IMAGE, f"Resize(x, None, {arguments})", operators)


@pytest.mark.parametrize("options", ["mode='linear'", "mode='cubic', antialias=1"])
def test_scales_at_run_time_keep_the_batch_apart(options):
    x = np.random.default_rng(0).random((2, 2, 5, 6), np.float32)
    x[1] = np.nan
    feeds = [
        {"x": x, "s": np.float32([1, 1, *scales])} for scales in [(0.5, 0.4), (2, 1), (1, 1), (1.1, 1.1)]
    ]
    assert_written_out(build("float[2,2,5,6] x, float[4] s", f"Resize(x, None, s, {options})"), feeds)


def test_dtypes():
    for original in in_dtypes("T[3,4] x", "Resize(x, None, [2,0.6])"):
        assert_written_out(original)
    assert_written_out(build("float16[3,4] x", "Resize(x, None, [2,0.6], mode='linear')"))


def test_interpolated_integers_are_refused():
    with pytest.raises(IngestError, match="how to round interpolated integers"):
        exported(parse(build("uint8[3,4] x", "Resize(x, None, [2.,2], mode='linear')")), operators=CORE)


@pytest.mark.parametrize("opset", quick([11, 17], 1))
@pytest.mark.parametrize(
    "arguments",
    [
        "[1,1,0.5,0.7], mode='linear', antialias=1",
        "[1,1,1.5,0.7], coordinate_transformation_mode='half_pixel_symmetric'",
        "None, [5,9], axes=[2,3], keep_aspect_ratio_policy='not_larger'",
    ],
)
def test_lower_opsets(arguments, opset):
    assert_lowers(build("float[1,2,h,9] x", f"Resize(x, None, {arguments})"), opset=opset)
