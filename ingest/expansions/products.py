"""Expansions of Linear and Einsum into matrix products."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ingest import ops
from ingest.expansions.steps import HALF_FLOATS, Table, computed_as, like, size_of
from ingest.ir import DType, Node
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_rank
from ingest.tracing.traced import Traced

_FIRST_SPARE_LABEL = 0x100


def linear(node: Node, x: Traced, weight: Traced, bias: Traced | None) -> Any:
    if cast(ops.Linear, node.op).layout == "out_in":
        weight = ops.Transpose(perm=(1, 0))(weight)
    product = ops.MatMul()(x, weight)
    return product if bias is None else ops.Add()(product, bias)


def gemm(node: Node, a: Traced, b: Traced, c: Traced | None) -> Any:
    op, dtype = cast(ops.Gemm, node.op), a.value.dtype
    if dtype in HALF_FLOATS and (op.alpha, op.beta) != (1, 1):  # only the scaled product need be in range
        return computed_as(DType.FLOAT32, op, a, b, c)
    if not dtype.is_float and (op.alpha % 1 or op.beta % 1):
        return computed_as(DType.FLOAT64, op, a, b, c)
    a = a.mT if op.transA and known_rank(a.value) > 1 else a
    y = _scaled(ops.MatMul()(a, ops.Transpose(perm=(1, 0))(b) if op.transB else b), op.alpha)
    return y if c is None or op.beta == 0 else y + _scaled(c, op.beta)


def _scaled(x: Traced, factor: float) -> Any:
    return x if factor == 1 else x * like(x, factor)


class _Term(NamedTuple):
    """A tensor with a different letter for each axis."""

    tensor: Traced
    labels: str

    def size(self, label: str) -> object:
        shape = self.tensor.value.shape
        return shape[self.labels.index(label)] if shape else object()

    def sizes(self, labels: str) -> Any:
        """Those of these axes, as a tensor."""
        return size_of(self.tensor, [*map(self.labels.index, labels)])

    def summed_to(self, kept: set[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = ops.ReduceSum(keepdims=False)(self.tensor, axes) if axes else self.tensor
        return _Term(tensor, "".join(label for label in self.labels if label in kept))

    def ordered(self, labels: str) -> Any:
        perm = tuple(map(self.labels.index, labels))
        return self.tensor if labels == self.labels else ops.Transpose(perm=perm)(self.tensor)

    def as_matrices(self, batch: str, rows: str, columns: str) -> Any:
        ordered = self.ordered(batch + rows + columns)
        if len(rows) == len(columns) == 1:
            return ordered
        sides = [ops.ReduceProd()(self.sizes(side)) if side else [1] for side in (rows, columns)]
        return ops.Reshape(allowzero=True)(ordered, ops.Concat(axis=0)(self.sizes(batch), *sides))


def einsum(node: Node, *inputs: Traced) -> Any:
    """As matrix products, from left to right."""
    (left, *others), result = _with_letters(cast(ops.Einsum, node.op), inputs)
    for index, right in enumerate(others, 1):
        left = _product(left, right, set(result).union(*(term.labels for term in others[index:])))
    return left.summed_to(set(result)).ordered(result)


def _with_letters(op: ops.Einsum, inputs: Sequence[Traced]) -> tuple[list[_Term], str]:
    """The inputs and the output's labels, with letters in place of each `...`."""
    written, result = op.terms()
    terms, longest = [], ""
    for x, labels in zip(inputs, written, strict=True):
        if "..." in labels:
            count = known_rank(x.value) - len(labels) + 3
            batch = "".join(chr(_FIRST_SPARE_LABEL + axis) for axis in reversed(range(count)))
            labels, longest = labels.replace("...", batch), max(longest, batch, key=len)
        if len(set(labels)) < len(labels):
            raise Inexpressible("it cannot take a diagonal")
        terms.append(_Term(x, labels))
    return terms, result.replace("...", longest)


def _product(a: _Term, b: _Term, kept: set[str]) -> _Term:
    """The product of two terms, summed over all labels but those that are `kept`."""
    a = a.summed_to(kept | set(b.labels))
    b = b.summed_to(kept | set(a.labels))
    batch = "".join(label for label in a.labels if label in b.labels and label in kept)
    inner = "".join(label for label in a.labels if label in b.labels and label not in kept)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    if any(a.size(label) != b.size(label) for label in inner):
        raise Inexpressible("the sizes that it sums over must be known to be equal")
    product = ops.MatMul()(a.as_matrices(batch, rows, inner), b.as_matrices(batch, inner, columns))
    if (len(rows), len(columns)) != (1, 1):
        leading = size_of(product, [*range(len(batch))])
        shape = ops.Concat(axis=0)(leading, a.sizes(rows), b.sizes(columns))
        product = ops.Reshape(allowzero=True)(product, shape)
    return _Term(product, batch + rows + columns)


TABLE: Table = {ops.Linear: linear, ops.Gemm: gemm, ops.Einsum: einsum}
