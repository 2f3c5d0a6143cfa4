"""Activation memory, measured on a run in onnxruntime."""

import itertools

import onnx

from tests.support.judge import run
from tests.support.models import exported


def simulated_peak(made, feed):
    """The most bytes held at once, from the arrays of a real run."""
    probe = exported(made)
    del probe.graph.output[:]
    names = [value.name for node in made.nodes for value in node.outputs if value.name]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    held = {name: array.nbytes for name, array in (*feed.items(), *zip(names, run(probe, feed), strict=True))}
    peak, born = 0, set(feed)
    for step, node in enumerate(made.nodes):
        born |= {value.name for value in node.outputs}
        ahead = itertools.chain(node.outputs, made.outputs, *(later.inputs for later in made.nodes[step:]))
        peak = max(peak, sum(held.get(name, 0) for name in born & {value.name for value in ahead}))
    return peak
