"""A write is seen through every name and view as in NumPy, or is refused."""

# ruff: noqa: E501

import numpy as np
import pytest

import ingest
from ingest import ops
from ingest.tracing.tracer import Tracer
from tests.support.tracing import assert_close, assert_like_numpy, floats, function_of, outputs_of, traced

ARRAYS = {"x": floats(3, 4), "t": floats(2, 3, 4), "n": np.arange(-6, 6, dtype=np.int32).reshape(3, 4)}

SEEN = """
y = x * 2; z = y; y += 1; z
held = [x]; x *= x; x -= 1; x /= 2; x **= 2; x //= 1; x %= 3; held[0]
z = n; n <<= 2; n |= 1; n ^= 6; n &= 29; n >>= 1; z
z = x; x @= x.T @ x; z
z = x; x += np.ones(4); n += np.ones(4, int); z, n
y = x + 1; np.exp(x, out=y); np.add(y, 1, out=y, where=x > 0); y
y = x[0] * 1; np.sum(x, 0, out=y); x.clip(0, 1, out=x); np.divmod(n, 4, out=(n, None)); x, y, n
np.divide(x, n, out=np.zeros_like(x), where=n != 0)
row = x[0]; x += 1; row
row = x[0]; row += 1; x
column = x.T[1]; other = x[::-1, 1:3]; column *= 2; x, other
part = t[1, ::-2, None, 1:]; part[...] = 7; t
y = np.flip(np.expand_dims(x, 1), 0).squeeze(1); y[0] = 0; x
a, b = np.split(x, 2, 1); a += b; b -= 1; x, a, b
wide = np.broadcast_to(x, (2, 3, 4)); line = x.diagonal(); x += 1; wide, line
copies = [x.copy(), +x, x.astype('f'), x.flatten(), x[[0]], x.take(0, 0), x.sum(()), np.tile(x, 1), x[0, 0], np.einsum('ij,', x, np.float32(1))]; x += 1; copies
same = x.astype('f', copy=False), x.conj(), np.diff(x, 0); x += 1; same
z = np.stack([x.shape[0] + n.sum(), 3, 4]); tail = z[1:]; z += 1; tail *= 2; z, tail
i = np.zeros_like(n[0, 0], int); row, rest = x[i], x[i:]; i += 1; x += 1; row, rest
row = x[0]; tail = row[1:]; x += 1; tail *= 2; x -= 3; x, row, tail
y = x.reshape(4, 3); row = y[0]; y += 1; row *= 2; y, row
y = x.reshape(-1); y += 1; y
y = x.reshape(-1); x += 1; x
s = x.sum(); kept = s; s += 1; kept, s
s = n.sum(); s /= 2; s
s = np.where(x[0, 0] > 0, x[0, 0], 0); kept = s; s += np.float64(1); kept, s
s = x.sum(); y = s[None]; y += 1; s, y
cell = x[0, 0, ...]; cell += 1; x
total = np.zeros_like(x[0, 0]); z = total; total += 1; z
size = x.shape[0]; kept = size; size += 1; x * size + kept
x[0] = 1; x[:, -1] = n[:, 0]; x[1, 1] = n[0, 0]; x[-1:0:-1, ::2] = [5, 6]; x
n[0] = x[0] * 3; n[1] = 2.7; n[2] = x.shape[0]; n
x[1:] = x[:-1]; x[:, 0] += x[:, 1]; x[0][1] = 9; x[None][0, 2] = x[None, 1]; x
x[:] = 0; x[0] = n[0]; x
x[x > 0] = 0; t[t[..., 0] > 0] = x[0]; x, t
x[x > 0] *= 2; t[:, x < 0] = -t[:, x < 0]; x[n[:, 0] < 0, 1:] = 3; x, t
x[[0, 0, 2]] += 1; x[[0, 1], [1, -1]] = [7, 8]; t[0, :, [1, 2]] = x.T[:2]; t[:, [[0], [2]], [1, 2]] = 4; x, t
x[:0] = 1; x[:0] = x[1:2]; x[[]] = 2; x[x > 9] = x[x > 9]; x
z = x; x.sort(); n.fill(3); z, n
np.copyto(x, 0, where=n > 0); np.fill_diagonal(n, 9); np.put_along_axis(t, t.argmax(1, keepdims=True), 0, 1); x, n, t
y = np.ones_like(x) * 2; y[0] = x[0]; y
z = np.ones_like(x, shape=2) * 2.5; kept = np.array(z.copy()); z += x[0, 0] * int(kept[0]); kept += 1; kept, z
total = np.zeros((3, 4), np.float32, like=x); total += x; z = total; total += n.astype('f'); z
sums = {'a': np.ones(4, like=x)}; sums['a'] *= x[0]; sums['a']
""".strip().splitlines()

