"""The peak of activation memory, when nodes run in order and each value is freed after its last use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ingest.cost.arithmetic import live_bodies
from ingest.ir import (
    OMITTED,
    Dim,
    DType,
    Graph,
    Node,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    Value,
    dims,
)
from ingest.ir.summary import qualified_name
from ingest.ops import If

_MOST_CANDIDATES = 24  # moments of which none is proven to need more than another


class PeakFinder:
    """Finds the most bytes that a graph's inputs and activations take at once."""

    def __init__(self) -> None:
        self.gaps: Counter[tuple[str, str]] = Counter()
        """How many nodes give a size that is not known though their inputs' are, by operator and reason."""
        self._by_type: dict[Type | None, Dim | None] = {}
        self._bytes: dict[Value, Dim | None] = {}
        self._is_known = True

    def peak(self, graph: Graph) -> Dim | None:
        """None if a size is not known, or the formula would be too long to read."""
        candidates = self._candidates(graph, is_main=True)
        return dims.maximum(*candidates) if self._is_known else None

    def _candidates(self, graph: Graph, is_main: bool = False) -> list[Dim]:
        """The bytes in use at each moment that may be the peak."""
        last_use = {value: node for node in graph.nodes for value in (*node.inputs, *node.captures)}
        inputs = [value for value in graph.inputs if value.default is None]
        self._bytes |= {value: self._size(value.type) for value in inputs}
        if is_main and (unsized := sum(self._bytes[value] is None for value in inputs)):
            self.gaps["input", "its type does not tell its size"] += unsized
        kept: list[Dim] = []
        self._note(kept, live := self._total(inputs))
        live -= self._total(value for value in inputs if value not in last_use and not value.is_output)
        for node in graph.nodes:
            bodies = live_bodies(node)
            within = [moment for body in bodies for moment in self._candidates(body)]
            made = self._total(outputs := self._size_outputs(node, bodies))
            # A branch's results become the If's, while a loop gathers its own beside those of a trip.
            for moment in (made, *(within if isinstance(node.op, If) else (made + each for each in within))):
                self._note(kept, live + moment)
            touched = dict.fromkeys((*node.inputs, *node.captures, *outputs))
            ended = (value for value in touched if last_use.get(value, node) is node and not value.is_output)
            live += made - self._total(ended)
        return kept

    def _size_outputs(self, node: Node, bodies: list[Graph]) -> list[Value]:
        outputs = [value for value in node.outputs if value is not OMITTED]
        for value in outputs:
            self._bytes[value] = self._size(value.type)
            if self._bytes[value] is None and isinstance(node.op, If):
                sizes = [self._size(body.outputs[node.outputs.index(value)].type) for body in bodies]
                known = [size for size in sizes if size is not None]
                self._bytes[value] = dims.maximum(*known) if known and known == sizes else None
        if any(self._bytes[value] is None for value in outputs):
            sources = (value for value in (*node.inputs, *node.captures) if value in self._bytes)
            if all(self._size(value.type) is not None for value in sources):
                self.gaps[qualified_name(node.op), "the size of its result is not known"] += 1
        return outputs

    def _total(self, values: Iterable[Value]) -> Dim:
        """Constants and captures take nothing here."""
        sizes = [self._bytes.get(value, 0) for value in values]
        self._is_known &= None not in sizes
        return dims.total(size for size in sizes if size is not None) if self._is_known else 0

    def _note(self, kept: list[Dim], moment: Dim) -> None:
        if self._is_known and not any(dims.at_most(moment, other) for other in kept):
            kept[:] = [*(other for other in kept if not dims.at_most(other, moment)), moment]
            self._is_known = len(kept) <= _MOST_CANDIDATES

    def _size(self, kind: Type | None) -> Dim | None:
        if kind not in self._by_type:
            size = self._formula(kind)
            self._by_type[kind] = size if size is not None and dims.is_resolved(size) else None
        return self._by_type[kind]

    def _formula(self, kind: Type | None) -> Dim | None:
        match kind:
            case TensorType(dtype, shape) if shape is not None and dtype not in (
                DType.UNDEFINED,
                DType.STRING,
            ):
                return dims.ceil_divide(dims.product(shape) * dtype.bits, 8)
            case SequenceType(_, 0):
                return 0
            case SequenceType(element, length) if length is not None:
                return None if (each := self._size(element)) is None else length * each
            case OptionalType(element):
                return self._size(element)
        return None
