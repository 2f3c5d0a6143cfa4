"""Operators with subgraphs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeAlias

from ingest.ir import OMITTED, Dim, DType, Graph, OptionalType, SequenceType, TensorType, Type, Value, dims
from ingest.ir.operator import values_by_name
from ingest.ir.sealed import Trail, trails
from ingest.ops.arithmetic import Sub
from ingest.ops.axes import from_front
from ingest.ops.base import Draft, Emitter, Fact, InvalidNode, Op, Tensor, fact_of, type_of
from ingest.ops.bodies import Body, Call, Control, as_tensor, body_of, join, without_locals
from ingest.ops.casting import Cast
from ingest.ops.catalog import configure
from ingest.ops.reshaping import Expand, Reshape, Shape
from ingest.ops.rules import normal_axis, replaced, require, same_dim
from ingest.ops.slicing import Concat, Pad, Slice

__all__ = ["If", "Loop", "Scan", "SequenceMap"]

Traceable: TypeAlias = Graph | Callable[..., Any]
"""A body is a graph in the IR, and a Python function in a trace."""


def _check_runs(body: Graph) -> None:
    require(not body.fault, f"in its body, {body.fault}")


class If(Control):
    then_branch: Graph
    else_branch: Graph

    if TYPE_CHECKING:

        def __init__(self, *, then_branch: Traceable, else_branch: Traceable) -> None: ...

    def live_branches(self, cond: Tensor) -> list[Graph]:
        """The branches that can be taken and can run."""
        branches = [self.then_branch, self.else_branch]
        if known := cond.ints():
            branches = [branches[0 if known[0] else 1]]
        live = [branch for branch in branches if not branch.fault]
        require(live, f"no branch can run: {branches[0].fault}")
        return live

    def infer(self, cond: Tensor) -> tuple[Fact, ...]:
        require(
            cond.dtype in (DType.BOOL, DType.UNDEFINED) and cond.size in (1, None), "it needs one boolean"
        )
        counts = len(self.then_branch.outputs), len(self.else_branch.outputs)
        require(counts[0] == counts[1], f"its branches have {counts[0]} and {counts[1]} outputs")
        results = zip(*(branch.outputs for branch in self.live_branches(cond)), strict=True)
        return tuple(fact_of(reduce(join, (value.type for value in values))) for values in results)

    @classmethod
    def calls(cls, node: Draft) -> dict[str, Call]:
        is_known = node.input(0).elements in ((0,), (1,))
        return {} if is_known else {"then_branch": Call(), "else_branch": Call()}

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        then, otherwise = body_of(node, "then_branch"), body_of(node, "else_branch")
        known = node.input(0).elements
        if known in ((0,), (1,)) and (values := (then if known == (1,) else otherwise).inline()) is not None:
            return values
        node.attributes |= {"then_branch": then.called(Call()), "else_branch": otherwise.called(Call())}
        return None


class Loop(Control):
    body: Graph

    if TYPE_CHECKING:

        def __init__(self, *, body: Traceable) -> None: ...

    def infer(
        self, M: Tensor | None = None, cond: Tensor | None = None, *v_initial: Tensor | Type
    ) -> tuple[Fact, ...]:
        if (0,) not in (M and M.ints(), cond and cond.ints()):  # else the body is never entered
            _check_runs(self.body)
        outside = without_locals(self.body, (M, *v_initial))
        trips = self._trips(M, cond)
        finals = []
        ends = zip(self.body.inputs[2:], self.body.outputs[1:], trails(self.body)[1:], strict=False)
        for index, (start, (inner, result, trail)) in enumerate(zip(v_initial, ends, strict=False)):
            added = trail.inserts if trail and trail.input == index + 2 else None
            kind = outside(_grown(type_of(start), inner.type, result.type, added, trips))
            unwrapped = isinstance(kind, OptionalType) and not isinstance(result.type, OptionalType)
            finals.append(fact_of(kind.element if isinstance(kind, OptionalType) and unwrapped else kind))
        for result in self.body.outputs[1 + len(v_initial) :]:
            step = as_tensor(outside(result.type), "a scan output")
            if not dims.at_most(
                1, trips
            ):  # with no trip, onnxruntime gives 0 for each size that is not static
                step = step.map_dims(lambda dim: dim if isinstance(dim, int) else dims.unknown())
            finals.append(Tensor(step.dtype, None if step.shape is None else (trips, *step.shape)))
        return tuple(finals)

    def runs(self, M: Tensor | None = None, cond: Tensor | None = None, *v_initial: Any) -> Dim:
        return self._trips(M, cond)

    def _trips(self, M: Tensor | None, cond: Tensor | None) -> Dim:
        never_stops = trails(self.body)[0] == Trail(1, 0) or self.body.outputs[0].elements == (1,)
        if M is None or M.size != 1 or not never_stops or (cond is not None and cond.ints() != (1,)):
            return dims.unknown()
        (most,) = M.sizes()
        return dims.unknown() if most is None else dims.maximum(most, 0)

    @classmethod
    def calls(cls, node: Draft) -> dict[str, Call]:
        body = body_of(node, "body")
        # onnxruntime passes the trip number and the condition as vectors to a body that declares them so.
        ranks = [getattr(kind, "rank", 0) for kind in (*body.declared_inputs, None, None)]
        counters = [
            TensorType(dtype, (1,) if rank else ())
            for dtype, rank in zip((DType.INT64, DType.BOOL), ranks, strict=False)
        ]
        return {"body": Call(counters, [value.type for value in node.inputs[2:]], skip=1)}

    @classmethod
    def upgrade(cls, node: Draft) -> None:
        super().upgrade(node)
        require(node.attributes["body"].outputs, "its body gives no condition")


def _grown(
    start: Type | None, kind: Type | None, result: Type | None, added: int | None, trips: Dim
) -> Type | None:
    """The type of a carried value after the last trip. Each trip may lengthen it by a fixed amount.

    `kind` and `result` are its types before and after one trip, which adds `added` items to a sequence.
    """
    if isinstance(start, SequenceType) and isinstance(kind, SequenceType) and start.length is not None:
        return kind if added is None else SequenceType(kind.element, start.length + added * trips)
    shapes = [getattr(each, "shape", None) or () for each in (start, kind, result)]
    if isinstance(kind, TensorType) and all(len(shape) == kind.rank for shape in shapes):
        return TensorType(kind.dtype, tuple(map(partial(_grown_size, trips), *shapes)))
    return kind


def _grown_size(trips: Dim, start: Dim, before: Dim, after: Dim) -> Dim:
    step = after - before
    return start + trips * step if step != 0 and dims.is_resolved(step) else before


class Scan(Control):
    body: Graph
    num_scan_inputs: int
    scan_input_axes: tuple[int, ...] | None = None
    scan_input_directions: tuple[int, ...] | None = None
    scan_output_axes: tuple[int, ...] | None = None
    scan_output_directions: tuple[int, ...] | None = None

    if TYPE_CHECKING:

        def __init__(
            self, *, body: Traceable, num_scan_inputs: int, **axes: tuple[int, ...] | None
        ) -> None: ...

    def infer(self, *initial_state_and_scan_inputs: Tensor) -> tuple[Fact, ...]:
        _check_runs(self.body)
        inputs = initial_state_and_scan_inputs
        states = len(inputs) - self.num_scan_inputs
        outside = without_locals(self.body, inputs)
        length: Dim = dims.unknown()
        for x, axis in zip(inputs[states:], _axes(self.scan_input_axes, self.num_scan_inputs), strict=True):
            if x.dims is not None:
                length = same_dim(
                    length, x.shape[normal_axis(axis, x.rank)], "the lengths of the scan inputs"
                )
        facts = [fact_of(outside(value.type)) for value in self.body.inputs[:states]]
        results = self.body.outputs[states:]
        for result, axis in zip(results, _axes(self.scan_output_axes, len(results)), strict=True):
            step = as_tensor(outside(result.type), "a scan output")
            shape = None if step.shape is None else [*step.shape]
            if shape is not None:
                shape.insert(normal_axis(axis, len(shape) + 1), length)
            facts.append(Tensor(step.dtype).with_shape(shape))
        return tuple(facts)

    def runs(self, *inputs: Tensor) -> Dim:
        return inputs[-1].shape[_axes(self.scan_input_axes, self.num_scan_inputs)[-1]]

    def refine(self, *inputs: Tensor) -> Op:
        scanned = inputs[-self.num_scan_inputs :]
        stacked = self.body.outputs[len(inputs) - len(scanned) :]
        steps = [as_tensor(value.proven or value.type, "a scan output").rank for value in stacked]
        return self.replace(
            scan_input_axes=_counted(self.scan_input_axes, [x.type.rank for x in scanned]),
            scan_input_directions=self.scan_input_directions or (0,) * len(scanned),
            scan_output_axes=_counted(self.scan_output_axes, [None if n is None else n + 1 for n in steps]),
            scan_output_directions=self.scan_output_directions or (0,) * len(stacked),
        )

    @classmethod
    def calls(cls, node: Draft) -> dict[str, Call]:
        if node.opset < 9:
            return {}
        scanned = _scanned(node, node.inputs)
        given = configure(cls, {**node.attributes, "body": Graph()})
        assert isinstance(given, Scan)
        slices = map(_slice_type, node.inputs[-scanned:], _axes(given.scan_input_axes, scanned))
        return {"body": Call([], [value.type for value in node.inputs[:-scanned]], [*slices])}

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        body = body_of(node, "body")
        if node.opset < 9:
            return _scan_batches(node, body, _scanned(node, node.inputs[1:]))
        return super().upgrade(node)

    def lower(self, node: Draft) -> None:
        """Leave out the lists that say nothing, which may be empty."""
        if node.opset < 9:  # only a source of opset 8 is exported at it: this is the outer of `_scan_batches`
            inner = next(step for step in self.body.walk() if isinstance(step.op, Scan))
            node.attributes = values_by_name(inner.op.attributes())
            count = len(inner.inputs)
            node.inputs = [node.input(count), *node.inputs[:count]]
        for name in (
            "scan_input_axes",
            "scan_input_directions",
            "scan_output_axes",
            "scan_output_directions",
        ):
            if not any(node.attributes.get(name, ())):
                node.attributes.pop(name, None)
        if node.opset < 9 and (directions := node.attributes.pop("scan_input_directions", None)):
            node.attributes["directions"] = directions


def _axes(given: tuple[int, ...] | None, count: int) -> tuple[int, ...]:
    require(not given or len(given) == count, f"it needs {count} scan axes")
    return given or (0,) * count


def _counted(given: tuple[int, ...] | None, ranks: Sequence[int | None]) -> tuple[int, ...]:
    """The scan axes, each counted from the front if its tensor's rank is known."""
    pairs = zip(_axes(given, len(ranks)), ranks, strict=True)
    return tuple(from_front(axis, rank or 0) for axis, rank in pairs)


