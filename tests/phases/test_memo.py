"""No result may depend on the models that a process saw before."""

import numpy as np

from ingest import ops
from ingest.ir import dims
from ingest.ops import catalog
from tests.support.models import model, parse


class Flat(ops.Op):
    domain = "custom"

    def infer(self, x: ops.Tensor) -> ops.Tensor:
        return x.with_shape([np.prod(x.shape)])


def test_a_numpy_integer_from_a_users_rule_reaches_no_other_model(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    ops.register(Flat)
    first = model("g (float[7,131] x) => (y) { a = custom.Flat(x) y = Relu(a) }", domains={"custom": 1})
    for proto in (first, model("g (float[917] x) => (y) { y = Relu(x) }")):
        assert parse(proto).outputs[0].type.static_shape == (917,)


def test_arithmetic_on_ints_gives_an_int_whatever_was_asked_before():
    dims.maximum(np.int64(917), 131)
    assert type(dims.maximum(917, 131)) is int
