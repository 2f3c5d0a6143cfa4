"""Pairs of a head's entries, turned by an angle for each position, become RotaryEmbedding.

A pair is an entry of each half of the last axis or, if `interleaved`, two neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ingest import ops
from ingest.ir import OMITTED, Node, Value
from ingest.phases.simplify.editor import Editor
from ingest.phases.simplify.fusion.algebra import ROUNDING, work_between
from ingest.phases.simplify.matching import VIEWS, either_way, ints, made_by, scalar, slice_cuts, unviewed
from ingest.phases.simplify.rule import Instead, Outcome, Rule, Stage

_MOST_TABLE_STEPS = 12
_LARGEST_TABLE_BYTES = 128 << 20


class _Half(NamedTuple):
    """The first or the second entry of each pair of x."""

    x: Value
    which: int
    interleaved: bool


def _width(value: Value) -> int:
    """The size of the last axis, and 0 if that is not static."""
    size = (value.shape or (0,))[-1]
    return size if isinstance(size, int) else 0


def _without_last_one(value: Value) -> Value:
    view = made_by(value, VIEWS)
    is_padded = view is not None and value.shape == (*(view.inputs[0].shape or ()), 1)
    return view.inputs[0] if view is not None and is_padded else value


def _taken(value: Value) -> tuple[Value, range] | None:
    """The tensor that `value` is cut from, and the places on its last axis."""
    if (view := made_by(value, VIEWS)) is not None and view.inputs[0].shape == (*(value.shape or ()), 1):
        value = view.inputs[0]
    if (node := made_by(value, (ops.Slice, ops.Split, ops.Gather))) is None or not _width(node.inputs[0]):
        return None
    x = node.inputs[0]
    places, last = range(_width(x)), (x.rank or 0) - 1
    if not isinstance(node.op, ops.Split | ops.Gather):
        cut = slice_cuts(node)
        return (x, places[slice(*cut[last])]) if cut and cut.keys() == {last} else None
    if node.op.axis not in (-1, last):
        return None
    if isinstance(node.op, ops.Gather):
        indices = ints(node.inputs[1]) if (node.inputs[1].rank or 0) < 2 else None
        return (x, places[indices[0] :][:1]) if indices and len(indices) == 1 else None
    widths = [*map(_width, node.outputs[: node.outputs.index(value) + 1])]
    return (x, places[sum(widths[:-1]) : sum(widths)]) if all(widths) else None


def _half(value: Value) -> _Half | None:
    if (found := _taken(_without_last_one(value))) is None:
        return None
    x, places = found
    width, whole = _width(x), unviewed(x)
    pairs = (*(whole.shape or ())[:-1], _width(whole) // 2, 2)
    if x.shape == pairs and len(places) == 1:
        return _Half(whole, places[0], True)
    for which in (0, 1) if width % 2 == 0 else ():
        if places == range(which * width // 2, (which + 1) * width // 2):
            return _Half(x, which, False)
        if places == range(which, width, 2):
            return _Half(x, which, True)
    return None


def _paired(value: Value) -> tuple[Value, Value, bool] | None:
    """The firsts and the seconds that `value` is joined from, and whether they alternate."""
    view, shape, width = made_by(value, VIEWS), value.shape or (), _width(value)
    joined = made_by(view.inputs[0] if view else value, ops.Concat)
    part = (*shape[:-1], width // 2, *[1] * (view is not None))
    if joined is None or not isinstance(joined.op, ops.Concat) or joined.op.axis not in (-1, len(part) - 1):
        return None
    if not width or [piece.shape for piece in joined.inputs] != [part, part]:
        return None
    first, second = map(_without_last_one, joined.inputs) if view else joined.inputs
    return first, second, view is not None


def _alike_in_pairs(entries: np.ndarray, interleaved: bool) -> bool:
    first, second = (entries[..., ::2], entries[..., 1::2]) if interleaved else np.split(entries, 2, -1)
    return np.array_equal(first, second)


def _rows_from(node: Node) -> Value | None:
    """The input whose rows the node's are, each unchanged or mapped entry by entry."""
    op, x = node.op, node.inputs[0] if node.inputs else OMITTED
    last = (x.rank or 0) - 1
    match op:
        case ops.Mul():
            return next((x for x, factor in either_way(node) if scalar(factor) is not None), None)
        case ops.Gather():
            keeps = op.axis not in (-1, last)
        case ops.GatherND():
            keeps = 0 < _width(node.inputs[1]) <= last - op.batch_dims
        case ops.Slice():
            axes = node.input(3).elements
            keeps = axes is not None and all(
                isinstance(axis, int) and axis not in (-1, last) for axis in axes
            )
        case ops.Transpose():
            keeps = (op.perm or ())[-1:] == (last,)
        case _:
            keeps = isinstance(op, (ops.Cos, ops.Sin, ops.Cast, ops.Identity, ops.Expand, *VIEWS))
    return x if keeps else None


