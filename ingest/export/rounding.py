"""Keeps onnxruntime rounding the export of a dynamically quantised model as it rounds the source.

DynamicQuantizeLinear turns a difference in the last bit into a whole step. An export states more shapes and
constants than its source, which lets the optimiser make two more fusions that change last bits. Each is
prevented here without adding a node, where the source is known not to get it.
"""

from __future__ import annotations

import numpy as np

from ingest import ops
from ingest.export.barriers import is_centred, kind_of
from ingest.export.splicing import replace_input
from ingest.ir import Graph, MemoryData, Node, TensorType, Value

_SCALING = ("Mul", "Div")


def keep_rounding(lowered: Graph, given: Graph) -> set[Value]:
    """Edit `lowered`, the copy of `given`, and return the values whose dims need another spelling."""
    nodes = [*lowered.walk()]
    if "DynamicQuantizeLinear" not in map(kind_of, nodes):
        return set()
    scaled = {name for node in given.walk() for name in _scaled_at_run_time(node)}
    for node in nodes:
        if kind_of(node) in _SCALING and node.outputs[0].name in scaled:
            _spread_factor(node)
    return {node.inputs[0] for node in filter(_is_unmatched_residual, nodes) if node.inputs[0].producer}


def _scaled_at_run_time(node: Node) -> list[str]:
    """The values within an attention that the source multiplied by a factor computed from a shape."""
    if not (isinstance(node.op, ops.CoalescedAttention) and node.op.computed_scale and node.notes):
        return []
    return [step.output for step in node.notes.absorbed if step.op_type in _SCALING]


def _spread_factor(node: Node) -> None:
    """Repeat the factor along a static axis. The optimiser merges only a single number into a MatMul."""
    x, factor = node.inputs
    sizes = [(size, after) for after, size in enumerate((x.shape or ())[::-1]) if isinstance(size, int)]
    size, after = min(((size, after) for size, after in sizes if size > 1), default=(0, 0))
    if size and factor.shape == () and factor.is_constant:
        repeated = MemoryData.of(np.full([size] + [1] * after, factor.numpy()))
        replace_input(node, factor, Value.constant(factor.name, repeated))


def _is_unmatched_residual(node: Node) -> bool:
    """Whether it is an Add before a layer normalisation, whose terms the source does not declare alike.

    The optimiser fuses the two into SkipLayerNormalization only if it has the same dims for both terms. Dims
    that the source's declarations lack are taken to be beyond its inference too.
    """
    if kind_of(node) != "Add" or len(node.inputs) != 2:
        return False
    total = node.outputs[0]
    if not is_centred(total) and "LayerNormalization" not in map(kind_of, total.users):
        return False
    a, b = (value.declared if value.producer else value.type for value in node.inputs)
    return isinstance(a, TensorType) and isinstance(b, TensorType) and (a != b or a.shape is None)
