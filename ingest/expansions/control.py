"""Expansions of the operators with subgraphs, and of those on sequences and optional values."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import (
    Table,
    converted,
    counted_from_front,
    gathered,
    known_array,
    known_number,
    listed,
    looped,
    reshaped,
    stacked,
    unrolled,
)
from ingest.ir import DType, Graph, Node, OptionalType, SequenceType, TensorType, Type, dims
from ingest.ops.base import Inexpressible
from ingest.ops.emitting import known_rank
from ingest.phases.inference import input_facts
from ingest.tracing.numpy_api.arguments import is_at_least
from ingest.tracing.symbolic import length
from ingest.tracing.traced import Traced

_MOST_UNROLLED = 256
"""The trips of a loop, or the items of a sequence, that each get nodes of their own."""
_MOST_UNROLLED_NODES = 8192


def loop(node: Node, most: Traced | None, going: Traced | None, *carried: Any) -> Any:
    """A Loop with a small constant number of trips is as many copies of its body."""
    op = cast(ops.Loop, node.op)
    trips = op.runs(*cast(Any, input_facts(op, node.inputs)))
    if not isinstance(trips, int):
        return None
    if trips > _MOST_UNROLLED or trips * sum(1 for _ in op.body.walk()) > _MOST_UNROLLED_NODES:
        raise Inexpressible(f"{trips} trips of its body are too many to unroll")

    def step(trip: int, *values: Any) -> Any:
        # A body may declare the trip number and the condition as vectors.
        trip_shape, going_shape = ([1] * (value.rank or 0) for value in op.body.inputs[:2])
        return listed(op.body(np.full(trip_shape, trip), np.full(going_shape, True), *values))[1:]

    finals = unrolled(trips, step, *carried)
    return finals[: len(node.outputs)] if len(finals) >= len(node.outputs) else None


def scan(node: Node, *inputs: Traced) -> Any:
    op = cast(ops.Scan, node.op)
    states, scanned = inputs[: -op.num_scan_inputs], inputs[-op.num_scan_inputs :]
    zeros = (0,) * (len(inputs) + len(op.body.outputs))
    reads = [*zip(scanned, op.scan_input_axes or zeros, op.scan_input_directions or zeros, strict=False)]
    count = length(*reads[0][:2])

    def step(trip: Traced, *carried: Traced) -> Any:
        slices = (gathered(x, -1 - trip if backward else trip, axis) for x, axis, backward in reads)
        return op.body(*carried, *slices)

    results = looped(count, step, *states)
    writes = zip(op.scan_output_axes or zeros, op.scan_output_directions or zeros, strict=False)
    for index, (axis, backward) in zip(range(len(states), len(results)), writes, strict=False):
        stack = results[index] if is_at_least(count, 1) else _sized(results[index], op.body, index, inputs)
        stack = stack[::-1] if backward else stack
        results[index] = np.moveaxis(stack, 0, axis) if axis else stack
    return results[: len(node.outputs)]


def _sized(stack: Traced, body: Graph, index: int, inputs: Sequence[Traced]) -> Any:
    """A Loop's stacked output with the sizes of the inputs' dims, which it loses if there is no trip."""
    shape = body.outputs[index].shape
    if shape is None or stack.value.rank is None or all(isinstance(dim, int) for dim in shape):
        return stack
    places = {dim: (x, axis) for x in inputs for axis, dim in enumerate(x.value.shape or ())}
    sizes = [length(*places.get(dim, (stack, axis))) for axis, dim in enumerate(shape, 1)]
    return reshaped(stack, [length(stack, 0), *sizes])


def _empty(kind: Type | None) -> Any:
    """An empty sequence of this type."""
    item = kind.element if isinstance(kind, SequenceType) else None
    if not isinstance(item, TensorType) or not item.dtype:
        raise Inexpressible("the dtype of its sequence must be known")
    return ops.SequenceEmpty(dtype=item.dtype)()


def _collected(node: Node, count: Any, items: Callable[[Traced], Any]) -> list[Any]:
    """The node's output sequences, for each of which `items(position)` gives one item."""

    def step(position: Traced, *sequences: Traced) -> Any:
        return [*map(ops.SequenceInsert(), sequences, listed(items(position)))]

    return looped(count, step, *(_empty(value.type) for value in node.outputs))


def sequence_map(node: Node, *inputs: Traced) -> Any:
    def items(position: Traced) -> Any:
        body = cast(ops.SequenceMap, node.op).body
        return body(*(x[position] if isinstance(x.type, SequenceType) else x for x in inputs))

    return _collected(node, ops.SequenceLength()(inputs[0]), items)


def sequence_construct(node: Node, *items: Traced) -> Any:
    return reduce(ops.SequenceInsert(), items, _empty(node.outputs[0].type))


