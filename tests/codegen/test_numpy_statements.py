"""How the steps of a NumPy module are written, and that this changes neither results nor memory."""

import numpy as np
import pytest

from tests.support.judge import agree, run
from tests.support.models import model, parse
from tests.support.numpy_modules import module_of, peak_of
from tests.support.tracing import floats


def written(text, x, **weights):
    """The module of a model as it stands, which must agree with onnxruntime, and its steps."""
    proto = model(text, **weights)
    module = module_of(parse(proto, simplify=False))
    assert agree(run(proto, {"x": x}), [*module.run(x)])
    body = module.source.partition("def forward")[2].partition("):\n")[2].partition("    return")[0]
    return module, [line.strip() for line in body.splitlines()]


def test_variables_are_reused_and_the_names_go_to_comments():
    text = """g (float[N, 9] x) => (y) {
        product = MatMul(x, a) "/net/block.0/act/Relu_output_0" = Relu(product)
        "/net/block.0/Max" = Max("/net/block.0/act/Relu_output_0", "/net/block.0/act/Relu_output_0")
        "/head/Sin" = Sin("/net/block.0/Max") y = Mul("/head/Sin", "/head/Sin") }"""
    assert written(text, floats(2, 9), a=floats(9, 3))[1] == [
        "# /net/block.0/",
        "b = relu(linear(x, a))  # act/Relu: float32[N, 3]",
        "b = maximum(b, b)  # Max",
        "",
        "# /head/",
        "b = np.sin(b)  # Sin: float32[N, 3]",
        "",
        "y = b * b  # float32[N, 3]",
    ]


@pytest.mark.parametrize(
    ("steps", "expression"),
    [
        ("t = Add(x, w) y = Mul(t, w)", "(x + w) * w"),
        ("t = Mul(x, w) y = Sub(w, t)", "w - x * w"),
        ("t = Sub(x, w) u = Identity(t) y = Sub(w, u)", "w - (x - w)"),
        ("t = Mul(x, w) u = Reciprocal(t) y = Neg(u)", "-(1 / (x * w))"),
        ("t = Less(x, w) u = Not(t) y = Where(u, x, w)", "np.where(~(x < w), x, w)"),
    ],
)
def test_a_nested_expression_has_the_brackets_that_it_needs(steps, expression):
    _, lines = written(f"g (float[3] x) => (y) {{ {steps} }}", floats(3), w=floats(3, seed=1))
    assert lines == [f"y = {expression}  # float32[3]"]


@pytest.mark.parametrize(
    ("steps", "arrays"),
    [
        ("s = Neg(x) t = Mul(s, s) u = Sin(t) v = Cos(u) y = Sin(v)", 2),
        ("s = Neg(x) t = Sin(x) u = Concat<axis=0>(s, t, t) y = Concat<axis=0>(u, u)", 9),
        ("unused = Neg(x) s = Sin(x) y = Max(s, s)", 2),
    ],
)
def test_no_array_outlives_its_last_use(steps, arrays):
    module, _ = written(f"g (float[N] x) => (y) {{ {steps} }}", x := floats(100_000))
    assert peak_of(lambda: module.run(x)) < (arrays + 0.5) * x.nbytes


def test_more_values_than_letters_may_be_alive():
    steps = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(60))
    listed = ", ".join(f"t{i}" for i in range(61))
    text = f"g (float[N] x) => (y) {{ t0 = Add(x, b1) {steps} y = Concat<axis=0>({listed}, b1) }}"
    _, lines = written(text, floats(2), b1=np.float32([1, 2]))
    assert any(line.startswith("c1 = ") for line in lines)


def test_long_lists_take_a_line_for_each_value():
    def listed(prefix):
        return ", ".join(f"{prefix}_part_{i}" for i in range(20))

    def branch(name):
        return f"{name} () => ({listed(name)}) {{ {listed(name)} = Split<num_outputs=20>(x) }}"

    text = f"""g (float[20] x) => ({listed("y")})
        {{ {listed("y")} = If(yes) <then_branch = {branch("a")}, else_branch = {branch("b")}> }}"""
    module, lines = written(text, floats(20), yes=True)
    assert "y_part_19," in lines and "\n        a_part_19,\n    )\n" in module.source
