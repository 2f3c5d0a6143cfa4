"""Holds an export against its original, with onnxruntime as the oracle."""

import os
import re
from collections import ChainMap
from dataclasses import dataclass
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from tests.support.models import round_trip
from tests.support.shape_log import ENTER, LEAVE, ShapeLog

GRADES = ["wrong", "unknown", "ranked", "resolved"]
REFUSALS = (
    RuntimeError,
    *(kind for kind in vars(ort_state).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)
"""What onnxruntime raises for a model or an input. Its errors share no base class."""
_ANONYMOUS = {"", "?", "-1", "None"}
_SMALLEST_MASK = 9000
_FUNCTIONS = {"min": min, "max": max, "broadcast": lambda *sizes: next((s for s in sizes if s != 1), 1)}
_IN_NUMPY = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from all_nodes(subgraph)


def session(model, optimised=False):
    options = ort.SessionOptions()
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model, feed):
    return session(model).run(None, feed)


def agree(a, b, tolerance=1e-3):
    """Whether two results are equal, floats within `tolerance` of their own size and the others'.

    An element that is large enough to be a mask widens only its own allowance.
    """
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(agree, a, b, [tolerance] * len(a)))
    if not isinstance(a, np.ndarray):
        return bool(a == b)
    if not isinstance(b, np.ndarray) or a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind not in "fc":
        return bool(np.array_equal(a, b))
    scale = float(np.abs(a[np.abs(a) < _SMALLEST_MASK]).max(initial=0))
    tolerance = max(tolerance, 1e-2) if a.dtype == np.float16 else tolerance
    return bool(np.allclose(b, a, rtol=tolerance, atol=max(tolerance * scale, 1e-6), equal_nan=True))


def evaluate(expression, sizes):
    """The size that an exported dim stands for, or None if it uses a name that `sizes` lacks."""
    if expression in sizes:
        return sizes[expression]
    for name in sorted((name for name in sizes if name in expression), key=len, reverse=True):
        expression = re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w.])", str(sizes[name]), expression)
    try:
        return eval(expression, {"__builtins__": {}}, _FUNCTIONS)
    except NameError:
        return None
    except ZeroDivisionError:
        return -1  # which no size is


def input_sizes(model, feed):
    return {
        dim.dim_param: size
        for info in model.graph.input
        if isinstance(feed.get(info.name), np.ndarray)
        for dim, size in zip(info.type.tensor_type.shape.dim, feed[info.name].shape, strict=False)
        if dim.dim_param not in _ANONYMOUS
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
        elif dim.dim_param in _ANONYMOUS:
            verdict, claim = "ranked", size
        elif (claim := evaluate(dim.dim_param, given)) is None:
            verdict, claim = "ranked", evaluate(dim.dim_param, ChainMap(given, unknowns))
            if claim is None:
                claim = unknowns.setdefault(dim.dim_param, size)
        if claim != size:
            return "wrong"
    return verdict


def grade_values(model, feeds):
    """The worst grade over the feeds of each tensor that a node gives, in every subgraph that runs too."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    declared = {info.name: info.type.tensor_type for info in (*model.graph.value_info, *model.graph.output)}
    names = [name for node in graph.node for name in node.output if name]
    if not names:
        return {}
    log = ShapeLog(probe)
    del graph.value_info[:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*names, *log.outputs))
    runner = session(probe)
    in_numpy = {output.name for output in runner.get_outputs() if _IN_NUMPY.fullmatch(output.type)}
    names = [name for name in names if name in in_numpy]
    grades = {}

    def note(name, found):
        grades[name] = min(found, grades.get(name, "resolved"), key=GRADES.index)

    for feed in feeds if names or log.outputs else []:
        given, unknowns = input_sizes(model, feed), ChainMap()
        results = runner.run([*names, *log.outputs], feed)
        for name, seen in zip(names, results, strict=False):
            if isinstance(seen, np.ndarray):
                dtype = onnx.helper.np_dtype_to_tensor_dtype(seen.dtype)
                kind = declared.get(name, onnx.TypeProto.Tensor())
                note(name, grade(kind, dtype, seen.shape, given, unknowns))
        for event in (event for entries in results[len(names) :] for event in log.read(entries)):
            if event in (ENTER, LEAVE):  # a subgraph's own unknowns hold for one run of it
                unknowns = unknowns.new_child() if event == ENTER else unknowns.parents
            else:  # a wrong dtype in a subgraph keeps the model from loading
                info, shape = event
                kind = info.type.tensor_type
                note(info.name, grade(kind, kind.elem_type, shape, given, unknowns))
    return grades


@dataclass
class Verdict:
    same: bool
    """Whether the outputs agree with onnxruntime's optimiser off."""
    default: bool | str
    """True if they do in a default session too, which is how users run a model; else why not."""
    nodes: int
    grades: dict

    def graded(self, *grades):
        return [name for name, found in self.grades.items() if found in grades]

    @property
    def faults(self):
        """All that is wrong with the candidate, in words."""
        return [
            *([] if self.same else ["the outputs differ"]),
            *([] if self.default is True else [f"in a default session: {self.default}"]),
            *(f"{name} has a wrong type" for name in self.graded("wrong")),
        ]


def _seeded(model):
    """Seeds random nodes in place, so that two runs can be compared."""
    for node in all_nodes(model.graph):
        trains = node.op_type == "Dropout" and len(node.input) == 3
        draws = trains or node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        if draws and not any(a.name == "seed" for a in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1 if trains else 1.0))
    return model


def _results(model, feeds, optimised=False):
    runner = session(model, optimised)  # a new one starts the random sequences again
    return [runner.run(None, feed) for feed in feeds]


def _same_shapes(a, b):
    return [[output.shape for output in run] for run in a] == [[output.shape for output in run] for run in b]


def _by_default(original, candidate, feeds, plain, alike):
    try:
        optimised = _results(original, feeds, optimised=True)
    except REFUSALS:
        return True
    try:
        found = _results(candidate, feeds, optimised=True)
    except REFUSALS as error:
        return str(error)
    return alike(optimised, found) or alike(plain, found) or "the outputs differ"


def judge(original, candidate, feeds, tolerance=1e-3, *, chaotic=False, rounded=False):
    """`rounded` says that the candidate may round otherwise, as it does once nodes are fused.

    A `chaotic` model's outputs move by their full size on any such change, so then only their shapes count.
    """
    assert feeds
    exact, loose = partial(agree, tolerance=tolerance), partial(agree, tolerance=max(tolerance, 1e-3))
    expected = _results(_seeded(original), feeds)
    found = _results(_seeded(candidate), feeds)
    named_alike = [o.name for o in original.graph.output] == [o.name for o in candidate.graph.output]
    return Verdict(
        named_alike and (_same_shapes if chaotic and rounded else exact)(expected, found),
        _by_default(original, candidate, feeds, expected, _same_shapes if chaotic else loose),
        sum(1 for _ in all_nodes(candidate.graph)),
        grade_values(candidate, feeds),
    )


def assert_faithful(original, *feeds, **options):
    """Ingest and export a model, and check that its outputs stay and that no type is wrong."""
    verdict = judge(original, round_trip(original, **options), feeds)
    assert verdict.faults == []
    return verdict
