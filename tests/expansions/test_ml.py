"""The operators of ai.onnx.ml that are plain arithmetic."""

import numpy as np
import pytest

import ingest
from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, feeds_for
from tests.support.models import exported, model, parse


def classical(inputs, call):
    original = model(f"g ({inputs}) => (float y) {{ y = ai.onnx.ml.{call} }}", domains={"ai.onnx.ml": 3})
    original.graph.output[0].ClearField("type")
    return original


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float[n,2] x", "Scaler<offset=[1.0, -2.0], scale=[0.5, 3.0]>(x)"),
        ("double[2] x", "Scaler<offset=[1.0, -2.0], scale=[0.5, 3.0]>(x)"),
        ("int64[n,3,2] x", "Scaler<offset=[0.5], scale=[3.0]>(x)"),
        ("float[n,9] x", "Binarizer<threshold=0.5>(x)"),
        ("float[9,n] x", "Imputer<imputed_value_floats=[7.0], replaced_value_float=0.5>(x)"),
        ("int64[40,2] x", "Imputer<imputed_value_int64s=[7, 8], replaced_value_int64=1>(x)"),
        *(("float[40,n] x", f'Normalizer<norm="{norm}">(x)') for norm in ("MAX", "L1", "L2")),
        ("int64[n] x", 'Normalizer<norm="L1">(x)'),
        (
            "float[n,2] x",
            "LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[5.0, 6.0], targets=2>(x)",
        ),
        ("float[2] x", "LinearRegressor<coefficients=[1.0, -2.0]>(x)"),
    ],
)
def test_it_holds_in_the_core(inputs, call):
    assert_lowers(classical(inputs, call), to=CORE)


def test_imputer_replaces_nans():
    original = classical(
        "float[n,2] x", "Imputer<imputed_value_floats=[7.0, 8.0], replaced_value_float=nan>(x)"
    )
    assert_lowers(original, [{"x": np.array([[np.nan, 1], [np.inf, np.nan]], np.float32)}], to=CORE)


@pytest.mark.parametrize("shape", ["[4]", "[n,2,4]"])
def test_features_are_taken_from_the_last_axis(shape):
    original = classical(f"float{shape} x, int64[2,2] at", "ArrayFeatureExtractor(x, at)")
    assert_lowers(original, feeds_for(original, at=[[3, 0], [1, 3]]), to=CORE)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("Scaler<offset=[1.0, 2.0], scale=[1.0, 2.0]>(x)", "one for each feature"),
        ('LinearRegressor<coefficients=[1.0, 2.0], post_transform="PROBIT">(x)', "post_transform"),
        ("LinearRegressor<coefficients=[1.0, 2.0, 3.0], targets=2>(x)", "same number"),
    ],
)
def test_other_forms_are_refused(call, reason):
    with pytest.raises(ingest.IngestError, match=reason):
        exported(parse(classical("float[n,2,2] x", call)), operators=CORE)
