"""What people write in NumPy, traced and run in onnxruntime, against NumPy itself."""

# ruff: noqa: E501

import math

import numpy as np
import pytest

import ingest
from tests.support.tracing import assert_like_numpy, floats, function_of

_RNG = np.random.default_rng(0)
ARRAYS = {
    "x": floats(4, 6),
    "y": floats(4, 6, seed=1),
    "w": floats(6, 3),
    "v": floats(6),
    "t": floats(2, 3, 4),
    "d": _RNG.standard_normal((4, 6)),
    "boxes": abs(floats(5, 4)).cumsum(1),
    "image": _RNG.integers(0, 256, (6, 8, 3), np.uint8),
    "ids": _RNG.integers(0, 6, (4, 3)),
    "labels": np.array([2, 0, 5, 2]),
    "n": _RNG.integers(-9, 9, (4, 6), np.int32),
    "mask": _RNG.random((4, 6)) < 0.6,
}

# Written as a sample of everyday code, with no regard to what the tracer supports.
EVERYDAY = """
x.sum()
x.sum(axis=1, keepdims=True)
np.mean(x, axis=0)
t.mean(axis=(0, 2))
x.max(-1)
np.min(x)
x.std(axis=0)
np.var(x, axis=1, ddof=1)
x.prod(1)
x.argmax(axis=1)
np.argmin(x)
(x > 0).any(1)
np.all(mask, axis=0)
mask.sum(1)
mask.mean()
np.count_nonzero(x > 0, axis=1)
np.ptp(x, axis=0)
np.median(x, axis=1)
np.percentile(x, 90)
np.average(x, axis=1, weights=abs(v))
np.nanmean(np.where(mask, x, np.nan), axis=0)
e = np.exp(x - x.max(-1, keepdims=True)); e / e.sum(-1, keepdims=True)
x - np.log(np.exp(x).sum(-1, keepdims=True))
1 / (1 + np.exp(-x))
np.log1p(np.exp(x))
0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))).astype(np.float32)
np.where(x > 0, x, 0.01 * x)
np.maximum(x, 0)
np.clip(x, -1, 1)
x.clip(min=0)
(x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
x / np.linalg.norm(x, axis=1, keepdims=True)
np.linalg.norm(x[:, None] - y[None], axis=-1)
(x - x.min()) / (x.max() - x.min())
((x - y) ** 2).mean()
np.abs(x - y).sum()
-np.log(abs(x)[np.arange(4), labels]).mean()
(x.argmax(1) == labels).mean()
(x * mask).sum(1) / np.maximum(mask.sum(1), 1)
np.where(mask, x, -np.inf)
d @ d.T / np.sqrt(d.shape[-1])
x @ w + v[:3]
np.dot(x, w)
x.dot(v)
np.outer(v, v)
np.einsum('ij,jk->ik', x, w)
np.einsum('bqd,bkd->bqk', t, t)
np.einsum('ij,ij->i', x, y)
np.tensordot(t, x, axes=1)
t @ t.swapaxes(-1, -2)
np.trace(x @ y.T)
np.diag(v)
np.tril(x)
np.triu(np.ones_like(x), k=1)
image.astype(np.float32) / 255
image / 255
(image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
(image.astype('float32') - np.array([123.7, 116.3, 103.5], np.float32)).transpose(2, 0, 1)[None]
image[..., ::-1]
image[1:-1, 2:-2]
height, width = image.shape[:2]; image[(height - 4) // 2 : (height + 4) // 2, (width - 4) // 2 : (width + 4) // 2]
image @ np.array([0.299, 0.587, 0.114])
image.mean(axis=(0, 1))
(x * 255).clip(0, 255).round().astype(np.uint8)
np.pad(image, ((1, 1), (2, 2), (0, 0)), constant_values=114)
np.pad(x, 1, mode='reflect')
image.repeat(2, axis=0).repeat(2, axis=1)
np.rot90(image)
np.fliplr(image)
np.moveaxis(image, -1, 0)
image.reshape(3, 2, 4, 2, 3).max(axis=(1, 3))
np.argsort(-x, axis=-1)[:, :5]
np.argsort(x)[..., ::-1][..., :5]
np.take_along_axis(x, np.argsort(-x, axis=-1)[:, :2], axis=-1)
np.sort(x, axis=0)
np.argpartition(v, -2)[-2:]
np.unique(ids)
np.bincount(labels, minlength=8)
np.searchsorted(np.sort(v), x)
np.cumsum(x, axis=1)
np.diff(v)
np.concatenate([x, y], axis=1)
np.stack([x, y], axis=-1)
np.vstack([x, v])
np.hstack([x, np.ones((4, 1))])
np.append(v, 1)
np.split(x, 2, axis=1)
np.array_split(v, 4)
np.tile(v, (2, 1))
np.roll(x, 1, axis=1)
x.reshape(x.shape[0], -1)
t.flatten()
np.expand_dims(x, 0)
x[:, :1].squeeze(1)
np.broadcast_to(v, x.shape)
np.zeros_like(x)
np.full_like(n, 7)
x[x > 0]
x[labels > 0]
x[:, -5:]
x[:, [0, 2]]
v[ids]
np.take(x, labels, axis=1)
np.nonzero(mask)
np.where(v > 0)[0]
np.argwhere(mask)
(labels[:, None] == np.arange(6)).astype(np.float32)
np.eye(6)[labels]
np.isin(ids, [1, 2])
z = x.copy(); z[z < 0] = 0; z
z = np.zeros_like(x); z[:, 0] = x[:, 1]; z
z = boxes.copy(); z[:, 2:] -= z[:, :2]; z
z = np.zeros_like(x); z[np.arange(4), labels] = 1; z
x -= x.mean(); x /= x.std(); x
(boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
np.maximum(boxes[:, None, :2], boxes[None, :, :2])
np.nan_to_num(np.log(x))
np.isfinite(np.log(x)).all()
np.allclose(x, y)
np.sign(x) * np.sqrt(np.abs(x))
np.round(x, 2)
np.floor(x).astype(int)
20 * np.log10(abs(x) + 1e-6)
np.arctan2(y, x)
np.hypot(x, y)
np.logical_and(x > 0, y > 0)
n / 2
n // 4, n % 4
n * 0.5 + x
np.meshgrid(v, v[:3])
np.convolve(v, np.ones(3) / 3, mode='same')
np.interp(x, [-1, 0, 1], [0, 1, 4])
np.unravel_index(x.argmax(), x.shape)
np.cross(w, w[::-1])
np.cov(np.stack([v, x[0]]))
np.asarray(x, dtype=np.float32)
np.linalg.inv(d @ d.T)
abs(np.fft.rfft(x))
""".strip().splitlines()

