"""Expansions of the losses. ONNX's bodies are long, and add up half floats as they are."""

from typing import Any, cast

from ingest import ops
from ingest.expansions.steps import Table, converted, in_float32, like, widened
from ingest.ir import DType, Node
from ingest.tracing.traced import Traced


@in_float32
def likelihood(node: Node, x: Traced, target: Traced, weight: Traced | None) -> Any:
    op, labels = cast(ops.NegativeLogLikelihoodLoss, node.op), converted(target, DType.INT64)
    is_ignored = None if op.ignore_index is None else ops.Equal()(labels, op.ignore_index)

    def masked(y: Any, zero: Any) -> Any:
        return y if is_ignored is None else ops.Where()(is_ignored, zero, y)

    labels = masked(labels, 0)
    losses = -ops.Squeeze()(ops.GatherElements(axis=1)(x, ops.Unsqueeze()(labels, [1])), [1])
    weights = None if weight is None else ops.Gather()(weight, labels)
    losses = masked(losses if weights is None else losses * weights, like(x, 0))
    total = ops.ReduceSum(keepdims=False)
    if op.reduction != "mean":
        return total(losses) if op.reduction == "sum" else losses
    if weights is None and is_ignored is None:
        return ops.ReduceMean(keepdims=False)(losses)
    return total(losses) / total(masked(like(x, 1) if weights is None else weights, like(x, 0)))


def cross_entropy(node: Node, scores: Traced, labels: Traced, weights: Traced | None) -> Any:
    op, logs = cast(ops.SoftmaxCrossEntropyLoss, node.op), ops.LogSoftmax(axis=1)(widened(scores))
    loss = ops.NegativeLogLikelihoodLoss(reduction=op.reduction, ignore_index=op.ignore_index)
    results = loss(logs, labels, None if weights is None else widened(weights)), logs
    return [converted(result, scores.value.dtype) for result in results[: len(node.outputs)]]


TABLE: Table = {ops.NegativeLogLikelihoodLoss: likelihood, ops.SoftmaxCrossEntropyLoss: cross_entropy}
