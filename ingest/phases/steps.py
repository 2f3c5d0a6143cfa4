"""The phases in their order, as they run on the main graph and again on each subgraph.

Inference has no step of its own: the builder types each node that conversion hands it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import msgspec

from ingest.ir import Graph, Value
from ingest.phases.annotations import annotate
from ingest.phases.builder import Builder
from ingest.phases.context import Context, Section
from ingest.phases.conversion import Conversion
from ingest.phases.finalization import finalize
from ingest.phases.initialization import (
    body_inputs,
    initial_scope,
    model_inputs,
    read_constants,
)
from ingest.phases.post_processing import post_process
from ingest.phases.subgraphs import Helpers, Nesting, Subgraphs, Typed
from ingest.phases.type_completion import state_types
from ingest.wire.proto import GraphProto, text

PHASES = ("initialization", "conversion", "post-processing", "finalization")
"""What `on_phase` is told, in order."""


def build_graph(
    section: Section, context: Context, helpers: Helpers | None, on_phase: Callable[[str], None]
) -> Graph:
    """Run the phases on the main graph."""
    on_phase("initialization")
    builder = Builder(context.passes, context.options.limits)
    constants = read_constants(section.proto, context, builder)
    inputs, input_dims = model_inputs(section.proto, constants, context, builder)
    context = msgspec.structs.replace(context, symbols=input_dims.written)
    scope = initial_scope([], constants, inputs)

    on_phase("conversion")
    results = Conversion(section, scope, context, builder, Subgraphs(type_subgraph, helpers)).run()
    graph = builder.graph(text(section.proto.name), inputs, _named_outputs(section.proto, results, builder))
    annotate(graph, section.proto)

    _finish(graph, builder, on_phase)
    state_types(graph, input_dims, builder)
    return graph


def type_subgraph(section: Section, context: Context, nesting: Nesting, subgraphs: Subgraphs) -> Typed:
    """Run the phases on a subgraph as far as its types."""
    builder = Builder(
        context.passes,
        context.options.limits,
        path=nesting.path,
        taken_symbols=context.symbols,
        budget=nesting.budget,
    )
    constants, captures = read_constants(section.proto, context, builder), nesting.captures
    inputs = body_inputs(section.proto, constants, nesting.inputs, context, builder)

    conversion = Conversion(section, initial_scope(captures, constants, inputs), context, builder, subgraphs)
    builder.on_fault = conversion.describe
    outputs = _named_outputs(section.proto, conversion.run(), builder, {*inputs, *captures})
    graph = builder.graph(text(section.proto.name), inputs, outputs, captures)
    annotate(graph, section.proto)
    return Typed(graph, partial(_finish, graph, builder))


def _finish(graph: Graph, builder: Builder, on_phase: Callable[[str], None] = lambda phase: None) -> None:
    on_phase("post-processing")
    builder.finish_subgraphs()
    post_process(graph, builder)

    on_phase("finalization")
    finalize(graph, drop_dead="dead-code" in builder.passes)


def _named_outputs(
    section: GraphProto, values: list[Value], builder: Builder, passed: set[Value] | None = None
) -> list[Value]:
    """`passed` is what a subgraph gets from outside, and None for the main graph."""
    names = [text(entry.name) for entry in section.output]
    wanted = set(names)
    outputs: dict[str, Value] = {}
    found = []
    for name, value in zip(names, values, strict=True):
        if passed is not None and (name in outputs or (value in passed and value.name == name)):
            # Runtimes want each output of a subgraph to be made within it, and once.
            name = builder.names.claim(name)
        if name not in outputs:
            outputs[name] = builder.as_output(value, name, wanted)
        found.append(outputs[name])
    return found
