"""Which subgraphs are built at the same time. That depends on the model alone, never on the workers."""

from collections import defaultdict
from typing import TypeAlias

from ingest.phases.ordering import SourceNode

WORTH_A_PROCESS = 200
"""Nodes in a subgraph from which another process repays sending it there. docs/benchmarks.md measures it."""
_MOST_TOGETHER = 32  # nodes: their subgraphs divide the model's budget


Wave: TypeAlias = tuple[list[SourceNode], list[SourceNode]]
"""Some nodes to convert in turn, and then independent ones with large subgraphs."""


def waves(nodes: list[SourceNode]) -> list[Wave]:
    """Sorted `nodes` in waves, or none if no subgraph is large."""
    large = {
        id(node)
        for node in nodes
        if node.subgraphs and any(names.nodes >= WORTH_A_PROCESS for _, names in node.subgraphs)
    }
    if not large:
        return []
    levels: dict[int, Wave] = defaultdict(lambda: ([], []))
    known_from: dict[str, int] = {}
    for node in nodes:
        level = max([known_from.get(name, 0) for name in node.reads() if name], default=0)
        is_large = id(node) in large
        levels[level][is_large].append(node)
        known_from |= dict.fromkeys(node.outputs, level + is_large)
    return [
        ([] if start else small, together[start : start + _MOST_TOGETHER])
        for _, (small, together) in sorted(levels.items())
        for start in range(0, len(together) or 1, _MOST_TOGETHER)
    ]
