"""Which of a node's inputs are weights, and what their axes mean to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

from ingest import ops
from ingest.check.layers import readers
from ingest.ir import DType, Graph, Node, TensorData, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ops import Op, Tensor
from ingest.ops.recurrent import Recurrent

_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
_LAYOUT_OPS = (ops.Reshape, ops.Transpose, ops.Concat, ops.Unsqueeze, ops.Expand, ops.Cast)


class Role(NamedTuple):
    """What a weight that can be quantised is to the node that reads it."""

    kind: Literal["matrix", "table", "other"]
    """Only a matrix can have 4 bits. The others are convolutions' kernels and the like."""
    channel: int
    """The axis along which the node's results lie."""
    inner: int
    """An axis that it sums over, or along which a table's row lies."""


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """The graph and its subgraphs, but for branches that cannot run."""
    yield graph
    for inner in (inner for node in graph.nodes for inner in node.op.subgraphs() if not inner.fault):
        yield from graphs_in(inner)


def widened_from(value: Value) -> Value:
    """The float16 value of which `value` is a Cast to float32, or else `value` itself."""
    node = value.producer
    if node and isinstance(node.op, ops.Cast) and value.dtype is DType.FLOAT32:
        return node.inputs[0] if node.inputs[0].dtype is DType.FLOAT16 else value
    return value


def weight_behind(value: Value) -> TensorData | None:
    """The large float tensor that `value` is. A variant with float16 weights has each behind a Cast."""
    data = widened_from(value).data
    return data if data is not None and data.dtype in _FLOATS and data.nbytes > INLINE_BYTES else None


def is_parameter(node: Node, index: int, data: TensorData) -> bool:
    """Whether the node reads `data` as parameters, and not as scales, masks or positions."""
    op = cast(Op, node.op)
    return not op.is_opaque and op.parameter_count(index, Tensor(data.dtype, data.shape)) > 0


def role_of(node: Node, index: int, rank: int, steps: int = 4) -> Role | None:
    """The role of a weight of this rank as the node's input `index`. None if it is not one to quantise.

    A layer may be so many `steps` further on.
    """
    op, rows, columns = node.op, rank - 2, rank - 1
    if rank < 2:
        return None
    if isinstance(op, ops.MatMul | ops.Linear | ops.Gemm) and index < 2:
        sums_over_rows = (index == 1) != _is_transposed(node, index)
        return Role("matrix", columns, rows) if sums_over_rows else Role("matrix", rows, columns)
    if isinstance(op, ops.Conv | ops.ConvTranspose) and index == 1:
        return Role("other", 0, 1) if isinstance(op, ops.Conv) else Role("other", 1, 0)
    if isinstance(op, Recurrent) and index in (1, 2):
        return Role("matrix", rows, columns)
    if isinstance(op, ops.Gather) and index == 0:
        return Role("table", 0, columns) if op.axis % rank == 0 else Role("other", op.axis % rank, 0)
    if isinstance(op, ops.Einsum) or op.domain == "com.microsoft":
        return Role("other", 1, 0) if rank == 2 else Role("other", 0, 1)
    return _role_further_on(node, index, rank, steps - 1) if steps else None


def _role_further_on(node: Node, index: int, rank: int, steps: int) -> Role | None:
    """The role of a weight that this node only prepares for a layer, as a weight normalisation does."""
    op = node.op
    is_scaled = isinstance(op, ops.Mul | ops.Div) and node.outputs[0].shape == node.inputs[index].shape
    if not (is_scaled or (index == 0 and isinstance(op, ops.Cast | ops.Slice | ops.Split | ops.Transpose))):
        return None
    axes = (op.perm or range(rank)[::-1]) if isinstance(op, ops.Transpose) else range(rank)
    roles = (role_of(reader, at, rank, steps) for output in node.outputs for reader, at in readers(output))
    if (role := next(filter(None, roles), None)) is None:
        return None
    return Role("matrix" if role.kind == "matrix" else "other", axes[role.channel], axes[role.inner])


def _is_transposed(node: Node, index: int) -> bool:
    if isinstance(node.op, ops.Gemm):
        return node.op.transB if index else node.op.transA
    return isinstance(node.op, ops.Linear) and index == 1 and node.op.layout == "out_in"


def is_dense_layer(node: Node) -> bool:
    """Whether the node multiplies the rows of a computed value by a weight that is one matrix."""
    if not isinstance(node.op, ops.MatMul | ops.Linear | ops.Gemm) or _is_transposed(node, 0):
        return False
    x, weight = node.inputs[:2]
    return weight_behind(weight) is not None and weight.rank == 2 and x.dtype in _FLOATS and not x.is_constant


def value_projections(nodes: list[Node]) -> set[Node]:
    """The nodes whose whole results an attention averages, which passes their errors on undamped."""
    found, seen = set[Node](), set[Node]()
    waiting = [node.inputs[2] for node in nodes if isinstance(node.op, ops.Attention)]
    while waiting:
        if (node := waiting.pop().producer) is not None and node not in seen:
            seen.add(node)
            if isinstance(node.op, _LAYOUT_OPS):
                waiting += [value for value in node.inputs if value.dtype.is_float]
            elif is_dense_layer(node):
                found.add(node)
    return found
