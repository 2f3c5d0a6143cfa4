"""What a rewrite is, and what it may answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from ingest.ir import Node, Value
from ingest.ops import Op

if TYPE_CHECKING:
    from ingest.phases.simplify.editor import Editor


class Stage(IntEnum):
    """A rule joins in at its stage, once the earlier ones have nothing left to do."""

    TARGETS = 0  # frees most shape arithmetic before anybody looks at it
    SIMPLIFY = 1
    COALESCE = 2  # its patterns are deep, and need their inner values to have no other user
    LAST = 3


class Instead(msgspec.Struct, gc=False):
    """Another way for the node to compute its outputs, which keep their names and types."""

    op: Op
    inputs: Sequence[Value]
    absorbs: Sequence[Node] = ()
    """The nodes whose work this takes over. It is refused if anything else needs their outputs."""


Outcome: TypeAlias = Value | list[Value] | Instead | None
"""The values that replace a node's outputs, another operator for it, or None where the rule does not hold."""


class Rule(msgspec.Struct, frozen=True):
    """`apply(op, node, editor)` may add nodes and constants, but leaves every other change to the driver."""

    name: str
    """The pass that it belongs to."""
    apply: Callable[[Any, Node, Editor], Outcome]
    roots: type | tuple[type, ...]
    stage: Stage = Stage.SIMPLIFY
    sees_impure: bool = False
    needs_elements: bool = False
    """Whether it holds only where elements of the first output are known, which spares most nodes a call."""
    needs_constant: bool = False
    """Likewise, whether it holds only where no node computes the first input."""
