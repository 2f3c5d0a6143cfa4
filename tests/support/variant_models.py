"""Small models with one kind of weight each, and feeds for them."""

import numpy as np
import onnx

from tests.support.models import model
from tests.support.variants import (
    normal,
)

X = {"x": normal(3, 128, size=1)}
ROWS = {"x": normal(2, 5, 128, size=1)}
IMAGE = {"x": normal(1, 16, 8, 8, size=1)}
IDS = {"x": np.array([[3, -1, 50], [0, 7, 7]])}
W, B = normal(128, 96), normal(96)


def dense(body="y = MatMul(x, w)", opset=17, **weights):
    return model(f"g (float[N, 128] x) => (float[N, M] y) {{ {body} }}", opset, **(weights or {"w": W}))


def on(feed, result, body, opset=17, **weights):
    """A model with the input `x`, and the feed for it."""
    kind = "int64" if feed["x"].dtype.kind == "i" else "float"
    shape = ", ".join(["N", *map(str, feed["x"].shape[1:])])
    return model(f"g ({kind}[{shape}] x) => (float[{result}] y) {{ {body} }}", opset, **weights), feed


def as_constant_node(proto):
    tensor = proto.graph.initializer.pop()
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    return proto


BRANCHES = """s = ReduceSum<keepdims=0>(x) zero = Constant<value=float{0}>() c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[N, 96] p) { p = MatMul(x, w) },
               else_branch = b () => (float[N, 96] q) { n = Neg(x) q = MatMul(n, w) }>"""
LOOP = """trips = Constant<value=int64{3}>()
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N, 128] h) => (bool on, float[N, 128] out) {
        on = Identity(go) p = MatMul(h, w) out = Tanh(p) }>"""
LAYERS = {
    "matmul": (dense(), X),
    "opset-9": (dense(opset=9), X),
    "constant-node": (as_constant_node(dense()), X),
    "odd-sizes": on({"x": normal(3, 77, size=1)}, "N, 45", "y = MatMul(x, w)", w=normal(77, 45)),
    "rows": on(ROWS, "N, 5, 96", "p = MatMul(x, w) y = Add(p, b)", w=W, b=B),
    "turned-rows": on(ROWS, "N, 5, 96", "t = Transpose(w) y = MatMul(x, t)", w=normal(96, 128)),
    "gemm": on(X, "N, 96", "y = Gemm<transB=1>(x, w, b)", w=W.T, b=B),
    "scaled-gemm": on(X, "N, 96", "y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", w=W, b=B),
    "tied": on(IDS, "N, 3, 200", "e = Gather(w, x) t = Transpose(w) y = MatMul(e, t)", w=normal(200, 128)),
    "branches": on(X, "N, 96", BRANCHES, w=W),
    "odd-branches": on({"x": normal(3, 77, size=1)}, "N, 96", BRANCHES, w=normal(77, 96)),
    "loop": on(X, "N, 128", LOOP, w=normal(128, 128)),
}
OTHERS = {
    "on-the-left": on({"x": normal(2, 40, 7)}, "N, 300, 7", "y = MatMul(w, x)", w=normal(300, 40)),
    "batched": on(ROWS, "2, 5, 40", "y = MatMul(x, w)", w=normal(2, 128, 40)),
    "einsum": on(X, "N, 96", 'y = Einsum<equation="ni,io->no">(x, w)', w=W),
    "conv": on(IMAGE, "N, 32, 6, 6", "y = Conv(x, w)", 11, w=normal(32, 16, 3, 3)),
    "grouped-conv": on(IMAGE, "N, 64, 6, 6", "y = Conv<group=4>(x, w)", w=normal(64, 4, 3, 3)),
    "transposed-conv": on(IMAGE, "N, 32, 10, 10", "y = ConvTranspose(x, w)", w=normal(16, 32, 3, 3)),
    "lstm": on(
        ROWS,
        "N, 2, 5, 16",
        'y = LSTM<hidden_size=16, direction="bidirectional">(x, w, r)',
        w=normal(2, 64, 128),
        r=normal(2, 64, 16),
    ),
    "gru": on(
        ROWS, "1, 5, 32", '"", y = GRU<hidden_size=32>(x, w, r)', w=normal(1, 96, 128), r=normal(1, 96, 32)
    ),
    "normalised-weight": on(
        IMAGE, "N, 32, 6, 6", "v = Mul(w, k) y = Conv(x, v)", w=normal(32, 16, 3, 3), k=np.float32(2)
    ),
    "doubles": on(X, "N, 96", "v = Cast<to=1>(w) y = MatMul(x, v)", w=W.astype(float)),
    "table": on(IDS, "N, 3, 128", "y = Gather(w, x)", w=normal(100, 128)),
    "narrow-table": on(IDS, "N, 3, 4, 10", "y = Gather(w, x)", 11, w=normal(100, 4, 10)),
    "columns": on(IDS, "40, N, 3", "y = Gather<axis=1>(w, x)", w=normal(40, 100)),
}
