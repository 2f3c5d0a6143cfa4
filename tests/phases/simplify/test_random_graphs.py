"""Random graphs give the same results after all passes and at any opset, with no wrong type.

`RANDOM_GRAPHS=20000 pytest tests/phases/simplify/test_random_graphs.py` tries more of them.
"""

import os
from collections import Counter

import onnx
import pytest

from ingest.phases.passes import PASSES
from tests.support.judge import all_nodes, judge
from tests.support.models import exported, parse, through_json
from tests.support.random_graphs import RandomModel
from tests.support.random_moves import MOVES

pytestmark = pytest.mark.slow

BATCH = 100
TARGETS = ("source", 11, 12, "source", 13, 17, 23)
COUNT = int(os.environ.get("RANDOM_GRAPHS", 600))


def options(seed):
    return {"simplify": seed % 10 != 0, "enable": ("fold-into-conv",) if seed % 3 == 0 else ()}


def assert_lowered(made, graph, feeds, opset):
    """All that these graphs have can be said in any opset."""
    export = exported(graph, opset)
    assert export.opset_import[0].version == (made.opset if opset == "source" else opset)
    assert judge(made.proto, export, feeds, 1e-4).faults == [], f"at opset {opset}"


def check(seed):
    """Whether the model of this seed ran at all."""
    made = RandomModel(seed, MOVES)
    if not (feeds := [*made.accepted_feeds()]):
        return False
    graph = through_json(parse(made.proto, **options(seed)))
    export = exported(graph)
    verdict = judge(made.proto, export, feeds, 1e-4)
    assert verdict.faults == []
    assert export.opset_import[0].version == max(made.opset, 21)
    assert_lowered(made, graph, feeds, TARGETS[seed % len(TARGETS)])
    if graph.passes.keys() & {"linear", "attention"}:
        plain = exported(parse(made.proto, **options(seed), disable=("linear", "attention")))
        assert verdict.nodes <= len([*all_nodes(plain.graph)]), "coalescing added nodes"
    return True


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_the_export_equals_the_original(first):
    ran = 0
    for seed in range(first, first + BATCH):
        try:
            ran += check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}: {onnx.printer.to_text(RandomModel(seed, MOVES).proto)}")
            raise
    assert ran > 0.85 * BATCH


def test_the_graphs_reach_every_pass():
    counts = Counter()
    for seed in range(400):
        made = RandomModel(seed, MOVES)
        if any(made.accepted_feeds()):
            counts.update(parse(made.proto, enable=("fold-into-conv",)).passes)
    assert PASSES.keys() - counts.keys() == {"freeze-inputs", "fuse"}
