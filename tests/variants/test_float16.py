"""What computes in float16, and what it would spoil."""

import numpy as np
import pytest

from tests.support.models import exported
from tests.support.variant_models import IDS, IMAGE, ROWS, W, X, dense, on
from tests.support.variants import (
    derived,
    error,
    normal,
    outputs,
    result_dtypes,
    stored_dtype,
)


@pytest.mark.parametrize(
    ("body", "op_type"),
    [
        ("m = Constant<value=float{-1e9}>() y = Add(p, m)", "Add"),
        ("y = Add(p, mask)", "Add"),
        ("e = Constant<value=float{1e-12}>() a = Abs(p) b = Add(a, e) y = Div(p, b)", "Div"),
        ("y = Mul(p, p)", "Mul"),
        ("y = ReduceSum(p)", "ReduceSum"),
        ("y = Softmax(p)", "Softmax"),
        ("f = Constant<value=float{1000.5}>() a = Mul(p, f) y = Sin(a)", "Mul"),
        ("f = Constant<value=float{300.0}>() a = Mul(p, f) i = Cast<to=7>(a) y = Cast<to=1>(i)", "Mul"),
    ],
)
def test_float16_leaves_what_it_would_spoil(registry, body, op_type):
    mask = np.where(np.arange(300) % 2, np.finfo(np.float32).min, 0).astype(np.float32)
    parent = dense(f"h = MatMul(x, w) p = Relu(h) {body}", w=normal(128, 300), mask=mask)
    parent.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "K"
    variant, _ = derived(registry, parent, compute="float16", check=False)
    assert (result_dtypes(variant, "MatMul"), result_dtypes(variant, op_type)) == (["float16"], ["float32"])
    assert np.isfinite(outputs(variant, X)[0]).all()


def test_float16_casts_only_at_the_ends_of_a_run(registry):
    body = 'c = Conv(x, w) r = Relu(c) y = Resize(r, "", s)'
    parent, feed = on(IMAGE, "N, 32, 8, 8", body, w=normal(32, 16, 3, 3), s=np.float32([1, 1, 4 / 3, 4 / 3]))
    variant, _ = derived(registry, parent, compute="float16")
    assert [node.op_type for node in variant.graph.node] == ["Cast", "Conv", "Relu", "Resize", "Cast"]
    assert error(parent, variant, feed) < 1e-3


@pytest.mark.parametrize("steps", [{"compute": "float16"}, {"weights": "float16"}], ids=str)
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("width", [96, 300])
@pytest.mark.parametrize("centred", ["u = ReduceMean<axes=[-1]>(h) d = Sub(h, u)", "d = Identity(h)"])
@pytest.mark.parametrize(
    ("first", "feed"), [("MatMul(x, w)", ROWS), ("Gather(w, x)", IDS)], ids=["product", "table"]
)
def test_a_normalisation_loads_in_a_default_session(registry, steps, opset, width, centred, first, feed):
    body = f"""h = {first} {centred} two = Constant<value=float{{2}}>() e = Constant<value=float{{1e-5}}>()
        p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) a = Add(v, e) s = Sqrt(a) n = Div(d, s)
        m = Mul(n, gain) y = Add(m, bias)"""
    weights = {"w": normal(128, width), "gain": normal(width, size=1), "bias": normal(width)}
    parent, _ = on(feed, f"N, T, {width}", body, opset, **weights)
    variant, _ = derived(registry, parent, check=False, **steps)
    assert max(error(parent, one, feed) for one in (variant, exported(registry.open("v").graph))) < 2e-3


def test_float16_without_a_product(registry):
    variant, _ = derived(registry, dense("a = Mul(x, w) y = Relu(a)", w=normal(128)), compute="float16")
    assert result_dtypes(variant, "Relu") == ["float16"]


@pytest.mark.parametrize("steps", [{"compute": "float16"}, {"weights": "float16"}])
@pytest.mark.parametrize("size", [1e6, 1e-7])
def test_a_weight_outside_the_range_of_float16_stays(registry, steps, size):
    parent = dense("a = MatMul(x, w) y = MatMul(a, odd)", w=W, odd=normal(96, 96, size=size))
    variant, _ = derived(registry, parent, check=False, **steps)
    assert (stored_dtype(variant, "w"), stored_dtype(variant, "odd")) == ("float16", "float32")


@pytest.mark.parametrize("more", [{}, {"weights": "int8"}])
def test_an_overflow_that_a_cpu_hides_is_found(registry, more):
    weights = {
        "w": normal(128, 96, size=30),
        "up": normal(96, 96, size=300),
        "down": normal(96, 96, size=1e-3),
    }
    body = "a = MatMul(x, w) b = MatMul(a, up) y = MatMul(b, down)"
    variant, record = derived(registry, dense(body, **weights), compute="float16", inputs=X, **more)
    assert result_dtypes(variant, "MatMul") == ["float16", "float32", "float32"]
    assert [kept.weight for kept in record.kept] == ["up", "down"]


def test_an_attention_stays_in_float32(registry):
    body = (
        "q = MatMul(x, w) t = Transpose<perm=[0, 2, 1]>(q) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, q)"
    )
    variant, _ = derived(registry, on(ROWS, "N, 5, 96", body, w=W)[0], compute="float16")
    assert result_dtypes(variant, "MatMul") == ["float16", "float32", "float32"]


def test_angles_stay_exact_as_far_back_as_a_layer(registry):
    body = """v = Mul(w, k) h = MatMul(x, v) a = Mul(h, rates) s = ReduceSum<keepdims=0>(x) c = Greater(s, k)
        y = If(c) <then_branch = t () => (float[N, 300] p) { p = Sin(a) },
                   else_branch = e () => (float[N, 300] q) { q = Abs(a) }>"""
    parent = dense(body, w=normal(128, 300), k=np.float32(2), rates=normal(300, size=100))
    variant, _ = derived(registry, parent, weights="float16", check=False)
    assert (stored_dtype(variant, "w"), stored_dtype(variant, "rates")) == ("float16", "float32")


def test_followers_go_up_with_their_product(registry):
    parent = dense("p = MatMul(x, w) y = Relu(p)", w=normal(128, 96, size=1e4))
    variant, _ = derived(registry, parent, compute="float16", inputs=X)
    assert [node.op_type for node in variant.graph.node] == ["Cast", "MatMul", "Relu"]
