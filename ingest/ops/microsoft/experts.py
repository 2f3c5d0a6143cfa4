"""Mixtures of experts."""

from ingest.ops.base import Tensor
from ingest.ops.microsoft.base import Contrib

__all__ = ["MoE", "QMoE"]


class _Mixture(Contrib):
    k: int = 1
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    normalize_routing_weights: bool = False
    use_sparse_mixer: bool = False
    swiglu_fusion: int = 0
    swiglu_limit: float | None = None
    swiglu_limit_after_activation: bool = False

    def infer(self, x: Tensor, router_probs: Tensor, *experts: Tensor | None) -> Tensor:
        return x


class MoE(_Mixture): ...


class QMoE(_Mixture):
    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int | None = None
    fc2_expert_weight_bits: int | None = None
    fc3_expert_weight_bits: int | None = None
    block_size: int | None = None
    quant_type: str = "int"
    accuracy_level: int = 0
    weights_prepacked: int = -1
