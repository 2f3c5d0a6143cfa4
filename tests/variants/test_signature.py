"""Cuts, new names and fixed dims, alone and with a lower precision, and the check of two versions."""

import numpy as np
import onnx
import pytest

import ingest
from ingest import Code
from tests.support.models import model
from tests.support.registries import add, layers, original, refused
from tests.support.variants import derive, derived, normal, outputs

TEXT = """g (float[N, 64] x, float[N, 64] side) => (float[N, 64] y, float[N, 64] z) {
    a = MatMul(x, w0) r = Relu(a) b = MatMul(r, w1) y = Tanh(b) z = Add(b, side) }"""
W0, W1 = normal(64, 64), normal(64, 64, seed=1)
FEED = {"x": normal(3, 64, size=1), "side": normal(3, 64)}


@pytest.fixture(autouse=True)
def parent(registry):
    add(registry, proto := model(TEXT, w0=W0, w1=W1))
    return proto


def ports(outcome):
    return [f"{port.name}: {port.type}" for port in (*outcome.manifest.inputs, *outcome.manifest.outputs)]


def test_all_steps_together(registry, parent):
    steps = {"cut_from": ("r",), "cut_at": ("b",), "rename": {"r": "in", "b": "out"}, "dims": {"N": 3}}
    variant, record = derived(registry, parent, weights="int8", **steps)
    assert [value.name for value in (*variant.graph.input, *variant.graph.output)] == ["in", "out"]
    assert [port.type for port in registry.open("v").manifest.outputs] == ["float32[3, 64]"]
    np.testing.assert_allclose(outputs(variant, {"in": FEED["x"]})[0], FEED["x"] @ W1, atol=0.05)
    assert (
        str(record.steps) == "--cut-from r --cut-at b --rename r=in --rename b=out --dim N=3 --weights int8"
    )


def test_an_exact_variant_stores_no_weight_again(registry):
    outcome = derive(registry, cut_at=("r",), dims={"N": 2})
    assert ports(outcome) == ["x: float32[2, 64]", "r: float32[2, 64]"]
    assert (outcome.new_bytes, outcome.variant.error, outcome.variant.note) == (0, None, "")


def test_names_can_be_swapped_or_taken_from_inner_values(registry, parent):
    derive(registry, rename={"y": "z", "z": "y", "x": "a"})
    variant = onnx.load_from_string(original(registry, "v"))
    assert [value.name for value in variant.graph.output] == ["z", "y"]
    np.testing.assert_array_equal(
        outputs(variant, {"a": FEED["x"], "side": FEED["side"]}), outputs(parent, FEED)
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({}, "there is no step"),
        ({"rename": {"q": "p"}}, "there is no input or output 'q'. The nearest are"),
        ({"rename": {"x": "x"}}, "would change nothing"),
        ({"rename": {"x": "y"}}, "an input or output has that name"),
        ({"rename": {"x": "p", "y": "p"}}, "two values would be named 'p'"),
        ({"rename": {"x": ""}}, "empty"),
        ({"dims": {"n": 1}}, "there is no input dim 'n'. The nearest are 'N'"),
        ({"dims": {"N": -1}}, "0 or more"),
        ({"dims": {"N": 1.5}}, "invalid steps"),
        ({"dims": {"N": np.array([1, 2])}}, "invalid steps"),
        ({"rename": {"x": "a\udcff"}}, "invalid steps"),
        ({"cut_at": ("y", "z")}, "the cut would change nothing"),
        ({"weights": "int2"}, "one of float16, int8, int4"),
        ({"weights": "int8", "max_error": float("nan")}, "from 0 up"),
        ({"weights": "int8", "max_error": 0.1, "check": False}, "no error is measured"),
    ],
    ids=str,
)
def test_wrong_steps(registry, steps, message):
    with refused(Code.INVALID_OPTION, message):
        derive(registry, **steps)
    assert [manifest.name for manifest in registry.list()] == ["m"]


def test_a_wrong_cut(registry):
    with refused(Code.INVALID_GRAPH, "no value 'w2'. The nearest"):
        derive(registry, cut_at=("w2",))
    with refused(Code.INVALID_GRAPH, "also depend on 'side'"):
        derive(registry, cut_from=("r",))


def test_samples_for_the_parent_will_do(registry):
    steps = {"cut_at": ("y",), "rename": {"x": "in"}, "weights": "int8"}
    assert (
        derive(registry, inputs=FEED, **steps).variant
        == derive(registry, inputs={"in": FEED["x"]}, **steps).variant
    )


@pytest.mark.parametrize(
    "steps",
    [
        {"rename": {"x": "side", "side": "x", "y": "out"}},
        {"cut_at": ("r",), "rename": {"r": "y"}},
        {"cut_at": ("r",), "dims": {"N": 7}},
        {"cut_from": ("r",), "cut_at": ("b",), "rename": {"r": "x"}},
    ],
    ids=str,
)
def test_a_check_follows_the_steps_in_both_directions(registry, steps):
    derive(registry, **steps)
    derive(registry, "v", "again", rename={registry.open("v").manifest.outputs[0].name: "last"})
    for first, second in (("v", "m"), ("m", "v"), ("again", "m"), ("v", "again")):
        report = registry.open(first).check(against=registry.open(second))
        assert (report.passed, report.error, len(report.runs)) == (True, 0, 3)


@pytest.mark.parametrize("inputs", [(), FEED])
def test_a_check_finds_the_recorded_error(registry, inputs):
    recorded = derive(registry, weights="int4", rename={"x": "in"}, inputs=inputs).variant.error
    variant, parent = registry.open("v"), registry.open("m")
    report = variant.check(inputs, against=parent)
    assert (report.passed, report.error) == (False, pytest.approx(recorded, rel=1e-3))
    assert variant.check(inputs, against=parent, tolerance=0.5)


def test_a_check_of_unrelated_versions(registry):
    add(registry, model(TEXT, w0=W1, w1=W0), "other")
    add(registry, model(TEXT.replace(", float[N, 64] z)", ")"), w0=W0, w1=W1), "fewer")
    add(registry, layers(1), "stranger")
    parent = registry.open("m")
    assert registry.open("other").check(against=parent).error > 0.5
    assert [one.mismatch for one in registry.open("fewer").check(against=parent).outputs] == [
        None,
        "only in m@1",
    ]
    with refused(Code.CANNOT_CHECK, "stranger@1 takes 'x0', which m@1 does not have"):
        registry.open("stranger").check(against=parent)
    derive(registry, "fewer", rename={"x": "in"})
    assert not registry.open("v").check(against=parent)


def test_the_parent_computes_the_samples_for_a_cut(registry):
    steps = {"cut_from": ("r",), "cut_at": ("y",), "rename": {"r": "side"}, "weights": "int8"}
    own = derive(registry, inputs={"side": np.maximum(FEED["x"] @ W0, 0)}, **steps).variant
    assert derive(registry, inputs=FEED, **steps).variant.error == pytest.approx(own.error, rel=1e-2)


@pytest.mark.parametrize("steps", [{"dims": {"N": 1}}, {"weights": "int8"}], ids=str)
def test_a_pass_that_the_parent_was_spared_stays_off(registry, steps):
    text = "g (float[N, 64] x) => (float[N, 64] y) { a = Add(x, zero) y = MatMul(a, w) }"
    add(registry, model(text, zero=np.float32(0), w=W0), options=ingest.Options(disable=("add-zero",)))
    assert derive(registry, **steps).manifest.operators["Add"] == 1
