"""Derives variants in the test's own process, and measures them without the product's help."""

import numpy as np
import onnx
import onnxruntime

from ingest.derivation import Steps
from ingest.job.rebuild import run_here
from ingest.job.source import Source
from ingest.pipeline.derivations import derivation_of
from tests.support.judge import all_nodes
from tests.support.registries import add, job_for, original


def normal(*shape, seed=0, size=0.1):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * size).astype(np.float32)


def derive(registry, ref="m", name="v", *, inputs=(), check=True, policy=None, **steps):
    derivation = derivation_of(registry, ref, name, Steps(**steps), inputs, check)
    fields = {"policy": policy} if policy else {}
    return run_here(job_for(registry, Source({}, (), derivation=derivation), name, **fields))


def derived(registry, proto, **arguments):
    """The variant of a ModelProto, which ONNX's checker accepts, and its record."""
    add(registry, proto)
    outcome = derive(registry, **arguments)
    variant = onnx.load_from_string(original(registry, outcome.manifest.ref))
    onnx.checker.check_model(variant, full_check=True)
    return variant, outcome.variant


def outputs(model, feed, optimised=True):
    """`model` is a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(given, options).run(None, feed)


def error(parent, variant, feed, optimised=True):
    pairs = [*zip(outputs(parent, feed, optimised), outputs(variant, feed, optimised), strict=True)]
    assert all((old.dtype, old.shape) == (new.dtype, new.shape) for old, new in pairs)
    return max(
        np.linalg.norm(new.astype(float) - old) / np.linalg.norm(old.astype(float)) for old, new in pairs
    )


def initializers(model):
    """By name, those of subgraphs too."""
    inner = [a.g for node in all_nodes(model.graph) for a in node.attribute if a.HasField("g")]
    return {tensor.name: tensor for graph in (model.graph, *inner) for tensor in graph.initializer}


def stored_dtype(model, name):
    return onnx.helper.tensor_dtype_to_np_dtype(initializers(model)[name].data_type).name


def result_dtypes(model, op_type):
    """What the nodes of one operator in the main graph give, by ONNX's own inference."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    found = (types[node.output[0]] for node in graph.node if node.op_type == op_type)
    return [onnx.helper.tensor_dtype_to_np_dtype(dtype).name for dtype in found]
