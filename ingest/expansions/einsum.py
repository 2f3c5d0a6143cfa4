"""The expansion of Einsum into matrix products."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

from ingest import ops
from ingest.expansions.steps import Table, half_in_float32, reshaped, with_rank
from ingest.ir import Dim, Node
from ingest.ops.emitting import known_rank
from ingest.tracing.numpy_api.shapes import stretched
from ingest.tracing.traced import Traced

_FIRST_SPARE_LABEL = 0x100


class _Term(NamedTuple):
    """A tensor with a letter for each axis."""

    tensor: Any
    labels: str

    def dim(self, label: str) -> Dim:
        return cast(Dim, self.tensor.value.shape[self.labels.index(label)])

    def sizes(self, labels: str) -> list[Any]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def without_repeats(self) -> "_Term":
        """With the diagonal of any two axes that share a letter: every (n + 1)th of their n * n elements."""
        label = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if label is None:
            return self
        pair = [self.labels.index(label), self.labels.rindex(label)]
        x = self.tensor.transpose([*(axis for axis in range(len(self.labels)) if axis not in pair), *pair])
        *others, n, _ = x.shape
        diagonal = reshaped(
            ops.Slice()(reshaped(x, [*others, n * n]), [0], [n * n], [-1], [n + 1]), [*others, n]
        )
        rest = "".join(letter for axis, letter in enumerate(self.labels) if axis not in pair)
        return _Term(diagonal, rest + label).without_repeats()

    def summed_to(self, kept: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        is_trivial = all(self.dim(self.labels[axis]) == 1 for axis in axes)
        drop = ops.Squeeze() if is_trivial else ops.ReduceSum(keepdims=False)
        return _Term(drop(self.tensor, axes) if axes else self.tensor, _among(self.labels, kept))

    def ordered(self, labels: str) -> Any:
        return self.tensor.transpose([*map(self.labels.index, labels)]) if labels else self.tensor

    def as_matrices(self, batch: str, rows: str, columns: str) -> Any:
        sides = (math.prod(self.sizes(side)) for side in (rows, columns))
        return reshaped(self.ordered(batch + rows + columns), [*self.sizes(batch), *sides])


def _among(labels: str, kept: Collection[str]) -> str:
    return "".join(label for label in labels if label in kept)


def einsum(node: Node, *inputs: Traced) -> Any:
    """The terms are multiplied from left to right. A label is summed over once no later term has it."""
    (left, *others), result = _with_letters(cast(ops.Einsum, node.op), inputs)
    if others and (wide := half_in_float32(node, *inputs)) is not None:
        is_one_product = len(others) == 1 and {*left.labels} ^ {*others[0].labels} <= {*result}
        if not is_one_product:  # a partial result may overflow
            return wide
    for index, right in enumerate(others, 1):
        left = _product(left, right, set(result).union(*(term.labels for term in others[index:])))
    return left.summed_to(result).ordered(result)


def _with_letters(op: ops.Einsum, inputs: Sequence[Traced]) -> tuple[list[_Term], str]:
    """The inputs and the output's labels, with letters in place of each `...`."""
    written, result = op.terms()
    terms, longest = [], ""
    for x, labels in zip(inputs, written, strict=True):
        if "..." in labels:
            count = known_rank(x.value) - len(labels) + 3
            batch = "".join(chr(_FIRST_SPARE_LABEL + axis) for axis in reversed(range(count)))
            labels, longest = labels.replace("...", batch), max(longest, batch, key=len)
        terms.append(_Term(with_rank(x, len(labels)), labels).without_repeats())
    return terms, result.replace("...", longest)


def _product(a: _Term, b: _Term, kept: set[str]) -> _Term:
    """The product of two terms, summed over all labels but those that are `kept`."""
    # An axis that is broadcast need not be multiplied out before it is summed.
    shared = {label for label in a.labels if label in b.labels and (a.dim(label) == 1) == (b.dim(label) == 1)}
    a, b = a.summed_to(kept | shared), b.summed_to(kept | shared)
    batch, inner = _among(a.labels, kept & {*b.labels}), _among(a.labels, shared - kept)
    rows, columns = _among(a.labels, {*a.labels} - {*b.labels}), _among(b.labels, {*b.labels} - {*a.labels})
    left, right = stretched(a.tensor, b.tensor, ((a.labels.index(k), b.labels.index(k)) for k in inner))
    multiply = ops.MatMul() if inner else ops.Mul()
    product = multiply(
        _Term(left, a.labels).as_matrices(batch, rows, inner),
        _Term(right, b.labels).as_matrices(batch, inner, columns),
    )
    sizes = [*product.shape[:-2], *a.sizes(rows), *b.sizes(columns)]
    return _Term(reshaped(product, sizes), batch + rows + columns)


TABLE: Table = {ops.Einsum: einsum}
