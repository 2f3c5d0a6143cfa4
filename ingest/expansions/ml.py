"""Expansions of those operators of ai.onnx.ml that are plain arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, reshaped
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced


def _by_feature(x: Traced, numbers: Sequence[float] | None) -> Any:
    """An attribute with one number for all features or one for each, in the dtype of `x`."""
    if not numbers or (len(numbers) > 1 and x.ndim > 2):
        raise Inexpressible("it needs one number, or one for each feature of a vector or a matrix")
    return np.array(numbers, x.dtype).squeeze()


def _as_rows(x: Traced) -> Any:
    return x[None] if x.ndim == 1 else x


def scaler(node: Node, x: Traced) -> Any:
    op = cast(ops.Scaler, node.op)
    x = x if known_dtype(x.value).is_float else converted(x, DType.FLOAT32)
    return converted((x - _by_feature(x, op.offset)) * _by_feature(x, op.scale), DType.FLOAT32)


def binarizer(node: Node, x: Traced) -> Any:
    return converted(x > cast(ops.Binarizer, node.op).threshold, known_dtype(x.value))


def imputer(node: Node, x: Traced) -> Any:
    op = cast(ops.Imputer, node.op)
    if not known_dtype(x.value).is_float:
        return ops.Where()(x == op.replaced_value_int64, _by_feature(x, op.imputed_value_int64s), x)
    is_missing = ops.IsNaN()(x) if math.isnan(op.replaced_value_float) else x == op.replaced_value_float
    return ops.Where()(is_missing, _by_feature(x, op.imputed_value_floats), x)


def normalizer(node: Node, x: Traced) -> Any:
    """A row whose norm is 0 stays as it is. `MAX` divides by the largest element, whatever its sign."""
    reduction = {"MAX": ops.ReduceMax, "L1": ops.ReduceL1, "L2": ops.ReduceL2}
    x = converted(x, DType.FLOAT32)
    norm = reduction[cast(ops.Normalizer, node.op).norm]()(x, [x.ndim - 1])
    return x / (norm + (norm == 0))


def array_feature_extractor(node: Node, x: Traced, indices: Traced) -> Any:
    return ops.Gather(axis=-1)(_as_rows(x), reshaped(indices, [-1]))


def linear_regressor(node: Node, x: Traced) -> Any:
    op = cast(ops.LinearRegressor, node.op)
    if op.post_transform != "NONE":
        raise Inexpressible("only `post_transform` NONE is written out")
    if op.targets < 1 or not op.coefficients or len(op.coefficients) % op.targets:
        raise Inexpressible("it needs the same number of `coefficients` for each of its `targets`")
    weights = np.array(op.coefficients, np.float32).reshape(op.targets, -1)
    scores = _as_rows(converted(x, DType.FLOAT32)) @ weights.T
    return scores + np.array(op.intercepts, np.float32) if len(op.intercepts or ()) == op.targets else scores


TABLE: Table = {
    ops.Scaler: scaler,
    ops.Binarizer: binarizer,
    ops.Imputer: imputer,
    ops.Normalizer: normalizer,
    ops.ArrayFeatureExtractor: array_feature_extractor,
    ops.LinearRegressor: linear_regressor,
}
