"""The edits of nodes and values by which a lowering puts steps in the place of a node."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence

import msgspec

from ingest import ops
from ingest.ir import OMITTED, Graph, Node, TensorData, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.operator import Operator
from ingest.phases.annotations import own_notes
from ingest.phases.builder import stand_in
from ingest.phases.simplify.duplicates import known_sizes


def detach_all(nodes: list[Node]) -> None:
    for node in nodes:
        node.detach()


def attach_all(nodes: list[Node]) -> list[Node]:
    for node in nodes:
        node.attach()
        for value in node.outputs:
            if value is not OMITTED:
                value.producer = node
    return nodes


def is_used(node: Node) -> bool:
    return any(value.users or value.is_output for value in node.outputs)


def copied_node(node: Node, copies: dict[Value, Value]) -> Node:
    inputs, outputs, captures = (
        [copies[v] for v in values] for values in (node.inputs, node.outputs, node.captures)
    )
    copy = Node(node.op, inputs, outputs, captures, node.name, node.function)
    copy.notes, copy.spelling = node.notes, node.spelling
    if node.spelling and node.spelling.inputs:
        given = node.spelling.inputs
        if all(isinstance(entry, int) or entry in copies or entry.is_constant for entry in given):
            copies |= {e: stand_in(e, e.name) for e in given if not isinstance(e, int) and e not in copies}
            earlier = tuple(e if isinstance(e, int) else copies[e] for e in given)
            copy.spelling = msgspec.structs.replace(node.spelling, inputs=earlier)
        else:  # a pass has removed one
            copy.spelling = None
    return copy


def nested_bindings(node: Node) -> Iterator[tuple[Graph, Sequence[Value]]]:
    """The node's subgraphs and then those within, each with the outer values that it captures."""
    yield from node.bindings()
    for graph, outer in node.bindings():
        own = dict(zip(graph.captures, outer, strict=True))
        for nested, values in (binding for inner in graph.nodes for binding in nested_bindings(inner)):
            if all(value in own for value in values):
                yield nested, [own[value] for value in values]


def taking_over(node: Node, results: Sequence[Value], steps: list[Node]) -> list[Node]:
    """The steps, with the node's own outputs in place of `results`."""
    made = {value for step in steps for value in step.outputs}
    renamed: dict[Value, Value] = {}
    for result, output in zip(results, node.outputs, strict=False):
        if OMITTED in (output, result):
            continue
        if result in made and result not in renamed:
            renamed[result] = output
        else:
            steps.append(Node(ops.Identity(), [result], [output]))
    rebuilt = []
    for step in steps:
        step.detach()
        inputs, outputs, captures = (
            [renamed.get(value, value) for value in values]
            for values in (step.inputs, step.outputs, step.captures)
        )
        rebuilt.append(Node(step.op, inputs, outputs, captures, function=node.function))
    return rebuilt


def label_steps(steps: list[Node], node: Node, is_replaced: bool) -> None:
    """Give the steps the names and the notes of the source's nodes that they stand for."""
    own, absorbed = own_notes(node), list(node.notes.absorbed if node.notes else ())
    last = next(
        (s for s in reversed(steps) if is_replaced and not {*s.outputs}.isdisjoint(node.outputs)), None
    )
    for step in steps:
        step.notes = own
        if step is last:
            step.name = node.name
        elif source := next((one for one in absorbed if one.op_type == step.op.op_type), None):
            absorbed.remove(source)
            step.name, step.notes, step.outputs[0].name = source.name, source.notes, source.output


def without_folded(nodes: list[Node], folded: Mapping[Node, list[TensorData]]) -> list[Node]:
    """The nodes, less those of `folded`, whose outputs become constants."""
    for node in filter(folded.__contains__, nodes):
        for value, data in zip(node.outputs, folded[node], strict=True):
            value.producer, value.data = None, data
    return [node for node in nodes if node not in folded]


def without_repeats(nodes: list[Node], steps: Mapping[Node, Operator], kept: Container[Value]) -> list[Node]:
    """The nodes, less those of `steps` that compute what an earlier one does, and make none of `kept`.

    Expansions measure the same sizes and build the same masks in every layer.
    """
    mergeable = [node for node in nodes if node in steps and not any(value in kept for value in node.outputs)]
    first: dict[Hashable, Node] = {}
    for node in mergeable:
        if (twin := first.setdefault(_computation(node, steps[node]), node)) is not node:
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                for user in [*old.users]:
                    replace_input(user, old, new)
    dropped = set()
    for node in reversed(mergeable):
        if not is_used(node):
            node.detach()
            dropped.add(node)
    return [node for node in nodes if node not in dropped]


def _computation(node: Node, op: Operator) -> Hashable:
    """Is equal for two nodes that give the same: by their known sizes, or by operator and inputs."""
    if (sizes := known_sizes(node)) is not None:
        return sizes.type, sizes.elements
    return op, len(node.outputs), *map(_identity, node.inputs)


def _identity(value: Value) -> Hashable:
    data = value.data
    return value if data is None or data.nbytes > INLINE_BYTES else (data.dtype, data.shape, data.tobytes())


def replace_input(node: Node, old: Value, new: Value) -> None:
    """Have the node read or capture `new` wherever it did `old`."""
    node.detach()
    node.inputs, node.captures = (
        [new if value is old else value for value in values] for values in (node.inputs, node.captures)
    )
    node.attach()
