"""A graph that is called within a trace is inlined."""

import numpy as np
import pytest

import ingest
from ingest import ops
from tests.support import judge
from tests.support.edits import names, results
from tests.support.models import exported, model, op_types, output_types, parse
from tests.support.registries import add, layers, refused, square
from tests.support.tracing import floats

X = floats(3, 4)
INPUT = {"x": ("float32", ["batch", 4])}
PAIR = parse(
    model(
        'g (float[n,4] "a:0", float[n,4] b, float[4] w) => (y, z) { y = Sub("a:0", b) z = Mul(y, w) }',
        w=np.float32([1, 2, 3, 4]),
    )
)
FIXED = parse(model("g (float[2,4] x) => (y) { s = Size(x) k = Cast<to=1>(s) y = Div(x, k) }"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: PAIR(x, 2 * x)[1], -X * [1, 2, 3, 4]),
        (lambda x: PAIR(b=x, **{"a:0": 2 * x})[0], X),
        (lambda x: PAIR(2 * x, x, [2, 2, 2, 2])[1], 2 * X),
        (lambda x: PAIR(*PAIR(2 * x, x, np.full(4, 3.0)))[0], -2 * X),
    ],
)
def test_inputs_go_by_position_or_by_name_or_have_their_default(function, expected):
    graph = ingest.trace(function, INPUT)
    assert output_types(graph) == ["float32[batch, 4]"]
    assert len(set(names(graph.values()))) == len(graph.values())
    assert judge.agree(results(graph, x=X), [expected.astype(np.float32)])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: PAIR(x), "its input 'b' is missing"),
        (lambda x: PAIR(x, x, x, x), "it is given 4 inputs"),
        (lambda x: PAIR(x, x, c=x), "no input 'c', only 'a:0', 'b', 'w'"),
        (lambda x: PAIR(x, x, b=x), "given twice"),
        (lambda x: PAIR(x, x.astype("float64")), r"'b' is float32\[n, 4\], and is given float64\[batch, 4\]"),
        (lambda x: PAIR(x, x[0]), r"is given float32\[4\]"),
        (lambda x: PAIR(x, ops.Pad()(x, [1, 0, 0, 0])), r"batch \+ 1 cannot be batch"),
        (lambda x: FIXED(x), "make batch and 2 one size"),
        (lambda x: PAIR(x, np.ones((1, 4))), "make 1 and batch one size"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_at_the_line(function, cause):
    with refused("invalid-node", cause) as caught:
        ingest.trace(function, INPUT)
    assert caught.value.message.startswith(f"{__file__}:{function.__code__.co_firstlineno}: the graph 'g': ")


def test_a_size_that_shows_only_at_run_time_is_checked_there():
    graph = ingest.trace(lambda x: FIXED(x[:2]), INPUT)
    assert output_types(graph) == ["float32[2, 4]"] and judge.agree(results(graph, x=X), [X[:2] / 8])
    with pytest.raises(judge.REFUSALS):
        results(graph, x=X[:1])


@pytest.mark.parametrize(
    ("signature", "shape", "argument", "good", "bad"),
    [
        ("float[2,3] x", ["a", "b"], lambda x: x[1:, 1:], (3, 4), (4, 3)),
        ("float[n,n] x", ["a", "b"], lambda x: x[1:, 1:], (3, 3), (3, 5)),
        ("float[n,3,4] x", None, lambda x: x, (2, 3, 4), (2, 4, 3)),
        ("float[n,m] x", None, lambda x: x, (0, 3), (2, 3, 1)),
        ("float x", None, lambda x: x, (), (1,)),
        ("float[n] x", None, lambda x: x, (0,), (3, 2)),
        ("float[n] x", None, lambda x: x, (1,), ()),
    ],
)
@pytest.mark.parametrize("opset", [None, 11])
def test_a_shape_that_does_not_fit_fails_at_run_time(signature, shape, argument, good, bad, opset):
    called = parse(model(f"g ({signature}) => (y) {{ y = Neg(x) }}"))
    export = exported(ingest.trace(lambda x: called(argument(x)), {"x": ("float32", shape)}), opset)
    x = np.asarray(floats(*good))
    assert judge.agree(judge.run(export, {"x": x}), [np.asarray(-argument(x))])
    with pytest.raises(judge.REFUSALS):
        judge.run(export, {"x": np.asarray(floats(*bad))})


def test_a_malformed_graph_cannot_be_called():
    called = parse(model("g (float[n,4] x) => (y) { y = Neg(x) }"))
    called.nodes[0].inputs[0] = X
    with refused("invalid-graph", "malformed"):
        ingest.trace(lambda x: called(x), INPUT)


def test_the_members_of_a_sequence_must_have_its_static_sizes():
    called = parse(model("g (seq(float[2,4]) s) => (y) { y = ConcatFromSequence<axis=0>(s) }"))
    with refused("invalid-node", "its input 's'"):
        ingest.trace(lambda x: called([x]), INPUT)


def test_an_empty_sequence_fits_any_size_of_members():
    called = parse(model("g (seq(float[2,4]) s) => (y) { y = SequenceLength(s) }"))
    graph = ingest.trace(lambda x: called(ops.SequenceEmpty()()) + x.shape[0], INPUT)
    assert results(graph, x=X) == [3]


def test_an_optional_input_takes_a_tensor_or_none():
    called = parse(model("g (optional(float[n,4]) o) => (y) { y = OptionalHasElement(o) }"))
    graph = ingest.trace(lambda x: (called(x), called(None), called()), INPUT)
    assert [*map(bool, results(graph, x=X))] == [True, False, False]


def test_a_graph_is_callable_in_a_body_and_as_one():
    halve = ingest.trace(lambda x: x / 2, INPUT)
    step = ingest.trace(lambda i, go, x: (go, halve(x)), {"i": ("int64", []), "go": ("bool", []), **INPUT})
    graph = ingest.trace(lambda x: ops.Loop(body=step)(3, None, x), INPUT)
    assert judge.agree(results(graph, x=X), [X / 8])
    with pytest.raises(TypeError, match=r"ingest\.trace"):
        halve(X)


def test_the_opsets_of_other_domains_come_along():
    def thing(version):
        return parse(model("g (float[n,4] x) => (float[n,4] y) { y = c.Thing(x) }", domains={"c": version}))

    export = exported(ingest.trace(lambda x: thing(3)(x), INPUT))
    assert {entry.domain: entry.version for entry in export.opset_import} == {"": 21, "c": 3}
    with refused("invalid-node", "opset 2 of 'c'"):
        ingest.trace(lambda x: thing(2)(thing(3)(x)), INPUT)


def test_stored_models_are_chained_without_a_copy_of_a_weight(registry):
    add(registry, layers(1, 2, side=256), "first")
    add(registry, layers(3, side=256), "second")
    first, second = (registry.open(name).graph for name in ("first", "second"))
    graph = ingest.trace(lambda x: second(second(first(x))), {"x": ("float32", ["n", 256])})
    assert (op_types(graph), len(graph.constants)) == (["Linear"] * 4, 3)
    assert add(registry, graph, "chain").new_bytes == 0
    expected = square(4, 256) @ square(1, 256) @ square(2, 256) @ square(3, 256) @ square(3, 256)
    assert judge.agree(registry.open("chain").session().run(None, {"x": square(4, 256)}), [expected])


@pytest.mark.parametrize(
    "body",
    [
        "u = Unsqueeze(w, zero) y = Mul(x, u)",
        "u = Reshape(w, wide) y = MatMul(x, u)",
        """u = Unsqueeze(w, zero)
        y = If(c) <then_branch = p () => (a) { a = Mul(x, u) },
                   else_branch = q () => (b) { b = Add(x, u) }>""",
    ],
)
def test_a_weight_that_a_pass_has_reshaped_is_not_stored_again(body, registry):
    weights = {"w": square(1, 256), "zero": [0], "wide": [256, -1]}
    if "MatMul" in body:
        weights["w"] = weights["w"].ravel()
    proto = model(f"g (float[256,256] x, bool c) => (y) {{ {body} }}", **weights)
    add(registry, proto)
    stored = registry.open("m").graph
    assert add(registry, stored, "again").new_bytes == 0
    assert op_types(registry.open("again").graph) == op_types(stored)
    feed = {"x": square(2, 256), "c": np.array(True)}
    assert judge.agree(registry.open("again").session().run(None, feed), judge.run(proto, feed))
