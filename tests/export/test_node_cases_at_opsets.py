"""Every node case of ONNX at other opsets: refused as `unsupported`, or valid and right."""

import re
from collections import Counter
from functools import cache

import onnx
import pytest

import ingest
from tests.support.models import exported, parse
from tests.support.node_cases import cases, groups, in_form, verdict

pytestmark = pytest.mark.slow

OPSETS = {"given": (11, 13, 17, 23), "symbolic": (11, 17)}


def outcome(name, form, graph, opset):
    """It is "refused", or else has the export's `verdict`."""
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
    return verdict(name, form, export)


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
        key: one
        for key, one in outcomes(operator).items()
        if one not in ("refused", "ran", "contested", "valid")
    } == {}


@pytest.mark.parametrize(("opset", "floor"), [(11, 1400), (13, 1500), (17, 1600), (23, 1900)])
def test_most_exports_are_run(opset, floor):
    every = (item for operator in groups() for item in outcomes(operator).items())
    counts = Counter(one for (_, *key), one in every if key == ["given", opset])
    print(opset, counts)
    assert counts["ran"] >= floor
