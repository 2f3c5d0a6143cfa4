"""The phases in their order, as they run on the main graph and again on each subgraph.

Inference has no step of its own: the builder types each node that conversion hands it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import msgspec

from ingest.ir import Graph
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
from ingest.phases.origins import note_transposed_copies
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
    outputs = builder.as_outputs(results, _output_names(section.proto))
    graph = builder.graph(text(section.proto.name), inputs, outputs)
    annotate(graph, section.proto)

    finish(graph, builder, on_phase)
    note_transposed_copies(graph)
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
    outputs = builder.as_outputs(conversion.run(), _output_names(section.proto), {*inputs, *captures})
    graph = builder.graph(text(section.proto.name), inputs, outputs, captures)
    annotate(graph, section.proto)
    return Typed(graph, partial(finish, graph, builder))


def finish(graph: Graph, builder: Builder, on_phase: Callable[[str], None] = lambda phase: None) -> None:
    on_phase("post-processing")
    builder.finish_subgraphs()
    post_process(graph, builder)

    on_phase("finalization")
    finalize(graph, drop_dead="dead-code" in builder.passes)


def _output_names(section: GraphProto) -> list[str]:
    return [text(entry.name) for entry in section.output]
