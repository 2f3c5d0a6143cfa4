"""Finalization: drop what is unused, and check what every consumer may rely on."""

from ingest.errors import Code, IngestError
from ingest.ir import OMITTED, Graph


def finalize(graph: Graph, *, drop_dead: bool = True) -> None:
    if drop_dead and (dropped := drop_dead_nodes(graph)):
        graph.passes["dead-code"] = graph.passes.get("dead-code", 0) + dropped
    graph.captures = [value for value in graph.captures if value.is_used]
    check_invariants(graph)


def drop_dead_nodes(graph: Graph) -> int:
    """Remove the nodes that no output needs, and count them."""
    live = []
    for node in reversed(graph.nodes):
        for value in node.outputs:
            if value.users or value.is_output:
                live.append(node)
                break
        else:
            node.detach()
    dropped = len(graph.nodes) - len(live)
    graph.nodes = live[::-1]
    return dropped


def check_invariants(graph: Graph) -> None:
    """Each value is defined once and before its uses, and knows its producer and users."""
    defined = {*graph.inputs, *graph.captures}
    for node in graph.nodes:
        for value in (*node.inputs, *node.captures) if node.captures else node.inputs:
            if value is not OMITTED and (
                node not in value.users or (value not in defined and value.data is None)
            ):
                raise _broken(f"{node!r} reads {value!r}, which is not defined or not linked")
        for value in node.outputs:
            if value is not OMITTED and (value in defined or value.producer is not node):
                raise _broken(f"{node!r} does not own {value!r}")
            defined.add(value)
    for value in graph.outputs:
        if not value.is_output or (value not in defined and value.data is None):
            raise _broken(f"the output {value!r} is not defined")


def _broken(problem: str) -> IngestError:
    return IngestError(Code.INTERNAL, f"the IR is inconsistent: {problem}")
