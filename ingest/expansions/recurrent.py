"""Expansions of the recurrent layers."""

from typing import Any, cast

from ingest import ops
from ingest.expansions.steps import Table
from ingest.ir import Node
from ingest.tracing.traced import Traced


def batch_first(node: Node, *inputs: Traced | None) -> Any:
    """A recurrent layer with the batch first is the plain layer between Transposes."""
    op = cast(ops.RNN | ops.GRU | ops.LSTM, node.op)
    if not op.layout:
        return None
    swap, has_batch = ops.Transpose(perm=(1, 0, 2)), (0, 5, 6)  # X and the initial states
    turned = (swap(x) if x is not None and index in has_batch else x for index, x in enumerate(inputs))
    y, *states = op.replace(layout=0)(*turned, outputs=len(node.outputs))
    return [ops.Transpose(perm=(2, 0, 1, 3))(y), *map(swap, states)]


TABLE: Table = dict.fromkeys((ops.RNN, ops.GRU, ops.LSTM), batch_first)
