"""Shapes and elements that depend on the inputs' dims, against onnxruntime at many sizes."""

import itertools

import pytest

from ingest.ir import dims
from tests.support.formulas import check_elements, check_shapes, parse

INPUTS = "float[N,M] x, float[M] v"
PARTS = {
    "$N": "Gather(Shape(x), 0)",
    "$M": "Gather(Shape(x), 1)",
    "$n": "Shape(x, end=1)",
    "$m": "Shape(x, start=1)",
    "$f": "Cast(Gather(Shape(x), 0), to=FLOAT)",
}


def spelled(formula):
    for name, part in PARTS.items():
        formula = formula.replace(name, part)
    return formula


@pytest.mark.parametrize(
    "formula",
    [
        "Add(Transpose(x), Unsqueeze(v, [1]))",
        "Add(Flatten(x, axis=0), v)",
        "Where(Less(x, v), v, 0.0)",
        "Max(v, Transpose(x), 1.0)",
        "Pow(x, [[[2]]])",
        "CastLike(IsNaN(x), int8(0))",
        "NonZero(ConstantOfShape($n, value=tensor([1])))",
        "NonZero(ConstantOfShape(Shape(x), value=tensor([2])))",
        "NonZero(ConstantOfShape(Shape(x)))",
        "NonZero(ConstantOfShape([300], value=tensor([1])))",
        "Add(v, Cast(Transpose(NonZero(float32(grid(20)))), to=FLOAT))",
        "Reshape(x, [-1])",
        "Reshape(x, [-1, 2])",
        "Reshape(x, [0, -1, 3])",
        "Reshape(x, Concat($m, $n, axis=0), allowzero=1)",
        "Reshape(x, Concat([-1], Add($n, 1), axis=0))",
        "PRelu(x, [[1.0], [2.0]])",
        "Flatten(Unsqueeze(x, [-1, 0]), axis=-2)",
        "Squeeze(x, [0])",
        "Expand(v, Concat($n, [1], axis=0))",
        "Expand(v, $n)",
        "Expand(v, Where(Equal(t := Concat($n, [-1], axis=0), -1),"
        " ConstantOfShape(Shape(t), value=tensor([1])), t))",
        "Tile(x, Concat($m, [2], axis=0))",
        "Concat(x, x, Unsqueeze(v, [0]), axis=-2)",
        "Split(x, num_outputs=3, outputs=3)",
        "Split(x, Concat([2], Sub($m, 2), axis=0), axis=1, outputs=2)",
        "Slice(x, [0], $n, [1])",
        "Slice(x, Neg($n), [MAX], [1])",
        "Slice(x, Sub($n, 3), Sub(5, $n), [-1])",
        "Slice(x, Sub($n, 3), Sub(2, $n), [-1], [-2])",
        "Slice(x, int32([1, 0]), int32([2**31 - 1, -1]))",
        "Pad(x, [1, 0, 2, -1])",
        "Pad(x, Concat($n, $m, axis=0), None, [-1])",
        "Pad(x, Reshape(Transpose(Slice(Reshape(Concat([1], $n,"
        " ConstantOfShape([2], value=tensor([0])), axis=0),"
        " [-1, 2]), [-1], [MIN + 1], [0], [-1])), [-1]))",
        "CenterCropPad(x, $n, axes=[1])",
        "Gather(x, Cast(Sub(x, x), to=INT64), axis=1)",
        "GatherElements(x, Cast(Unsqueeze(Sub(v, v), [0]), to=INT64))",
        "GatherND(x, Unsqueeze(Cast(Sub(v, v), to=INT64), [1]))",
        "ScatterND(x, [[0]], Unsqueeze(v, [0]))",
        "Trilu(x, 1)",
        "Range($M, $N, 2)",
        "Range($N, 1, -3)",
        "Range(0, $N, Add($M, 1))",
        "Range(0.5, $f, 1.5)",
        "Range(0.0, 1.0, 0.1)",
        "ConstantOfShape(Shape(x))",
        "EyeLike(x, dtype=INT64)",
        "OneHot([0], $N, [0.0, 1.0], axis=0)",
        "ReduceSum(x)",
        "ReduceSum(x, [], noop_with_empty_axes=1)",
        "ReduceMax(x, [1], keepdims=0)",
        "ReduceL2(x, keepdims=0)",
        "ArgMax(x, axis=1)",
        "TopK(x, Min($m, 2), outputs=2)",
        "Unique(x, outputs=4)[2]",
        "Compress(x, [True, False, True], axis=1)",
        "NonZero(Shape(x))",
        "Compress(grid(3, 2), [True, False, True], axis=0)",
    ],
)
def test_shapes(formula):
    check_shapes(INPUTS, spelled(formula))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_symbolic_length(step):
    edges = ("MIN", -5, -1, 0, 2, 2**31 - 1, "MAX")
    slices = [f"Slice(v, [{a}], [{b}], [0], [{step}])" for a, b in itertools.product(edges, repeat=2)]
    check_shapes("float[M] v", ", ".join(slices))


