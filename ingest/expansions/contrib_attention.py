"""Expansions of onnxruntime's attentions into ONNX's, with the masks and caches of its CPU kernels.

Queries, keys and values have the dims batch, heads, tokens and head size here.
"""

import math
from typing import Any, TypeAlias, cast

import numpy as np

from ingest import ops
from ingest.expansions.steps import Table, converted, like, reshaped, widened
from ingest.expansions.transformers import counting, rotated, static_size
from ingest.ir import DType, Node
from ingest.ops import microsoft
from ingest.ops.base import Inexpressible
from ingest.ops.coalesced import ALMOST, LOWEST
from ingest.ops.emitting import known_dtype
from ingest.tracing.traced import Traced

_Padded: TypeAlias = microsoft.Attention | microsoft.QAttention | microsoft.MultiHeadAttention

_USUAL_FILTER = -10000.0
_ALMOST_LOWEST = LOWEST[DType.FLOAT32] * ALMOST  # ONNX's Attention would take the lowest for -inf
_BIASED, _WEIGHTS = 2, 3  # values of `qk_matmul_output_mode`


def _by_head(x: Traced, heads: int) -> Any:
    batch, tokens, hidden = x.shape
    return reshaped(x, [batch, tokens, heads, hidden // heads]).transpose(0, 2, 1, 3)


def _attended(
    q: Traced, k: Traced, v: Traced, mask: Any, scale: float | None, cap: float = 0, shown: int | None = None
) -> tuple[Any, Any]:
    """The result with its heads side by side, and the stage of the scores that is `shown`."""
    scale = scale or 1 / math.sqrt(static_size(q, 3, "the head size"))
    if cap or shown is not None:
        if mask is not None:  # onnxruntime wants a row of the mask for each query
            mask = ops.Expand()(mask, [q.shape[2], 1])
        op = ops.Attention(scale=scale, softcap=cap, qk_matmul_output_mode=shown or 0)
        y, *others = op(q, k, v, mask, outputs=1 if shown is None else 4)
    else:
        op = ops.CoalescedAttention(scale=scale, scalings=("q*",), factors=(scale,), as_standard=True)
        y, others = op(q, k, v, mask), []
    batch, heads, tokens, _ = q.shape
    joined = reshaped(y.transpose(0, 2, 1, 3), [batch, tokens, heads * y.shape[3]])
    return joined, others[-1] if others else None


def _is_kept(padding: Traced, batch: Any, total: Any) -> Any:
    """Which keys a mask keeps. One of rank 1 has the end of each row, and then perhaps the start of each."""
    if padding.ndim > 3:
        raise Inexpressible("its mask cannot have rank 4")
    if padding.ndim > 1:
        return (padding > 0)[:, None] if padding.ndim == 3 else (padding > 0)[:, None, None]
    bounds, places = converted(padding, DType.INT64)[:, None, None, None], counting(total)
    is_kept = places < bounds[:batch]
    return is_kept & ((places >= bounds[-batch:]) | (padding.shape[0] != 2 * batch))


def _additive_mask(
    op: _Padded, q: Traced, k: Traced, padding: Traced | None, bias: Traced | None, past: Any
) -> Any:
    """Padding only lowers a score, so a row that is all padding still has weights. `past` counts tokens."""
    q = widened(q)
    (batch, _, tokens, _), total, mask = q.shape, k.shape[2], None
    if padding is not None:
        filler = _USUAL_FILTER if op.mask_filter_value is None else op.mask_filter_value
        mask = ops.Where()(_is_kept(padding, batch, total), like(q, 0), like(q, max(filler, _ALMOST_LOWEST)))
    if op.unidirectional:
        is_later = (counting(total) > (counting(tokens) + past)[:, None]) & (tokens > 1)
        mask = ops.Where()(is_later, like(q, _ALMOST_LOWEST), like(q, 0) if mask is None else mask)
    if bias is not None:
        mask = widened(bias) if mask is None else mask + widened(bias)
    return mask


def _self_attention(node: Node, projected: Traced, padding: Any, past: Any, bias: Any = None) -> Any:
    op = cast(microsoft.Attention | microsoft.QAttention, node.op)
    if op.do_rotary or op.past_present_share_buffer:
        raise Inexpressible("no CPU kernel defines `do_rotary` or `past_present_share_buffer`")
    size = (getattr(op, "qkv_hidden_sizes", None) or [projected.shape[2] // 3])[0]
    parts = projected[..., :size], projected[..., size : 2 * size], projected[..., 2 * size :]
    q, k, v = (_by_head(part, op.heads) for part in parts)
    if past is not None:
        k, v = ops.Concat(axis=2)(past[0], k), ops.Concat(axis=2)(past[1], v)
    mask = _additive_mask(op, q, k, padding, bias, 0 if past is None else past.shape[3])
    y, _ = _attended(widened(q), widened(k), widened(v), mask, op.scale)
    y = converted(y, known_dtype(projected.value))
    return [y, np.stack([k, v]) if node.outputs[1].is_used else None] if node.outputs[1:] else y


def attention(
    node: Node, x: Traced, weights: Traced, shift: Any, padding: Any, past: Any, bias: Any, *_: Any
) -> Any:
    projected = ops.MatMul()(x, weights)
    return _self_attention(node, projected if shift is None else projected + shift, padding, past, bias)


def quantized_attention(
    node: Node,
    x: Traced,
    weights: Traced,
    shift: Traced,
    x_scale: Traced,
    weight_scale: Traced,
    padding: Traced | None,
    x_zero: Traced | None,
    weight_zero: Traced | None,
    past: Traced | None,
) -> Any:
    product = converted(ops.MatMulInteger()(x, weights, x_zero, weight_zero), DType.FLOAT32)
    projected = product * (widened(x_scale) * widened(weight_scale))
    return _self_attention(node, converted(projected, known_dtype(shift.value)) + shift, padding, past)


def multi_head(
    node: Node,
    query: Traced,
    key: Any,
    value: Any,
    shift: Traced | None,
    padding: Traced | None,
    bias: Traced | None,
    past_key: Any,
    past_value: Any,
    *buffer_inputs: Traced | None,
) -> Any:
    """Keys and values of rank 4 come from a cache, so they have had their bias."""
    op = cast(microsoft.MultiHeadAttention, node.op)
    if any(given is not None for given in buffer_inputs):
        raise Inexpressible("it cannot write into a shared buffer")
    if query.ndim == 5:
        query, key, value = _unpacked(query)
    elif key.ndim == 5:
        key, value = _unpacked(key)
    if shift is not None:
        size = query.shape[2]
        query = query + shift[:size]
        if key.ndim == 3:
            key, value = key + shift[size : 2 * size], value + shift[2 * size :]
    q, k, v = (_by_head(x, op.heads) if x.ndim == 3 else x for x in (query, key, value))
    if past_key is not None:
        k, v = ops.Concat(axis=2)(past_key, k), ops.Concat(axis=2)(past_value, v)
    mask = _additive_mask(op, q, k, padding, bias, 0 if past_key is None else past_key.shape[2])
    shown = _BIASED if any(value.is_used for value in node.outputs[3:]) else None
    y, scores = _attended(widened(q), widened(k), widened(v), mask, op.scale, shown=shown)
    results = [y, k, v, scores][: len(node.outputs)]
    return [None if result is None else converted(result, known_dtype(query.value)) for result in results]


def _unpacked(packed: Traced) -> list[Any]:
    """The inputs that lie side by side within each head."""
    batch, tokens, heads, _, size = packed.shape
    count = static_size(packed, 3, "the number of packed inputs")
    return [reshaped(packed[:, :, :, index], [batch, tokens, heads * size]) for index in range(count)]


def grouped(
    node: Node,
    query: Traced,
    key: Any,
    value: Any,
    past_key: Traced | None,
    past_value: Traced | None,
    last: Traced,
    total: Traced,
    cos: Any,
    sin: Any,
    positions: Traced | None,
    bias: Traced | None,
    sink: Traced | None,
    key_scale: Traced | None,
    value_scale: Traced | None,
    query_norm: Traced | None,
    key_norm: Traced | None,
    counts: Traced | None,
) -> Any:
    """Each row of the batch has its own length, `last + 1`, which ends with its new tokens."""
    op = cast(microsoft.GroupQueryAttention, node.op)
    if op.sliding_window_cache or key_scale is not None or value_scale is not None:
        raise Inexpressible("its cache must neither slide nor be quantised")
    if key is None:
        sizes = [op.heads, op.kv_num_heads, op.kv_num_heads]
        q, k, v = ops.Split(axis=1)(_by_head(query, sum(sizes)), sizes)
    else:
        q, k, v = _by_head(query, op.heads), _by_head(key, op.kv_num_heads), _by_head(value, op.kv_num_heads)
    if query_norm is not None:
        q = ops.RMSNormalization(epsilon=op.q_norm_epsilon or op.qk_norm_epsilon)(q, query_norm)
        k = ops.RMSNormalization(epsilon=op.k_norm_epsilon or op.qk_norm_epsilon)(k, key_norm)
    lengths = converted(ops.Reshape()(last, [-1, 1]), DType.INT64) + 1
    total = converted(reshaped(total, []), DType.INT64)

    def cached_before(x: Traced) -> Any:
        """How many of each row's tokens come before those of `x`."""
        if counts is not None:
            return lengths - converted(counts, DType.INT64)[:, None]
        return np.maximum(lengths - x.shape[2], 0)

    places = cached_before(q) + counting(q.shape[2])
    if op.do_rotary:
        at = places
        if positions is not None:  # of a first prompt's, only the first counts
            at = np.where(total == q.shape[2], positions[:1, :1] + counting(q.shape[2]), positions)
        q, k = (rotated(x, cos, sin, at, bool(op.rotary_interleaved)) for x in (q, k))
    k, v = (_written(past, x, cached_before(x), total) for past, x in ((past_key, k), (past_value, v)))
    y, scores = _windowed(node, q, k, v, places, lengths, total, bias, sink)
    return [y, k, v, scores][: len(node.outputs)]


def _written(past: Traced | None, new: Traced, cached: Traced, total: Traced) -> Any:
    """A cache with `cached` rows of `past`, then the `new` ones, and zeros up to its old size or `total`."""
    _, heads, count, _ = new.shape
    held = 0 if past is None else past.shape[2]
    rows = ops.Pad()(new if past is None else ops.Concat(axis=2)(past, new), [0, 0, 0, 0, 0, 0, 1, 0])
    places = counting(np.maximum(total, held))
    picked = ops.Where()(places < cached, places, np.minimum(places - cached, count) + held)
    return ops.GatherND(batch_dims=2)(rows, ops.Expand()(picked[:, None, :, None], [1, heads, 1, 1]))


def _windowed(
    node: Node,
    q: Traced,
    k: Any,
    v: Any,
    places: Traced,
    lengths: Traced,
    total: Traced,
    bias: Any,
    sink: Any,
) -> tuple[Any, Any]:
    """The attention of queries at `places` on the keys that each may see."""
    op = cast(microsoft.GroupQueryAttention, node.op)
    shown = {1: _BIASED, 2: _WEIGHTS}.get(op.qk_output) if any(v.is_used for v in node.outputs[3:]) else None
    if bias is not None or shown is not None:
        k, v = k[:, :, :total], v[:, :, :total]
    keys, ends = counting(k.shape[2]), lengths[:, None, :, None]
    if op.causal:
        ends = np.minimum(ends, places[:, None, :, None] + 1)
    is_seen = keys < ends
    if op.local_window_size >= 0:
        is_seen = is_seen & (keys >= ends - op.local_window_size)
    mask = is_seen
    has_sink = sink is not None or op.smooth_softmax == 1
    if bias is not None or has_sink:
        mask = ops.Where()(mask, like(q, 0) if bias is None else bias[..., :total], like(q, -math.inf))
    if has_sink:  # one more key, whose value is 0 and whose score is the sink
        k, v = (ops.Pad()(x, [0, 0, 0, 0, 0, 0, 1, 0]) for x in (k, v))
        is_sink = counting(k.shape[2]) == k.shape[2] - 1
        mask = ops.Pad()(mask, [0, 0, 0, 0, 0, 0, 0, 1])
        mask = mask if sink is None else ops.Where()(is_sink, sink[:, None, None], mask)
    y, scores = _attended(q, k, v, mask, op.scale, op.softcap or 0, shown)
    if scores is None:
        return y, None
    return y, ops.Where()(is_seen, scores[..., :-1] if has_sink else scores, like(q, 0))


TABLE: Table = {
    microsoft.Attention: attention,
    microsoft.QAttention: quantized_attention,
    microsoft.MultiHeadAttention: multi_head,
    microsoft.GroupQueryAttention: grouped,
}
