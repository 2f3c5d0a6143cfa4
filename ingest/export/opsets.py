"""Chooses the opset of an export, or says why none holds its graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from ingest.errors import Code, IngestError, printable
from ingest.export.backends import BackEnd
from ingest.export.barriers import needs_more_barriers
from ingest.export.dialect_target import LOWEST_DEFAULT, DialectTarget, exclusion
from ingest.export.lowering import Obstacle, lower
from ingest.export.target import Target
from ingest.ir import Graph, Node
from ingest.options import LOWEST_CHOSEN_OPSET, Dialect, checked_opset
from ingest.phases.context import NEWEST_OPSETS

_LOWEST_SOURCE = 7


class Lowered(NamedTuple):
    """A graph with each node opaque and as ONNX spells it, and the opset of each domain that it uses."""

    graph: Graph
    opsets: dict[str, int]


def in_dialect(graph: Graph, dialect: Dialect) -> Lowered:
    """The graph as an export writes it. If there is no such form, the error says which opset would do."""
    search = Search(graph, dialect)
    if found := search.asked_for():
        return found
    chosen, obstacles = search.chosen, search.obstacles
    if chosen < _LOWEST_SOURCE:
        problem = f"opset {chosen} cannot be written, since it is below {_LOWEST_SOURCE}"
    else:
        problem = f"opset {chosen} cannot hold {_listed(obstacles)}"
    # An operator has only rarely lost a dtype, so the lower opsets are tried last.
    others = sorted(range(LOWEST_CHOSEN_OPSET, search.newest + 1), key=lambda other: other <= chosen)
    found = search.first_of(others)
    advice = f"The lowest opset that would do is {found.opsets['']}" if found else "No opset would do"
    if not found and dialect.operators is not None and _may_need_sizes(graph, obstacles):
        advice += ". Fixed sizes, from `derive --dim`, may need fewer operators"
    raise IngestError(Code.UNSUPPORTED, printable(f"{problem}. {advice}"))


class Search:
    """Looks for an opset that holds a graph. One known obstacle is tried first, which is far quicker."""

    def __init__(self, graph: Graph, dialect: Dialect) -> None:
        self.graph, self.dialect = graph, dialect
        self.obstacles: list[Obstacle] = []
        """Those of the last attempt."""
        self.chosen = 0
        """The opset that has refused the graph, once `asked_for` has failed."""
        self._source = graph.info.opsets.get("", 0)
        self.newest = max(NEWEST_OPSETS[""], self._source)
        self._target_at = partial(DialectTarget, graph, dialect)
        self._any_opset = BackEnd(lambda op: not exclusion(dialect, op))
        self._hopeless: dict[Node, bool] = {}

    def asked_for(self) -> Lowered | None:
        """The graph at the dialect's opset, or if that has none, at the default one."""
        source, opset = self._source, checked_opset(self.dialect.opset, self.newest)
        is_raised = opset is None and _LOWEST_SOURCE <= source < LOWEST_DEFAULT
        if is_raised and needs_more_barriers(self.graph, source, LOWEST_DEFAULT):
            opset = "source"
        if isinstance(opset, int):
            last = self._target_at(opset)
        elif opset == "source" and source:
            last = self._target_at(source, trusts_source=True)
        else:
            versions = range(max(LOWEST_DEFAULT, source), self.newest + 1)
            if found := self._first(self._target_at(version, may_rise=True) for version in versions):
                return found
            last = self._target_at(versions[0], trusts_source=True)
        self.chosen = last.opsets[""]
        return None if self.chosen < _LOWEST_SOURCE else self._attempt(last)

    def first_of(self, opsets: Iterable[int]) -> Lowered | None:
        """The graph at the first of these opsets that holds it."""
        return self._first(map(self._target_at, opsets))

    def _attempt(self, target: DialectTarget) -> Lowered | None:
        lowered, self.obstacles = lower(self.graph, target)
        return None if self.obstacles else Lowered(lowered, dict(sorted(target.used.items())))

    def _first(self, targets: Iterable[DialectTarget]) -> Lowered | None:
        if self._is_hopeless():
            return None
        for target in filterfalse(self._is_stuck, targets):
            if (found := self._attempt(target)) or self._is_hopeless():
                return found
        return None

    def _is_hopeless(self) -> bool:
        """Whether the first obstacle of the last attempt is one at every opset."""
        if self.obstacles and (node := self.obstacles[0].node) not in self._hopeless:
            self._hopeless[node] = self._is_stuck(self._any_opset)
        return any(self._hopeless.values())

    def _is_stuck(self, target: Target) -> bool:
        """Whether the first obstacle of the last attempt is one for this target too."""
        return bool(self.obstacles and lower(self.graph, target, only=self.obstacles[0].node)[1])


def _may_need_sizes(graph: Graph, obstacles: list[Obstacle]) -> bool:
    """Whether the inputs have symbolic dims, and a Shape or an expansion has failed."""
    is_static = all(isinstance(dim, int) for value in graph.inputs for dim in value.shape or ())
    return not is_static and any(o.operator == "Shape" or o.operator not in o.lacking for o in obstacles)


def _listed(obstacles: list[Obstacle]) -> str:
    alike = defaultdict(list)
    for obstacle in obstacles:
        node = obstacle.node
        name = node.name or next((value.name for value in node.outputs if value.name), "")
        alike[obstacle.operator, _reason(obstacle)].append(name)
    return "; ".join(
        f"{operator} ({nodes[0]!r}{f' and {len(nodes) - 1} more' if nodes[1:] else ''}): {reason}"
        for (operator, reason), nodes in sorted(alike.items())
    )


def _reason(obstacle: Obstacle) -> str:
    if own := obstacle.lacking.get(obstacle.operator):
        return own
    by_reason = defaultdict(list)
    for operator, reason in sorted(obstacle.lacking.items()):
        by_reason[reason].append(operator)
    needs = (f"{', '.join(operators)} ({reason})" for reason, operators in by_reason.items())
    return f"written out, it needs {' and '.join(needs)}"
