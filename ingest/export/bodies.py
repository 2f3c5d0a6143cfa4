"""The function bodies that ONNX gives its composite operators, as nodes of the IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from ingest.errors import IngestError
from ingest.export.types import TypeWriter
from ingest.ir import OMITTED, Graph, Node, Value
from ingest.ir.operator import values_by_name
from ingest.ops.base import Inexpressible
from ingest.options import Options
from ingest.phases.builder import Builder
from ingest.phases.context import NEWEST_OPSETS, Context
from ingest.phases.conversion import Conversion
from ingest.phases.inlining import inline_functions
from ingest.phases.steps import type_subgraph
from ingest.phases.subgraphs import Subgraphs
from ingest.wire.proto import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto
from ingest.wire.values import ValueReader

_PRIVATE = "body"  # the inliner leaves a standard operator alone


def function_body(node: Node, builder: Builder) -> Sequence[Value] | None:
    """Add the body of the node's operator to `builder`, and give its results. None if there is none."""
    op, opset = node.op, NEWEST_OPSETS[""]
    if op.is_opaque or op.domain or op.subgraphs() or not onnx.defs.has(op.op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(op.op_type, opset)  # its stub lacks the functions
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    call = _call(node, schema)
    if (function := _function(schema, call, node.inputs)) is None:
        return None
    function.domain = call.domain = _PRIVATE
    outputs = [name for name in call.output if name]
    section = GraphProto(node=[call], output=[{"name": name} for name in outputs])
    model = ModelProto(graph=section, functions=[function])
    options = Options()
    inlined, _ = inline_functions(model, {"": opset}, options.limits)
    context = Context(options, builder.passes, onnx.IR_VERSION, ValueReader((), options.limits))
    scope = {name: value for name, value in zip(call.input, node.inputs, strict=True) if name}
    try:
        results = iter(
            Conversion(inlined, scope, context, builder, Subgraphs(type_subgraph)).run(inlined=True)
        )
    except IngestError as error:
        raise Inexpressible(f"ONNX's body does not fit its inputs: {error.message}") from None
    return [next(results) if name else OMITTED for name in call.output]


def _call(node: Node, schema: Any) -> NodeProto:
    inputs, outputs = (
        [value.name and f"{lead}{index}" for index, value in enumerate(values)]
        for lead, values in (("input", node.inputs), ("output", node.outputs))
    )
    call = NodeProto(
        op_type=schema.name, input=inputs, output=outputs, name=next(v.name for v in node.outputs if v.name)
    )
    given = values_by_name(node.op.attributes())
    for name, formal in schema.attributes.items():
        if name in given:
            value = float(given[name]) if formal.type == formal.type.FLOAT else given[name]
            call.attribute.append(onnx.helper.make_attribute(name, value, attr_type=int(formal.type)))
        elif formal.default_value.type:
            call.attribute.append(formal.default_value)
    return call


def _function(schema: Any, call: NodeProto, inputs: Sequence[Value]) -> FunctionProto | None:
    """The oldest of the bodies, whose operators most targets have."""
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        types = TypeWriter(Graph())
        known = [(types.proto(value.type) or TypeProto()).SerializeToString() for value in inputs]
        version = min(schema.context_dependent_function_opset_versions)
        encoded = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), known
        )
    return FunctionProto.FromString(encoded) if encoded else None
