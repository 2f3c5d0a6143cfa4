"""Spells a node as the export's opsets need it. It works on stand-ins, and leaves the graph as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from ingest import ops
from ingest.ir import OMITTED, Attribute, DType, Graph, Node, Value
from ingest.phases.builder import Builder, stand_in


class Lowered(msgspec.Struct):
    aliases: dict[Value, Value]
    """The node's input or output that each new value stands for."""
    constants: list[Value]
    steps: list[Node]
    """The nodes that come before the node, or replace it."""
    remains: tuple[list[Attribute], list[Value]] | None
    """The node's attributes and inputs, unless it is replaced."""


def unwritten(graph: Graph) -> set[Value]:
    """The values that are needed only for what their users look through."""
    bypasses: Counter[Value] = Counter()
    needless: set[Value] = set()
    for node in reversed(graph.nodes):
        if needless and needless.issuperset(node.outputs):
            skipped = node.inputs
        elif isinstance(node.op, ops.Op) and (skipped := node.op.looks_through(node.inputs)):
            bypasses.subtract(value.producer.inputs[0] for value in skipped if value.producer)
        else:
            continue
        bypasses.update(skipped)
        for value in skipped:
            if bypasses[value] == sum(value.users.values()) and not value.is_output:
                needless.add(value)
    return needless


def _stand_in(value: Value, through: list[Value], aliases: dict[Value, Value]) -> Value:
    inner = value if value is OMITTED else stand_in(value, value.name)
    aliases[inner] = value
    if value.producer is not None and value in through:
        Node(
            value.producer.op,
            [_stand_in(source, through, aliases) for source in value.producer.inputs],
            [inner],
        )
    return inner


class Lowering:
    def __init__(self, opsets: Mapping[str, int], symbols: frozenset[str]) -> None:
        self._opsets = opsets
        self._builder = Builder(path="x", taken_symbols=symbols)

    def lower(self, node: Node, in_faulty_branch: bool) -> Lowered | None:
        """None for a node that is written as it is."""
        op, builder = node.op, self._builder
        if not isinstance(op, ops.Op):
            return None
        cannot_run = (
            in_faulty_branch and not op.is_opaque and all(value.type is None for value in node.outputs)
        )
        if type(op).lower is ops.Op.lower and not cannot_run:
            return None
        aliases: dict[Value, Value] = {}
        through = op.looks_through(node.inputs)
        inputs = [_stand_in(value, through, aliases) for value in node.inputs]
        builder.hint, builder.nodes = next((value.name for value in node.outputs if value.name), ""), []
        if cannot_run:
            inputs = [self._without_shape(value) for value in inputs]
        kinds = {attribute.name: attribute.kind for attribute in op.attributes()}
        given = {attribute.name: attribute.value for attribute in op.attributes()}
        wanted = [value is not OMITTED for value in node.outputs]
        draft = ops.Draft(self._opsets.get(op.domain, self._opsets[""]), given, inputs, wanted, builder)
        results = op.lower(draft)
        for result, output in zip(results or (), node.outputs, strict=False):
            if output is not OMITTED:
                final = builder.copy(result, "") if result.producer is None or result in aliases else result
                final.type, final.is_output, aliases[final] = output.type, output.is_output, output
                final.proven = output.proven
        used = [value for step in builder.nodes for value in step.inputs] + ([] if results else draft.inputs)
        constants = [value for value in dict.fromkeys(used) if value.is_constant and value not in aliases]
        if results and builder.nodes:
            builder.nodes[-1].name = node.name
        if results:
            return Lowered(aliases, constants, builder.nodes, None)
        attributes = [Attribute(k, kinds.get(k) or _kind_of(v), v) for k, v in draft.attributes.items()]
        return Lowered(aliases, constants, builder.nodes, (attributes, draft.inputs))

    def _without_shape(self, value: Value) -> Value:
        """`value`, by a way that no shape inference follows.

        A runtime refuses the whole model once it sees that a node cannot run, even in a branch that is never
        taken, and the exported types may show it what the source's did not.
        """
        if value.rank is None:
            return value
        emit = self._builder
        shape = emit.add(ops.Shape(), value)
        shape.elements = None
        every = emit.add(ops.GreaterOrEqual(), shape, emit.constant(0, DType.INT64))
        return emit.add(ops.Reshape(allowzero=True), value, emit.add(ops.Compress(), shape, every))


def _kind_of(value: Any) -> str:
    """The kind of an attribute that only an older form has."""
    if isinstance(value, tuple):
        return f"{_kind_of(value[0] if value else 0)}s"
    return "float" if isinstance(value, float) else "string" if isinstance(value, str) else "int"
