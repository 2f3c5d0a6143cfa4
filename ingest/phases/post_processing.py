"""Post-processing: coalesce and simplify, then give the nodes that remain their one form."""

from ingest.ir import Graph
from ingest.phases.builder import Builder
from ingest.phases.refinement import refine_nodes
from ingest.phases.simplify import simplify


def post_process(graph: Graph, builder: Builder) -> None:
    if graph.fault:  # its types are incomplete, and it can never run
        return
    simplify(graph, builder)
    if "remap" in builder.passes and (changed := refine_nodes(graph.nodes, builder)):
        builder.counts["remap"] += changed