def sequence_erase(node: Node, sequence: Traced, position: Traced | None) -> Any:
    count = ops.SequenceLength()(sequence)
    if position is None:
        return _collected(node, count - 1, lambda at: sequence[at])
    erased = counted_from_front(reshaped(position, []), count)
    return _collected(node, count - 1, lambda at: sequence[at + (at >= erased)])


def _short_length(kind: Type | None) -> int | None:
    """The length of a sequence, if it is static and small but not 0."""
    count = kind.length if isinstance(kind, SequenceType) else None
    return count if isinstance(count, int) and 0 < count <= _MOST_UNROLLED else None


def _part(op: ops.SplitToSequence, x: Any, split: Any, at: Any) -> Any:
    """One item of the sequence that `op` gives."""
    if split is None:
        return gathered(x, [at] if op.keepdims else at, op.axis)
    split = converted(split, DType.INT64)
    if known_rank(split.value):
        sizes = split if (fixed := known_array(split)) is None or isinstance(at, Traced) else fixed
        start, size = (np.cumsum(sizes) - sizes)[at], sizes[at]
    elif op.keepdims:
        start, size = split * at, split
    else:
        raise Inexpressible("ONNX and onnxruntime disagree on `keepdims=0` beside a scalar `split`")
    return ops.Slice()(x, [start], [start + size], [op.axis])


def split_to_sequence(node: Node, x: Traced, split: Traced | None) -> Any:
    op = cast(ops.SplitToSequence, node.op)
    if count := _short_length(node.outputs[0].type):
        return ops.SequenceConstruct()(*(_part(op, x, split, at) for at in range(count)))
    count = length(x, op.axis)
    if split is not None:
        count = length(split, 0) if known_rank(split.value) else -(-count // converted(split, DType.INT64))
    return _collected(node, count, lambda at: _part(op, x, split, at))


def sequence_at(node: Node, sequence: Traced, position: Traced) -> Any:
    """An item at a constant position is taken from where the sequence got it, which may then go unused."""
    at, count, source = known_number(position), _short_length(sequence.type), sequence.value.producer
    if at is None or count is None or not -count <= at < count:
        return None
    at %= count
    while source is not None and isinstance(source.op, ops.SequenceInsert) and len(source.inputs) == 2:
        if at == (count := count - 1):
            return source.inputs[1]
        source = source.inputs[0].producer
    if source is not None and isinstance(source.op, ops.SplitToSequence):
        x, *split = (Traced(value, sequence.scope) for value in source.inputs)
        return _part(source.op, x, split[0] if split else None, at)
    return source.inputs[at] if source is not None and isinstance(source.op, ops.SequenceConstruct) else None


def concat_from_sequence(node: Node, sequence: Traced) -> Any:
    """Items of one shape are stacked by a Loop. Others are appended one by one."""
    op = cast(ops.ConcatFromSequence, node.op)
    if _short_length(sequence.type):
        return stacked([*sequence], op.axis) if op.new_axis else ops.Concat(axis=op.axis)(*sequence)
    count, first = ops.SequenceLength()(sequence), sequence[0]
    shape = first.value.shape
    if shape is not None and (op.new_axis or dims.is_resolved(shape[op.axis])):
        (stack,) = looped(count, lambda at: sequence[at])
        if op.new_axis:
            return np.moveaxis(stack, 0, op.axis)
        axis, sizes = op.axis % len(shape), [*first.shape]
        sizes[axis] = sizes[axis] * count
        return reshaped(cast(Traced, np.moveaxis(stack, 0, axis)), sizes)

    def item(at: Any) -> Any:
        return ops.Unsqueeze()(sequence[at], [op.axis]) if op.new_axis else sequence[at]

    return looped(count - 1, lambda at, whole: ops.Concat(axis=op.axis)(whole, item(at + 1)), item(0))


def _element(x: Traced | None) -> Any:
    """What an optional value is known to hold, or None if it is known to be empty."""
    if x is None:
        return None
    producer = x.value.producer
    if producer is not None and isinstance(producer.op, ops.Optional):
        return next(iter(producer.inputs), None)
    # With no trip, a Loop gives back an optional input as it is, whatever its body gives.
    sources = producer.inputs if producer is not None and isinstance(producer.op, ops.Loop) else ()
    if x.type is None or any(isinstance(value.type, OptionalType) for value in (x.value, *sources)):
        raise Inexpressible("whether it has an element is known only at run time")
    return x


def has_element(node: Node, x: Traced | None) -> Any:
    return _element(x) is not None


def get_element(node: Node, x: Traced) -> Any:
    return _element(x)


TABLE: Table = {
    ops.Loop: loop,
    ops.Scan: scan,
    ops.SequenceMap: sequence_map,
    ops.SequenceConstruct: sequence_construct,
    ops.SequenceAt: sequence_at,
    ops.SequenceErase: sequence_erase,
    ops.SplitToSequence: split_to_sequence,
    ops.ConcatFromSequence: concat_from_sequence,
    ops.OptionalHasElement: has_element,
    ops.OptionalGetElement: get_element,
}
