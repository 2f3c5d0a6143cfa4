"""The fully connected layer, which ONNX spells as Gemm or as MatMul and Add."""

from collections.abc import Sequence
from typing import Literal

from ingest.ir import Value
from ingest.ops.base import Draft, Inexpressible, Tensor
from ingest.ops.linalg import Gemm, RowProduct, product_shape, swapped
from ingest.ops.rules import common_dtype, shaped

__all__ = ["Linear"]

_GEMM_OF_ANY_RANK = 29


class Linear(RowProduct):
    """`x @ weight + bias` along the last axis of `x`, for a constant matrix and a constant vector."""

    ir_only = True

    layout: Literal["in_out", "out_in"]
    """The dims of the weight as it is stored: `in_out` as in MatMul, or `out_in` as in PyTorch."""

    def infer(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        matrix = swapped(shaped(weight, "the weight", 2), self.layout == "out_in")
        return Tensor(common_dtype(x, weight, bias), product_shape(x.dims, matrix))

    def lower(self, node: Draft) -> Sequence[Value]:
        x, weight, *bias = node.inputs
        is_turned = self.layout == "out_in"
        fits_gemm = x.rank == 2 or (x.rank is not None and node.opset >= _GEMM_OF_ANY_RANK)
        wants_gemm = (bias or is_turned) and not {"MatMul", "Transpose"} & {*node.absorbed}
        if fits_gemm and wants_gemm and weight.dtype.is_float:  # onnxruntime has no integer Gemm
            return [node.emit.add(Gemm(transB=is_turned), *node.inputs)]
        raise Inexpressible("ONNX has no such operator")
