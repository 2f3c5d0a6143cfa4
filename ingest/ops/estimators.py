"""The classifiers and regressors of ai.onnx.ml."""

from typing import Literal

from ingest.ir import Dim, DType, TensorData, dims
from ingest.ops.base import Tensor
from ingest.ops.ml import Classical, Floats, Integers, Strings, rows
from ingest.ops.rules import require

__all__ = [
    "LinearClassifier",
    "LinearRegressor",
    "SVMClassifier",
    "SVMRegressor",
    "TreeEnsemble",
    "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
]

_LEARNED = {
    *("coefficients", "intercepts", "support_vectors", "rho", "base_values"),
    *("nodes_values", "nodes_splits", "class_weights", "target_weights", "leaf_weights"),
}


def _scores(x: Tensor, count: Dim | None, dtype: DType = DType.FLOAT32) -> Tensor:
    require(not isinstance(count, int) or count >= 0, "the number of targets must not be negative")
    return Tensor(dtype, (rows(x), dims.unknown() if count is None else count))


def _classified(x: Tensor, names: Strings | None, count: int | None) -> tuple[Tensor, Tensor]:
    scores = _scores(x, count)
    return Tensor(DType.STRING if names else DType.INT64, scores.shape[:1]), scores


def _learned(op: Classical) -> int:
    held = (a.value for a in op.attributes() if a.name.removesuffix("_as_tensor") in _LEARNED)
    return sum(value.size if isinstance(value, TensorData) else len(value) for value in held)


class _Estimator(Classical):
    post_transform: Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"] = "NONE"

    @property
    def own_parameters(self) -> int:
        return _learned(self)


class LinearClassifier(_Estimator):
    coefficients: Floats
    intercepts: Floats | None = None
    classlabels_ints: Integers | None = None
    classlabels_strings: Strings | None = None
    multi_class: int = 0

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        labels, count = (
            len(self.classlabels_strings or self.classlabels_ints or ()),
            len(self.intercepts or ()),
        )
        # One row of coefficients scores both of two classes.
        return _classified(x, self.classlabels_strings, 2 if (count, labels) == (1, 2) else count or None)

    def macs(self, x: Tensor) -> Dim:
        return rows(x) * len(self.coefficients or ())


class LinearRegressor(_Estimator):
    coefficients: Floats | None = None
    intercepts: Floats | None = None
    targets: int = 1

    def infer(self, x: Tensor) -> Tensor:
        return _scores(x, self.targets)

    def macs(self, x: Tensor) -> Dim:
        return rows(x) * len(self.coefficients or ())


class _SupportVectors(_Estimator):
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR"
    kernel_params: Floats | None = None
    support_vectors: Floats | None = None
    coefficients: Floats | None = None
    rho: Floats | None = None

    def macs(self, x: Tensor) -> Dim:
        return rows(x) * (len(self.support_vectors or ()) + len(self.coefficients or ()))


class SVMClassifier(_SupportVectors):
    classlabels_ints: Integers | None = None
    classlabels_strings: Strings | None = None
    vectors_per_class: Integers | None = None
    prob_a: Floats | None = None
    prob_b: Floats | None = None

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self.classlabels_strings or self.classlabels_ints or ())
        if any(self.vectors_per_class or ()) and not self.prob_a:
            count = max(2, count * (count - 1) // 2)  # a score for each pair of classes
        return _classified(x, self.classlabels_strings, count or None)


class SVMRegressor(_SupportVectors):
    n_supports: int = 0
    one_class: bool = False

    def infer(self, x: Tensor) -> Tensor:
        return _scores(x, 1)


class _Forest(_Estimator):
    """The tree ensembles that version 5 deprecates. They stay: an export keeps this domain's version."""

    base_values: Floats | None = None
    base_values_as_tensor: TensorData | None = None
    nodes_treeids: Integers | None = None
    nodes_nodeids: Integers | None = None
    nodes_featureids: Integers | None = None
    nodes_modes: Strings | None = None
    nodes_values: Floats | None = None
    nodes_values_as_tensor: TensorData | None = None
    nodes_hitrates: Floats | None = None
    nodes_hitrates_as_tensor: TensorData | None = None
    nodes_truenodeids: Integers | None = None
    nodes_falsenodeids: Integers | None = None
    nodes_missing_value_tracks_true: Integers | None = None


class TreeEnsembleClassifier(_Forest):
    classlabels_int64s: Integers | None = None
    classlabels_strings: Strings | None = None
    class_treeids: Integers | None = None
    class_nodeids: Integers | None = None
    class_ids: Integers | None = None
    class_weights: Floats | None = None
    class_weights_as_tensor: TensorData | None = None

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self.classlabels_strings or self.classlabels_int64s or ())
        return _classified(x, self.classlabels_strings, count or None)


class TreeEnsembleRegressor(_Forest):
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM"
    n_targets: int | None = None
    target_treeids: Integers | None = None
    target_nodeids: Integers | None = None
    target_ids: Integers | None = None
    target_weights: Floats | None = None
    target_weights_as_tensor: TensorData | None = None

    def infer(self, x: Tensor) -> Tensor:
        return _scores(x, self.n_targets)


class TreeEnsemble(Classical):
    tree_roots: Integers
    nodes_featureids: Integers
    nodes_modes: TensorData
    nodes_splits: TensorData
    nodes_truenodeids: Integers
    nodes_trueleafs: Integers
    nodes_falsenodeids: Integers
    nodes_falseleafs: Integers
    leaf_targetids: Integers
    leaf_weights: TensorData
    nodes_hitrates: TensorData | None = None
    nodes_missing_value_tracks_true: Integers | None = None
    membership_values: TensorData | None = None
    n_targets: int | None = None
    aggregate_function: int = 1
    post_transform: int = 0

    def infer(self, x: Tensor) -> Tensor:
        return _scores(x, self.n_targets, x.dtype)

    @property
    def own_parameters(self) -> int:
        return _learned(self)
