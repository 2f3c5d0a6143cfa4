"""Mixtures of experts."""

from typing import ClassVar

from ingest.ir import Dim, dims
from ingest.ops.base import Tensor
from ingest.ops.microsoft.base import Contrib

__all__ = ["MoE", "QMoE"]


class _Mixture(Contrib):
    matrices: ClassVar[tuple[int, ...]] = (2, 4, 6)
    """The inputs that hold the experts' layers."""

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

    def macs(self, x: Tensor, router_probs: Tensor, *experts: Tensor | None) -> Dim:
        """Each token goes through `k` experts."""
        layers = ((index, experts[index - 2]) for index in self.matrices if index - 2 < len(experts))
        each = (dims.product(w.shape[1:]) * self.packing(index, w) for index, w in layers if w is not None)
        return dims.product(x.shape[:-1]) * self.k * dims.total(each)

    def packing(self, index: int, matrix: Tensor) -> int:
        """How many weights an element of this input holds."""
        return 1


class MoE(_Mixture): ...


class QMoE(_Mixture):
    matrices = (2, 5, 8)  # each followed by its scales and its bias

    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int | None = None
    fc2_expert_weight_bits: int | None = None
    fc3_expert_weight_bits: int | None = None
    block_size: int | None = None
    quant_type: str = "int"
    accuracy_level: int = 0
    weights_prepacked: int = -1

    def packing(self, index: int, matrix: Tensor) -> int:
        widths = (self.fc1_expert_weight_bits, self.fc2_expert_weight_bits, self.fc3_expert_weight_bits)
        return max(
            1, matrix.dtype.bits // (widths[self.matrices.index(index)] or self.expert_weight_bits or 8)
        )

    def parameter_count(self, index: int, constant: Tensor) -> int:
        if index in self.matrices:
            return (constant.size or 0) * self.packing(index, constant)
        return (constant.size or 0) if index - 2 in self.matrices else 0
