"""What a lowering asks of the opset or the back end that it lowers to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from ingest import ops
from ingest.ir import OMITTED, Node, Value
from ingest.ir.operator import Operator, values_by_name
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS
from ingest.tracing.replacements import Rewrite


class Form(msgspec.Struct):
    """A node as the target takes it."""

    op: Operator
    inputs: list[Value]
    wanted: list[bool]


def named_outputs(node: Node) -> list[bool]:
    return [value is not OMITTED for value in node.outputs]


class Target(ABC):
    """What a graph is lowered to."""

    def writes_out(self, node: Node) -> bool:
        """Whether a node of the given graph that it lacks is written out in others. A step always is."""
        return True

    def for_steps(self) -> Target:
        """The target of an expansion's steps, unless those are the nodes that a pass has coalesced."""
        return self

    def preferred_expansions(self, node: Node) -> Sequence[Rewrite]:
        """Expansions to try before the operator's usual ones. If one works it is kept, however long."""
        return ()

    def draft(self, node: Node, emit: Builder) -> ops.Draft:
        """The node in its canonical form, for its operator's rules to edit."""
        attributes = values_by_name(node.op.attributes())
        return ops.Draft(NEWEST_OPSETS[""], attributes, [*node.inputs], named_outputs(node), emit)

    @abstractmethod
    def express(self, node: Node, emit: Builder, in_faulty_branch: bool) -> Form | Sequence[Value]:
        """The node's form, or the values that replace it. `Inexpressible` if the target lacks it."""
