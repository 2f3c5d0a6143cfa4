"""Pools, and the inverse of MaxPool."""

from collections.abc import Callable, Sequence

from ingest.ir import DType, Value
from ingest.ops.arithmetic import Pow
from ingest.ops.base import Draft, Op, Param, SameDtype, Tensor
from ingest.ops.catalog import configure
from ingest.ops.elementwise import Abs
from ingest.ops.operands import given_shape
from ingest.ops.rules import require, shaped
from ingest.ops.windows import Ints, Pool, Spelled, checked_size, window_axes, with_defaults

__all__ = [
    "AveragePool",
    "AveragePool1d",
    "AveragePool2d",
    "AveragePool3d",
    "GlobalAveragePool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "LpPool",
    "LpPool1d",
    "LpPool2d",
    "LpPool3d",
    "MaxPool",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxRoiPool",
    "MaxUnpool",
]


class MaxPool(Pool):
    dilations: Ints | None = None
    storage_order: int = 0

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.pooled(x, self.dilations)
        return x.with_shape(shape), Tensor(DType.INT64, shape)

    def kinds(self) -> Sequence[type[Op]]:
        return MaxPool1d, MaxPool2d, MaxPool3d


class MaxPool1d(Spelled, MaxPool):
    op_type, ir_only = "MaxPool", True


class MaxPool2d(Spelled, MaxPool):
    op_type, ir_only = "MaxPool", True


class MaxPool3d(Spelled, MaxPool):
    op_type, ir_only = "MaxPool", True


class AveragePool(Pool):
    dilations: Ints | None = None
    count_include_pad: bool = False

    def infer(self, x: Tensor) -> Tensor:
        return x.with_shape(self.pooled(x, self.dilations))

    def kinds(self) -> Sequence[type[Op]]:
        return AveragePool1d, AveragePool2d, AveragePool3d


class AveragePool1d(Spelled, AveragePool):
    op_type, ir_only = "AveragePool", True


class AveragePool2d(Spelled, AveragePool):
    op_type, ir_only = "AveragePool", True


class AveragePool3d(Spelled, AveragePool):
    op_type, ir_only = "AveragePool", True


def _upgrade_norm(node: Draft, total: Callable[[Value], Value]) -> list[Value] | None:
    """Opset 1 has a float `p`. A fractional one is spelled out around `total`, which sums each window."""
    p = node.attributes.get("p")
    if not isinstance(p, float):
        return None
    require(0 < p < 2**63, "p must be positive and fit 64 bits")
    if p.is_integer():
        node.attributes["p"] = int(p)
        return None
    emit, x = node.emit, node.input(0)
    powers = emit.add(Pow(), emit.add(Abs(), x), emit.constant(p, DType.FLOAT32))
    return [emit.add(Pow(), total(powers), emit.constant(1 / p, DType.FLOAT32))]


class LpPool(Pool):
    dilations: Ints | None = None
    p: int = 2

    def infer(self, x: Tensor) -> Tensor:
        return x.with_shape(self.pooled(x, self.dilations))

    def kinds(self) -> Sequence[type[Op]]:
        return LpPool1d, LpPool2d, LpPool3d

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        super().upgrade(node)
        return _upgrade_norm(node, lambda x: node.emit.add(configure(cls, node.attributes | {"p": 1}), x))


class LpPool1d(Spelled, LpPool):
    op_type, ir_only = "LpPool", True


class LpPool2d(Spelled, LpPool):
    op_type, ir_only = "LpPool", True


class LpPool3d(Spelled, LpPool):
    op_type, ir_only = "LpPool", True


class _GlobalPool(SameDtype):
    def infer(self, x: Tensor) -> Tensor:
        require(x.rank >= 2, f"the input needs rank 2 or more, not {x.rank}")
        return x.with_shape(x.shape[:2] + (1,) * (x.rank - 2))


class GlobalAveragePool(_GlobalPool): ...


class GlobalMaxPool(_GlobalPool): ...


class GlobalLpPool(_GlobalPool):
    p: int = 2

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        return _upgrade_norm(node, lambda x: node.emit.add(cls(p=1), x))


class MaxUnpool(SameDtype):
    kernel_shape: Ints
    strides: Ints | None = None
    pads: Ints | None = None

    def infer(self, x: Tensor, indices: Tensor, output_shape: Param | None = None) -> Tensor:
        axes = window_axes(self.kernel_shape, self.strides, None, self.pads)
        batch, channels, *sizes = shaped(x, "the input", len(axes) + 2)
        if output_shape is not None:
            return x.with_shape(given_shape(output_shape, "output_shape", len(axes) + 2))
        spatial = (checked_size(axis.source(size)) for size, axis in zip(sizes, axes, strict=True))
        return x.with_shape((batch, channels, *spatial))

    def refine(self, *inputs: Tensor | None) -> Op:
        return with_defaults(self, self.kernel_shape)


class MaxRoiPool(SameDtype):
    pooled_shape: Ints
    spatial_scale: float = 1.0

    def infer(self, x: Tensor, rois: Tensor) -> Tensor:
        require(
            len(self.pooled_shape) == 2 and min(self.pooled_shape) > 0,
            "pooled_shape must be 2 positive numbers",
        )
        return x.with_shape((shaped(rois, "rois", 2)[0], shaped(x, "the input", 4)[1], *self.pooled_shape))
