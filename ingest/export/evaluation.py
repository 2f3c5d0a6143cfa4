"""Computes a node of constants for a target that lacks it, such as the Transpose of a weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from uuid import uuid4

import numpy as np

from ingest import ops
from ingest.buffers import Buffer
from ingest.ir import OMITTED, DType, MemoryData, Node, TensorData, TensorType, Value
from ingest.ir.data import INLINE_BYTES
from ingest.ir.placeholders import Placeholder
from ingest.phases.folding import compute, is_plain

_LONGEST_CHAIN = 16
_MOST_NEW_ELEMENTS = 1 << 16
"""A result may have this many elements, or as many as the constants that it comes from."""


class _Recomputed(TensorData):
    """A large result. It is computed each time that it is read, so that an export never holds all of them."""

    __slots__ = ("_again",)

    def __init__(self, first: TensorData, again: Callable[[], TensorData]) -> None:
        super().__init__(first.dtype, first.shape, first.digest)
        self._again = again

    def chunks(self) -> Iterator[Buffer]:
        return self._again().chunks()


def evaluated(node: Node) -> list[TensorData] | None:
    """The contents of the node's outputs, if it and the few nodes before it read only constants."""
    known: dict[Value, Value] = {OMITTED: OMITTED}
    sources: set[TensorData] = set()

    def results(node: Node, depth: int) -> list[TensorData] | None:
        if not all(is_known(value, depth) for value in node.inputs):
            return None
        most = max(_MOST_NEW_ELEMENTS, sum(data.size for data in sources))
        return _results(node, [known[value] for value in node.inputs], most)

    def is_known(value: Value, depth: int) -> bool:
        if value.data is not None and not value.is_unread:
            known[value] = value
            sources.add(value.data)
        elif value not in known and depth and (source := value.producer):
            for output, data in zip(source.outputs, results(source, depth - 1) or (), strict=False):
                known[output] = Value.constant(output.name, data)
        return value in known

    return results(node, _LONGEST_CHAIN)


def _results(node: Node, inputs: list[Value], most_elements: int) -> list[TensorData] | None:
    op, given = node.op, [value.data for value in inputs if value.data is not None]
    forms = [
        (value.dtype, shape)
        for value in node.outputs
        if isinstance(value.type, TensorType) and (shape := value.type.static_shape) is not None
    ]
    if not (isinstance(op, ops.Op) and op.pure and len(forms) == len(node.outputs)):
        return None
    if op.views_input:
        return [given[0].reshaped(forms[0][1])]
    # An empty result can be as costly to work out as its other dims are long.
    size = sum(math.prod(filter(None, shape)) for _, shape in forms)
    dtypes = [data.dtype for data in given] + [dtype for dtype, _ in forms]
    if type(op).fold is ops.Op.fold or size > most_elements or not all(map(is_plain, dtypes)):
        return None

    def again(index: int) -> TensorData:
        return (compute(op, inputs, forms) or [])[index]

    stand_ins = [*map(_stand_in, inputs)]
    results = compute(op, stand_ins, forms) or []
    for index, data in enumerate(results):
        if stand_ins != inputs:
            results[index] = Placeholder(uuid4().hex, data.dtype, data.shape, partial(again, index))
        elif data.nbytes > INLINE_BYTES:
            results[index] = _Recomputed(data, partial(again, index))
    return results or None


def _stand_in(value: Value) -> Value:
    """Ones for a weight of a trial export, which show as well that the node can be computed."""
    if (data := value.data) is None or not isinstance(data.base, Placeholder) or data.dtype is DType.INT64:
        return value  # indices and sizes must be the real ones
    return Value.constant(value.name, MemoryData.of(np.ones(data.shape, data.dtype.numpy)))