REFUSED = {
    "np.argpartition(v, -2)[-2:]": "numpy.argpartition",
    "np.eye(6)[labels]": "ops.Gather",
    "np.asarray(x, dtype=np.float32)": "np.asarray",
    "np.linalg.inv(d @ d.T)": "numpy.linalg.inv",
    "abs(np.fft.rfft(x))": "numpy.fft.rfft",
}

OPTIONS = """
np.trapezoid(x), np.trapezoid(n, v), np.trapezoid(x, y, axis=0), np.trapezoid(t, v[:3], axis=1), np.trapezoid([1, 2], dx=v[0]), np.trapezoid(image, dx=2)
np.nansum(np.log(x), 1, where=mask), np.nanmean(n, where=mask), np.ones((4, 6)).max(1, where=mask, initial=0)
np.pad(t, {-1: 2, 0: (1, 0)}), x[:: x.shape[0]], x[:: -x.shape[0]]
np.concatenate([v, 1.0, v.size], axis=None), np.concatenate([image, 1], None), np.append(v, 1.0), np.append(image, v.size)
z = x[:2**31 - 1:-1]; z, x[: 2**31 - 1], x[::2**40], x[::-2**40]
z = np.lib.stride_tricks.sliding_window_view(t, (2, 2), (2, 1)); part = z[1:, ::-1, ::2]; t += 1; part, z[..., 1:, :], z[0, 1:], z[:, [1, 0], 1:]
x.T @ y[:, 0], t.mT @ w[0], (2 * x.T).dot(np.ones(4, 'f')), mask[0, 0] ** 2, np.quantile(n, 1), np.bincount([0, 1, 1], v[:3])
np.interp(x, [0, 1], [np.inf, 1]), np.interp(np.log(x), [0], [1])
np.rollaxis(t, 0, 3), np.rollaxis(t, -1, 1), np.resize(x, (5, 7)), np.resize(v[:0], 2), np.kron(x, v), np.kron([1, 2], n)
np.sinc(n), np.polyval([1, -2, 3], x), round(d[0, 0], 1), x.astype('f', order='C', copy=False)
np.convolve(v[:2], [1, 2, 3, 4], 'same'), np.convolve([1, 2, 3], v[:2], 'valid'), np.correlate(v, v[:3]), np.correlate(v[:2], v, 'full'), np.convolve(v, [np.inf, 1]), np.corrcoef(x[0], y[0])
z = np.log(x + 1); np.nanargmax(z, 1), np.nanargmin(z), np.nanmedian(z, 0), np.nanmedian(z * np.nan), np.logaddexp.reduce(x * 200, 1)
*np.gradient(n), np.gradient(v, 0.5), np.lexsort((x, n // 4)), np.setdiff1d(n, labels)
*np.histogram(x, 7, (-1, 1)), *np.histogram(n, [-3, 0, 0, 4])
np.putmask(n, mask, 1); np.add.at(v, labels, 1); np.add.at(x, (labels % 4, 0), y[:, 0]); n, v, x
x.sum(()), x.max(()), n.sum(()), x.mean(()), mask.any(())
x.sum(dtype=np.float64), n.sum(0, np.int8), image.sum(dtype=np.uint8), x.sum(dtype=int), n.sum(dtype=bool)
x.sum(1, where=mask, initial=2), x.max(1, where=mask, initial=-9), x.mean(0, where=mask), n.prod(1, initial=3)
mask.all(1, where=x > 0), x.argmax(keepdims=True), t.argmin(-2, keepdims=True), np.std(n, correction=1)
np.add.reduce(x), np.maximum.reduce(x, 1), np.multiply.accumulate(n, 1), np.logical_or.reduce(mask, axis=None)
np.maximum.accumulate(v), np.minimum.accumulate(n, axis=1), np.subtract.outer(v, x)
np.add(n, n, dtype=np.float32), np.multiply(x, 2, dtype=int, casting='unsafe')
z = np.log(x); np.nansum(z, 1), np.nanmax(z, 0), np.nanmin(z), np.nanstd(z, 1), np.nanvar(z, 0, ddof=1), np.nanprod(z)
np.quantile(d, [0, 0.3, 1], axis=1, keepdims=True), np.percentile(n, 25, axis=(0, 1)), np.median(t, (0, 2))
np.diff(x, 2, axis=0), np.diff(n, prepend=0, append=n), np.diff(mask), x.cumsum(), np.cumprod(x, 0)
x.reshape(2, -1, order='F'), x.ravel('F'), x.T.reshape(-1), x[:0].reshape(6, 0), x[:1, :1].reshape(())
x.mT, np.matrix_transpose(t), np.transpose(t, (-1, 0, 1)), np.moveaxis(t, (0, 1), (-1, 0))
np.expand_dims(x, (0, -1)), np.atleast_2d(v), np.atleast_3d(v), np.atleast_1d(x.sum()), np.flip(t), np.rot90(t, 3, (1, 2))
np.broadcast_arrays(v, x[:, :1], 2)
np.dstack([x, n]), np.column_stack([v, w]), np.concatenate([x, t], None), np.stack([n, n], dtype=np.float32)
np.insert(x, 1, 5, axis=1), np.insert(x, -1, v, axis=0), np.insert(v, 2, [1, 2]), np.delete(x, [0, -1], 1), np.delete(v, slice(1, 4))
np.split(x, [1, 1, 9], -1)
np.hsplit(x, 3)
np.tile(x, 2), np.tile(v, (2, 1, 0)), np.tile(v, x.shape[0]), np.repeat(x, [1, 0, 2, 3], 0), np.repeat(x, labels, 0), x.repeat(2)
np.roll(x, -7), np.roll(t, (1, 2), (0, -1)), np.roll(x, labels[0], 0), np.roll(x, 1, (0, 1))
[np.pad(x, ((9, 0), (1, 13)), mode) for mode in ('edge', 'reflect', 'symmetric', 'wrap')]
np.pad(n, (1, 2), constant_values=((1, 2), (3, 4))), np.pad(mask, [[1], [2]]), np.pad(v, (0, 9 - v.shape[0]))
t[0, :, [1, 2]], t[:, 0, [1, 2]], t[[0, 1], :, [1, 2]], t[:, [[0], [2]], [1, 2]], t[0, ..., [1]], t[:, 0, None, [1]]
t[..., labels > 0], t[t[..., 0] > 0], t[1, t[0] > 0], x[[True, False, True, False], 1:], x[[]], x[labels[1]]
x[x[0, 0] > 0], t[0, False, [1][:0]], x[:, True], x.sum().max(0), x[image[0, :, 0] % 4], v[labels[0] :], v[:: x.shape[0]], v[2**70 :], v[labels[2] :: -2], x[[x.shape[0] - 1, 0]]
x.take([7, -30], mode='wrap'), x.take(n, 1, mode='clip'), x.compress(v > 0, 1), np.extract(mask, x), np.flatnonzero(n)
np.take_along_axis(x, ids[:1], 1), np.take_along_axis(x[:1], ids, 1), np.take_along_axis(x, labels, None)
t.diagonal(1, 2, 0), np.diag(x, -1), np.diag(v, -2), np.diag(v, 1), np.trace(n, 1), np.tril(v), np.triu(mask, -1)
np.lib.stride_tricks.sliding_window_view(x, (2, 3))
np.unique(n, True, True, True)
np.unique_counts(np.log(n))
np.unique(np.log(n)), np.sort(x, None), np.argsort(n, 0, kind='stable'), np.argsort(mask, stable=True)
np.digitize(n, [-3, 0, 4]), np.digitize(n, [4, 0, -3], right=True), np.bincount(labels, v[:4])
np.einsum('ii', x[:, :4]), np.einsum('ii->i', x[:, :4]), np.einsum('...j,jk', t, x), np.einsum('ij->', n), np.einsum('ji', x)
np.einsum('ij,kj,kl->il', n, n, n), np.einsum('Bi,i...->B...', x, w), np.einsum('i,j', v, v), np.einsum(',i', 2, v)
np.dot(t, t.mT), np.dot(x, 2), np.inner(x, y), np.vdot(x, y), np.vecdot(x, v), np.tensordot(t, t, ([0, 2], [0, 2])), mask @ mask.T
[np.linalg.norm(x, order, 1) for order in (None, 0, 1, 2, 3, -1, np.inf, -np.inf)]
[np.linalg.norm(n, order) for order in (None, 'fro', 1, -1, np.inf, -np.inf)]
np.linalg.vector_norm(t, axis=(0, 2), keepdims=True), np.linalg.matrix_norm(t, ord=1), np.linalg.det(x[:3, :3])
[np.convolve(*pair, mode) for mode in ('full', 'same', 'valid') for pair in ((v, v[:4]), (v[:2], v))]
np.zeros(3, like=x), np.ones(x.shape, like=x), np.full((x.shape[0], 2), v[0], like=x), np.ones_like(x, int, shape=3), np.full_like(x, v)
np.arange(x.shape[1], like=x), np.eye(x.shape[0], k=1, like=x), x.__array_namespace__().tri(*x.shape), np.array([v[0], 1], like=x)
np.linspace(d[0, 0], 2, 5), np.linspace(0, d[0], 3, endpoint=False), np.linspace(0, x.shape[1], x.shape[0])
np.select([x > 1, x > 0], [n, 2], -1), np.where(mask, 1, 0), np.where(n, 1.5, image[0, 0, 0]), np.isclose(n, x, atol=2)
np.clip(n, -0.5, y), np.clip(image, -5, 300), np.clip(image, 9, image.size * 2), np.clip(x, 1, -1), np.clip(x, np.nan, 1)
np.round(n * 5, -1), np.round(n / 2), np.round(d * 100, -1), np.array_equal(x, y), np.array_equal(x, x + 0), np.array_equal(x[0], v[:3]) | mask
image < 256, image == -1, image > image.size * 2, n.astype(np.uint64) > labels[0] - 4, mask > (x > 0), mask**2
x * np.float64(2), x * [2], n ** abs(x), 2 ** abs(n), 7 ** (abs(n) * 9), d - x.shape[0] / 3, x / np.sqrt(d.shape[0]).astype('f')
x.shape[0] ** 2 + n, (x.shape[0] > 1) + (x.shape[1] > 1) + image, np.minimum(x.shape[0], 9) + image, d * x.size
x[: math.ceil(x.shape[0] / 3)], x[: round(x.shape[1] / 4)], x + divmod(x.shape[1], 4)[1], x.reshape(math.prod(x.shape))
xp = x.__array_namespace__(); xp.asarray(x, dtype=xp.float64), xp.zeros(x.shape), xp.take(np.eye(6), labels, axis=0), xp.arange(x.shape[0])
""".strip().splitlines()


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("source", [source for source in EVERYDAY + OPTIONS if source not in REFUSED])
def test_an_idiom_gives_what_numpy_gives(source, symbolic):
    assert_like_numpy(*function_of(source, ARRAYS), symbolic=symbolic)


