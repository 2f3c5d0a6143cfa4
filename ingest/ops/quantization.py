"""Quantisation and bit packing. None of these is folded, so that weights stay as small as they came."""

from ingest.ir import DType, dims
from ingest.ops.base import InvalidNode, Op, Param, Tensor
from ingest.ops.operands import given_size
from ingest.ops.rules import normal_axis, replaced, require

__all__ = [
    "DequantizeLinear",
    "DequantizePacked",
    "DynamicQuantizeLinear",
    "Pack",
    "QuantizeLinear",
    "Unpack",
]


class _Linear(Op):
    axis: int = 1
    block_size: int = 0
    output_dtype: DType = DType.UNDEFINED


class QuantizeLinear(_Linear):
    saturate: bool = True
    precision: DType = DType.UNDEFINED

    def infer(self, x: Tensor, y_scale: Tensor, y_zero_point: Tensor | None = None) -> Tensor:
        return x.with_dtype(self.output_dtype or (y_zero_point.dtype if y_zero_point else DType.UINT8))


class DequantizeLinear(_Linear):
    def infer(self, x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None = None) -> Tensor:
        return x.with_dtype(self.output_dtype or x_scale.dtype)


class DynamicQuantizeLinear(Op):
    def infer(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.with_dtype(DType.UINT8), Tensor(DType.FLOAT32, ()), Tensor(DType.UINT8, ())


class DequantizePacked(Op):
    format: str
    shape: tuple[int, ...]
    output_dtype: DType = DType.FLOAT32

    def infer(self, x: Tensor) -> Tensor:
        require(self.shape and min(self.shape) >= 0, "shape must hold sizes, and at least one")
        return Tensor(self.output_dtype, self.shape)


class _Packing(Op):
    axis: int = -1
    bits: int | None = None
    radix: int | None = None
    group_size: int | None = None

    def group(self) -> tuple[int, int]:
        """How many codes are stored together, and in how many bits."""
        match self.bits, self.radix, self.group_size:
            case int(bits), None, None if 1 <= bits <= 8:
                return 1, bits
            case None, int(radix), int(size) if 2 <= radix <= 256 and 0 < size < 63 and radix**size < 2**63:
                return size, (radix**size - 1).bit_length()
        raise InvalidNode("it needs either bits from 1 to 8, or a radix and a group_size that fit 63 bits")


class Pack(_Packing):
    output_type: DType = DType.UINT8

    def infer(self, x: Tensor) -> Tensor:
        require(self.output_type in (DType.UINT8, DType.UINT32), "output_type must be uint8 or uint32")
        codes, width = self.group()
        groups = dims.ceil_divide(x.shape[normal_axis(self.axis, x.rank)], codes)
        words = dims.ceil_divide(groups * width, self.output_type.bits)
        return Tensor(self.output_type, replaced(x.shape, self.axis, words))

    def unranked(self, x: Tensor) -> Tensor:
        return Tensor(self.output_type)


class Unpack(_Packing):
    def infer(self, x: Tensor, count: Param) -> Tensor:
        self.group()
        return Tensor(DType.UINT8, replaced(x.shape, self.axis, given_size(count, "count")))

    def unranked(self, x: Tensor, count: Tensor) -> Tensor:
        return Tensor(DType.UINT8)
