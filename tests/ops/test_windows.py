"""Convolutions and pools."""

import numpy as np
import pytest

from ingest import ops
from tests.support.rows import NOT_EMPTY, Row, assert_agrees, assert_refused, exported_outputs

LINE = "float[N,2,L] x"
WINDOWS = [
    "kernel_shape=[2], strides=[2]",
    "kernel_shape=[4], strides=[2]",
    "kernel_shape=[3], strides=[2], pads=[1,1]",
    "kernel_shape=[3], strides=[3], pads=[0,2], ceil_mode=1",
    "kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1",
    "kernel_shape=[1], strides=[2], ceil_mode=1",
    'kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER"',
    'kernel_shape=[3], strides=[2], auto_pad="VALID", ceil_mode=1',
    'kernel_shape=[3], strides=[2], auto_pad="VALID", pads=[1,1]',
]
ROWS = [
    *(
        Row(opset, "float[2,C,L] x", f"y = {pool}<{window}>(x)")
        for pool, opset in [("MaxPool", 12), ("MaxPool", 22), ("AveragePool", 11), ("LpPool", 18)]
        for window in WINDOWS
    ),
    *(
        Row(11, LINE, f"y = AveragePool<{window}, count_include_pad=1>(x)", sizes=(4, 5, 6))
        for window in WINDOWS
    ),
    Row(12, LINE, "y, i = MaxPool<kernel_shape=[2], dilations=[3], strides=[2]>(x)"),
    Row(12, LINE, 'y = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)', resolved=False),
    Row(7, "float[N,2,H,W] x", "y = AveragePool<kernel_shape=[2,3], pads=[1,1,1,1]>(x)"),
    Row(7, "float[N,2,H,W] x", "y = LpPool<kernel_shape=[2,2], p=3>(x)"),
    *(Row(7, "float[N,2,H,W] x", f"y = Global{kind}Pool(x)") for kind in ("Average", "Max", "Lp")),
    Row(7, "float[N,4,H,W] x, float[6,2,3,2] w", "y = Conv<group=2, strides=[2,3], pads=[1,0,2,1]>(x, w)"),
    Row(11, f"{LINE}, float[3,2,K] w", "y = Conv<dilations=[2]>(x, w)", sizes=NOT_EMPTY),
    Row(11, f"{LINE}, float[3,2,3] w", 'y = Conv<auto_pad="">(x, w)'),
    Row(11, f"{LINE}, float[3,2,3] w", 'y = Conv<auto_pad="SAME_UPPER", strides=[3]>(x, w)'),
    *(
        Row(opset, f"{LINE}, float[2,3,3] w", f"y = ConvTranspose<{window}>(x, w)")
        for opset in (7, 11)
        for window in [
            "strides=[2], pads=[1,0], output_padding=[1], group=2",
            "dilations=[2]",
            'strides=[2], auto_pad="SAME_UPPER"',
            'strides=[5], auto_pad="SAME_LOWER"',
            "strides=[2], output_shape=[8]",
        ]
    ),
    Row(10, "uint8[N,2,H,5] x, uint8[3,2,2,2] w", "y = ConvInteger<strides=[2,2]>(x, w)"),
]
INVALID = [
    (Row(11, "float[1,1,4] x, float w", "y = Conv(x, w)"), "rank 3 or more"),
    (Row(11, "float[1,3,4] x, float[1,2,1] w", "y = Conv(x, w)"), "channels"),
    (Row(11, "float[1,1,4] x, float[1,1,1] w", "y = Conv<strides=[0]>(x, w)"), "strides"),
    (Row(11, "float[1,1,4] x, float[1,1,1] w", "y = ConvTranspose<pads=[1]>(x, w)"), "pads"),
    (Row(11, "float[1,1,2] x", "y = MaxPool<kernel_shape=[9]>(x)"), "does not fit"),
    (Row(11, "float[1,1,2] x", "y = MaxPool<kernel_shape=[1,1]>(x)"), "rank 4"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


@pytest.mark.parametrize("opset", [12, 22])
def test_no_window_starts_past_the_input(opset):
    row = Row(opset, "float[1,1,2,2] x", "y = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x)")
    assert row.graph().outputs[0].shape == (1, 1, 1, 1)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_a_window_gets_the_kind_of_its_rank_with_its_defaults_spelled_out(name, count):
    kernel = [2] * count
    call = f"{name}(x, w)" if "Conv" in name else f"{name}<kernel_shape={kernel}>(x)"
    row = Row(13, f"float{[1, 1] + [4] * count} x, float{[1, 1, *kernel]} w", f"y = {call}")
    op = row.graph().nodes[0].op
    assert type(op) is getattr(ops, f"{name}{count}d")
    assert isinstance(op, getattr(ops, name))
    assert op.op_type == name
    assert (op.kernel_shape, op.strides, op.dilations) == ((2,) * count, (1,) * count, (1,) * count)
    assert op.pads == (0, 0) * count
    assert_agrees(row)


@pytest.mark.parametrize("p", [2.0, 1.5])
@pytest.mark.parametrize("pool", ["LpPool<kernel_shape=[2,2], ", "GlobalLpPool<"])
def test_the_first_lp_pools_take_a_float_power(pool, p):
    x = np.array([[[[1, -2], [3, 4]]]], np.float32)
    (y,) = exported_outputs(Row(1, "float[1,1,2,2] x", f"y = {pool}p={p}>(x)"), x=x)
    np.testing.assert_allclose(y, [[[[np.linalg.norm(x.ravel(), p)]]]], rtol=1e-5)
