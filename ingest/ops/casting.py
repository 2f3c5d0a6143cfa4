"""Changes of the element type."""

from typing import Any, Literal

import numpy as np

from ingest.ir import DType, Expr, dims
from ingest.ir.dtypes import Array
from ingest.ir.types import Element, Ratio
from ingest.ops import entries
from ingest.ops.base import Draft, Op, Tensor
from ingest.ops.elementwise import Pointwise
from ingest.ops.rules import require

__all__ = ["BitCast", "Cast", "CastLike"]

_EXACT_DIGITS = {DType.FLOAT32: 24, DType.FLOAT64: 53}
_OLD_NAMES = {"FLOAT": DType.FLOAT32, "DOUBLE": DType.FLOAT64}


class _Conversion(Op):
    saturate: bool = True
    round_mode: Literal["up", "down", "nearest"] = "up"

    def lower(self, node: Draft) -> None:
        """The attributes matter only to 8-bit floats."""
        to = node.attributes.get("to") or node.input(1).dtype
        if to and not (to.is_float and to.bits <= 8):
            node.attributes = {name: value for name, value in node.attributes.items() if name == "to"}


class Cast(_Conversion, Pointwise):
    to: DType

    def infer(self, x: Tensor) -> Tensor:
        require(self.to, "`to` names no element type")
        return x.with_dtype(self.to)

    def fold(self, x: Array) -> Array | None:
        if x.dtype.kind == "c":
            return None
        if x.dtype.kind == "f" and self.to.is_integer:
            limits, whole = np.iinfo(self.to.numpy), np.trunc(x.astype(np.float64))
            if not np.all((whole >= float(limits.min)) & (whole < float(limits.max + 1))):
                return None
        return x.astype(self.to.numpy)

    def entry(self, dtype: DType, x: Expr | Ratio | None) -> Element:
        if x is None or self.to is DType.FLOAT16:
            return None
        numerator = x.numerator if isinstance(x, Ratio) else x
        if self.to is DType.BOOL:
            return 1 - dims.equal(numerator, 0)
        # Sizes are taken to fit, but not what lies beyond the dtype's integers at every size.
        digits = _EXACT_DIGITS.get(self.to, self.to.bits - 1)
        if max(numerator.low, -numerator.high) >= 1 << digits:
            return None
        if entries.may_wrap(numerator, self.to):
            return None
        return entries.rounded(x, dims.truncate_divide) if self.to.is_integer else x

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        if node.opset < 6 and isinstance(name := node.attributes.get("to"), str):
            node.attributes["to"] = _OLD_NAMES.get(name.upper()) or DType.__members__.get(name.upper(), name)


class CastLike(_Conversion):
    def infer(self, x: Tensor, target_type: Tensor) -> Tensor:
        return x.with_dtype(target_type.dtype)

    def fold(self, x: Array, target_type: Array) -> Array | None:
        return Cast(to=DType.of(target_type.dtype)).fold(x)

    def elements(self, x: Tensor, target_type: Tensor) -> Any:
        return Cast(to=target_type.dtype).elements(x)


class BitCast(Op):
    to: DType

    def infer(self, x: Tensor) -> Tensor:
        require(self.to.bits, f"the bits of a tensor cannot be read as {self.to}")
        require(not x.dtype or x.dtype.bits == self.to.bits, f"{x.dtype} and {self.to} differ in width")
        return x.with_dtype(self.to)

    def fold(self, x: Array) -> Array | None:
        return None if self.to is DType.BOOL else x.view(self.to.numpy)
