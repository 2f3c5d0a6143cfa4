"""Chooses the opset of an export, or says why none holds its graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse

from ingest.errors import Code, IngestError, printable
from ingest.export.backends import BackEnd
from ingest.export.barriers import needs_more_barriers
from ingest.export.dialect_target import LOWEST_DEFAULT, DialectTarget, exclusion
from ingest.export.lowering import Obstacle, lower
from ingest.export.target import Target
from ingest.ir import Graph
from ingest.options import LOWEST_CHOSEN_OPSET, Dialect, checked_opset
from ingest.phases.context import NEWEST_OPSETS

_LOWEST_SOURCE = 7


def in_dialect(graph: Graph, dialect: Dialect) -> tuple[Graph, dict[str, int]]:
    """`graph` with each node opaque and as ONNX spells it, and the opset of each domain that it uses."""
    source = graph.info.opsets.get("", 0)
    newest = max(NEWEST_OPSETS[""], source)
    opset = checked_opset(dialect.opset, newest)
    is_raised = opset is None and _LOWEST_SOURCE <= source < LOWEST_DEFAULT
    if is_raised and needs_more_barriers(graph, source, LOWEST_DEFAULT):
        opset = "source"
    search, target_at = _Search(graph, dialect), partial(DialectTarget, graph, dialect)
    if isinstance(opset, int):
        last = target_at(opset)
    elif opset == "source" and source:
        last = target_at(source, trusts_source=True)
    else:
        versions = range(max(LOWEST_DEFAULT, source), newest + 1)
        if found := search.first(target_at(version, may_rise=True) for version in versions):
            return found
        last = target_at(versions[0], trusts_source=True)
    if (chosen := last.opsets[""]) < _LOWEST_SOURCE:
        problem = f"opset {source} cannot be written, since it is below {_LOWEST_SOURCE}"
    elif found := search.attempt(last):
        return found
    else:
        problem = f"opset {chosen} cannot hold {_listed(search.obstacles)}"
    # An operator has only rarely lost a dtype, so the lower opsets are tried last.
    others = sorted(range(LOWEST_CHOSEN_OPSET, newest + 1), key=lambda other: other <= chosen)
    obstacles, found = search.obstacles, search.first(map(target_at, others))
    advice = f"The lowest opset that would do is {found[1]['']}" if found else "No opset would do"
    if not found and dialect.operators is not None and _may_need_sizes(graph, obstacles):
        advice += ". Fixed sizes, from `derive --dim`, may need fewer operators"
    raise IngestError(Code.UNSUPPORTED, printable(f"{problem}. {advice}"))


class _Search:
    """Looks for an opset that holds a graph. One known obstacle is tried first, which is far quicker."""

    def __init__(self, graph: Graph, dialect: Dialect) -> None:
        self.obstacles: list[Obstacle] = []
        """Those of the last attempt."""
        self._graph = graph
        self._any_opset = BackEnd(lambda op: not exclusion(dialect, op))

    def attempt(self, target: DialectTarget) -> tuple[Graph, dict[str, int]] | None:
        lowered, self.obstacles = lower(self._graph, target)
        return None if self.obstacles else (lowered, dict(sorted(target.used.items())))

    def first(self, targets: Iterable[DialectTarget]) -> tuple[Graph, dict[str, int]] | None:
        """The result for the first target that holds the graph."""
        if self._is_stuck(self._any_opset):
            return None
        for target in filterfalse(self._is_stuck, targets):
            if (found := self.attempt(target)) or self._is_stuck(self._any_opset):
                return found
        return None

    def _is_stuck(self, target: Target) -> bool:
        """Whether the first obstacle of the last attempt is one for this target too."""
        return bool(self.obstacles and lower(self._graph, target, only=self.obstacles[0].node)[1])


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
