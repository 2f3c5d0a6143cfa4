"""Matrix products and determinants."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ingest.ir import OMITTED, Dim, DType, Shape, Value, dims
from ingest.ir.dtypes import Array
from ingest.ops import emitting
from ingest.ops.base import Draft, Inexpressible, InvalidNode, Op, SameDtype, Tensor
from ingest.ops.rules import broadcast_shapes, common_dtype, require, same_dim, shaped

__all__ = ["Det", "Einsum", "Gemm", "GroupedMatMul", "MatMul", "MatMulInteger", "QLinearMatMul"]

_MOST_PRODUCTS = 1 << 24  # a small result can still take long to compute
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def product_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """The shape of NumPy's `matmul`."""
    require(a != () and b != (), "a matrix product takes no scalar")
    if a is None or b is None:
        return None
    same_dim(a[-1], b[-2] if len(b) > 1 else b[0], "the inner dims")
    return broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def swapped(shape: Shape, swap: bool) -> Shape:
    """`shape` with its last two dims exchanged, if `swap`."""
    return shape[:-2] + shape[-2:][::-1] if swap else shape


def _settle_transposes(node: Draft) -> None:
    """Any number but 0 asks for a transpose."""
    for name in ("transA", "transB"):
        if isinstance(node.attributes.get(name), int):
            node.attributes[name] = node.attributes[name] != 0


def _widened(x: Array) -> Array:
    """Runtimes add up half floats in single precision."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _product(a: Array, b: Array) -> Array | None:
    shape = product_shape(a.shape, b.shape) or ()
    if not dims.at_most(dims.product(shape) * a.shape[-1], _MOST_PRODUCTS):
        return None
    return np.asarray(_widened(a) @ _widened(b))


class RowProduct(Op):
    """An operator that gives, as each element, a product of one row of its first input with some column."""

    def macs(self, a: Tensor, *rest: Any) -> Dim:
        result: Tensor = self.infer(a, *rest)
        return result.count * a.shape[-1]


class MatMul(RowProduct):
    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(common_dtype(a, b), product_shape(a.dims, b.dims))

    def fold(self, a: Array, b: Array) -> Array | None:
        return _product(a, b)


class MatMulInteger(RowProduct):
    def infer(
        self, a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
    ) -> Tensor:
        return Tensor(DType.INT32, product_shape(a.dims, b.dims))


class QLinearMatMul(RowProduct):
    def infer(
        self,
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor,
        y_scale: Tensor,
        y_zero_point: Tensor,
    ) -> Tensor:
        return y_zero_point.with_shape(product_shape(a.dims, b.dims))


class Gemm(SameDtype):
    alpha: float = 1.0
    beta: float = 1.0
    transA: bool = False
    transB: bool = False

    def infer(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        right = swapped(shaped(b, "B", 2), self.transB)
        shape = product_shape(swapped(a.shape, self.transA), right) or ()
        if c is not None and c.dims is not None:
            require(c.rank <= len(shape), f"C has rank {c.rank}, and the product only {len(shape)}")
            for size, wanted in zip(reversed(c.dims), reversed(shape), strict=False):
                if isinstance(size, int) and size != 1:
                    same_dim(size, wanted, "the dims of C and the product")
        return Tensor(common_dtype(a, b, c), shape)

    def macs(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Dim:
        return a.count * swapped(shaped(b, "B", 2), self.transB)[1]

    def fold(self, a: Array, b: Array, c: Array | None = None) -> Array | None:
        product = _product(a.mT if self.transA and a.ndim > 1 else a, b.T if self.transB else b)
        if product is None or (a.dtype.kind != "f" and (self.alpha, self.beta) != (1, 1)):
            return None
        scalar = product.dtype.type
        result: Array = product * scalar(self.alpha)
        return result if c is None or self.beta == 0 else result + c * scalar(self.beta)

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        _settle_transposes(node)
        node.attributes.pop("broadcast", None)
        if node.opset < 29:
            rank = node.input(0).rank
            require(rank in (None, 2), f"A must have rank 2, not {rank}")
        return None

    def lower(self, node: Draft) -> None:
        a = node.inputs[0]
        if node.opset < 29 and a.rank != 2 and (a.rank is not None or node.source_opset >= 29):
            raise Inexpressible("A must have rank 2")
        if node.opset < 11 and node.input(2) is OMITTED:
            node.set_input(2, node.emit.constant([0], emitting.known_dtype(a)))


class GroupedMatMul(RowProduct, SameDtype):
    transB: bool = False

    def infer(self, x: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, depth = shaped(x, "the input", 2)
        _, inner, columns = swapped(shaped(weights, "weights", 3), self.transB)
        tokens, selections = shaped(group_indices, "group_indices", 2)
        same_dim(depth, inner, "the inner dims")
        return x.with_shape(
            (same_dim(rows, tokens, "the rows of the input and the indices"), selections, columns)
        )

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        _settle_transposes(node)
        return None


class Det(SameDtype):
    def infer(self, x: Tensor) -> Tensor:
        require(x.rank >= 2, f"the input needs rank 2 or more, not {x.rank}")
        same_dim(x.shape[-2], x.shape[-1], "the rows and the columns")
        return x.with_shape(x.shape[:-2])


def _labels(term: str) -> tuple[str, bool, str]:
    """The labels before an ellipsis, whether there is one, and the labels after it."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise InvalidNode(f"{term!r} is no term of an equation")
    return match[1], bool(match[2]), match[3]


