"""What a decoder with a key-value cache needs of its inputs, beyond what their types say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from ingest import ops
from ingest.ir import Dim, Expr, Graph, Node, Shape, Value, dims
from ingest.ir.operator import formal_inputs
from ingest.ops import microsoft

_PASTS = ("past", "past_key", "past_value")
_CACHE = re.compile("past|cache", re.IGNORECASE)
_LENGTH = -2  # the axis along which a cache grows


class CacheRules:
    """Found from the nodes that extend a cache. A model without any has no rules."""

    def __init__(self, graph: Graph) -> None:
        self.sizes: dict[str, Dim] = {}
        """The dims that others decide, such as a head size, or the length of past and new tokens together."""
        self.fills: dict[str, Dim] = {}
        """The inputs that must hold one number throughout."""
        self.lengths: set[str] = set()
        """The dims that count the tokens in a cache, and that no other input has."""
        shapes = [value.shape for value in graph.inputs if value.shape]
        lengths = {shape[_LENGTH] for shape in shapes if len(shape) >= 3}
        plain = (value for value in graph.inputs if not _CACHE.search(value.name))
        others, totals = {dim for value in plain for dim in value.shape or ()}, []
        for past, present in (pair for node in graph.walk() for pair in self._caches(node)):
            if past and present and len(past) == len(present) >= 3 and past[_LENGTH] in lengths:
                pairs = zip(past, present, strict=True)
                self.sizes |= {str(a): b for a, b in pairs if _is_symbol(a) and isinstance(b, int)}
                totals.append(present[_LENGTH])
                if _is_symbol(past[_LENGTH]) and past[_LENGTH] not in others:
                    self.lengths.add(str(past[_LENGTH]))
        if (total := next(filter(dims.is_resolved, totals), None)) is not None:
            self._masks(graph.inputs, total)

    def _masks(self, inputs: list[Value], total: Dim) -> None:
        """A mask whose length is a dim of its own covers the past and the new tokens."""
        uses = Counter(dim for value in inputs for dim in value.shape or ())
        for value in inputs:
            if "mask" not in value.name.lower() or value.shape is None or len(value.shape) < 2:
                continue
            if _is_symbol(length := value.shape[-1]) and uses[length] == 1:
                self.sizes[str(length)] = total
            if len(value.shape) == 2 and self.fills:  # GroupQueryAttention is given its sum as the length
                self.fills[value.name] = 1

    def _caches(self, node: Node) -> Iterator[tuple[Shape | None, Shape | None]]:
        """The shapes of what may be a cache, before and after `node`."""
        if isinstance(op := node.op, ops.Concat):
            if op.axis in (_LENGTH, (node.outputs[0].rank or 0) + _LENGTH):
                yield node.inputs[0].shape, node.outputs[0].shape
        elif isinstance(op, microsoft.GroupQueryAttention):
            yield from self._grouped(node, op)
        elif not op.is_opaque:
            names = (formal.name for formal in formal_inputs(type(op)))
            pasts = (value for name, value in zip(names, node.inputs, strict=False) if name in _PASTS)
            yield from ((a.shape, b.shape) for a, b in zip(pasts, node.outputs[1:], strict=False))

    def _grouped(self, node: Node, op: microsoft.GroupQueryAttention) -> Iterator[tuple[Shape, Shape]]:
        """A decoder's types say little, since its cache may be a buffer with room to spare."""
        result = node.outputs[0].shape
        for past in (node.input(3).shape, node.input(4).shape):
            if past and result:
                total = past[_LENGTH] + result[1]
                self._fill(node.input(5), total - 1)
                self._fill(node.input(6), total)
                width = result[2] // op.num_heads // (2 if op.kv_cache_bit_width == 4 else 1)
                yield past, (past[0], op.kv_num_heads, total, width)

    def _fill(self, value: Value, number: Dim) -> None:
        while (node := value.producer) and isinstance(node.op, ops.Cast | ops.Reshape | ops.Squeeze):
            value = node.inputs[0]
        if dims.is_resolved(number):
            self.fills[value.name] = number


def _is_symbol(dim: Dim) -> bool:
    return isinstance(dim, Expr) and dim.kind == "symbol"