def _slice_type(value: Value, *axes: int) -> TensorType:
    """The type of `value` with one axis after the other taken away."""
    kind = as_tensor(value.type, "an input")
    return TensorType(kind.dtype, None if kind.shape is None else reduce(replaced, axes, kind.shape))


def _scanned(node: Draft, inputs: Sequence[Value]) -> int:
    scanned = node.attributes.get("num_scan_inputs")
    if not isinstance(scanned, int) or not 0 < scanned <= len(inputs):
        raise InvalidNode(f"`num_scan_inputs` must be from 1 to {len(inputs)}")
    return scanned


def _scan_batches(node: Draft, body: Body, scanned: int) -> Sequence[Value]:
    """Opset 8 scans axis 1 once for each entry of axis 0, up to that entry's length: a Scan within a Scan."""
    lengths, *inputs = node.inputs
    states = len(inputs) - scanned
    slices = [_slice_type(value, 0, 0) for value in inputs[states:]]
    step = body.called(Call([], [_slice_type(value, 0) for value in inputs[:states]], slices))
    attributes = {
        "body": step,
        "num_scan_inputs": scanned,
        "scan_input_directions": node.attributes.get("directions"),
    }
    inner = configure(Scan, attributes)

    def scan_entry(emit: Emitter, *entry: Value) -> list[Value]:
        if lengths.is_omitted:
            return _scan_unless_empty(emit, inner, entry, step.outputs[states:])
        *entry_inputs, length = entry
        zero, end = emit.constant([0]), emit.add(Reshape(), length, emit.constant([1]))
        cut = [emit.add(Slice(), value, zero, end) for value in entry_inputs[states:]]
        results = emit.add_many(inner, [*entry_inputs[:states], *cut], len(step.outputs))
        missing = emit.add(Sub(), emit.add(Shape(end=1), entry_inputs[-1]), end)
        pads = emit.add(Concat(axis=0), zero, missing)
        return [
            *results[:states],
            *(emit.add(Pad(), value, pads, OMITTED, zero) for value in results[states:]),
        ]

    inputs += [] if lengths.is_omitted else [lengths]
    outer = node.emit.subgraph([_slice_type(value, 0) for value in inputs], scan_entry)
    return node.emit.add_many(Scan(body=outer, num_scan_inputs=len(inputs)), inputs, len(step.outputs))