def _sizes_by_label(term: str, operand: Tensor) -> dict[str, Shape]:
    """The dims behind each label, with those of an ellipsis under "."."""
    head, _, tail = _labels(term)
    end = operand.rank - len(tail)
    named = zip(head + tail, operand.shape[: len(head)] + operand.shape[end:], strict=True)
    return {".": operand.shape[len(head) : end]} | {label: (size,) for label, size in named}


class Einsum(SameDtype):
    equation: str

    def terms(self) -> tuple[list[str], str]:
        """Those of the inputs, and that of the output, which may be implied."""
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        single = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
        return left.split(","), right if arrow else "..." + "".join(single)

    def infer(self, *operands: Tensor) -> Tensor:
        terms, right = self.terms()
        require(
            len(terms) == len(operands), f"the equation has {len(terms)} terms for {len(operands)} inputs"
        )
        sizes: dict[str, Dim] = {}
        batch: Shape = ()
        for term, operand in zip(terms, operands, strict=True):
            head, ellipsis, tail = _labels(term)
            shape = (
                operand.shape if ellipsis else shaped(operand, f"the input for {term!r}", len(head + tail))
            )
            end = len(shape) - len(tail)
            require(end >= len(head), f"the term {term!r} has more labels than its input has dims")
            batch = broadcast_shapes(batch, shape[len(head) : end])
            for label, size in zip(head + tail, shape[: len(head)] + shape[end:], strict=True):
                (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
        head, ellipsis, tail = _labels(right)
        require(set(head + tail) <= sizes.keys(), "the output has a label that no input has")
        middle = batch if ellipsis else ()
        return Tensor(
            common_dtype(*operands), (*map(sizes.__getitem__, head), *middle, *map(sizes.__getitem__, tail))
        )

    def macs(self, *operands: Tensor) -> Dim:
        """Operands are multiplied from left to right, each summed first over the labels that it alone has."""
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        wanted = set(right) if arrow else {label for label in left if left.count(label) == 1} | {"."}
        so_far, *rest = map(_sizes_by_label, left.split(","), operands)
        total: Dim = 0
        for index, sizes in enumerate(rest):
            needed = wanted.union(*rest[index + 1 :])
            step = {
                label: broadcast_shapes(so_far.get(label, ()), sizes.get(label, ()))
                for label in (needed & (so_far.keys() | sizes.keys())) | (so_far.keys() & sizes.keys())
            }
            total += dims.product(size for shape in step.values() for size in shape)
            so_far = {label: shape for label, shape in step.items() if label in needed}
        return total

    def fold(self, *operands: Array) -> Array | None:
        if math.prod(operand.size for operand in operands) > _MOST_PRODUCTS:
            return None
        try:
            return np.asarray(np.einsum(self.equation.replace(" ", ""), *map(_widened, operands)))
        except ValueError:  # NumPy sums over no ellipsis, and broadcasts no label within one term
            return None
