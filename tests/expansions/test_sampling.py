"""GridSample and AffineGrid, written out."""

import numpy as np
import pytest

from tests.support.expansions import assert_lowers, assert_written_out, in_dtypes
from tests.support.formulas import build
from tests.support.images import assert_image_operator, quick

PLANE = "float[n,2,h,w] x, float[n,d,9,2] g"


@pytest.mark.parametrize("mode", quick(["linear", "nearest", "cubic"], 1))
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(mode, padding, aligned):
    assert_image_operator(
        PLANE, f"GridSample(x, g, mode='{mode}', padding_mode='{padding}', align_corners={aligned})"
    )


@pytest.mark.parametrize("options", ["mode='nearest'", "padding_mode='reflection'"])
def test_volumes(options):
    assert_image_operator("float[n,2,d,h,w] x, float[n,5,1,9,3] g", f"GridSample(x, Div(g, 3.), {options})")


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_far_points_and_infinite_pixels(padding):
    x = np.float32([[[[np.inf, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]]])
    feed = {"x": x, "g": np.float32([[[[-1e6, -1e6 if padding == "zeros" else 1], [1e6, 0.3], [0.7, 1e6]]]])}
    original = build("float[1,1,3,4] x, float[1,1,3,2] g", f"GridSample(x, g, padding_mode='{padding}')")
    assert_written_out(original, [feed])


@pytest.mark.parametrize("opset", quick([11, 15], 1))
@pytest.mark.parametrize("options", ["mode='bilinear'", "mode='nearest', padding_mode='reflection'"])
def test_grid_sample_below_opset_16(options, opset):
    assert_lowers(
        build("float[n,2,h,5] x, float[n,3,3,2] g", f"GridSample(x, g, {options})", 16), opset=opset
    )


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("inputs", ["float[n,2,3] t, float[n,1,h,w] x", "float[n,3,4] t, float[n,1,d,h,w] x"])
def test_affine_grid(inputs, aligned):
    assert_image_operator(inputs, f"AffineGrid(t, Shape(x), align_corners={aligned})", "Gather Add Mul")


@pytest.mark.parametrize("opset", [11, 19])
def test_affine_grid_for_a_batch_of_one(opset):
    assert_lowers(build("float[1,2,3] t", "AffineGrid(t, [1,1,3,4])"), opset=opset)


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [("T[1,2,4,5] x, T[1,3,3,2] g", "GridSample(x, g)"), ("T[2,2,3] t", "AffineGrid(t, [2,1,3,4])")],
)
def test_dtypes(inputs, formula):
    for original in in_dtypes(inputs, formula):
        assert_written_out(original)
