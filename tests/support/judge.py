"""Holds an export against its original, with onnxruntime as the oracle."""

import os
import re
from collections import ChainMap
from dataclasses import dataclass

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort

from tests.support.models import round_trip

GRADES = ["wrong", "unknown", "ranked", "resolved"]
_FUNCTIONS = {"min": min, "max": max, "broadcast": lambda *sizes: next((s for s in sizes if s != 1), 1)}
_IN_NUMPY = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from all_nodes(subgraph)


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model, feed):
    return session(model).run(None, feed)


def agree(a, b, tolerance=1e-3):
    """Whether two results are equal, floats within `tolerance` of the largest magnitude."""
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(agree, a, b, [tolerance] * len(a)))
    if not isinstance(a, np.ndarray):
        return bool(a == b)
    if not isinstance(b, np.ndarray) or a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind not in "fc":
        return bool(np.array_equal(a, b))
    scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    tolerance = max(tolerance, 1e-2) if a.dtype == np.float16 else tolerance
    return bool(np.allclose(a, b, rtol=0, atol=max(tolerance * scale, 1e-6), equal_nan=True))


def evaluate(expression, sizes):
    """The size that an exported dim stands for, or None if it uses a name that `sizes` lacks."""
    if expression in sizes:
        return sizes[expression]
    for name in sorted((name for name in sizes if name in expression), key=len, reverse=True):
        expression = re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w.])", str(sizes[name]), expression)
    try:
        return eval(expression, {"__builtins__": {}}, _FUNCTIONS)
    except (NameError, ZeroDivisionError):
        return None


def input_sizes(model, feed):
    return {
        dim.dim_param: size
        for info in model.graph.input
        if isinstance(feed.get(info.name), np.ndarray)
        for dim, size in zip(info.type.tensor_type.shape.dim, feed[info.name].shape, strict=False)
        if dim.dim_param
    }


def grade(declared, dtype, shape, given, unknowns):
    """How well a TypeProto.Tensor describes a result. All uses of one unknown must agree."""
    if declared.elem_type not in (0, dtype):
        return "wrong"
    if not declared.elem_type or not declared.HasField("shape"):
        return "unknown"
    if len(declared.shape.dim) != len(shape):
        return "wrong"
    verdict = "resolved"
    for dim, size in zip(declared.shape.dim, shape, strict=True):
        if dim.HasField("dim_value"):
            claim = dim.dim_value
        elif not dim.dim_param:
            verdict, claim = "ranked", size
        elif (claim := evaluate(dim.dim_param, given)) is None:
            verdict, claim = "ranked", evaluate(dim.dim_param, ChainMap(given, unknowns))
            if claim is None:
                claim = unknowns.setdefault(dim.dim_param, size)
        if claim != size:
            return "wrong"
    return verdict


def grade_values(model, feeds):
    """The worst grade over the feeds of each tensor that a node of the main graph gives."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    declared = {info.name: info.type.tensor_type for info in (*model.graph.value_info, *model.graph.output)}
    names = [name for node in graph.node for name in node.output if name]
    if not names:
        return {}
    del graph.value_info[:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner = session(probe)
    names = [output.name for output in runner.get_outputs() if _IN_NUMPY.fullmatch(output.type)]
    grades = {}
    for feed in feeds if names else []:
        given, unknowns = input_sizes(model, feed), {}
        for name, seen in zip(names, runner.run(names, feed), strict=True):
            if isinstance(seen, np.ndarray):
                dtype = onnx.helper.np_dtype_to_tensor_dtype(seen.dtype)
                found = grade(declared.get(name, onnx.TypeProto.Tensor()), dtype, seen.shape, given, unknowns)
                grades[name] = min(found, grades.get(name, "resolved"), key=GRADES.index)
    return grades


@dataclass
class Verdict:
    same: bool
    nodes: int
    grades: dict

    def graded(self, *grades):
        return [name for name, found in self.grades.items() if found in grades]


def _seeded(model):
    """Seeds random nodes in place, so that two runs can be compared."""
    for node in all_nodes(model.graph):
        if node.op_type.startswith("Random") and not any(a.name == "seed" for a in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    return model


def judge(original, candidate, feeds, tolerance=1e-3):
    old, new = session(_seeded(original)), session(_seeded(candidate))
    same = [o.name for o in original.graph.output] == [o.name for o in candidate.graph.output] and all(
        agree(old.run(None, feed), new.run(None, feed), tolerance) for feed in feeds
    )
    del old, new
    return Verdict(same, sum(1 for _ in all_nodes(candidate.graph)), grade_values(candidate, feeds))


def assert_faithful(original, *feeds, **options):
    """Ingest and export a model, and check that its outputs stay and that no type is wrong."""
    assert feeds
    verdict = judge(original, round_trip(original, **options), feeds)
    assert verdict.same
    assert verdict.graded("wrong") == []
    return verdict
