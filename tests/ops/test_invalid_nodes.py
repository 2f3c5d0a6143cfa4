"""Nodes of the basic families that can never run are refused, with the cause."""

import pytest

from ingest import IngestError
from tests.support.formulas import parse


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("Add(x, [1.0, 2.0])", "do not broadcast"),
        ("Add(x, 1)", "one dtype"),
        ("Cast(x, to=0)", "no element type"),
        ("Reshape(x, [-1, -1])", "more than one -1"),
        ("Reshape(x, [4, -1])", "cannot become"),
        ("Reshape(x, [-2, 3])", "a dim of -2"),
        ("Reshape(x, [1, 6, 0])", "no dim to copy"),
        ("Flatten(x, axis=3)", "out of range"),
        ("Squeeze(x, [0])", "not 1"),
        ("Unsqueeze(x, [0, -4])", "twice"),
        ("Transpose(x, perm=[0, 0])", "no permutation"),
        ("Expand(x, [-1, 3])", "negative"),
        ("Tile(x, [2])", "rank"),
        ("Concat(x, [[1.0]], axis=0)", "differ"),
        ("Split(x, [1, 2], outputs=2)", "do not add up"),
        ("BitwiseAnd(x, x)", "dtype float32"),
        ("Neg([True])", "dtype bool"),
        ("Expand(x, [2.0, 3.0])", "dtype float32"),
        ("Split(x, num_outputs=2**40, outputs=2)", "2 outputs"),
        ("Slice(x, [0], [1], [0], [0])", "a step is 0"),
        ("Slice(x, [0], [1, 1])", "differ in length"),
        ("Pad(x, [1, 1])", "4 pads"),
        ("Pad(x, [-3, 0, 0, 0])", "negative"),
        ("Gather(x, 0, axis=2)", "out of range"),
        ("GatherND(x, [[0, 0, 0]])", "do not fit"),
        ("ScatterElements(x, [0], [1.0])", "differ in rank"),
        ("Range(0, 5, 0)", "delta is 0"),
        ("ConstantOfShape([-1])", "negative"),
        ("ConstantOfShape([1], value=tensor([1, 2]))", "one element"),
        ("ReduceSum(x, [2])", "out of range"),
        ("TopK(x, [4], outputs=2)", "only 3"),
        ("CumSum(x, 2)", "out of range"),
    ],
)
def test_refused(formula, cause):
    with pytest.raises(IngestError, match=cause) as caught:
        parse("float[2,3] x", formula)
    assert caught.value.code == "invalid-node"
    assert formula.partition("(")[0] in caught.value.message