def _has_one_angle_per_pair(table: Value, width: int, interleaved: bool) -> bool:
    """Whether both entries of each pair are proven equal. The operator takes only one."""
    for _ in range(_MOST_TABLE_STEPS):
        if _width(table) != width:
            return False
        if table.data is not None:
            return table.data.nbytes <= _LARGEST_TABLE_BYTES and _alike_in_pairs(table.numpy(), interleaved)
        if (node := table.producer) is None:
            return False
        if (pair := _paired(table)) is not None:
            return pair[0] is pair[1] and pair[2] == interleaved
        repeated = made_by(unviewed(table), (ops.Expand, ops.Tile))
        if repeated and interleaved and (_width(repeated.inputs[0]), _width(repeated.outputs[0])) == (1, 2):
            return True
        if isinstance(node.op, ops.Tile) and _width(node.inputs[0]) * 2 == width:
            return not interleaved
        if (source := _rows_from(node)) is None:
            is_lookup = isinstance(node.op, ops.Gather) and node.inputs[1].is_constant and node.inputs[1].rank
            return bool(is_lookup) and _alike_in_pairs(node.inputs[1].numpy(), interleaved)
        table = source
    return False


def _fused(node: Node, half: _Half, cos: Value, sin: Value, editor: Editor) -> Outcome:
    """The operator wants tables of exactly [batch, positions, pairs]."""
    builder, vector, x, interleaved = editor.builder, editor.vector, half.x, half.interleaved
    shape, width = x.shape or (), _width(x)
    if len(shape) not in (3, 4) or shape != node.outputs[0].shape or x.dtype not in ROUNDING:
        return None
    if cos.shape is None or cos.shape != sin.shape or _width(cos) not in (width, width // 2):
        return None
    padded = (1,) * (len(shape) - len(cos.shape)) + cos.shape
    heads = None if len(shape) == 3 else 1 if padded[1] == 1 else 2
    if heads == 2 and (padded[2] != 1 or not isinstance(shape[2], int) or not shape[2]):
        return None
    positions = 2 if heads == 1 else 1
    absorbed = work_between(x, node, cos, sin)

    def cache(table: Value) -> Value:
        if _width(table) == width:
            end, step = (width, 2) if interleaved else (width // 2, 1)
            table = builder.add(ops.Slice(), table, vector([0]), vector([end]), vector([-1]), vector([step]))
        if heads is not None and (table.rank or 0) >= 4 - heads:
            table = builder.add(ops.Squeeze(), table, vector([heads - 4]))
        if table.shape == (shape[0], shape[positions], width // 2):
            return table
        sizes = [builder.add(ops.Shape(start=axis, end=axis + 1), x) for axis in (0, positions)]
        return builder.add(ops.Expand(), table, builder.add(ops.Concat(axis=0), *sizes, vector([1])))

    caches = [cache(cos), cache(sin)]
    if heads != 2:
        op = ops.RotaryEmbedding(interleaved=interleaved, num_heads=None if heads else 1)
        return Instead(op, [x, *caches], absorbed)
    flat = builder.add(ops.Reshape(), x, vector([0, 0, shape[2] * width]))
    turned = builder.add(ops.RotaryEmbedding(interleaved=interleaved, num_heads=shape[2]), flat, *caches)
    return Instead(ops.Reshape(), [turned, vector([0, 0, shape[2], width])], absorbed)


def _factors(value: Value) -> list[tuple[Value, Value]]:
    node = made_by(value, ops.Mul)
    return [*either_way(node)] if node else []


def _quarter_turned(value: Value) -> _Half | None:
    """The firsts of x, if `value` has (-second, first) for each of its pairs."""
    if (pair := _paired(value)) is None or (negation := made_by(pair[0], ops.Neg)) is None:
        return None
    first = _half(pair[1])
    is_turn = first and first[1:] == (0, pair[2]) and _half(negation.inputs[0]) == first._replace(which=1)
    return first if is_turn else None


def by_quarter_turn(op: ops.Add, node: Node, editor: Editor) -> Outcome:
    """x * cos + rotate_half(x) * sin, where the tables repeat each angle."""
    for straight, crossed in either_way(node):
        for turned, sin in _factors(crossed):
            if (half := _quarter_turned(turned)) is None:
                continue
            cos = next((table for x, table in _factors(straight) if x is half.x), None)
            checked = editor.notes[by_quarter_turn]  # all layers share the tables
            keys = [(table, _width(half.x), half.interleaved) for table in (cos, sin) if table]
            checked.update((key, _has_one_angle_per_pair(*key)) for key in keys if key not in checked)
            if cos is not None and all(checked[key] for key in keys):
                return _fused(node, half, cos, sin, editor)
    return None


def by_halves(op: ops.Op, node: Node, editor: Editor) -> Outcome:
    """(first * cos - second * sin, second * cos + first * sin), joined again."""
    if (pair := _paired(node.outputs[0])) is None:
        return None
    difference, total = made_by(pair[0], ops.Sub), made_by(pair[1], ops.Add)
    if difference is None or total is None:
        return None
    added = [{*_factors(term)} for term in total.inputs]
    for first, cos in _factors(difference.inputs[0]):
        for second, sin in _factors(difference.inputs[1]):
            half = _half(first)
            if half is None or half[1:] != (0, pair[2]) or _half(second) != half._replace(which=1):
                continue
            is_turn = any(
                (second, cos) in one and (first, sin) in other for one, other in (added, added[::-1])
            )
            if is_turn and first.rank == second.rank == half.x.rank and 2 * _width(cos) == _width(half.x):
                return _fused(node, half, cos, sin, editor)
    return None


RULES = [
    Rule("fuse", by_quarter_turn, ops.Add, Stage.COALESCE),
    Rule("fuse", by_halves, (ops.Concat, *VIEWS), Stage.COALESCE),
]
