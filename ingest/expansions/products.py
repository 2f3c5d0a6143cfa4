"""Expansions of the matrix products and the determinant."""

import math
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.named_activations import activation
from ingest.expansions.steps import (
    HALF_FLOATS,
    Table,
    computed_as,
    converted,
    in_float32,
    like,
    repeated,
    reshaped,
    with_rank,
)
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_rank
from ingest.tracing.traced import Traced


def _swapped(x: Traced, swap: bool) -> Any:
    """`x` with its matrices transposed, if `swap`. A vector stays."""
    return x.mT if swap and known_rank(x.value) > 1 else x


def _scaled(x: Traced, factor: float) -> Any:
    return x if factor == 1 else x * like(x, factor)


def _fits_dtype(factor: float, x: Traced) -> bool:
    """Whether the integer dtype of `x` has this value."""
    return factor % 1 == 0 and np.iinfo(x.dtype).min <= factor <= np.iinfo(x.dtype).max


def linear(node: Node, x: Traced, weight: Traced, bias: Traced | None) -> Any:
    if cast(ops.Linear, node.op).layout == "out_in":
        weight = ops.Transpose(perm=(1, 0))(weight)
    product = ops.MatMul()(x, weight)
    return product if bias is None else ops.Add()(product, bias)


def gemm(node: Node, a: Traced, b: Traced, c: Traced | None) -> Any:
    op, dtype = cast(ops.Gemm, node.op), a.value.dtype
    if dtype in HALF_FLOATS and (op.alpha, op.beta) != (1, 1):  # only the scaled product need be in range
        return computed_as(DType.FLOAT32, op, a, b, c)
    if dtype.is_integer and not all(_fits_dtype(factor, a) for factor in (op.alpha, op.beta)):
        return computed_as(DType.FLOAT64, op, a, b, c)
    a, b = (
        with_rank(x, 2) if x.value.rank is None and swap else x
        for x, swap in ((a, op.transA), (b, op.transB))
    )
    y = _scaled(ops.MatMul()(_swapped(a, op.transA), _swapped(b, op.transB)), op.alpha)
    return y if c is None or op.beta == 0 else y + _scaled(c, op.beta)


def matmul(node: Node, a: Traced, b: Traced) -> Any:
    """With one matrix on the right, as a Gemm of all rows. onnxruntime has none for integers."""
    if a.value.rank is None or b.value.rank not in (1, 2) or not a.value.dtype.is_float:
        return None
    *batch, depth = a.shape
    y = ops.Gemm()(reshaped(a, [math.prod(batch), depth]), b if b.ndim == 2 else b[:, None])
    return reshaped(y, [*batch, *b.shape[1:]])


def matmul_by_conv(node: Node, a: Traced, b: Traced) -> Any:
    """With one static matrix on the right, as a Conv of images that have one pixel."""
    shape = b.value.shape or ()
    is_static = len(shape) == 2 and all(isinstance(size, int) and size for size in shape)
    if a.value.rank is None or not is_static or a.value.dtype not in (DType.FLOAT32, DType.FLOAT16):
        return None
    depth, columns = shape
    y = ops.Conv()(reshaped(a, [-1, depth, 1, 1]), reshaped(b.T, [columns, depth, 1, 1]))
    return reshaped(y, [*a.shape[:-1], columns])


def grouped(node: Node, x: Traced, weights: Traced, groups: Traced, bias: Traced | None) -> Any:
    """Every row meets every group's matrix, since ONNX's body copies a whole matrix for each selection."""
    products = x @ _swapped(weights, cast(ops.GroupedMatMul, node.op).transB)
    count, rows, columns = products.shape
    places = converted(groups, DType.INT64) * rows + ops.Range()(0, rows, 1)[:, None]
    y = ops.Gather()(reshaped(products, [count * rows, columns]), places)
    return y if bias is None else y + ops.Gather()(bias, groups)


@in_float32
def determinant(node: Node, x: Traced) -> Any:
    """Gaussian elimination with partial pivoting. Each step drops a row and a column."""
    axis = known_rank(x.value) - 2

    def step(_: Any, a: Traced, product: Traced) -> list[Any]:
        best = ops.ArgMax(axis=axis)(abs(a[..., :1]))
        row = ops.GatherElements(axis=axis)(a, ops.Expand()(best, [a.shape[-1]]))
        others = ops.Where()(ops.Range()(1, a.shape[-1], 1)[:, None] == best, a[..., :1, :], a[..., 1:, :])
        pivot = row[..., :1]
        factors = others[..., :1] / ops.Where()(pivot == 0, like(x, 1), pivot)
        return [others[..., 1:] - factors * row[..., 1:], product * ops.Where()(best == 0, pivot, -pivot)]

    _, product = repeated(x.shape[-1], step, x, ops.Expand()(like(x, 1), [*x.shape[:-2], 1, 1]))
    return reshaped(product, x.shape[:-2])


@in_float32
def fused_matmul(node: Node, a: Any, b: Any) -> Any:
    op = cast(microsoft.FusedMatMul, node.op)
    a, b = (
        np.moveaxis(x, 0, -2) if moves and x.ndim > 2 else x
        for x, moves in ((a, op.transBatchA), (b, op.transBatchB))
    )
    return _scaled(ops.MatMul()(_swapped(a, op.transA), _swapped(b, op.transB)), op.alpha)


def fused_gemm(node: Node, a: Traced, b: Traced, c: Traced | None) -> Any:
    op = cast(microsoft.FusedGemm, node.op)
    y = ops.Gemm(alpha=op.alpha, beta=op.beta, transA=op.transA, transB=op.transB)(a, b, c)
    second = op.activation_gamma if op.activation == "Selu" else op.activation_beta
    parameters = (iter(() if given is None else [given]) for given in (op.activation_alpha, second))
    return activation(op.activation, *parameters)(y) if op.activation else y


def gemm_gelu(node: Node, x: Traced, w: Traced, bias: Traced | None) -> Any:
    return ops.Gelu(approximate="tanh")(x @ w if bias is None else x @ w + bias)


def distances(node: Node, a: Traced, b: Traced) -> Any:
    """`|a|² + |b|² - 2ab`, as onnxruntime has it. Rounding can make that negative."""
    metric, squares = cast(microsoft.CDist, node.op).metric, ops.ReduceSumSquare()
    if metric not in ("euclidean", "sqeuclidean"):
        raise Inexpressible(f"the metric {metric!r} is unknown")
    y = abs(ops.Gemm(alpha=-2.0, transB=True)(a, b, squares(a, [1]) + squares(b, [1]).T))
    return ops.Sqrt()(y) if metric == "euclidean" else y


TABLE: Table = {
    ops.Linear: linear,
    ops.Gemm: gemm,
    ops.MatMul: (matmul, matmul_by_conv),
    ops.GroupedMatMul: grouped,
    ops.Det: determinant,
    microsoft.FusedMatMul: fused_matmul,
    microsoft.FusedGemm: fused_gemm,
    microsoft.GemmFastGelu: gemm_gelu,
    microsoft.CDist: distances,
}
