"""The domain of onnxruntime's own operators, and the layouts that they take."""

from collections.abc import Callable

from ingest.ir import Shape
from ingest.ops.base import Op, Tensor
from ingest.ops.rules import require


class Contrib(Op):
    domain = "com.microsoft"


def in_layout(x: Tensor, channels_last: bool, rule: Callable[[Tensor], Shape]) -> Shape:
    """Apply a rule that has the channels second."""
    if not channels_last:
        return rule(x)
    require(x.rank >= 3, f"the input needs rank 3 or more, not {x.rank}")
    batch, channels, *sizes = rule(x.with_shape((x.shape[0], x.shape[-1], *x.shape[1:-1])))
    return (batch, *sizes, channels)
