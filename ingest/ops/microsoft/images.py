"""What onnxruntime's optimisers put into convolutional and diffusion models."""

from ingest.ops.base import Tensor
from ingest.ops.microsoft.base import Contrib, in_layout
from ingest.ops.windows import Convolution, Ints, Pool

__all__ = ["BiasAdd", "GroupNorm", "NhwcConv", "NhwcMaxPool", "SkipGroupNorm"]


class BiasAdd(Contrib):
    def infer(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return x


class _Grouped(Contrib):
    groups: int
    activation: int
    epsilon: float = 1e-5
    channels_last: bool = True


class GroupNorm(_Grouped):
    def infer(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return x


class SkipGroupNorm(_Grouped):
    def infer(
        self, x: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return x, x


class NhwcConv(Contrib, Convolution):
    """The weight has its channels last too."""

    def infer(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        weight = w.with_shape((*w.shape[:1], *w.shape[-1:], *w.shape[1:-1]))
        return x.with_shape(in_layout(x, True, lambda x: self.convolved(x, weight)))


class NhwcMaxPool(Contrib, Pool):
    dilations: Ints | None = None

    def infer(self, x: Tensor) -> Tensor:
        return x.with_shape(in_layout(x, True, lambda x: self.pooled(x, self.dilations)))