@pytest.mark.parametrize("source", REFUSED)
def test_the_other_idioms_are_refused(source):
    assert source in EVERYDAY
    with pytest.raises(ingest.IngestError, match=REFUSED[source]):
        assert_like_numpy(*function_of(source, ARRAYS), symbolic=False)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize(
    "source",
    [
        "np.interp(np.arange(900) / 3 + a[0], np.arange(300), a)",
        "np.convolve(a, b), np.convolve(b[:3], a, 'same'), np.convolve(a > 1, b[:40] > 1), np.correlate(a, a)",
        "np.convolve(a.astype('f2'), np.ones(20, 'f2'), 'valid') > 5, np.convolve([1, np.inf] * 30, a[:20])",
        "np.isin(a.round(1), b.round(1)), np.isin(np.log(a), np.log(a[50:]), invert=True), np.isin(a, b[b > 9])",
        "i = (a * 99).astype(int); u = i[::2].astype('u8'); np.isin(i, u), np.isin(u, i), np.isin(u + 2**60, i + 2**60)",
        "np.lib.stride_tricks.sliding_window_view(a, 100)[::50, 1:]",
    ],
)
def test_no_tensor_holds_all_pairs_of_elements(source, symbolic):
    function, feed = function_of(source, {"a": floats(300).astype(float), "b": floats(200)})
    assert_like_numpy(function, feed, symbolic=symbolic)
    graph = ingest.trace(function, {name: (x.dtype, x.shape) for name, x in feed.items()})
    shapes = [value.shape for node in graph.walk() for value in node.outputs]
    assert max(math.prod(shape) for shape in shapes if all(type(size) is int for size in shape)) <= 1200


