import numpy as np
import pytest

from tests.support.judge import assert_faithful, run
from tests.support.models import model, op_types, parse, refusal, round_trip

X = {"x": np.array([1, -2, 3], np.float32)}


def function(text, opset=21, extra=""):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]{extra}> {text}\n'


def calling(nodes, *functions, outputs="float[] y", opset=21):
    return model(
        f"g (float[3] x) => ({outputs}) {{ {nodes} }}\n" + "".join(functions), opset, domains={"local": 1}
    )


def test_references_defaults_and_overloads():
    proto = calling(
        "a = local.A<v=1>() b = local.A<v=7>() c = local.A() d = local.A:other()",
        function("A <v: int = 3> () => (r) { r = local.B<w: int = @v>() }"),
        function("B <w> () => (r) { r = Constant<value_int: int = @w>() }"),
        function("A () => (r) { r = Constant<value_int = 9>() }", extra=', overload: "other"'),
        outputs="int64 a, int64 b, int64 c, int64 d",
    )
    assert run(round_trip(proto), X) == [1, 7, 3, 9]


def test_a_reference_to_an_absent_attribute_leaves_the_default():
    leaky = function("F <slope> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }")
    assert_faithful(calling("t = local.F(x) y = local.F<slope=0.5>(t)", leaky), X)


def test_an_inlined_node_knows_its_function():
    graph = parse(calling("t = local.F(x) y = Abs(t)", function("F (v) => (r) { t = Neg(v) r = Exp(t) }")))
    assert [node.function for node in graph.nodes] == ["local.F", "local.F", ""]


def test_a_function_has_its_own_opset():
    proto = calling("y = local.F(x)", function("F (v) => (r) { r = Unsqueeze<axes=[0]>(v) }", 11))
    assert run(round_trip(proto), X)[0].shape == (1, 3)


def test_omitted_inputs_and_outputs_and_one_that_passes_through():
    clip = function("F (v, low) => (r, v, unused) { r = Clip(v, low) unused = Neg(v) }")
    proto = calling("y, z = local.F(x)", clip, outputs="float[] y, float[] z")
    assert [result.tolist() for result in run(round_trip(proto), X)] == [[1, -2, 3]] * 2


def test_calls_within_branches_and_branches_within_calls():
    choose = """F (v) => (r) {
        s = ReduceSum<keepdims=0>(v)  c = Cast<to=9>(s)
        r = If(c) <then_branch = t () => (float[] x) { x = local.G(v) },
                   else_branch = e () => (float[] y) { y = Abs(v) }>
    }"""
    proto = calling(
        "t = local.F(x) y = local.F(t)", function(choose), function("G (v) => (r) { r = Exp(v) }")
    )
    assert_faithful(proto, X, {"x": np.array([1, -1, 0], np.float32)})


def test_recursion_is_refused_by_name():
    again = """r = If(v) <then_branch = t () => (float[] a) { a = local.G(v) },
                          else_branch = e () => (float[] v) {}>"""
    error = refusal(
        calling(
            "y = local.F(x)",
            function(f"F (v) => (r) {{ {again} }}"),
            function("G (v) => (r) { r = local.F(v) }"),
        )
    )
    assert error.code == "recursive-function"
    assert "local.F calls local.G" in error.message or "local.G calls local.F" in error.message


@pytest.mark.parametrize(("count", "body"), [(25, "t = {0}(v) r = {0}(t)"), (1500, "r = {0}(v)")])
def test_chains_of_functions_are_counted_first(count, body):
    chain = [function(f"F{n + 1} (v) => (r) {{ {body.format(f'local.F{n}')} }}") for n in range(count)]
    proto = calling(f"y = local.F{count}(x)", function("F0 (v) => (r) { r = Neg(v) }"), *chain)
    if count == 25:
        assert "limits.nodes" in refusal(proto).message
    else:
        assert op_types(parse(proto)) == ["Neg"]
