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
from ingest.phases.context import Context
from ingest.phases.conversion import Conversion
from ingest.phases.finalization import finalize
from ingest.phases.initialization import (
    body_inputs,
    initial_scope,
    model_inputs,
    read_constants,
)
from ingest.phases.post_processing import post_process
from ingest.phases.stating import state_types
from ingest.phases.subgraphs import Helpers, Nesting, SectionBody
from ingest.wire.proto import GraphProto, text


def build_graph(
    section: GraphProto,
    context: Context,
    nesting: Nesting | None = None,
    helpers: Helpers | None = None,
    on_phase: Callable[[str], None] = lambda phase: None,
) -> Graph:
    """Run the phases on the main graph, or on a subgraph."""
    on_phase("initialization")
    builder = Builder(
        context.passes,
        context.options.limits,
        path=nesting.path if nesting else "",
        taken_symbols=context.symbols,
        budget=nesting.budget if nesting else None,
    )
    constants = read_constants(section, context, builder)
    if nesting is None:
        (inputs, input_dims), captures = model_inputs(section, constants, context, builder), []
        context = msgspec.structs.replace(context, symbols=input_dims.written)
    else:
        inputs, captures = body_inputs(section, constants, nesting.inputs, context, builder), nesting.captures
    scope = initial_scope(captures, constants, inputs)

    on_phase("conversion")
    make_body = partial(SectionBody, build_graph, helpers, nesting.depth + 1 if nesting else 1)
    conversion = Conversion(section, scope, context, builder, make_body)
    if nesting is not None:
        builder.on_fault = conversion.describe
    outputs = _named_outputs(section, conversion.run(), builder, {*inputs, *captures} if nesting else None)
    graph = builder.graph(text(section.name), inputs, outputs, captures)
    annotate(graph, section)

    on_phase("post-processing")
    post_process(graph, builder)

    on_phase("finalization")
    finalize(graph, drop_dead="dead-code" in context.passes)
    if nesting is None:
        state_types(graph, input_dims, builder)
    return graph


def _named_outputs(
    section: GraphProto, values: list[Value], builder: Builder, passed: set[Value] | None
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
