"""Losses and optimisers."""

from typing import ClassVar, Literal

from ingest.ops.base import Op, Tensor
from ingest.ops.rules import replaced, require

__all__ = ["Adagrad", "Adam", "Momentum", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]


class _Loss(Op):
    reduction: Literal["none", "sum", "mean"] = "mean"
    ignore_index: int | None = None

    def loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        shape = labels.dims if scores.dims is None else replaced(scores.dims, 1)
        return scores.with_shape(shape if self.reduction == "none" else ())


class NegativeLogLikelihoodLoss(_Loss):
    def infer(self, x: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.loss(x, target)


class SoftmaxCrossEntropyLoss(_Loss):
    def infer(self, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.loss(scores, labels), scores


class _Optimizer(Op):
    """Takes the weights, then their gradients, then each kind of state. Gives weights and states."""

    domain = "ai.onnx.preview.training"
    states: ClassVar[int] = 1

    def infer(self, rate: Tensor, step: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        count, rest = divmod(len(inputs), 2 + self.states)
        require(count and not rest, f"each weight takes {2 + self.states} inputs")
        updated = []
        for index in range(count):
            # Inputs that broadcast give outputs of several shapes, which stay unknown.
            group = inputs[index::count]
            alike = all(tensor.dims == group[0].dims for tensor in group)
            updated.append(group[0] if alike else Tensor(group[0].dtype))
        return tuple(updated) * (1 + self.states)


class Adagrad(_Optimizer):
    decay_factor: float = 0.0
    epsilon: float = 1e-6
    norm_coefficient: float = 0.0


class Adam(_Optimizer):
    states = 2

    alpha: float = 0.9
    beta: float = 0.999
    epsilon: float = 1e-6
    norm_coefficient: float = 0.0
    norm_coefficient_post: float = 0.0


class Momentum(_Optimizer):
    alpha: float
    beta: float
    mode: Literal["standard", "nesterov"]
    norm_coefficient: float
