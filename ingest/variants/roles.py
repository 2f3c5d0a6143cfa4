"""Which of a node's inputs are weights, and what their axes mean to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

from ingest import ops
from ingest.ir import DType, Graph, Node, TensorData, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ops import Op, Tensor
from ingest.ops.recurrent import Recurrent

_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
_KEEPS_ALL = (ops.Reshape, ops.Transpose, ops.Concat, ops.Unsqueeze, ops.Expand, ops.Cast)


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


def is_learned(node: Node, index: int, data: TensorData) -> bool:
    """Whether the node reads `data` as parameters, and not as scales, masks or positions."""
    return (
        not node.op.is_opaque and cast(Op, node.op).parameter_count(index, Tensor(data.dtype, data.shape)) > 0
    )


def role_of(node: Node, index: int, rank: int) -> Role | None:
    """The role of a weight of this rank as the node's input `index`. None if it is not one to quantise."""
    op, last = node.op, rank - 1
    if rank < 2:
        return None
    if isinstance(op, ops.MatMul | ops.Linear | ops.Gemm) and index < 2:
        return Role(
            "matrix", *((last - 1, last) if (index == 0) != _is_turned(node, index) else (last, last - 1))
        )
    if isinstance(op, ops.Conv | ops.ConvTranspose) and index == 1:
        return Role("other", 0, 1) if isinstance(op, ops.Conv) else Role("other", 1, 0)
    if isinstance(op, Recurrent) and index in (1, 2) and rank == 3:
        return Role("matrix", 1, 2)
    if isinstance(op, ops.Gather) and index == 0:
        return Role("table", 0, last) if op.axis % rank == 0 else Role("other", op.axis % rank, 0)
    if isinstance(op, ops.Transpose) and rank == 2 and op.perm != (0, 1):
        turned = node.outputs[0]
        roles = (
            role_of(user, user.inputs.index(turned), 2) for user in turned.users if turned in user.inputs
        )
        role = next(filter(None, roles), None)
        return role and Role("other" if role.kind == "table" else role.kind, role.inner, role.channel)
    if isinstance(op, ops.Einsum) or op.domain == "com.microsoft":
        return Role("other", 1, 0) if rank == 2 else Role("other", 0, 1)
    return None


def _is_turned(node: Node, index: int) -> bool:
    if isinstance(node.op, ops.Gemm):
        return node.op.transB if index else node.op.transA
    return isinstance(node.op, ops.Linear) and index == 1 and node.op.layout == "out_in"


def is_dense_layer(node: Node) -> bool:
    """Whether the node multiplies the rows of a computed value by a weight that is one matrix."""
    if not isinstance(node.op, ops.MatMul | ops.Linear | ops.Gemm) or _is_turned(node, 0):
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
            if isinstance(node.op, _KEEPS_ALL):
                waiting += [value for value in node.inputs if value.dtype.is_float]
            elif is_dense_layer(node):
                found.add(node)
    return found
