"""Decides an If that squeezes a dim if it is 1, as PyTorch exports `x.squeeze(dim)` for a dynamic size.

Its branches differ in rank, so nothing after it would have one. But often a later node, such as an LSTM,
cannot run on the unsqueezed tensor. Every input that the model accepts then takes the branch that squeezes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ingest.ir import Value
from ingest.phases.builder import stand_in
from ingest.phases.ordering import SourceNode, subgraphs_of
from ingest.wire.proto import GraphProto, NodeProto, text

_MOST_TRIED = 256  # nodes after one If, those in subgraphs included, which keeps conversion linear

Trial: TypeAlias = Callable[[Sequence[SourceNode], dict[str, Value]], bool]
"""Says whether one of the nodes can never run on these values."""


class _Squeeze(NamedTuple):
    condition: bool
    """That under which the If squeezes."""
    operand: str
    """What its other branch passes on."""


class ConditionalSqueezes:
    """Looks ahead from such Ifs among the sorted `nodes` of one graph."""

    def __init__(self, nodes: Sequence[SourceNode], graph: GraphProto) -> None:
        self._nodes = nodes
        self._graph = graph

    def condition(self, node: SourceNode, scope: Mapping[str, Value], fails: Trial) -> bool | None:
        """The condition of this If for every input that the model accepts, if the later nodes prove one."""
        if (squeeze := _as_squeeze(node)) is None or squeeze.operand not in scope:
            return None
        if (place := self._places.get(id(node))) is None:
            return None
        [result] = node.outputs
        given, made = {result: stand_in(scope[squeeze.operand], result)}, {"", result}
        tried, size = [], 0
        for later in self._needed[place + 1 : place + 1 + _MOST_TRIED]:
            size += 1 + sum(names.nodes for _, names in later.subgraphs)
            if size > _MOST_TRIED:
                break
            outer = [name for name in later.reads() if name not in made]
            # One that reads a name outside the scope depends on a node that waits for a later wave.
            if all(name in scope for name in outer) and not _has_loop(later.proto):
                given |= {name: stand_in(scope[name], name) for name in outer if name not in given}
                made.update(later.outputs)
                tried.append(later)
        return squeeze.condition if fails(tried, given) else None

    @cached_property
    def _needed(self) -> list[SourceNode]:
        """The nodes that an output depends on. A runtime need not run the others."""
        names, needed = {text(entry.name) for entry in self._graph.output}, []
        for node in reversed(self._nodes):
            if any(name in names for name in node.outputs if name):
                names.update(node.reads())
                needed.append(node)
        return needed[::-1]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(node): place for place, node in enumerate(self._needed)}


def _has_loop(node: NodeProto) -> bool:
    """Whether there is a body that may run no time at all, and whose failure therefore proves nothing."""
    graphs = subgraphs_of(node)
    inner = (step for graph in graphs for step in graph.node)
    return bool(graphs) and (node.op_type != "If" or any(map(_has_loop, inner)))


def _as_squeeze(node: SourceNode) -> _Squeeze | None:
    branches = {attribute.name: attribute.g for attribute in node.proto.attribute[:]}
    if len(node.outputs) != 1 or branches.keys() != {"then_branch", "else_branch"}:
        return None
    then, otherwise = branches["then_branch"], branches["else_branch"]
    for condition, squeezing, other in ((True, then, otherwise), (False, otherwise, then)):
        if _operators(squeezing) == ["Squeeze"] and (operand := _passed_on(other)):
            return _Squeeze(condition, operand)
    return None


def _operators(branch: GraphProto) -> list[str]:
    """Those of a branch of at most two nodes, but for Constant."""
    nodes = branch.node[:] if len(branch.node) <= 2 else []
    return [node.op_type for node in nodes if node.op_type != "Constant"]


def _passed_on(branch: GraphProto) -> str:
    """The outer value that a branch returns through its only node, an Identity. Empty for any other."""
    if len(branch.node) != 1 or branch.input or branch.initializer or branch.sparse_initializer:
        return ""
    [node] = branch.node
    is_identity = node.op_type == "Identity" and not node.domain and len(node.input) == 1
    return text(node.input[0]) if is_identity and node.output[:] == [e.name for e in branch.output] else ""
