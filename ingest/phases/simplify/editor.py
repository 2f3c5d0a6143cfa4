"""A graph while it is rewritten: its order, its links and the nodes that are worth another look.

No edit costs more than the edges that it changes.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ingest import ops
from ingest.ir import OMITTED, Dim, DType, Graph, MemoryData, Node, TensorType, Type, Value, dims
from ingest.phases.annotations import with_absorbed
from ingest.phases.builder import Builder
from ingest.phases.simplify.constants import ConstantPool

_WIDE = 16  # a node with more edges than this gets an index of them


class Editor:
    """Changes a graph for the rules and their driver."""

    def __init__(self, graph: Graph, builder: Builder) -> None:
        self.builder = builder
        self.places: dict[Node, tuple[int, ...]] = {node: (n,) for n, node in enumerate(graph.nodes)}
        """The live nodes. Sorted by place, they are in an order in which they can run."""
        self.notes: defaultdict[Hashable, dict[Any, Any]] = defaultdict(dict)
        """A table for each rule that remembers what it has seen."""
        self.sizes = ConstantPool[Value]()
        """The int64 constants, which rules add to."""
        self.captures = set(graph.captures)
        self.queue: deque[Node] = deque()
        self.queued: set[Node] = set()
        self._graph = graph
        self._outputs: dict[Value, Value] = {}
        self._slots: dict[Node, dict[Value, list[int]]] = {}
        self._vectors: dict[tuple[int, ...], Value] = {}
        builder.nodes, builder.on_fault = [], None

    def vector(self, entries: Iterable[int]) -> Value:
        """An int64 constant, such as axes or a target shape."""
        key = tuple(entries)
        if (value := self._vectors.get(key)) is None:
            data = MemoryData.of(key, DType.INT64)
            value = self._vectors[key] = self.sizes.first_like(self.builder.constant(data), data)
        return value

    def is_ready(self, value: Value, node: Node) -> bool:
        """Whether `value` is still in use, and is computed before `node`."""
        if not value.users and not value.is_output:
            return False
        place = () if value.producer is None else self.places.get(value.producer)
        return place is not None and place < self.places[node]

    def revisit(self, nodes: Iterable[Node]) -> None:
        queued = self.queued
        for node in nodes:
            if node not in queued:
                queued.add(node)
                self.queue.append(node)

    def admit(self, node: Node) -> None:
        """Put the nodes that the builder has made just before `node`. All of them are looked at next."""
        added, self.builder.nodes = [*self.builder.nodes, node], []
        if len(added) > 1:
            place = self.places[node]
            self.places.update((new, (*place, n)) for n, new in enumerate(added))
        self.queued.update(added)
        self.queue.extendleft(reversed(added))

    def discard(self) -> None:
        """Forget the nodes that the builder has made."""
        for node in self.builder.nodes:
            node.detach()
        self.builder.nodes = []

    def rewire(self, node: Node, op: ops.Op, inputs: Sequence[Value], absorbs: Sequence[Node]) -> None:
        """Give a node without subgraphs another operator and other inputs."""
        before = node.inputs
        spelling = node.spelling if before == inputs and (op is node.op or op.ir_only) else None
        if absorbs:
            node.notes = with_absorbed(node.notes, sorted(absorbs, key=self.places.__getitem__))
        node.detach()
        node.op, node.inputs, node.spelling = op, list(inputs), spelling
        self._slots.pop(node, None)
        for value in inputs:
            if value is not OMITTED:
                value.users[node] = value.users.get(node, 0) + 1
        for value in node.outputs:
            self.revisit(value.users)
        self._release([value for value in before if node not in value.users])

    def replace(self, node: Node, values: Sequence[Value]) -> None:
        """Let `values` stand for the node's outputs, and remove the node."""
        place = self.places[node]
        for index, (old, new) in enumerate(zip(node.outputs, values, strict=True)):
            if old is OMITTED or not old.is_used:
                continue
            if old.is_output and can_take_name(new, old):
                new.name, new.declared, new.is_output = old.name, old.declared, True
                old.is_output, self._outputs[old] = False, new
            self.redirect(old, new)
            if old.is_used:
                self.places[Node(ops.Identity(), [new], [old])] = (*place, index)
        self.remove(node)

    def redirect(self, old: Value, new: Value) -> None:
        """Make the users of `old` take `new`.

        A subgraph was built for a dynamic capture or for a constant one, and keeps what it was built for.
        """
        users, old.users = old.users, {}
        if users:
            self.note_gain(old, new.type, new.elements)
        becomes_constant = new.data is not None and old.data is None
        for user, count in users.items():
            if becomes_constant and user.captures and self._captures(user, old):
                old.users[user] = count
                continue
            if len(user.inputs) + len(user.captures) > _WIDE:
                self._redirect_wide(user, old, new)
            else:
                user.inputs = [new if value is old else value for value in user.inputs]
                if user.captures:
                    user.captures = [new if value is old else value for value in user.captures]
            new.users[user] = new.users.get(user, 0) + count
        self.revisit(users)

    def note_gain(self, old: Value, kind: Type | None, elements: object) -> None:
        """Ask for `infer-again` if these facts say more than those that `old` has given to later values."""
        is_open = kind != old.type and _open_dims(kind) != _open_dims(old.type)
        if (is_open or (elements and not old.elements)) and "infer-again" in self.builder.passes:
            self.builder.counts["infer-again"] += 1

    def _slots_of(self, node: Node) -> dict[Value, list[int]]:
        """Where each value stands among the node's inputs and then its captures."""
        if node not in self._slots or len(node.inputs) + len(node.captures) <= _WIDE:
            self._slots[node] = defaultdict(list)
            for index, value in enumerate((*node.inputs, *node.captures)):
                self._slots[node][value].append(index)
        return self._slots[node]

    def _captures(self, node: Node, value: Value) -> bool:
        return max(self._slots_of(node)[value]) >= len(node.inputs)

    def _redirect_wide(self, node: Node, old: Value, new: Value) -> None:
        slots, count = self._slots_of(node), len(node.inputs)
        for index in slots.pop(old):
            edges: Any = node.inputs if index < count else node.captures
            edges[index if index < count else index - count] = new
            slots[new].append(index)

    def remove(self, node: Node) -> None:
        node.detach()
        del self.places[node]
        self._release([*node.inputs, *node.captures])

    def _release(self, values: list[Value]) -> None:
        """Follow up on values that have lost a user: remove what nothing needs any more."""
        places = self.places
        while values:
            value = values.pop()
            if (node := value.producer) not in places or value.is_output:
                continue
            if len(value.users) == 1:
                self.revisit(value.users)
            elif not value.users and len(node.outputs) > 1:
                self.revisit((node,))
            elif not value.users:
                node.detach()
                del places[node]
                values += node.inputs
                values += node.captures

    def finish(self) -> None:
        graph = self._graph
        graph.nodes = sorted(self.places, key=self.places.__getitem__)
        for index, value in enumerate(graph.outputs):
            while value in self._outputs:
                value = self._outputs[value]
            graph.outputs[index] = value


def _open_dims(kind: Type | None) -> list[Dim] | None:
    """The dims that the inputs do not determine, or None if not even the rank is known."""
    if kind is None or (isinstance(kind, TensorType) and kind.shape is None):
        return None
    return [dim for dim in kind.dims() if not dims.is_resolved(dim)]


def can_take_name(new: Value, old: Value) -> bool:
    """Inputs, captures, shared constants and other outputs keep their names."""
    return not new.is_output and (new.producer is not None or (new.name == old.name and not new.users))
