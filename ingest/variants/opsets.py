"""The opset at which a variant is written: the lowest that has its operators, from its parent's up."""

from collections.abc import Callable
from typing import TypeVar

from ingest import ops
from ingest.export.round_trip import at_first_opset
from ingest.ir import DType, Graph, Node
from ingest.options import LOWEST_CHOSEN_OPSET, Opset

OPSET_OF_BLOCKS = 21  # and of int4

_T = TypeVar("_T")


def at_lowest_opset(graph: Graph, write: Callable[[Opset], _T]) -> _T:
    """What `write` gives at the lowest opset that has the graph's operators, from its source's up."""
    source = graph.info.opsets.get("", 0)
    needed = max(map(_first_opset, graph.walk()), default=0)
    opsets: list[Opset] = ["source"] if needed <= source else []
    return at_first_opset([*opsets, max(needed, source, LOWEST_CHOSEN_OPSET), None], write)


def _first_opset(node: Node) -> int:
    """The lowest opset that has a node of a quantised variant, without writing it out. 0 for other nodes."""
    if isinstance(node.op, ops.DynamicQuantizeLinear):
        return 11
    if node.input(0).dtype is DType.INT4:
        return OPSET_OF_BLOCKS
    if not isinstance(node.op, ops.DequantizeLinear) or node.spelling:
        return 0
    scale = node.inputs[1]
    if node.op.block_size:
        return OPSET_OF_BLOCKS
    return 19 if scale.dtype is DType.FLOAT16 else 0 if scale.shape in ((), (1,)) else 13
