"""Every node case of ONNX at other opsets: refused as `unsupported`, or valid and right."""

import re
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache

import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ingest
from tests.support.judge import REFUSALS, run
from tests.support.models import exported, parse
from tests.support.node_cases import cases, gives, groups, in_form, is_random

pytestmark = pytest.mark.slow

OPSETS = {"given": (11, 13, 17, 23), "symbolic": (11, 17)}


def by_reference(model, feed):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


@cache
def original_runs(oracle, name, form):
    try:
        return gives(cases()[name], oracle(*in_form(cases()[name], form)))
    except (*REFUSALS, ImportError):  # the reference needs Pillow for images
        return False


def outcome(name, form, graph, opset):
    """One of "refused", "ran" and "valid", which is all that can be said where no oracle runs the case."""
    case, feed = cases()[name], in_form(cases()[name], form)[1]
    try:
        export = exported(graph, opset)
    except ingest.IngestError as error:
        assert error.code == "unsupported"
        lowest = re.search(r"would do is (\d+)$", error.message)
        exported(graph, int(lowest[1]))
        return "refused"
    assert [entry.version for entry in export.opset_import if not entry.domain] == [opset]
    if form == "given":
        onnx.checker.check_model(export, full_check=True)
    if is_random(name):
        return "valid"
    with suppress(*REFUSALS):
        if gives(case, run(export, feed)):
            return "ran"
    for oracle in (run, by_reference) if form == "given" else (run,):
        if original_runs(oracle, name, form):
            assert gives(case, oracle(export, feed)), f"{oracle.__name__} gives other outputs"
            return "ran"
    return "valid"


@cache
def outcomes(operator):
    found = {}
    for name in groups()[operator]:
        for form, opsets in OPSETS.items():
            graph = parse(in_form(cases()[name], form)[0])
            for opset in opsets:
                try:
                    found[name, form, opset] = outcome(name, form, graph, opset)
                except Exception as error:
                    found[name, form, opset] = repr(error)[:300]
    return found


@pytest.mark.parametrize("operator", groups())
def test_an_export_is_refused_or_right(operator):
    assert {
        key: one for key, one in outcomes(operator).items() if one not in ("refused", "ran", "valid")
    } == {}


@pytest.mark.parametrize(("opset", "floor"), [(11, 1400), (13, 1500), (17, 1600), (23, 1900)])
def test_most_exports_are_run(opset, floor):
    every = (item for operator in groups() for item in outcomes(operator).items())
    counts = Counter(one for (_, *key), one in every if key == ["given", opset])
    print(opset, counts)
    assert counts["ran"] >= floor
