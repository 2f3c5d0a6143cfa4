"""Post-processing: remap operators to their special kinds, then coalesce and simplify."""

from ingest.ir import Graph
from ingest.ops.base import Op
from ingest.phases.builder import Builder
from ingest.phases.inference import input_facts
from ingest.phases.simplify import simplify


def post_process(graph: Graph, builder: Builder) -> None:
    if graph.fault:  # its types are incomplete, and it can never run
        return
    if "remap" in builder.passes:
        _remap(graph, builder)
    simplify(graph, builder)


def _remap(graph: Graph, builder: Builder) -> None:
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Op) and type(op).refine is not Op.refine:
            node.op, node.spelling = op.refine(*input_facts(op, node.inputs)), node.spelling
            if node.op is not op:
                builder.counts["remap"] += 1
