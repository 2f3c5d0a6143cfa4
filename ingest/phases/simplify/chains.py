"""Two operators in a row that one can do."""

from __future__ import annotations

import numpy as np

from ingest import ops
from ingest.ir import DType, Node, Value
from ingest.ops.coalesced import chained
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.matching import ints, is_number, made_by, slice_cuts
from ingest.phases.simplify.rule import Instead, Outcome, Rule

_TO_THE_END = (1 << 31) - 1  # runtimes read this end, and the largest int64, as "all the way"
_DIGITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}
_MOST_PARTS = 32  # each merge copies the list of parts


def transposes(op: ops.Transpose, node: Node, editor: Editor) -> Outcome:
    """Two permutations are one."""
    inner = node.inputs[0].producer
    if inner is None or not isinstance(inner.op, ops.Transpose):
        return None
    if not op.perm and not inner.op.perm:
        return inner.inputs[0]
    return Instead(ops.Transpose(perm=chained(inner.op.perm, op.perm)), inner.inputs)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow.is_integer and wide.is_float:
        return narrow.bits <= _DIGITS[wide]
    return np.can_cast(narrow.numpy, wide.numpy)


def casts(op: ops.Cast, node: Node, editor: Editor) -> Outcome:
    """Cast(Cast(x, a), b) = Cast(x, b) if a holds every value of x.

    Integers wrap around and floats do not, so an integer that was a float on the way must fit b too.
    """
    if (inner := made_by(node.inputs[0], ops.Cast)) is None:
        return None
    source, between = inner.inputs[0].dtype, node.inputs[0].dtype
    if not all(map(is_number, (source, between, op.to))) or not _holds(between, source):
        return None
    if between.is_float and op.to.is_integer and not source.is_float and not _holds(op.to, source):
        return None
    return Instead(op, inner.inputs)


def slices(op: ops.Slice, node: Node, editor: Editor) -> Outcome:
    """Two slices are one if they cut different axes, or count from the front in steps of 1."""
    inner = made_by(node.inputs[0], ops.Slice)
    if inner is None or (cuts := slice_cuts(inner)) is None or (later := slice_cuts(node)) is None:
        return None
    for axis, (start, end, step) in later.items():
        if axis in cuts:
            offset, limit, stride = cuts[axis]
            if (
                (step, stride) != (1, 1)
                or min(start, end, offset, limit) < 0
                or offset + start >= _TO_THE_END
            ):
                return None
            start, end = offset + start, min(limit, offset + end) if end < _TO_THE_END else limit
        cuts[axis] = start, end, step
    if not cuts:
        return None
    starts, ends, steps = map(editor.vector, zip(*cuts.values(), strict=True))
    return Instead(op, [inner.inputs[0], starts, ends, editor.vector(cuts), steps], absorbs=[inner])


def _one_axis(axes: Value, rank: int | None) -> int | None:
    given = ints(axes)
    return given[0] % rank if given and len(given) == 1 and rank else None


def squeezed_slice(op: ops.Squeeze, node: Node, editor: Editor) -> Outcome:
    """Squeeze(x[i:i+1]) = Gather(x, i) on that axis. Both fail where there is no such element."""
    inner, axis = made_by(node.inputs[0], ops.Slice), _one_axis(node.input(1), node.inputs[0].rank)
    if inner is None or axis is None or (cuts := slice_cuts(inner)) is None or cuts.keys() != {axis}:
        return None
    start, end, step = cuts[axis]
    if step != 1 or not (end >= _TO_THE_END if start == -1 else end == start + 1):
        return None
    index = editor.builder.constant(start, DType.INT64)
    return Instead(ops.Gather(axis=axis), [inner.inputs[0], index], absorbs=[inner])


def unsqueezed_gather(op: ops.Unsqueeze, node: Node, editor: Editor) -> Outcome:
    """Unsqueeze(Gather(x, i)) = Gather(x, [i]) on that axis."""
    inner, axis = node.inputs[0].producer, _one_axis(node.inputs[1], node.outputs[0].rank)
    if inner is None or not isinstance(inner.op, ops.Gather):
        return None
    x, index = inner.inputs
    if not x.rank or axis != inner.op.axis % x.rank or index.rank != 0 or (entries := ints(index)) is None:
        return None
    return Instead(inner.op, [x, editor.vector(entries)], absorbs=[inner])


def concats(op: ops.Concat, node: Node, editor: Editor) -> Outcome:
    """Concat(Concat(a, b), c) = Concat(a, b, c) on one axis."""
    rank = node.outputs[0].rank
    for index, part in enumerate(node.inputs if rank and len(node.inputs) < _MOST_PARTS else ()):
        inner = part.producer
        if inner is None or not isinstance(inner.op, ops.Concat) or part.users != {node: 1} or part.is_output:
            continue
        is_few = len(node.inputs) + len(inner.inputs) <= _MOST_PARTS
        if is_few and part.rank == rank and (inner.op.axis - op.axis) % (rank or 1) == 0:
            parts = [*node.inputs[:index], *inner.inputs, *node.inputs[index + 1 :]]
            return Instead(op, parts, absorbs=[inner])
    return None


RULES = [
    Rule("chains", transposes, ops.Transpose),
    Rule("chains", casts, ops.Cast),
    Rule("chains", slices, ops.Slice),
    Rule("chains", squeezed_slice, ops.Squeeze),
    Rule("chains", unsqueezed_gather, ops.Unsqueeze),
    Rule("chains", concats, ops.Concat),
]
