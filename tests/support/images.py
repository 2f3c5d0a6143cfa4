"""Holds the expansions of image operators against onnxruntime, with static sizes and with symbolic ones."""

import onnx
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, feeds_for
from tests.support.formulas import build

MOVES = ("Reshape", "Transpose", "Concat", "Slice", "Pad")
"""What a short list has beside its arithmetic. It has no Shape and no Gather."""


def quick(cases, count):
    """The cases of a table, of which all but the first `count` are marked as slow."""
    return [*cases[:count], *(pytest.param(case, marks=pytest.mark.slow) for case in cases[count:])]


def static(original, **sizes):
    """A copy with these sizes in place of its symbolic dims."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for dim in (dim for port in model.graph.input for dim in port.type.tensor_type.shape.dim):
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    return model


def at_sizes(original, settings):
    """Those feeds with these sizes that onnxruntime accepts."""
    return [feed for sizes in settings for feed in feeds_for(static(original, **sizes))[:1]]


_USUAL = {"n": 2, "d": 4, "h": 7, "w": 10}
_OTHERS = (
    {"n": 1, "d": 3, "h": 8, "w": 5},
    {"n": 1, "d": 1, "h": 1, "w": 1},
    {"n": 3, "d": 2, "h": 2, "w": 3},
)


def assert_image_operator(inputs, formula, *lists):
    """It holds in the core at many sizes of `n`, `d`, `h` and `w`, and at static ones in each of `lists`."""
    original = build(inputs, formula)
    feeds = at_sizes(original, [_USUAL, *_OTHERS, _USUAL | {"n": 0}])
    assert feeds
    assert_lowers(original, feeds, to=CORE - {original.graph.node[-1].op_type})
    fixed = static(original, **_USUAL)
    for operators in lists:
        assert_lowers(fixed, at_sizes(fixed, [{}]), to=[*MOVES, *operators.split()])
