"""No edit that should keep a model's results changes them, or states a wrong type.

`RANDOM_EDITS=5000 pytest tests/editing/test_random_edits.py` tries more graphs.
"""

import os
import re

import onnx
import pytest

import ingest
from ingest.phases.edits import checked
from tests.support import node_cases
from tests.support.edits import cut_and_chained, in_a_trace, rewritten_as_it_is
from tests.support.judge import judge
from tests.support.models import exported, parse, through_json
from tests.support.random_graphs import RandomModel
from tests.support.random_moves import MOVES

COUNT = int(os.environ.get("RANDOM_EDITS", 60))
EDITS = {
    "parse": ingest.parse,
    "rewrite": rewritten_as_it_is,
    "call": in_a_trace,
    "cut": lambda graph: cut_and_chained(graph, len(graph.nodes) // 2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_random_graph_gives_the_same_results(edit):
    ran = 0
    for seed in range(COUNT):
        made = RandomModel(seed, MOVES)
        if not (feeds := [*made.accepted_feeds()]):
            continue
        graph = through_json(parse(made.proto, simplify=seed % 2 == 0))
        before = str(graph)
        try:
            edited = through_json(EDITS[edit](graph))
            export = exported(edited, "source" if seed % 3 == 0 else None)
            assert judge(made.proto, export, feeds, 1e-4).faults == []
            assert str(graph) == before
        except Exception as error:
            error.add_note(f"seed {seed}: {onnx.printer.to_text(made.proto)}")
            raise
        ran += 1
    assert ran > 0.8 * COUNT


@pytest.mark.slow
@pytest.mark.parametrize("form", ["given", "unranked"])
def test_a_copy_of_each_node_case_is_the_same_graph(form):
    def described(graph):
        return re.sub(r"unk[\d_]+", "unk", str(graph)), [node.spelling is None for node in graph.walk()]

    for name, case in node_cases.cases().items():
        graph = parse(node_cases.in_form(case, form)[0])
        assert described(checked(graph)) == described(graph), name
        for edit in (ingest.parse, rewritten_as_it_is, in_a_trace):
            assert [v.dtype for v in edit(graph).outputs] == [v.dtype for v in graph.outputs], name