REFUSED = {
    "n += 0.5; n": "numpy.add: the result is float64, which int32 cannot take",
    "n /= 2; n": "numpy.divide: the result is float64",
    "x += t; x": "does not broadcast",
    "x[0] = x; x": "ndarray.__setitem__: ",
    "x[:, 0] = [1, 2]; x": "does not broadcast",
    "y = x.reshape(-1); x += 1; y": "may share memory",
    "y = x.ravel(); y[0] = 1; x + 1": "may share memory",
    "row = x[0]; y = x.T.ravel(); y += 1; row": "may share memory",
    "row = x[0]; x += 1; y = x.ravel(); y += 1; row": "may share memory",
    "y = x[0].ravel(); part = y[1:]; x += 1; part": "may share memory",
    "y = np.einsum('ij->ji', x); y += 1; x": "may share memory",
    "y = np.broadcast_to(x, (2, 3, 4)); y += 1; y": "read-only",
    "s = x.sum(); s[...] = 1; s": "a scalar cannot be written to",
    "total = np.zeros((3, 4)); total += x; total": "numpy.add: a NumPy array cannot hold .* `a = a \\+ x`",
    "total = np.zeros((3, 4)); np.add(total, x, out=total); total": "a NumPy array cannot hold",
    "total = np.zeros((3, 4)); np.exp(x, out=total); total": "a NumPy array cannot hold",
    "total = np.zeros(4); x.sum(0, out=total); total": "a NumPy array cannot hold",
    "total = np.zeros((3, 4)); total[0] = x[0]; total": "like=x",
    "z = np.zeros_like(x); same = np.asarray(z); z += x; same": "np.asarray would miss the change",
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("source", SEEN)
def test_a_write_is_seen_as_in_numpy(source, symbolic):
    assert_like_numpy(*function_of(source, ARRAYS), symbolic=symbolic)


@pytest.mark.parametrize("source", REFUSED)
def test_a_write_that_could_go_unseen_is_refused(source):
    function, feed = function_of(source, ARRAYS)
    with pytest.raises(ingest.IngestError, match=REFUSED[source]):
        ingest.trace(function, {name: (x.dtype, x.shape) for name, x in feed.items()})


def test_a_weight_cannot_be_changed():
    def model(x, w):
        w += x

    with pytest.raises(ingest.IngestError, match="a NumPy array cannot hold"):
        ingest.trace(model, {"x": ("float32", [4])}, {"w": floats(4)})


@pytest.mark.parametrize("target", [lambda x: x, lambda x: x[0], lambda x: x.reshape(-1)])
def test_a_body_cannot_change_an_array_from_outside(target):
    def model(x):
        def change():
            y = target(x)
            y += 1
            return x

        return ops.If(then_branch=change, else_branch=lambda: x)(x.sum() > 0)

    with pytest.raises(ingest.IngestError, match="a body cannot change an array from outside"):
        traced(model, x=ARRAYS["x"])


def test_a_body_changes_its_own_arrays():
    def model(x):
        def step(i, going, total):
            y, z = x.copy(), np.zeros_like(x)
            y[i] = 0
            z[0] = y[1]
            total += y + z
            return going, total

        return ops.Loop(body=step)(2, None, np.zeros_like(x)), x

    x = ARRAYS["x"]
    total, same = outputs_of(ingest.trace(model, {"x": (x.dtype, x.shape)}), x=x)
    assert_close(total, np.stack([x[0] + x[1], x[1], 2 * x[2]]))
    assert_close(same, x)


def test_a_loop_on_constants_stacks_what_each_trip_held():
    def step(i, going, total):
        total += 1
        return going, total, total

    graph = ingest.trace(lambda: ops.Loop(body=step)(3, None, np.zeros(1, np.float32))[1])
    assert outputs_of(graph)[0].tolist() == [[1], [2], [3]]


def test_a_write_makes_no_nodes_for_views_that_are_not_read(monkeypatch):
    def model(x):
        rows = [*x]
        for row in rows:
            row += 1
        return x

    calls, apply = [], Tracer.apply
    monkeypatch.setattr(Tracer, "apply", lambda *given: calls.append(given[1]) or apply(*given))
    assert_like_numpy(model, {"x": floats(100, 2)}, symbolic=False)
    assert len(calls) < 10 * 100


@pytest.mark.parametrize("step", [lambda y: y[::-1], lambda y: y.reshape(-1)])
def test_a_write_passes_through_a_long_chain_of_views(step):
    def model(x):
        for _ in range(1001):
            x = step(x)
        x[0] = 1
        return x

    assert ingest.trace(model, {"x": ("float32", [4])}).outputs[0].shape == (4,)


def test_a_body_may_be_the_first_to_read_a_view_after_a_write():
    def model(x):
        row = x[0]
        x += 1
        return ops.If(then_branch=lambda: row * 2, else_branch=lambda: row * 2)(x.sum() > 0) + row

    x = ARRAYS["x"]
    assert_close(*outputs_of(traced(model, x=x), x=x), 3 * (x[0] + 1))


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize(
    "source",
    [
        "x[i] = t[0]; x",
        "x[:, [1, -3, 1]] = t[0, :, :3]; x",
        "x[i[:, None], [0, 3, -1, 0]] = t[1]; x",
        "t[i % 2, :, i] = x[:, :3]; t",
        "x[i[:0]] = t[0, :0]; x[n[:, 0] > 0, i] = t[0, 0, :3]; x",
    ],
)
def test_the_last_write_to_a_repeated_index_wins_in_any_order(source, symbolic, monkeypatch):
    def backwards(x, index, updates):
        axes = tuple(range(index.ndim - 1))
        return scatter(x, np.flip(index, axes), np.flip(updates, axes))

    scatter = ops.ScatterND()
    monkeypatch.setattr(ops, "ScatterND", lambda: backwards)
    arrays = ARRAYS | {"i": np.array([2, 0, -1])}
    assert_like_numpy(*function_of(source, arrays), symbolic=symbolic)
