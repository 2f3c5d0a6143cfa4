"""Subgraphs that are built together, and loops that are built again: neither may show in the result."""

import numpy as np
import pytest

import ingest
from benchmarks import synth
from ingest import phases
from ingest.ir.encode import encode
from ingest.ir.summary import summarize
from ingest.phases import scheduling, steps
from ingest.wire.files import MemoryFile
from ingest.wire.model import read_model
from tests.support.judge import assert_faithful
from tests.support.models import PicklingHelpers, model


def built(content, helpers=None):
    options = ingest.Options()
    return phases.run(read_model(MemoryFile(content), options), options, helpers)


def offers_for_the_same_result(content):
    helpers = PicklingHelpers()
    near, far = built(content), built(content, helpers)
    assert encode(far).bound() == encode(near).bound()
    assert summarize(far).operators == summarize(near).operators
    assert str(far) == str(near)  # which opens it
    assert encode(far).bound() == encode(near).bound()
    return helpers.offers


@pytest.fixture
def every_subgraph_is_large(monkeypatch):
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)


@pytest.mark.parametrize(
    ("kind", "nodes", "offers"),
    [("branches", 2, [2]), ("loops", 16, [16]), ("branches", 1, []), ("loops", 8, [])],
)
def test_only_large_subgraphs_are_offered(tmp_path, kind, nodes, offers):
    synth.KINDS[kind](tmp_path / "m.onnx", nodes * scheduling.WORTH_A_PROCESS)
    assert offers_for_the_same_result((tmp_path / "m.onnx").read_bytes()) == offers


def choice(output, condition, x, inner=""):
    then = f"t () => (float[] {output}_t) {{ {inner or f'{output}_t = Neg({x})'} }}"
    otherwise = f"e () => (float[] {output}_e) {{ {output}_e = Abs({x}) }}"
    return f"{output} = If({condition}) <then_branch = {then}, else_branch = {otherwise}>"


def loop(output, x, nodes, kind="float[]"):
    """`nodes` make `{output}_out` from `{output}_in`."""
    inputs = f"int64 {output}_i, bool {output}_go, {kind} {output}_in"
    outputs = f"bool {output}_on, {kind} {output}_out"
    body = f"b ({inputs}) => ({outputs}) {{ {output}_on = Identity({output}_go) {nodes} }}"
    return f"""{output} = Loop(n, "", {x}) <body = {body}>"""


def graph(nodes):
    return model(f"g (bool c, int64 n, float[2] x) => (float[] y) {{ {nodes} }}")


FEED = {"c": np.array(True), "n": np.array(2), "x": np.array([1, -2], np.float32)}
GROWING = loop("a", "x", "a_out = Concat<axis=0>(a_in, x)")
LISTING = f"""s = SequenceConstruct(x) {loop("l", "s", "l_out = SequenceInsert(l_in, x)", "seq(float[])")}"""
SCAN = "b = Scan<num_scan_inputs=1, body = b (float[] one) => (float[] two) { two = Neg(one) }>(x)"
NESTED = choice("a", "c", "x", choice("a_t", "c", "x"))


@pytest.mark.usefixtures("every_subgraph_is_large")
@pytest.mark.parametrize(
    ("nodes", "offers"),
    [
        (f"{choice('a', 'c', 'x')} d = Not(c) z = Sin(x) {choice('b', 'd', 'z')} y = Add(a, b)", [4]),
        (f"{choice('a', 'c', 'x')} z = Sin(a) {choice('y', 'c', 'z')}", [2, 2]),
        (f"{GROWING} {SCAN} y = Concat<axis=0>(a, b)", [2]),
        (f"{GROWING} {LISTING} b = ConcatFromSequence<axis=0>(l) y = Concat<axis=0>(a, b)", [2]),
        (f"{NESTED} y = Sin(a)", [2, 2]),
        (f"{GROWING} {loop('y', 'a', 'y_out = Neg(y_in)')}", []),
    ],
)
def test_independent_subgraphs_go_together(nodes, offers):
    assert offers_for_the_same_result(graph(nodes).SerializeToString()) == offers
    assert_faithful(graph(nodes), FEED)


def test_the_nodes_keep_their_order(monkeypatch):
    content = graph(f"{choice('a', 'c', 'x')} z = Sin(x) {choice('b', 'c', 'z')} y = Add(a, b)")
    in_turn = built(content.SerializeToString())
    monkeypatch.setattr(scheduling, "WORTH_A_PROCESS", 0)
    assert str(built(content.SerializeToString(), PicklingHelpers())) == str(in_turn)


@pytest.mark.usefixtures("every_subgraph_is_large")
@pytest.mark.parametrize("helpers", [None, PicklingHelpers()])
def test_the_first_of_several_faults_is_reported(helpers):
    faulty = " ".join(choice(name, "c", "x", f"{name}_t = Neg(x, x)") for name in "ab")
    with pytest.raises(ingest.IngestError, match="If node with output 'a': Neg node with output 'a_t'"):
        built(graph(f"{faulty} y = Add(a, b)").SerializeToString(), helpers)


def test_nested_loops_finish_each_body_once(monkeypatch):
    inner = loop("c_out", "b_out_in", "u = Sin(x) c_out_out = Concat<axis=0>(c_out_in, x)")
    middle = loop("b_out", "y_in", f"{inner} b_out_out = Concat<axis=0>(c_out, x)")
    proto = graph(loop("y", "x", f"{middle} y_out = Concat<axis=0>(b_out, x)"))
    typed, finished = [], []
    for name, calls in (("annotate", typed), ("post_process", finished)):
        step = getattr(steps, name)
        monkeypatch.setattr(steps, name, lambda g, *rest, s=step, c=calls: c.append(g) or s(g, *rest))
    built(proto.SerializeToString())
    assert len(finished) == 4
    assert sum(graph.outputs[-1].name == "c_out_out" for graph in typed) <= 4
    assert_faithful(proto, FEED)
