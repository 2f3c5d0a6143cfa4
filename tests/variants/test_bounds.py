"""A variant's measured error, and the search that meets its bound."""

import numpy as np
import pytest

from ingest import Code
from tests.support.models import model
from tests.support.registries import add, refused
from tests.support.variant_models import W, X, dense
from tests.support.variants import (
    derive,
    derived,
    error,
    normal,
    outputs,
    stored_dtype,
)


def chain_with_a_delicate_layer(count=12, delicate=7):
    """The inputs of 0 hide huge rows of one weight, which leave its others almost no codes."""
    weights = {f"w{i}": normal(128, 128, seed=i, size=128**-0.5) for i in range(count)}
    weights[f"w{delicate - 1}"][:, ::16] = 0
    weights[f"w{delicate}"][::16] *= 500
    nodes = " ".join(f"x{i + 1} = MatMul(x{i or ''}, w{i})" for i in range(count))
    return dense(f"{nodes} y = Identity(x{count})", **weights)


def test_the_costliest_node_goes_up_until_the_bound_holds(registry):
    parent = chain_with_a_delicate_layer()
    assert derived(registry, parent, weights="int8", inputs=X)[1].error > 0.3
    variant, record = derived(registry, parent, weights="int8", inputs=X, max_error=0.05)
    assert error(parent, variant, X) <= 0.05
    assert [str(kept) for kept in record.kept] == ["x8 (w7) in float32 with float16 weights"]
    assert [stored_dtype(variant, f"w{i}") for i in (6, 7, 8)] == ["int8", "float16", "int8"]


def test_int4_goes_up_by_way_of_int8(registry):
    parent = chain_with_a_delicate_layer()
    variant, record = derived(registry, parent, weights="int4", inputs=X, max_error=0.2)
    assert record.error == pytest.approx(error(parent, variant, X), rel=1e-3)
    assert record.error <= 0.2
    assert {stored_dtype(variant, f"w{i}") for i in range(12)} == {"int4", "int8", "float16"}


def test_a_bound_that_cannot_hold(registry):
    add(registry, dense())
    with refused(Code.INACCURATE, r"anything converted stays within 1e-05 \(0.001%\).*'y' moves by 0.0"):
        derive(registry, weights="int8", max_error=1e-5)
    assert [manifest.name for manifest in registry.list()] == ["m"]


def test_a_node_that_makes_an_output_infinite_goes_up_without_a_bound(registry):
    divisors = np.ones((96, 96), np.float32)
    divisors[:, 0] = 1e-3  # which rounds to 0
    body = "a = MatMul(x, w) row = Gather(divisors, first) y = Div(a, row)"
    weights = {"w": W, "divisors": divisors}
    text = f"g (float[N, 128] x, int64[1] first) => (float[N, 96] y) {{ {body} }}"
    feed = X | {"first": np.array([0])}
    variant, record = derived(registry, model(text, **weights), weights="int8", inputs=feed)
    assert np.isfinite(outputs(variant, feed)[0]).all()
    assert [kept.weight for kept in record.kept] == ["divisors"]


def test_an_error_that_cannot_be_measured_is_not_stated(registry):
    labels = model("g (float[N, 128] x) => (int64[N, 1] y) { p = MatMul(x, w) y = ArgMax<axis=1>(p) }", w=W)
    _, record = derived(registry, labels, weights="int8")
    assert (record.error, record.note.split(";")[0]) == (
        None,
        "not measured, since no output has a finite float other than 0",
    )
    with refused(Code.CANNOT_CHECK, "no output has a finite float"):
        derive(registry, weights="int8", max_error=0.1)
    body = (
        "p = MatMul(x, w) z = Constant<value=float{0}>() c = Greater(p, z) i = NonZero(c) y = Cast<to=1>(i)"
    )
    _, record = derived(
        registry, model(f"g (float[N, 128] x) => (float[2, K] y) {{ {body} }}", w=W), weights="int4"
    )
    assert (record.error, record.note) == (None, "not measured, since rounding changes the shape of 'y'")


@pytest.mark.parametrize("x", [X["x"][:0], X["x"] * np.nan, X["x"] * 0], ids=["empty", "nan", "zeros"])
def test_a_sample_that_shows_nothing_gives_no_error_of_0(registry, x):
    assert derived(registry, dense(), weights="int4", inputs={"x": x})[1].error is None
    with refused(Code.CANNOT_CHECK):
        derive(registry, weights="int4", inputs={"x": x}, max_error=1e-3)


def test_a_mask_in_an_output_hides_no_error(registry):
    mask = np.where(np.arange(96) == 3, -1e9, 0).astype(np.float32)
    masked = dense("p = MatMul(x, w) r = Relu(p) y = Add(r, mask)", w=W, mask=mask)
    assert derived(registry, masked, weights="int4", inputs=X)[1].error > 0.05


def test_a_label_that_changes_is_noted(registry):
    text = "g (float[N, 128] x) => (float[N, 96] p, int64[N, 1] y) { p = MatMul(x, w) y = ArgMax<axis=1>(p) }"
    _, record = derived(registry, model(text, w=W), weights="int4", inputs={"x": normal(200, 128)})
    assert record.note == "on given inputs; the output 'y' differs too, and holds no floats"
