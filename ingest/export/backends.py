"""A back end's operators as the target of a lowering."""

from __future__ import annotations

from collections.abc import Callable

from ingest import ops
from ingest.export.lowering import Obstacle, lower
from ingest.export.target import Form, Target, named_outputs
from ingest.ir import Graph, Node
from ingest.ir.operator import Operator
from ingest.ops.base import Inexpressible
from ingest.phases.builder import Builder
from ingest.phases.copier import names_in
from ingest.phases.edits import checked
from ingest.phases.inference import input_facts
from ingest.phases.refinement import refine_nodes


def for_back_end(graph: Graph, is_supported: Callable[[Operator], bool]) -> tuple[Graph, list[Obstacle]]:
    lowered, obstacles = lower(graph if graph.captures else checked(graph), BackEnd(is_supported))
    if not obstacles:
        _refine(lowered)
    return lowered, obstacles


def _refine(graph: Graph) -> None:
    """Give the steps of expansions the one form that the other nodes have."""
    if not graph.fault:
        refine_nodes(graph.nodes, Builder(taken_names=names_in(graph)))
        for node in graph.nodes:
            for subgraph in node.op.subgraphs():
                _refine(subgraph)


class BackEnd(Target):
    """The operators that a back end has, as the target of a lowering."""

    def __init__(self, is_supported: Callable[[Operator], bool]) -> None:
        self._is_supported = is_supported

    def express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form:
        op = node.op
        if not self._is_supported(op) and isinstance(op, ops.Op) and not in_faulty_branch:
            op = op.refine(*input_facts(op, node.inputs))  # a body's Conv may be a Conv1d
        if not self._is_supported(op):
            raise Inexpressible("the back end lacks it")
        return Form(op, node.inputs, named_outputs(node))
