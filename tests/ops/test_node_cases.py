"""Every node case of ONNX, in every form: no wrong type, and an export that runs as the original does."""

from functools import cache

import numpy as np
import onnx
import pytest

from tests.support.judge import GRADES, REFUSALS, agree, grade, input_sizes, run
from tests.support.models import exported, parse, through_json
from tests.support.node_cases import FORMS, array, cases, gives, groups, in_form, is_random

MARKED_FORMS = [
    pytest.param(form, marks=() if form in ("static", "symbolic") else pytest.mark.slow) for form in FORMS
]


def grade_output(declared, expected, given, unknowns):
    if isinstance(expected, list):
        inner = declared.optional_type.elem_type if declared.HasField("optional_type") else declared
        found = [grade_output(inner.sequence_type.elem_type, item, given, {}) for item in expected]
        return min(found, key=GRADES.index, default="resolved")
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if not isinstance(expected := array(expected), np.ndarray):
        return "resolved"
    dtype = onnx.helper.np_dtype_to_tensor_dtype(expected.dtype)
    return grade(declared.tensor_type, dtype, expected.shape, given, unknowns)


@cache
def outcome(name, form):
    """The worst grade of the case's outputs, what went wrong with its export, and whether that was run."""
    model, feed = in_form(cases()[name], form)
    expected = cases()[name].data_sets[0][1]
    graph = through_json(parse(model))
    export = exported(graph)
    given, unknowns = input_sizes(export, feed), {}
    pairs = zip(export.graph.output, expected, strict=True)
    worst = min((grade_output(info.type, value, given, unknowns) for info, value in pairs), key=GRADES.index)
    problems = [warning.message for warning in graph.warnings]
    for value, result in zip(graph.outputs, expected, strict=True):
        if value.is_constant and not agree(array(result), value.numpy()):
            problems.append(f"{value.name} was folded to {value.numpy()}")
    try:
        runs = not is_random(name) and gives(cases()[name], run(model, feed))
    except REFUSALS:
        runs = False
    if runs and not gives(cases()[name], run(export, feed)):
        problems.append("the export gives other outputs")
    return worst, problems, runs


@pytest.mark.parametrize("form", MARKED_FORMS)
@pytest.mark.parametrize("operator", groups())
def test_types_and_outputs_are_right(operator, form):
    faults = {}
    for name in groups()[operator]:
        try:
            worst, problems, _ = outcome(name, form)
        except Exception as error:
            worst, problems = "unknown", [repr(error)]
        if worst == "wrong" or problems:
            faults[name] = worst, problems
    assert faults == {}


@pytest.mark.parametrize(("form", "share"), [("static", 0.96), ("symbolic", 0.90)])
def test_most_cases_resolve_fully(form, share):
    resolved = sum(outcome(name, form)[0] == "resolved" for name in cases())
    print(f"{form}: {resolved} of {len(cases())} resolved")
    assert resolved >= share * len(cases())


@pytest.mark.parametrize("form", MARKED_FORMS)
def test_most_exports_are_run(form):
    """A case is left out only if onnxruntime does not give its outputs from the original either."""
    ran = sum(outcome(name, form)[2] for name in cases())
    print(f"{form}: {ran} of {len(cases())} ran")
    assert ran >= 1500