def test_a_short_kernel_needs_no_loop():
    graph = ingest.trace(lambda x: np.convolve(x, np.ones(5) / 5, "same"), {"x": ("float32", ["n"])})
    assert not any(node.op.subgraphs() for node in graph.nodes)


@pytest.mark.parametrize(
    "source",
    [
        "x[:, :250] = 0; x[1:] = np.arange(300); x",
        "np.add.at(x, x.argmax(1), 1); np.put_along_axis(x, x.argsort()[:, :99], 0, 1); x",
        "np.fill_diagonal(x, 0); x, np.diag(x[0]), np.tri(300, like=x) * x",
        "(x * 9).astype(int).sum(), np.average(x, 1, np.arange(300)), np.unique(x), np.resize(x, 10**5)",
        "*np.meshgrid(x[0], np.arange(300)), np.take_along_axis(x, np.arange(300)[None], 1)",
        "np.full_like(x, np.arange(300)), np.lib.stride_tricks.sliding_window_view(x.ravel(), 40)[::16]",
    ],
)
def test_a_model_with_static_dims_stores_nothing_as_large_as_its_input(source):
    function, feed = function_of(source, {"x": floats(300, 300)})
    assert_like_numpy(function, feed, symbolic=False)
    graph = ingest.trace(function, {"x": ("float32", [300, 300])})
    assert sum(value.data.nbytes for value in graph.constants) < 300 * 300
