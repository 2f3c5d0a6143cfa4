"""ONNX's node cases, exported with only the core operators. The manual's counts come from here."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import ingest
from ingest.codegen import CORE
from tests.support.expansions import EVERY
from tests.support.judge import all_nodes
from tests.support.models import exported, parse
from tests.support.node_cases import cases, groups, in_form, verdict

MANUAL = (Path(__file__).parents[2] / "docs/lowering.md").read_text()
WITHOUT_FORM = EVERY & {*re.findall(r"\w+", MANUAL.split("| no form | operators |")[1].split("\n\n")[0])}
WITHOUT_CASES = {"ConcatFromSequence", "MaxRoiPool", "SequenceErase"}
"""ONNX has no node case for these. tests/expansions lowers them to the core."""
NEWEST_IN_ONNXRUNTIME = 28


def operators_of(name):
    return {".".join(filter(None, (n.domain, n.op_type))) for n in all_nodes(cases()[name].model.graph)}


def outcome(name, form):
    graph = parse(in_form(cases()[name], form)[0], simplify=False)
    try:
        export = exported(
            graph, min(max(graph.info.opsets.get("", 0), 21), NEWEST_IN_ONNXRUNTIME), operators=CORE
        )
    except ingest.IngestError as error:
        is_excused = operators_of(name) - (EVERY - WITHOUT_FORM) or "training_dropout" in name
        assert error.code == "unsupported" and is_excused
        return "refused"
    assert {node.op_type for node in all_nodes(export.graph)} <= CORE
    # For bfloat16, ONNX's own runner allows two steps.
    return verdict(name, form, export, 2**-6 if name.endswith("bf16") else 1e-3)


@cache
def outcomes(operator):
    names = (name for name in groups()[operator] if "_expanded" not in name)
    return {(name, form): outcome(name, form) for name in names for form in ("given", "symbolic")}


def test_the_core_is_small():
    assert CORE <= EVERY and len(CORE) <= 60
    assert {*re.findall(r"`(\w+)`", MANUAL.split("| family | core operators |")[1].split("\n\n")[0])} == CORE


@pytest.mark.slow
@pytest.mark.parametrize("operator", groups())
def test_a_case_is_right_unless_an_operator_has_no_form(operator):
    assert outcomes(operator)


@pytest.mark.slow
def test_the_manual_has_the_counts():
    found = {name: one for op in groups() for (name, form), one in outcomes(op).items() if form == "given"}
    lowered = set().union(*(operators_of(name) for name, one in found.items() if one != "refused"))
    assert EVERY - lowered - CORE - WITHOUT_FORM == WITHOUT_CASES
    counts, text = Counter(found.values()), " ".join(MANUAL.split())
    assert f"{len(EVERY - WITHOUT_FORM)} of ONNX's {len(EVERY)} operators" in text
    assert f"{len(found):,} node cases, {counts['ran']:,} " in text, counts
    assert (counts["valid"], counts["contested"]) == (0, 1)
    assert f"other {counts['refused']} " in text, counts