@pytest.mark.parametrize(
    "formula",
    [
        "Size(x)",
        "ReduceProd(Shape(x))",
        "ReduceSum(Tile(Shape(x), [2]))",
        "ReduceMin(Shape(x), keepdims=0)",
        "CumSum(Concat(Shape(x), [3], axis=0), 0, exclusive=1, reverse=1)",
        "Div(Sub($N, 5), [2, -2])",
        "Div($N, $M)",
        "Mod(Sub($N, 5), [3, -3])",
        "Mod(Sub($N, 5), [3, -3], fmod=1)",
        "Mod(Sub(4, Mod($N, 4)), 4)",
        "Pow($N, 2)",
        "Abs(Sub($N, $M))",
        "Sign(Sub($N, $M))",
        "Clip(Shape(x), 2, 5)",
        "Max(Min($N, 4), Neg($M), 1)",
        "Equal(Shape(x), 1)",
        "And(Less($N, $M), Not(Greater($M, 3)))",
        "Or(LessOrEqual($N, 1), GreaterOrEqual($M, 3))",
        "Xor(Cast($N, to=BOOL), Equal($N, $M))",
        "Where(Less($N, $M), $N, $M)",
        "Where(Equal($N, 1), $M, 9)",
        "Cast(Cast(Shape(x), to=INT32), to=INT64)",
        "Cast(Floor(Mul($f, 0.5)), to=INT64)",
        "Cast(Ceil(Div($f, 3.0)), to=INT64)",
        "Cast(Div(Sub($f, 4.5), -2.0), to=INT64)",
        "Cast(Mul(Add($f, 1.0), 300.0), to=INT64)",
        "Cast(Max(Mul($f, 1.5), 4.0), to=INT64)",
        "Less(Mul($f, 0.25), 1.5)",
        "Range($N, Add($N, 3), 1)",
        "Expand($n, [2, 2])",
        "Split(Shape(x), num_outputs=2, outputs=2)[1]",
        "Pad(Shape(x), [1, 2], $N)",
        "ScatterND(Shape(x), [[0]], [5])",
        "ScatterElements([1, 2, 3], [-1], $n)",
        "GatherND(Shape(x), [1])",
        "GatherElements(Shape(x), [1, 1, 0])",
    ],
)
def test_elements(formula):
    check_elements(INPUTS, spelled(formula))


@pytest.mark.parametrize(
    "size",
    [
        "Cast(Mul($f, 0.7), to=INT64)",
        "Cast(Mul($f, 22050.0), to=INT64)",
        "Cast(Add($f, 0.999999), to=INT64)",
        "Cast(Mul(Div($f, 49.0), 49.0), to=INT64)",
        "Cast(Cast(Cast($N, to=10), to=FLOAT), to=INT64)",
        "Cast(Cast($N, to=2), to=INT64)",
        "Cast(Cast(Add($N, 2**40), to=INT32), to=INT64)",
        "Cast(Cast(Add($N, 2**30), to=FLOAT), to=INT64)",
        "Cast(Cast(Mul($N, 2**31), to=INT32), to=INT64)",
        "Cast(Cast(Mul($N, 2**24 + 1), to=FLOAT), to=INT64)",
        "Cast(Mul(Cast($N, to=INT32), Cast(2**30, to=INT32)), to=INT64)",
        "Cast(Add(Cast($N, to=INT32), Cast(2**31 - 2, to=INT32)), to=INT64)",
        "Add($N, MAX)",
        "Mul(Mul($N, 2**40), 2**40)",
        "Cast(ReduceSum(v, keepdims=0), to=INT64)",
    ],
)
def test_a_size_that_may_have_been_rounded_or_wrapped_is_unknown(size):
    (value,) = parse(INPUTS, spelled(f"Range(0, {size}, 1)")).outputs
    assert not dims.is_resolved(value.shape[0])


@pytest.mark.parametrize(
    ("inputs", "formula", "expected"),
    [
        ("float[N] a, float[M] b", "Add(a, b)", "float32[broadcast(M, N)]"),
        ("float x", "Expand(x, [3])", "float32[3]"),
        ("float x", "Shape(x)", "int64[0]"),
        ("float[1] x", "Shape(x)", "int64[1]"),
        ("float[] x", "Shape(x)", "int64[unk0]"),
        ("float[] x", "Expand(x, [3])", "float32[...]"),
        ("float[] x", "Reshape(x, [0, 4])", "float32[unk0, 4]"),
        ("float[] x", "Flatten(x, axis=0)", "float32[1, unk0]"),
        ("float[] x", "Transpose(x, perm=[1, 0])", "float32[unk0, unk1]"),
        ("float[] x", "ReduceSum(x, keepdims=0)", "float32[]"),
        ("float[] x", "ArgMax(x)", "int64[...]"),
        ("float[] x, float[2,N] y", "Concat(x, y, axis=0)", "float32[unk0, N]"),
        ("float[N,1] x", "Squeeze(x)", "float32[...]"),
        ("float[3,1] x, int64[1] a", "Squeeze(x, a)", "float32[3]"),
        ("float[N,6] x, int64[1] a", "Reshape(x, Concat(a, [3], axis=0))", "float32[2 * N, 3]"),
        ("float[N,6] x, int64[2] a", "Expand(x, a)", "float32[unk0, 6]"),
        ("float[N,6] x, int64[1] a", "Slice(x, a, a, [1])", "float32[N, unk0]"),
        ("float[N,6] x", "NonZero(x)", "int64[2, unk0]"),
        (
            "float[N] x",
            "Add(t := NonZero(x), ConstantOfShape(Shape(t), value=tensor([1])))",
            "int64[1, unk0]",
        ),
        ("float[N] x", "Add(x, Slice(float32(grid(512)), [0], Shape(x)))", "float32[N]"),
    ],
)
def test_types(inputs, formula, expected):
    assert str(parse(inputs, formula).outputs[0].type) == expected