def _scan_unless_empty(
    emit: Emitter, scan: Op, inputs: Sequence[Value], stacked: Sequence[Value]
) -> list[Value]:
    """onnxruntime scans an empty sequence only at opset 8, where the body declares the results' shapes."""
    shapes = [
        (v.declared if isinstance(v.declared, TensorType) else TensorType(v.dtype)).static_shape
        for v in stacked
    ]
    count, x = len(scan.subgraphs()[0].outputs), inputs[-1]
    has_ranks = all(value.rank is not None for value in inputs)  # which it wants of an If in a Scan
    if None in shapes or not has_ranks or dims.at_most(1, (x.shape or (1,))[0]):
        return emit.add_many(scan, inputs, count)
    length = emit.add(Shape(end=1), x)

    def nothing(emit: Emitter) -> list[Value]:
        targets = (
            emit.add(Concat(axis=0), length, emit.constant(shape or (), DType.INT64)) for shape in shapes
        )
        pairs = zip(stacked, targets, strict=True)
        return [
            *inputs[: count - len(stacked)],
            *(emit.add(Expand(), emit.constant(0, v.dtype), t) for v, t in pairs),
        ]

    some = emit.subgraph([], lambda emit: emit.add_many(scan, inputs, count))
    choice = If(then_branch=some, else_branch=emit.subgraph([], nothing))
    return emit.add_many(choice, [emit.add(Cast(to=DType.BOOL), length)], count)


class SequenceMap(Control):
    body: Graph

    if TYPE_CHECKING:

        def __init__(self, *, body: Traceable) -> None: ...

    def infer(self, input_sequence: SequenceType, *additional_inputs: Tensor | Type) -> tuple[Type, ...]:
        _check_runs(self.body)
        return tuple(SequenceType(value.type, input_sequence.length) for value in self.body.outputs)

    def runs(self, input_sequence: SequenceType, *additional_inputs: Any) -> Dim | None:
        return input_sequence.length

    @classmethod
    def calls(cls, node: Draft) -> dict[str, Call]:
        return {"body": Call([_item_type(value.type) for value in node.inputs])}


def _item_type(kind: Type | None) -> Type | None:
    if not isinstance(kind, SequenceType):
        return kind
    return kind.element and kind.element.map_dims(lambda d: d if dims.is_resolved(d) else dims.unknown())
