"""Copies a graph with the precision that a choice gives each node.

Each node is replaced by steps that give its own types again, so the signature and all subgraphs keep theirs.
Between two float16 nodes, the second reads past the first one's Cast, which then goes as dead code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from typing import Any

from ingest import ops
from ingest.ir import OMITTED, DType, Graph, Node, TensorData, Value
from ingest.options import Limits
from ingest.phases.builder import Builder
from ingest.phases.copier import Copier, Scope, unread_constant
from ingest.phases.edits import Edit
from ingest.tracing.replacements import replacement
from ingest.tracing.traced import Traced
from ingest.tracing.tracer import Tracer
from ingest.variants import integers
from ingest.variants.encodings import Encoding, Quantized
from ingest.variants.float16 import narrowed_inputs
from ingest.variants.plan import Choice, Treatment
from ingest.variants.roles import graphs_in, is_dense_layer, role_of, weight_behind, widened_from
from ingest.variants.weight_file import WeightFile, identity


def converted_graph(
    graph: Graph,
    choice: Choice,
    half: Container[Node],
    file: WeightFile,
    limits: Limits,
    *,
    emulated: bool = False,
) -> Graph:
    """`half` has the nodes that can compute in float16.

    onnxruntime computes most of those in float32 on a CPU, and skips the rounding between them. An `emulated`
    graph rounds and overflows there as other hardware does.
    """
    copy = Edit(graph, _Converter(choice, half, file, emulated), limits=limits).run()
    for node in copy.walk():  # a variant need not round as its parent does, so a runtime may fuse the scale
        if isinstance(node.op, ops.CoalescedAttention) and node.op.computed_scale:
            node.op = node.op.replace(computed_scale=False)
    holders = Counter(value.data for each in graphs_in(copy) for value in each.constants if value.is_unread)
    _hoist(copy, {data for data, count in holders.items() if count > 1})
    return copy


class _Converter(Copier):
    def __init__(self, choice: Choice, half: Container[Node], file: WeightFile, emulated: bool) -> None:
        super().__init__()
        self._treatments = {node: treatment for unit, treatment in choice.items() for node in unit.nodes}
        self._half = half
        self._file = file
        self._emulated = emulated
        self._made: dict[Hashable, Any] = {}
        """What several nodes of one graph can share."""

    def replacement(
        self, node: Node, op: ops.Op, inputs: list[Value], scope: Scope
    ) -> Sequence[Value] | None:
        if (treatment := self._treatments.get(node)) is None:
            return None
        builder = scope.builder
        builder.hint = name = next(value.name for value in node.outputs if value is not OMITTED)
        builder.function, first = node.function, len(builder.nodes)
        tracer = Tracer(builder, prefix=name, resolve=lambda value: value, is_built_in=True)
        function = partial(self._results, builder, treatment, op)
        values = replacement(function, node, inputs, [v.proven or v.type for v in node.outputs], tracer) or []
        for output, value in zip(node.outputs, values, strict=True):
            if value is not OMITTED:
                value.name = builder.names.claim(f"{output.name}/{value.dtype}")
                named = value if output.is_output or output.dtype is DType.FLOAT16 else widened_from(value)
                named.name = output.name
        if all(step.name != node.name for step in builder.nodes[first:]):
            builder.nodes[-1].name = node.name
        return values

    def _results(
        self, builder: Builder, treatment: Treatment, op: ops.Op, node: Node, *given: Traced | None
    ) -> list[Value | None]:
        """The node's outputs, of the dtypes that they had."""
        inputs = [OMITTED if each is None else each.value for each in given]
        encodings = [_encoding_of(value, treatment) for value in node.inputs]
        is_half = treatment.compute == "float16" and node in self._half

        def operand(index: int) -> Value:
            old, encoding = node.inputs[index], encodings[index]
            value = self._decoded(builder, old, encoding) if encoding else inputs[index]
            if is_half and index in narrowed:
                value = self._cast(builder, value, DType.FLOAT16)
                return self._cast(builder, value, old.dtype) if self._emulated else value
            return self._cast(builder, value, old.dtype) if encoding else value

        narrowed = set(narrowed_inputs(node))
        if isinstance(op, ops.Gather) and (
            rows := self._gathered(builder, node, op, encodings[0], inputs[1])
        ):
            results = [rows]
        elif treatment.compute == "int8" and is_dense_layer(node) and isinstance(encodings[1], Quantized):
            results = self._in_integers(builder, node, op, encodings[1], operand)
        else:
            results = _placed(builder, node, op, [*map(operand, range(len(inputs)))])
        if is_half and self._emulated:
            results = [self._cast(builder, v, DType.FLOAT16) if v.dtype.is_float else v for v in results]
        return [
            None if old is OMITTED else self._cast(builder, value, old.dtype or value.dtype)
            for old, value in zip(node.outputs, results, strict=True)
        ]

    def _gathered(
        self, builder: Builder, node: Node, op: ops.Gather, encoding: Encoding | None, indices: Value
    ) -> Value | None:
        """What a Gather takes from a converted table, if that can be gathered before it is decoded."""
        table, rank = node.inputs[0], node.inputs[0].rank or 0
        if encoding is None:
            return None
        if not isinstance(encoding, Quantized):
            return _placed(builder, node, op, [*self._stored(builder, table, encoding), indices])[0]
        if op.axis % rank or not integers.can_look_up(encoding, rank):
            return None
        rows: Traced = integers.looked_up(self._quantized(builder, table, encoding), Traced(indices, builder))
        return rows.value

    def _in_integers(
        self, builder: Builder, node: Node, op: ops.Op, encoding: Quantized, operand: Callable[[int], Value]
    ) -> list[Value]:
        """A dense layer on quantised rows. `operand` gives the node's inputs as floats."""
        x, role = operand(0), role_of(node, 1, 2)
        rows = self._once((x, "rows"), lambda: integers.quantized_rows(Traced(x, builder)))
        bias = [*map(operand, range(2, len(node.inputs)))]
        if role and encoding.for_products and encoding.axis == role.channel:
            weight = self._quantized(builder, node.inputs[1], encoding)
            return [
                integers.integer_product(node, rows, weight, Traced(bias[0], builder) if bias else None).value
            ]
        # MatMulInteger has no scale for each block. A runtime may still fuse this form.
        rounded = self._once((x, "rounded"), lambda: integers.dequantized_rows(rows).value)
        return _placed(builder, node, op, [self._cast(builder, rounded, x.dtype), operand(1), *bias])

    def _stored(self, builder: Builder, weight: Value, encoding: Encoding) -> list[Value]:
        """The constants that hold a weight of the old graph. The first has its name."""
        name, data = widened_from(weight).name, weight_behind(weight)
        assert data is not None

        def constants() -> list[Value]:
            names = [name, *(builder.names.claim(f"{name}/{part}") for part in ("scale", "zero_point"))]
            return [*map(unread_constant, names, self._file.tensors(data, encoding))]

        found: list[Value] = self._once((builder, identity(data), encoding), constants)
        return found

    def _quantized(self, builder: Builder, weight: Value, encoding: Quantized) -> integers.QuantizedWeight:
        codes, scale, zero = (Traced(value, builder) for value in self._stored(builder, weight, encoding))
        return integers.QuantizedWeight(encoding, codes, scale, zero)

    def _decoded(self, builder: Builder, weight: Value, encoding: Encoding) -> Value:
        """The weight as floats again."""
        stored = self._stored(builder, weight, encoding)[0]
        if not isinstance(encoding, Quantized):
            return stored
        quantized = self._quantized(builder, weight, encoding)
        decode = integers.dequantized_by_arithmetic if builder.path else integers.dequantized
        value: Value = self._once((stored, "decoded"), lambda: decode(quantized).value)
        return value

    def _cast(self, builder: Builder, value: Value, dtype: DType) -> Value:
        """`value` as `dtype`, by way of no Cast that only undoes another."""
        if value.dtype is dtype:
            return value
        if (narrow := widened_from(value)).dtype is dtype:
            return narrow
        if value.is_constant and not value.is_unread and dtype is DType.FLOAT16:
            return builder.constant(value.numpy(), dtype)
        cast: Value = self._once((value, dtype), lambda: builder.add(ops.Cast(to=dtype), value))
        return cast

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _encoding_of(value: Value, treatment: Treatment) -> Encoding | None:
    data = weight_behind(value)
    return None if data is None else treatment.encodings.get(identity(data))


def _placed(builder: Builder, node: Node, op: ops.Op, inputs: list[Value]) -> list[Value]:
    """The node itself on other inputs, with its name and what the source says of it."""
    names = [value.name and builder.names.claim(f"{value.name}/{op.op_type}") for value in node.outputs]
    results = builder.place(op, inputs, names, node.name, folds=False)
    made = builder.nodes[-1]
    made.notes = node.notes
    if (spelling := node.spelling) and all(isinstance(entry, int) for entry in spelling.inputs or ()):
        made.spelling = spelling
    return results


def _hoist(graph: Graph, shared: Container[TensorData | None]) -> dict[TensorData | None, Value]:
    """Have the subgraphs capture their `shared` constants, or a file would hold each several times.

    Returns those that the graph then has itself.
    """
    own = {value.data: value for value in graph.constants if value.data in shared}
    for node in graph.nodes:
        if bindings := [*node.bindings()]:
            captures: list[Value] = []
            for inner, outer in bindings:
                hoisted = _hoist(inner, shared)
                inner.captures += hoisted.values()
                captures += outer
                captures += [own.setdefault(d, unread_constant(v.name, d)) for d, v in hoisted.items() if d]
            node.detach()
            node.captures = captures
            node.attach()
    return own
