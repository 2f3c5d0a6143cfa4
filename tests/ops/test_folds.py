"""Constant folding of arithmetic, indexing and reduction, against onnxruntime."""

import pytest

from tests.support.formulas import check_fold, folded, parse

REALS = "Acos Asin Asinh Atan Atanh Cos Cosh Exp Log Reciprocal Sin Sinh Sqrt Tan Tanh"
REDUCTIONS = "Sum Prod Max Min Mean L1 L2 SumSquare"


@pytest.mark.parametrize(
    "formula",
    [
        *(f"{name}([0.25, 0.5, -0.75])" for name in REALS.split()),
        *(
            f"{name}([-2.5, -0.5, 0.0, 1.5, 2.5])"
            for name in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Relu")
        ),
        "IsNaN([nan, 1.0]), IsInf([inf, -inf, 1.0], detect_negative=0), Not([True, False]), BitwiseNot([5])",
        "Add(int32([2**31 - 1]), int32(1)), Sub(uint32([0]), uint32(1)), Mul([2**62], 4)",
        "Div([7, -7, 7, -7], [2, 2, -2, -2]), Div(uint32([7]), uint32(2)), Div([1.0, 0.0], 0.0)",
        "Mod([7, -7], -3), Mod([7, -7], -3, fmod=1), Mod([7.5, -7.5], 2.0, fmod=1)",
        "Pow([2, -3], 3), Pow([2.0, 9.0], 0.5), Pow([2.0], -1), Pow([4], 0.5)",
        "Max([nan, 1.0], 2.0, [[0.0], [3.0]]), Min([1, 5], 3), Sum([1.0], 2.0, 3.0), Mean([1.0], 2.0)",
        "Equal([1, 2], 2), Less([nan], 1.0), GreaterOrEqual([nan, 1.0], 1.0), Xor([True, False], True)",
        "BitwiseAnd([6], 3), BitwiseOr([6], 3), BitShift(uint8([200]), uint8(1), direction='LEFT')",
        "Where([[True], [False]], [1.0, 2.0], 0.0)",
        "Clip([-2.0, 9.0], None, 6.0), Clip([1, 9], 7, 3), Clip([inf, -inf])",
        "Cast([-1.9, 2.9], to=INT64), Cast([300], to=3), Cast([0.0, nan, 0.1], to=BOOL), CastLike([1], 0.0)",
        "Reshape(grid(2, 3), [0, -1, 1]), Flatten(grid(2, 3, 2), axis=2), Squeeze(grid(1, 3))",
        "Transpose(grid(2, 3))",
        "Expand(grid(3, 1), [2, 1, 2]), Tile(grid(2, 2), [2, 0]), Concat(grid(2, 1), grid(2, 2), axis=-1)",
        "Split(float32(grid(7)), num_outputs=3, outputs=3)",
        "Split(grid(2, 3), [0, 3], axis=1, outputs=2)",
        "Slice(grid(4, 5), [-1, 1], [MIN, 9], [1, 0], [-2, 2]), Slice(grid(4), [-9], [MIN], [0], [-1])",
        "Slice(grid(4), [2], [MAX], [0], [-1]), Slice(grid(4), [3], [1])",
        "Slice(grid(4), [0], [MAX], [0], [MAX])",
        *(
            f"Pad(float32(grid(3, 4)), [1, 2, 0, 1], mode='{mode}')"
            for mode in ("constant", "edge", "reflect", "wrap")
        ),
        "Pad(grid(3, 4), [-1, 2], 9, [-1])",
        "Gather(grid(3, 2), [[-1, 0]], axis=1), Gather([1.5, 2.5], 1)",
        "GatherElements(grid(3, 3), [[2, -1]], axis=1)",
        "GatherND(grid(2, 3, 2), [[1, -1]]), GatherND(grid(2, 3, 2), [[2], [0]], batch_dims=1)",
        "ScatterElements(grid(2, 3), [[1, -1]], [[7, 8]], axis=1), ScatterND(grid(2, 2), [[-1]], [[7, 8]])",
        *(
            f"ScatterND([2.0, 3.0], [[0], [0]], [5.0, 1.0], reduction='{r}')"
            for r in ("add", "mul", "max", "min")
        ),
        "Trilu(grid(2, 3, 4), 1), Trilu(grid(3, 3), -1, upper=0), EyeLike(float32(grid(2, 3)), k=1)",
        "NonZero(grid(2, 3)), Compress(grid(2, 3), [False, True])",
        "Compress(grid(2, 3), [False, True], axis=1)",
        "Range(10, 3, -3), Range(0.5, 3.0, 0.5), Range(3, 1, 1), Range(0, 500, 1)",
        "ConstantOfShape([2, 0]), ConstantOfShape([], value=tensor([True]))",
        "ConstantOfShape([200], value=tensor([7]))",
        "OneHot([[0, -1, 5]], 3, [0.5, 2.0], axis=1)",
        *(f"Reduce{name}(float32(grid(2, 3, 2)), [0, -1])" for name in REDUCTIONS.split()),
        "ReduceSum(grid(2, 3), keepdims=0), ReduceProd(float32(grid(2, 0)), [1]), ReduceMax(3.0)",
        "ReduceSumSquare([-2.0, 3.0], noop_with_empty_axes=1)",
        "ArgMax([1.0, 3.0, 3.0], select_last_index=1), ArgMin([[2.0, 1.0, 1.0]], axis=1, keepdims=0)",
        "TopK([1, 3, 3, MIN], [3], outputs=2)",
        "TopK([[2.0, 1.0, 1.0]], [2], largest=0, outputs=2)",
        "CumSum(float32(grid(2, 3)), -1, exclusive=1, reverse=1), CumSum(grid(2, 3), 0)",
    ],
)
def test_folds_as_onnxruntime_computes(formula):
    check_fold(formula)


@pytest.mark.parametrize(
    "formula",
    [
        "Div([1], [0])",
        "ConstantOfShape([MAX, 0])",
        "Div([MIN], [-1])",
        "Mod([1], [0])",
        "Pow([3], [50])",
        "Pow([2], [-1])",
        "Cast([nan], to=INT64)",
        "Cast([3e9], to=INT32)",
        "BitShift(uint8([1]), uint8([8]), direction='LEFT')",
        "Gather([1, 2], 2)",
        "GatherND([1, 2], [[-3]])",
        "ScatterND([1, 2], [[0], [-2]], [3, 4])",
        "ReduceMax([nan, 1.0])",
        "Pad([1.0, 2.0], [3, 0], mode='reflect')",
    ],
)
def test_an_undefined_or_costly_result_is_left_to_the_runtime(formula):
    assert folded(parse("", formula).outputs[0]) is None
