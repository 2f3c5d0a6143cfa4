"""The operators that pool and select boxes, written out."""

import numpy as np
import pytest

from tests.support.expansions import assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.images import quick


def regions(sizes, rng):
    """Some reach beyond the image, and some are empty or inside out."""
    corners = rng.integers(-6, 12, (sizes["r"] * 8, 2)) / 2
    return np.hstack([corners, corners + rng.integers(-2, 20, corners.shape) / 2])


def images(sizes, rng):
    return rng.integers(0, 2, sizes["r"] * 8)


@pytest.mark.parametrize("mode", quick(["avg", "max"], 1))
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("coordinates", quick(["half_pixel", "output_half_pixel"], 1))
def test_roi_align(mode, ratio, coordinates):
    options = f"mode='{mode}', sampling_ratio={ratio}, coordinate_transformation_mode='{coordinates}'"
    formula = f"RoiAlign(x, b, i, output_height=2, output_width=3, spatial_scale=0.75, {options})"
    original = build("float[2,3,h,6] x, float[r,4] b, int64[r] i", formula)
    assert_written_out(
        original, [feed for feed in feeds_for(original, b=regions, i=images) if feed["x"].size]
    )


@pytest.mark.slow
def test_roi_align_in_each_dtype():
    for original in in_dtypes("T[2,3,5,6] x, T[r,4] b, int64[r] i", "RoiAlign(x, b, i)"):
        assert_written_out(original, feeds_for(original, b=regions, i=images))


@pytest.mark.parametrize("scale", quick([0.6, 1.0], 1))
def test_max_roi_pool(scale):
    original = build(
        "float[2,3,h,6] x, float[r,5] b", f"MaxRoiPool(x, b, pooled_shape=[2,3], spatial_scale={scale})"
    )
    feeds = feeds_for(original, b=lambda *given: np.column_stack([images(*given), regions(*given)]))
    assert_written_out(original, [feed for feed in feeds if feed["x"].size])


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        ", [0], [0.5]",
        ", [3]",
        ", [MAX], [0.2]",
        ", 5, 0.1, 0.5",
        ", [9], [0.1], [-1.0], center_point_box=1",
    ],
)
def test_non_max_suppression(arguments):
    original = build("float[n,b,4] x, float[n,c,b] s", f"NonMaxSuppression(x, s{arguments})")
    feeds = feeds_for(
        original,
        x=lambda sizes, rng: rng.integers(-1, 6, (sizes["n"], sizes["b"] * 5, 4)),
        s=lambda sizes, rng: rng.integers(-4, 5, (sizes["n"], sizes["c"], sizes["b"] * 5)) / 2,
    )
    assert_written_out(original, feeds)
