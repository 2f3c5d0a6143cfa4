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
        if (rows := [*_row_counts(value)]) and all(rows):
            found[value.name] = min(*rows, np.iinfo(value.dtype.numpy).max)
    return found


def _row_counts(indices: Value) -> Iterator[int]:
    """The rows of each table that `indices` reach, and 0 for any other node that computes with them."""
    waiting = [indices]
    while waiting:
        for node, index in readers(waiting.pop()):
            if isinstance(node.op, _PASSES_ON) and index == 0:
                waiting.append(node.outputs[0])
            elif isinstance(node.op, ops.Gather) and index == 1 and (table := node.inputs[0].data):
                yield table.shape[node.op.axis]
            elif not isinstance(node.op, _TAKES_ANY):
                yield 0


def readers(value: Value) -> Iterator[tuple[Node, int]]:
    """Each node that has `value` as an input, in subgraphs too, with the position of that input."""
    for node in value.users:
        yield from ((node, index) for index, read in enumerate(node.inputs) if read is value)
        for graph, outer in node.bindings():
            for inner, captured in zip(graph.captures, outer, strict=True):
                if captured is value:
                    yield from readers(inner)
