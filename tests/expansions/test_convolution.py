"""The convolutions and Col2Im, written out."""

import numpy as np
import pytest
from onnx import helper

from ingest import IngestError
from tests.support.expansions import assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.images import assert_image_operator
from tests.support.judge import agree, run
from tests.support.models import exported, parse

IMAGE = "float[n,4,h,w] x, "


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        (
            IMAGE + "float[3,4,3,2] k, float[3] b",
            "Conv(x, k, b, pads=[1,0,2,1], strides=[2,1], dilations=[1,2])",
        ),
        (IMAGE + "float[6,2,3,1] k", "Conv(x, k, group=2, auto_pad='SAME_LOWER', strides=[2,4])"),
        (IMAGE + "float[4,1,2,2] k", "Conv(x, k, group=4, auto_pad='SAME_UPPER')"),
        (IMAGE + "float[2,4,1,2] k", "Conv(x, k, auto_pad='SAME_UPPER', strides=[4,5])"),
        (IMAGE + "float[2,4,1,2] k", "Conv(x, k, auto_pad='SAME_LOWER', strides=[4,5])"),
        (IMAGE + "float[5,4,1,1] k", "Conv(x, k, strides=[1,2])"),
        ("float[n,2,w] x, float[3,2,d] k", "Conv(x, k, strides=[2])"),
        ("float[n,1,d,h,w] x, float[2,1,2,1,3] k", "Conv(x, k, pads=[1,0,1,0,0,1])"),
    ],
)
def test_conv(inputs, formula):
    assert_image_operator(inputs, formula, "MatMul Add")


@pytest.mark.parametrize(
    ("weights", "arguments"),
    [
        ("float[4,3,2,2] k, float[3] b", "b, strides=[2,2]"),
        ("float[4,3,4,3] k, float[6] b", "b, strides=[2,2], pads=[1,0,1,2], output_padding=[1,1], group=2"),
        ("float[4,1,2,3] k", "strides=[2,1], dilations=[3,2], group=4"),
        ("float[4,2,3,2] k", "strides=[2,3], auto_pad='SAME_UPPER'"),
        ("float[4,2,3,6] k", "strides=[2,3], auto_pad='SAME_LOWER', output_padding=[0,2]"),
        ("float[4,2,3,3] k, float[2] b", "b, strides=[2,2], output_shape=[16,20]"),
        ("float[4,2,d,1] k", "strides=[2,2]"),
    ],
)
def test_conv_transpose(weights, arguments):
    assert_image_operator(IMAGE + weights, f"ConvTranspose(x, k, {arguments})", "Conv Add", "MatMul Add")


def test_a_stride_that_divides_the_kernel_needs_no_zeros():
    original = build("float[1,2,9] x, float[2,3,16] k", "ConvTranspose(x, k, strides=[8])")
    assert_lowers(original, to=["Conv", "Reshape", "Transpose", "Slice"])


def test_an_empty_batch_passes_a_computed_reshape_in_a_default_session():
    original = build("float[n,2,w] x, float[2,3,4] k", "ConvTranspose(x, k, strides=[2])")
    feed = {"x": np.ones((0, 2, 5), np.float32), "k": np.ones((2, 3, 4), np.float32)}
    assert_written_out(original, [feed])


def test_a_long_kernel_gives_a_small_file():
    original = build("float[1,1,90000] x, float[2,1,400] k", "Conv(x, k, strides=[160])")
    export = assert_lowers(original, to=["Gather", "Add", "Reshape", "MatMul"])
    assert export.ByteSize() < 20_000


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        pytest.param("float[3,4,1,1] k, float[n,2,h,w] o", "DeformConv(x, k, o)", marks=pytest.mark.slow),
        (
            "float[6,2,3,2] k, float[n,24,h,w] o, float[6] b, float[n,12,h,w] m",
            "DeformConv(x, k, o, b, m, pads=[1,2,1,0], dilations=[1,2], group=2, offset_group=2)",
        ),
    ],
)
def test_deform_conv(inputs, formula):
    assert_image_operator(IMAGE + inputs, formula)


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        ("T[n,12,9] x", "Col2Im(x, [4,5], [2,3])"),
        ("T[n,4,8] x", "Col2Im(x, [6,9], [2,2], strides=[3,2], dilations=[2,3], pads=[1,2,1,0])"),
        ("T[1,3,w] x", "Col2Im(x, Add(Shape(x, start=2), [2]), [3])"),
    ],
)
def test_col2im(inputs, formula):
    for original in in_dtypes(inputs, formula):
        assert_written_out(original)


def contrib(original, op_type, **attributes):
    """The model with onnxruntime's operator in the place of its last node."""
    node = original.graph.node[-1]
    node.op_type, node.domain = op_type, "com.microsoft"
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    original.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return original


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        *({"activation": name} for name in ("Relu", "Tanh", "Sigmoid", "HardSwish")),
        {"activation": "LeakyRelu", "activation_params": [0.3]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
    ],
)
def test_fused_conv(attributes):
    rest = "" if attributes.get("activation") == "Relu" else ", b, z"
    inputs = "float[2,4,5] x, float[2,2,3] k, float[2] b, float[2,2,2] z"
    plain = build(inputs, f"Conv(x, k{rest}, group=2, strides=[2])")
    assert_lowers(contrib(plain, "FusedConv", **attributes), standard=True)


def test_fused_conv_refuses_an_unknown_activation():
    original = contrib(build("float[1,1,5] x, float[1,1,3] k", "Conv(x, k)"), "FusedConv", activation="Cube")
    with pytest.raises(IngestError, match="is unknown"):
        exported(parse(original), standard=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_nhwc_max_pool(dtype):
    plain = build(
        f"{dtype}[n,5,6,2] x", "MaxPool(x, kernel_shape=[2,3], strides=[2,2], pads=[1,0,0,1], ceil_mode=1)"
    )
    assert_lowers(contrib(plain, "NhwcMaxPool"), standard=True)


def test_nhwc_conv():
    """onnxruntime has no kernel for it on a CPU, so Conv is the oracle."""
    formula = "Conv(x, k, b, strides=[2,1], auto_pad='SAME_UPPER')"
    plain = build("float[1,4,5,6] x, float[3,4,2,3] k, float[3] b", formula)
    feed = feeds_for(plain)[0]
    original = contrib(build("float[1,5,6,4] x, float[3,2,3,4] k, float[3] b", formula), "NhwcConv")
    turned = feed | {name: np.moveaxis(feed[name], 1, -1) for name in "xk"}
    (found,) = run(exported(parse(original), standard=True), turned)
    assert agree(run(plain, feed), [np.moveaxis(found, -1, 1)])
