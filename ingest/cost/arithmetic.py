"""Multiply-accumulates, by the rules on the operators' classes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeAlias, cast

from ingest.ir import Dim, Expr, Graph, Node, dims
from ingest.ir.summary import qualified_name
from ingest.ops import If, InvalidNode, Op, catalog
from ingest.ops.base import NotKnown
from ingest.phases.inference import input_facts

Macs: TypeAlias = dict[str, Dim]
"""By operator."""


def live_bodies(node: Node) -> list[Graph]:
    """The subgraphs that can run."""
    bodies = node.op.subgraphs()
    if isinstance(node.op, If) and (condition := node.inputs[0].elements) in ((0,), (1,)):
        bodies = [node.op.then_branch if condition == (1,) else node.op.else_branch]
    return [body for body in bodies if not body.fault]


class MacCounter:
    """Counts a graph's multiply-accumulates by operator, and notes the nodes that it cannot count."""

    def __init__(self) -> None:
        self.gaps: Counter[tuple[str, str]] = Counter()
        """How many nodes were left out, by operator and reason."""
        self._built_in = set(catalog.built_in())

    def count(self, graph: Graph) -> Macs:
        terms: defaultdict[str, list[Dim]] = defaultdict(list)
        for node in graph.nodes:
            for name, macs in self._node(node).items():
                terms[name].append(macs)
        return {name: total for name, parts in terms.items() if (total := dims.total(parts)) != 0}

    def _node(self, node: Node) -> Macs:
        op = cast(Op, node.op)
        if isinstance(op, If):
            return self._dearer_branch(node, op)
        if type(op).macs is not Op.macs:
            macs = self._ask(op.macs, node)
            return (
                self._skip(node, "its sizes do not follow from the inputs' dims")
                if macs is None
                else {qualified_name(op): macs}
            )
        if type(op) not in self._built_in:
            return self._skip(node, "it is opaque" if op.is_opaque else "its class has no `macs`")
        once = [*map(self.count, live_bodies(node))]
        if not any(once):
            return {}
        if (runs := self._ask(op.runs, node)) is None:
            return self._skip(node, "its number of trips depends on data")
        return {name: runs * dims.total(body.get(name, 0) for body in once) for body in once for name in body}

    def _dearer_branch(self, node: Node, op: If) -> Macs:
        counts = [*map(self.count, live_bodies(node))] or [{}]
        totals = [dims.total(count.values()) for count in counts]
        most = dims.maximum(*totals)
        return counts[totals.index(most)] if most in totals else {qualified_name(op): most}

    def _ask(self, rule: Callable[..., Dim | None], node: Node) -> Dim | None:
        try:
            count = rule(*input_facts(cast(Op, node.op), node.inputs))
        except (NotKnown, InvalidNode):
            return None
        if isinstance(count, Expr):
            return count if dims.is_resolved(count) else None
        return None if count is None else int(count)

    def _skip(self, node: Node, reason: str) -> Macs:
        self.gaps[qualified_name(node.op), reason] += 1
        return {}
