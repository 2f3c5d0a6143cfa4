"""What a model's first layers need of its inputs, beyond what their types say."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ingest import ops
from ingest.ir import Dim, Expr, Graph, Node, Value

_PASSES_ON = (ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Identity, ops.Cast)
_TAKES_ANY = (ops.Shape, ops.Size, ops.Equal)


def layer_sizes(graph: Graph) -> dict[str, Dim]:
    """The named dims whose size a weight decides, such as an image's channels."""
    sizes: dict[str, Dim] = {}
    for node in graph.nodes:
        x, weight = node.input(0).shape, node.input(1).shape
        if x and weight and x[1:] and isinstance(node.op, ops.Conv):
            dim, size = x[1], weight[1] * node.op.group
        elif x and weight and isinstance(node.op, ops.Linear):
            dim, size = x[-1], weight[node.op.layout == "out_in"]
        else:
            continue
        if isinstance(dim, Expr) and dim.kind == "symbol" and isinstance(size, int):
            sizes[str(dim)] = size
    return sizes


def table_rows(graph: Graph) -> dict[str, int]:
    """For each input that only picks rows of tables, such as token ids, how many it may pick from."""
    found = {}
    for value in (value for value in graph.inputs if value.dtype.is_integer):
        rows = [_rows(node, read) for node, read in _readers(value) if not isinstance(node.op, _TAKES_ANY)]
        if rows and all(rows):
            found[value.name] = min(*rows, np.iinfo(value.dtype.numpy).max)
    return found


def _readers(value: Value) -> Iterator[tuple[Node, Value]]:
    """The nodes that compute with the elements of `value`, each with the value in which they reach it."""
    waiting = [value]
    while waiting:
        for node in (value := waiting.pop()).users:
            for graph, outer in node.bindings():
                waiting += [inner for inner, seen in zip(graph.captures, outer, strict=True) if seen is value]
            if isinstance(node.op, _PASSES_ON) and value not in node.inputs[1:]:
                waiting.append(node.outputs[0])
            elif value in node.inputs:
                yield node, value


def _rows(node: Node, indices: Value) -> int:
    """0 unless the node takes rows of a constant at these indices."""
    if isinstance(node.op, ops.Gather) and node.inputs[1] is indices and (table := node.inputs[0].data):
        return table.shape[node.op.axis]
    return 0
