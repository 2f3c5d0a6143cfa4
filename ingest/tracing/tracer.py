"""Turns each call of an operator into a node, or into its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ingest import ops
from ingest.errors import Code, IngestError, printable
from ingest.ir import (
    OMITTED,
    DType,
    Graph,
    MemoryData,
    Node,
    OptionalType,
    SequenceType,
    TensorData,
    TensorType,
    Type,
    Value,
)
from ingest.ir.dtypes import Array
from ingest.ir.operator import attribute_fields, formal_inputs, plain_attribute
from ingest.ir.tracer import TRACER
from ingest.ops.bodies import Body, Control, with_subgraphs
from ingest.ops.catalog import configure
from ingest.ops.rules import require
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS
from ingest.phases.copier import names_in, unread_constant
from ingest.phases.edits import check_ports
from ingest.phases.finalization import finalize
from ingest.phases.post_processing import post_process
from ingest.tracing.blame import Line, TraceError, blame, current_line, misfit
from ingest.tracing.evaluation import evaluate, is_determined, run_loop
from ingest.tracing.graph_calls import arguments, inlined, merge_opsets
from ingest.tracing.operands import Operand, convert, schema_of, settle_dtypes
from ingest.tracing.traced import Traced, Weight, as_dtype, is_weak, weakened

WHILE_TRACING = frozenset({"fold", "fold-shapes"})
"""The passes of a tracer's builder."""
_LATEST = 1 << 31  # of a domain whose versions we do not know


def _constant_only(value: Value) -> Value:
    if value.data is None:
        raise ops.InvalidNode(f"{value!r} belongs to another graph: call that graph, or a cut of it")
    return unread_constant(value.name, value.data)


