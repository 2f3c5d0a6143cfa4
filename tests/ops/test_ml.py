"""The operators of ai.onnx.ml."""

import numpy as np
import pytest

from tests.support.rows import NOT_EMPTY, Row, assert_agrees, assert_refused, exported_outputs

TREE = (
    "nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[0,0,0], nodes_values=[0.5,0.0,0.0], "
    'nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]'
)
LEAVES = "{0}_treeids=[0,0], {0}_nodeids=[1,2], {0}_ids=[0,0], {0}_weights=[0.25,0.75]"


def machine(classes, probabilities):
    pairs = classes * (classes - 1) // 2
    extra = f", prob_a={[1.0] * pairs}, prob_b={[0.5] * pairs}" if probabilities else ""
    return (
        f"y, z = SVMClassifier<classlabels_ints={list(range(classes))}, vectors_per_class={[1] * classes}, "
        f"support_vectors={[0.5] * 2 * classes}, coefficients={[1.0] * classes * (classes - 1)}, "
        f"rho={[0.1] * pairs}, kernel_params=[1.0,0.0,3.0]{extra}>(x)"
    )


def row(inputs, call, version=3, **options):
    return Row(17, inputs, call.replace(" = ", " = ai.onnx.ml.", 1), ml=version, **options)


ON_SAMPLES = [
    "y = Binarizer<threshold=0.5>(x)",
    "y = Imputer<imputed_value_floats=[1.0]>(x)",
    'y = Normalizer<norm="L1">(x)',
    "y = Scaler<offset=[1.0], scale=[2.0]>(x)",
    "y = LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], targets=2>(x)",
    "y, z = LinearClassifier<coefficients=[1.0,2.0], intercepts=[1.0], classlabels_ints=[0,1]>(x)",
    'y, z = LinearClassifier<coefficients=[1.0,2.0], intercepts=[1.0], classlabels_strings=["a","b"]>(x)',
    "y = SVMRegressor<coefficients=[1.0,2.0], rho=[0.5], kernel_params=[0.0,0.0,0.0]>(x)",
    *(machine(classes, probabilities) for classes in (2, 4) for probabilities in (False, True)),
]
ROWS = [
    *(row(f"float[{shape}] x", call) for call in ON_SAMPLES for shape in ("N,2", "2")),
    *(row(f"float[{shape}] x, int64[K,1] i", "y = ArrayFeatureExtractor(x, i)") for shape in ("3", "N,2,3")),
    row("float[N,2] x", f"y = TreeEnsembleRegressor<{TREE}, {LEAVES.format('target')}, n_targets=1>(x)"),
    row(
        "float[N,2] x",
        f"y, z = TreeEnsembleClassifier<{TREE}, {LEAVES.format('class')}, classlabels_int64s=[3,4]>(x)",
    ),
    *(
        row(f"float[{shape}] x", "y = FeatureVectorizer<inputdimensions=[2,3]>(x, x)", sizes=NOT_EMPTY)
        for shape in ("N,2", "2")
    ),
    row("int64[N,M] x", "y = OneHotEncoder<cats_int64s=[0,1,5]>(x)"),
    *(
        row(f"{dtype}[N] x", 'y = CategoryMapper<cats_int64s=[1], cats_strings=["1"]>(x)')
        for dtype in ("int64", "string")
    ),
    *(
        row(f"{dtype}[N] x", 'y = LabelEncoder<classes_strings=["1","b"]>(x)', 1)
        for dtype in ("int64", "string")
    ),
    row("int64[N] x", "y = LabelEncoder<keys_int64s=[1], values_floats=[2.0], default_float=0.0>(x)", 2),
]
INVALID = [
    (row("int64[N] x", "y = LabelEncoder<keys_int64s=[1]>(x)"), "needs values"),
    (row("float[N,2] x", "y = LinearRegressor<targets=-1>(x)"), "negative"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


def test_zip_map_gives_a_map_per_sample():
    zipped = row("float[3,2] x", 'y = ZipMap<classlabels_strings=["a","b"]>(x)')
    kind = zipped.graph().outputs[0].type
    assert (str(kind), kind.length) == ("sequence<map<string, float32[]>>", 3)
    assert exported_outputs(zipped, x=np.ones((3, 2), np.float32)) == [[{"a": 1, "b": 1}] * 3]


@pytest.mark.parametrize(
    ("key", "call", "feed"),
    [
        ("string", 'DictVectorizer<string_vocabulary=["a","b","c"]>', {"b": 2.0}),
        ("int64", 'CastMap<map_form="SPARSE", max_map=3>', {1: 2.0}),
    ],
)
def test_a_map_becomes_one_sample(key, call, feed):
    vectorized = row(f"map({key}, float) x", f"y = {call}(x)")
    assert str(vectorized.graph().outputs[0].type) == "float32[1, 3]"
    assert exported_outputs(vectorized, x=feed)[0].tolist() == [[0, 2, 0]]
