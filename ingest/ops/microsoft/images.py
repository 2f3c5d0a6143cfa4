"""What onnxruntime's optimisers put into convolutional and diffusion models."""

from ingest.ir import Shape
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

    has_channels_last = True

    def infer(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        return x.with_shape(in_layout(x, True, lambda x: self.convolved(x, _channels_second(w))))

    def kernel(self, *inputs: Tensor) -> Shape | None:
        return super().kernel(inputs[0], _channels_second(inputs[1]))


def _channels_second(w: Tensor) -> Tensor:
    return w if w.dims is None else w.with_shape((*w.dims[:1], *w.dims[-1:], *w.dims[1:-1]))


class NhwcMaxPool(Contrib, Pool):
    has_channels_last = True

    dilations: Ints | None = None

    def infer(self, x: Tensor) -> Tensor:
        return x.with_shape(in_layout(x, True, lambda x: self.pooled(x, self.dilations)))
