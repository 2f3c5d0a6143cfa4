"""The expansions that cut and pad tensors."""

import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, assert_written_out, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import agree, run, session

MODES = ("constant", "edge", "reflect", "wrap")
BOUNDS = ["[1], [3]", "[-2], [MAX]", "[0], [-1]", "[2], [1]", "[-9], [9]", "[MIN], [2]"]
STEPS = ["[0], [MAX], [0], [2]", "[-1], [MIN], [0], [-1]", "[9], [0], [0], [-2]", "[-9], [-9], [0], [-1]"]

WRITTEN_OUT = [
    ("float[n,5] x", "Split(x, [2, 0, 3], axis=-1, outputs=3)", {}),
    ("float[n,2] x", "Split(x, num_outputs=2, outputs=2)", {}),
    ("float[n,5] x, int64[2] s", "Split(x, s, axis=1, outputs=2)", {"s": [1, 4]}),
    ("float[n,m] x", "CenterCropPad(x, [2, 7])", {}),
    ("float[n,5] x", "CenterCropPad(x, [2], axes=[-1])", {}),
    ("float[2,5] x", "CenterCropPad(x, [5, 5])", {}),
    ("float[n,m] x, int64[2] s", "CenterCropPad(x, s, axes=[1, 0])", {"s": [1, 6]}),
    ("float[n,m] x", "Slice(x, [1, -1], [MAX, 0], [-1, 0], [2, -1])", {}),
    ("float[n,m] x, int32[2] s, int32[2] e", "Slice(x, s, e)", {"s": [-2, 1], "e": [9, -1]}),
    ("float[n,m] x, float v", "Pad(x, [1, -1, 0, 2], v)", {}),
    ("float[n,m] x", "Pad(x, [2, 1], None, [-1])", {}),
    ("float[n,2] x", "Pad(x, [5, 3, 7, 0], mode='wrap')", {}),
    ("float[n,m] x, int64[2] p, int32[1] a", "Pad(x, p, 2.0, a)", {"p": [1, 2], "a": [-2]}),
    *(("float[n,m] x, int64[4] p", f"Pad(x, p, mode='{mode}')", {"p": [2, -1, 0, 2]}) for mode in MODES),
]


@pytest.mark.parametrize(("inputs", "formula", "given"), WRITTEN_OUT)
def test_it_is_written_out(inputs, formula, given):
    original = build(inputs, formula)
    assert_written_out(original, feeds_for(original, **given))


@pytest.mark.parametrize("size", ["4", "n"])
@pytest.mark.parametrize(("operator", "bounds"), [("Split", BOUNDS), ("Gather", BOUNDS + STEPS)])
def test_a_slice_by_another_operator(operator, bounds, size):
    original = build(f"float[{size},2] x", f"[{', '.join(f'Slice(x, {one})' for one in bounds)}]")
    others = CORE - {"Slice", "Range", "CumSum"} if operator == "Split" else CORE - {"Slice"}
    assert_lowers(original, to={operator, "Identity"} | (others if size == "n" else set()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("operators", [["Slice", "Concat"], ["Gather", "Concat"]])
def test_a_static_pad_needs_no_shape(mode, operators):
    assert_lowers(build("float[2,4,3] x", f"Pad(x, [0, 2, 1, 0, -1, 2], mode='{mode}')"), to=operators)


def test_a_static_slice_of_a_long_axis_is_one_gather():
    assert_lowers(build("float[40000] x", "Slice(x, [-1], [MIN], [0], [-2])"), to=["Gather"])


def test_a_large_constant_margin_is_built_by_concat():
    assert_lowers(build("float[1,64,3,226] x", "Pad(x, [0, 0, 1, 0, 0, 0, 0, 0])"), to=["Concat"])


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_margins_are_cut_from_an_axis_of_any_size(mode):
    assert_lowers(build("float[n,m] x", f"Pad(x, [2, 0, 1, 2], mode='{mode}')"), to=["Slice", "Concat"])


def test_a_pad_with_run_time_axes_at_a_lower_opset():
    original = build("float[n,m] x, int64[2] p, int64[1] a", "Pad(x, p, None, a, mode='wrap')")
    assert_lowers(original, feeds_for(original, p=[1, 2], a=[-1]), opset=13)


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula", ["Pad(x, [1, 2])", "Pad(x, [1, 2], mode='edge')", "CenterCropPad(x, [2])"]
)
def test_every_dtype(formula):
    for original in in_dtypes("T[n] x", formula):
        assert_written_out(original)


def test_a_centred_pad_after_a_transpose():
    original = build("float[2,3,4] x", "Transpose(CenterCropPad(Transpose(x), [7], axes=[0]))")
    (feed,), export = feeds_for(original), assert_lowers(original, to=CORE)
    assert agree(run(original, feed), session(export, optimised=True).run(None, feed))