class Tracer:
    """Adds the operations of a traced function to a builder, for as long as it is entered."""

    def __init__(
        self,
        builder: Builder,
        passes: frozenset[str] = frozenset({"remap"}),
        *,
        prefix: str = "",
        resolve: Callable[[Value], Value] = _constant_only,
        opsets: dict[str, int] | None = None,
        is_built_in: bool = False,
    ) -> None:
        self.scopes = [builder]
        """The given builder, and then that of each body whose function is running."""
        self.opsets = {} if opsets is None else opsets
        """Those of the graphs that were called."""
        self.bodies: dict[Graph, tuple[Graph, Sequence[Value]]] = {}
        """For each subgraph that may be called: the graph that is inlined for it, and what that captures."""
        self.lines: dict[Value, Line | None] = {}
        """Where the user's function has made each value, if there is a `prefix`."""
        self.is_built_in = is_built_in
        """Whether the function is an expansion, for which nothing is evaluated and every value is traced."""
        self._passes = passes
        """Those that finish a graph or a body."""
        self._prefix = prefix
        """What new values are named after, if not their operators alone."""
        self._resolve = resolve
        """Gives the builder's value for a `Value` that the function uses as an operand."""
        self._weights: dict[int, tuple[Array, Value]] = {}
        self._sequences: dict[Value, list[Array]] = {}
        """The contents of those that depend on no input. The IR has no constants for them."""

    def __enter__(self) -> None:
        self._token = TRACER.set(self)

    def __exit__(self, *_: object) -> None:
        TRACER.reset(self._token)

    def weight(self, name: str, given: Any) -> Array:
        """The read-only array by which the function knows a weight."""
        if not isinstance(given, TensorData):
            operand = Operand.of(given)
            given = MemoryData.of(np.asarray(operand.content), operand.dtype)
        return self._array_for(Value.constant(name, given))

    def _array_for(self, constant: Value) -> Array:
        array: Array = constant.numpy().view(Weight)
        self._weights[id(array)] = array, constant
        return array

    def argument(self, value: Value) -> Any:
        """A value of the builder as the function gets it."""
        if value is OMITTED:
            return None
        return self._array_for(value) if self._is_at_hand(value) else Traced(value, self.scopes[0])

    def _is_at_hand(self, value: Value) -> bool:
        return value.data is not None and not value.is_unread and not self.is_built_in

    def apply(self, op: ops.Op, inputs: Sequence[Any], named: Mapping[str, Any], outputs: int | None) -> Any:
        try:
            require(outputs is None or outputs > 0, "`outputs` must be positive")
            operands = [*map(self._operand, _arranged(op, inputs, named))]
            settle_dtypes(op, operands)
            self.scopes[-1].hint = self._prefix or op.op_type.lower()
            results = self._place(op, [*map(self._value, operands)], outputs)
        except ops.InvalidNode as error:
            raise blame(f"{op.op_type}: {error}") from None
        is_single = len(results) == 1 and outputs is None and not isinstance(op, ops.Split)
        return results[0] if is_single else tuple(results)

    def inline(self, graph: Graph, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
        builder = self.scopes[-1]
        try:
            if graph not in self.bodies and not graph.captures:
                check_ports(graph)
                names_in(graph)  # refuses one that is malformed
                builder.counts.update(graph.passes)
            graph, outer = self._with_captures(graph)
            merge_opsets(self.opsets, graph)
            given = map(self._input, graph.inputs, arguments(graph, inputs, named))
            builder.hint = self._prefix or graph.name or "graph"
            function = builder.function
            values = inlined(graph, [*given], outer, builder)
            builder.function = function
        except TraceError:
            raise
        except (ops.InvalidNode, IngestError) as error:
            code = getattr(error, "code", Code.INVALID_NODE)
            raise blame(printable(f"the graph {graph.name!r}: {error}"), code) from None
        results = tuple(map(self._result, values))
        return results[0] if len(results) == 1 else results

    def _input(self, formal: Value, given: Any) -> Value:
        """An argument of a graph. As for an operator, a number or an array takes the dtype that is needed."""
        kind = formal.type.element if isinstance(formal.type, OptionalType) else formal.type
        if isinstance(kind, SequenceType) and isinstance(given, list | tuple):
            given = ops.SequenceConstruct()(*given)
        operand = self._operand(given)
        if operand and operand.dtype and isinstance(kind, TensorType) and kind.dtype and not operand.is_fixed:
            convert(operand, kind.dtype)
        value = self._value(operand)
        is_bare = kind is not formal.type and not isinstance(value.type, OptionalType)
        return self.scopes[-1].add(ops.Optional(), value) if is_bare else value

    def values(self, results: Sequence[Any]) -> list[Value]:
        """What a function returned, as values."""
        require(results and all(result is not None for result in results), "the function must return values")
        operands = [*filter(None, map(self._operand, results))]
        for operand in operands:
            if operand.is_weak:  # a number gets the same dtype whether it is traced or not
                convert(operand, operand.dtype)
        return [*map(self._value, operands)]

    def finish(self, graph: Graph, builder: Builder) -> Builder:
        """The last phases, with the passes that the caller chose. It gives the builder that they used."""
        editing = Builder(
            self._passes,
            builder.limits,
            path=builder.child_path(),
            taken_names=builder.names.taken,
            taken_symbols=builder.taken_symbols,
        )
        graph.passes = editing.counts = builder.counts
        finalize(graph)
        post_process(graph, editing)
        finalize(graph)
        return editing

    def _operand(self, given: Any) -> Operand | None:
        if given is None:
            return None
        if isinstance(given, Value):
            given = Traced(self._resolve(given), self.scopes[0])
        elif isinstance(given, TensorData):
            given = Traced(self.scopes[-1].constant(given), self.scopes[-1])
        elif isinstance(given, list | tuple) and _holds_traced(given):
            given = _stacked(given)
        if isinstance(given, Traced) and given.scope not in self.scopes:
            raise ops.InvalidNode(
                f"{given!r} belongs to a body or a trace that has ended: return it from there"
            )
        operand = Operand.of(given)
        operand.is_fixed |= id(given) in self._weights
        return operand

    def _value(self, operand: Operand | None) -> Value:
        if operand is None:
            return OMITTED
        if isinstance(operand.content, Traced):
            return operand.content.value
        if id(operand.content) in self._weights:
            return self._weights[id(operand.content)][1]
        return self.scopes[-1].constant(operand.content, operand.dtype)

    def _place(self, op: ops.Op, inputs: list[Value], outputs: int | None) -> list[Any]:
        builder, count = self.scopes[-1], outputs or _required_outputs(op, inputs)
        function: Any = getattr(op, "body", None)
        if not isinstance(op, Control) and op.subgraphs():
            op = with_subgraphs(op, {graph: self._bound(graph) for graph in op.subgraphs()})
        if not op.is_opaque:
            opset = NEWEST_OPSETS.get(op.domain, _LATEST)
            draft = ops.Draft(opset, self._attributes(op), inputs, [True] * count, builder)
            if (replacement := type(op).upgrade(draft)) is not None:
                return [*map(self._result, replacement[:outputs])]
            op, inputs = configure(type(op), draft.attributes), draft.inputs
        if isinstance(op, Control) and (bodies := op.subgraphs()):
            is_loop = isinstance(op, ops.Loop)
            starts_well = not is_loop or bodies[0].outputs[0].dtype is DType.BOOL
            require(starts_well, "the first result of its body must be a boolean: whether to go on")
            count = outputs or len(bodies[0].outputs) - is_loop
        name = f"{self._prefix}/{op.op_type}" if self._prefix else op.op_type.lower()
        values = builder.place(op, inputs, [builder.names.claim(name) for _ in range(count)])
        builder.unnamed.difference_update(inputs)  # or it would keep every intermediate array alive
        node = values[0].producer if values else None
        found = None
        if node is not None and not self.is_built_in and is_determined(node, self._sequences):
            if isinstance(op, ops.Loop):
                given = [None if v is OMITTED else self._result(v) for v in (*inputs, OMITTED, OMITTED)]
                found = run_loop(node, function, given[: max(len(inputs), 2)])
            else:
                found = self._evaluated(node)
        return found or [*map(self._result, values)]

    def _bound(self, graph: Graph) -> Graph:
        """A subgraph of an operator that does not say what it passes, and so cannot have a function."""
        require(isinstance(graph, Graph), "its subgraphs must be graphs")
        graph, outer = self._with_captures(graph)
        self.scopes[-1].bound[graph] = outer
        return graph

    def _with_captures(self, graph: Graph) -> tuple[Graph, list[Value]]:
        graph, outer = self.bodies.get(graph, (graph, ()))
        require(len(graph.captures) == len(outer), "it captures values of the graph around it")
        return graph, [*outer]

    def _evaluated(self, node: Node) -> list[Any] | None:
        if (known := evaluate(node, self._sequences)) is None:
            return None
        values = node.outputs
        sequences = {v: found for v, found in zip(values, known, strict=True) if isinstance(found, list)}
        self._sequences |= sequences
        if not sequences:
            self.scopes[-1].nodes.pop().detach()
        return [self._result(v) if v in sequences else _plain(a) for v, a in zip(values, known, strict=True)]

    def _result(self, value: Value) -> Any:
        if self._is_at_hand(value):
            return _plain(value.numpy())
        if self._prefix and not self.is_built_in:
            self.lines[value] = current_line()
        return Traced(value, self.scopes[-1])

    def _attributes(self, op: ops.Op) -> dict[str, Any]:
        attributes = {}
        for name, kind, default in attribute_fields(type(op)):
            if (given := getattr(op, name)) is default:
                continue
            if _holds_traced(given):
                problem = f"{op.op_type}: the attribute `{name}` depends on a value known only at run time"
                raise blame(problem, Code.RUN_TIME_VALUE)
            if kind == "graph" and isinstance(op, Control):
                require(callable(given), f"`{name}` must be a Python function")
                given = _FunctionBody(self, name, given)
            elif kind == "tensor" and not isinstance(given, TensorData):
                operand = Operand.of(given)
                given = MemoryData.of(np.asarray(operand.content), operand.dtype)
            elif kind == "int" and isinstance(given, np.dtype | type | str):
                given = as_dtype(given)
            attributes[name] = plain_attribute(given)
        return attributes


class _FunctionBody(Body):
    """A subgraph that is given as a Python function, and is traced when it is built."""

    def __init__(self, tracer: Tracer, name: str, function: Callable[..., Any]) -> None:
        self.depth = len(tracer.scopes)
        self._tracer = tracer
        self._name = name
        self._function = function
        tracer.scopes[-1].limits.check("depth", self.depth, "the nesting of subgraphs")

    def _run(self, inputs: Sequence[Traced]) -> list[Value]:
        problem = misfit(self._function, *inputs)
        require(problem is None, f"`{self._name}` must take {len(inputs)} arguments: {problem}")
        results = self._function(*inputs)
        return self._tracer.values(results if isinstance(results, tuple | list) else [results])

    def inline(self) -> Sequence[Value]:
        return self._run([])

    def build(self, inputs: Sequence[Type | None]) -> Graph:
        scopes, outer = self._tracer.scopes, self._tracer.scopes[-1]

        def write(inner: Builder, *formals: Value) -> list[Value]:
            scopes.append(inner)
            return self._run([Traced(value, inner) for value in formals])

        try:
            graph = outer.subgraph(inputs, write)
            graph.name = self._name
            bound = dict(zip(graph.captures, outer.bound[graph], strict=True))
            self._tracer.finish(graph, scopes[-1])
        finally:
            del scopes[self.depth :]
        outer.bound[graph] = [bound[value] for value in graph.captures]
        return graph


def _arranged(op: ops.Op, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """All inputs by position, with a sequence for each list that stands for one."""
    formals, arranged = formal_inputs(type(op)), [*inputs]
    lone = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else ()
    if formals and formals[0].variadic and any(isinstance(item, Traced | np.ndarray) for item in lone):
        arranged = [*lone]  # Concat([a, b]) is Concat(a, b)
    places = {formal.name: index for index, formal in enumerate(formals) if not formal.variadic}
    for name, given in named.items():
        require(name in places, f"it has no input `{name}`; attributes go to the class")
        require(places[name] >= len(inputs), f"its input `{name}` is given twice")
        arranged += [None] * (places[name] + 1 - len(arranged))
        arranged[places[name]] = given
    for index, (formal, given) in enumerate(zip(formals, arranged, strict=False)):
        if formal.accepts == (SequenceType,) and isinstance(given, list | tuple):
            arranged[index] = ops.SequenceConstruct()(*given)
    return arranged


def _required_outputs(op: ops.Op, inputs: Sequence[Value]) -> int:
    if isinstance(op, ops.Split):
        parts = next(iter(inputs[1].shape or ()), None) if len(inputs) > 1 else None
        count = op.num_outputs or parts
        require(isinstance(count, int | np.integer), "say how many parts there are, with `outputs`")
        return int(count or 0)
    return max(1, schema.min_output) if (schema := schema_of(op)) else 1


def _holds_traced(given: object) -> bool:
    return any(map(_holds_traced, given)) if isinstance(given, list | tuple) else isinstance(given, Traced)


def _stacked(items: Sequence[Any]) -> Any:
    """A list with traced items, such as `[x.shape[0], -1]`, as one tensor."""
    rows = []
    for item in items:
        item = _stacked(item) if isinstance(item, list | tuple) and _holds_traced(item) else item
        row = ops.Unsqueeze()(item, [0]) if isinstance(item, Traced) else [item]
        rows.append(weakened(row) if isinstance(item, Traced) and item.is_weak else row)
    whole = ops.Concat(axis=0)(*rows) if rows[1:] else rows[0]
    return weakened(whole) if all(map(is_weak, rows)) else whole


def _plain(array: Array) -> Any:
    """As NumPy gives a result: a scalar, or an array of its own."""
    return array.copy() if array.ndim else array[()]
