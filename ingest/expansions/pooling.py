"""Expansions of the pools."""

from typing import Any

from ingest import ops
from ingest.expansions.steps import Table, computed_as
from ingest.ir import DType, Node
from ingest.tracing.traced import Traced


def max_pool_of_bytes(node: Node, x: Traced) -> Any:
    takes_bytes = x.value.dtype in (DType.INT8, DType.UINT8) and len(node.outputs) == 1
    return computed_as(DType.FLOAT32, node.op, x) if takes_bytes else None


TABLE: Table = {ops.MaxPool: max_pool_of_bytes}
