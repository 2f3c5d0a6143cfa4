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
    general = {
        cls
        for cls in {type(node.op) for node in graph.nodes}
        if getattr(cls, "refine", Op.refine) is not Op.refine
    }
    for node in graph.nodes if general else ():
        if type(op := node.op) in general and isinstance(op, Op):
            node.op, node.spelling = op.refine(*input_facts(op, node.inputs)), node.spelling
            if node.op is not op:
                builder.counts["remap"] += 1
