"""Tells whether graphs would export in a dialect, by the export's own steps up to the writing."""

from collections.abc import Sequence
from typing import NamedTuple

from ingest import ops
from ingest.errors import Code, tolerating
from ingest.export.barriers import add_barriers
from ingest.export.lowering import Obstacle
from ingest.export.opsets import Lowered, Search
from ingest.ir import Graph
from ingest.options import LOWEST_CHOSEN_OPSET, Dialect


class Verdict(NamedTuple):
    """What an export of some graphs in one dialect would come to."""

    fits: bool
    missing: list[str]
    """The operators for whose lack it would be refused."""
    lowest_opset: int | None
    """The lowest that holds them all, with the rest of the dialect as it is."""


def verdict_on(graphs: Sequence[Graph], dialect: Dialect) -> Verdict:
    searches = [Search(graph, dialect) for graph in graphs]
    refusals = [missing for missing in map(_refusal, searches) if missing is not None]
    return Verdict(not refusals, sorted(set[str]().union(*refusals)), _lowest_opset(searches))


def would_export(graphs: Sequence[Graph], dialect: Dialect) -> bool:
    """Whether all graphs would export. Quicker than `verdict_on`, which also finds the lowest opset."""
    return all(_refusal(Search(graph, dialect)) is None for graph in graphs)


def _refusal(search: Search) -> set[str] | None:
    """The missing operators, or None if the graph fits."""
    if (found := search.asked_for()) is None:
        return {name for obstacle in search.obstacles for name in _missing(obstacle, search.dialect)}
    return None if _takes_barriers(search, found) else {"Max"}


def _missing(obstacle: Obstacle, dialect: Dialect) -> list[str]:
    """The node's operator. If that is listed already or cannot be, those that it would be written as."""
    is_coalesced = isinstance(obstacle.node.op, ops.Linear | ops.CoalescedAttention)
    is_listed = obstacle.operator in (dialect.operators or ())
    return [*obstacle.lacking] if is_coalesced or is_listed else [obstacle.operator]


def _takes_barriers(search: Search, found: Lowered) -> bool:
    with tolerating(Code.UNSUPPORTED):
        add_barriers(found.graph, search.graph, found.opsets[""], search.dialect.operators)
        return True
    return False


def _lowest_opset(searches: list[Search]) -> int | None:
    def holds(search: Search, opset: int) -> bool:
        return (found := search.first_of([opset])) is not None and _takes_barriers(search, found)

    for opset in range(LOWEST_CHOSEN_OPSET, min(search.newest for search in searches) + 1):
        # A graph with a known obstacle is quick to refuse, which saves lowering the others.
        if all(holds(search, opset) for search in sorted(searches, key=lambda search: not search.obstacles)):
            return opset
    return None
