"""Edits that must change no result, and a way to run what they give."""

import ingest
from ingest import ops
from ingest.ir import OMITTED
from tests.support.judge import session
from tests.support.models import exported, through_json


def results(graph, **feed):
    """From a session with onnxruntime's default settings, whose optimiser trusts the declared types."""
    return session(exported(through_json(graph)), optimised=True).run(None, feed)


def names(values):
    return [value.name for value in values]


def same_again(node, *inputs):
    return node.op(*inputs, outputs=len(node.outputs)) if OMITTED not in node.outputs else None


def rewritten_as_it_is(graph):
    return ingest.rewrite(graph, {ops.Op: same_again})


def in_a_trace(graph, function=None):
    """The trace of a function, by default the graph itself, that has the graph's inputs and outputs."""

    def call(**inputs):
        found = (function or graph)(**inputs)
        return dict(zip(names(graph.outputs), found if isinstance(found, tuple) else [found], strict=True))

    return ingest.trace(call, {value.name: value.type for value in graph.inputs})


def crossing(graph, place):
    """The names of the values that pass from the first `place` nodes, or from the inputs, to what follows."""
    before = {*graph.inputs, *(value for node in graph.nodes[:place] for value in node.outputs)} - {OMITTED}
    read = [value for node in graph.nodes[place:] for value in (*node.inputs, *node.captures)]
    return names(dict.fromkeys(value for value in (*read, *graph.outputs) if value in before))


def cut_and_chained(graph, place):
    """The graph, cut in two after `place` nodes and put together again."""
    middle = crossing(graph, place)
    if not middle:
        return graph
    head, tail = graph.cut(outputs=middle), graph.cut(inputs=middle)

    def chain(**inputs):
        passed = head(**{name: inputs[name] for name in names(head.inputs)})
        return tail(*passed) if isinstance(passed, tuple) else tail(passed)

    return in_a_trace(graph, chain)
